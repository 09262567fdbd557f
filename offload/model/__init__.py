"""What recomputation and tiles share: finding layers, wrapping `forward` and saving state."""
