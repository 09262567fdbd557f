"""Faults of the drive, the process and the caller."""
