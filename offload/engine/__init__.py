"""Decides when each saved storage leaves memory and when it comes back."""
