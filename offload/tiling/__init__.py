"""Runs token-wise modules and the loss head on a slice of the tokens, a *tile*, at a time.

A module is *token-wise* if each token's result depends on that token alone, as for an MLP or a norm. Its
temporaries then need to exist for only one tile at a time: forward keeps just the input, and backward
computes each tile again and takes its gradients at once.

Nothing is assumed from a module's class. A *probe* runs it on a small *sample* of the call's own tokens, and
the module is tiled only if that proves it token-wise. Otherwise `CannotTile` gives the reason, and the module
runs whole. `tiler.py` makes that decision, `probe.py` has the proof, and `tiled_call.py` runs the tiles.
"""
