"""Runs a whole layer on one tile at a time, for `tile_layers=True`.

Nearly all of a layer is token-wise: its projections, norms, rotary products, residuals and MLP. Tokens meet
only at a few *seams*, and there we do the work ourselves:

    Rows of a batch       They never meet, so a tile of whole rows needs nothing.
    Attention             We answer the layer's attention call with the keys and values of all tiles.
    A recurrent state     Transformers' cache carries it from one tile to the next.

The layer's own code runs unchanged on each tile. `runner.py` decides for each call, `proof.py` shows on a
sample that tiles give the layer's own results, and `passes.py` runs them in forward and in backward. A layer
that can't be proven is recomputed as usual, with the tiles of `offload.tiling` inside it.
"""
