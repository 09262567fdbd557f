"""Offloading in other libraries' trainers. Each module imports its own framework, and nothing else does."""
