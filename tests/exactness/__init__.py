"""Offloading gives what PyTorch gives with no hooks, bit for bit, errors included."""
