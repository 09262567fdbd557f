"""Lazy logits: the output layer runs a tile of tokens at a time, once the program uses its result."""
