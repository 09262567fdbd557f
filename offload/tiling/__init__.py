"""Runs token-wise modules and the loss head a tile of tokens at a time."""
