"""Adds offloading to other libraries' trainers. Each framework is imported only by its own module."""
