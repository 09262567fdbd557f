"""The memory target, and the choice of each layer's level of recomputation within it."""
