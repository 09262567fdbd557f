"""Lazy logits: the output layer runs a tile of tokens at a time, once the program needs a result from it.

    logits = model(tokens).logits                 # `output_layer` returns a tensor with no memory.
    scores = logits[:, :-1].log_softmax(-1)       # These only add to its `recipe`.
    chosen = scores.gather(-1, labels[..., None]) # This runs the recipe in tiles. The result is ordinary.

`lazy` receives each torch function, `rule` tells which of these cases it is, and `deriving` makes the result.
`rewrites` splits functions that do two things at once, such as a loss that also averages over the tokens.
"""
