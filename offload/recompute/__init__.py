"""Runs a model's repeated layers a second time in backward, in place of saving their activations.

A call's *first run* is in forward, and its *second run* is in backward. A layer's first call also has a
*rehearsal*: an extra run in forward, which tests whether the layer computes the same values twice.

`recomputer.py` is the way in. `call.py` takes one call from its first run to its second, and
docs/architecture.md follows it step by step.
"""
