"""Runs a model's repeated layers a second time in backward, in place of saving their activations.

`recomputer.py` is the way in. `call.py` takes one call from its first run to its second, and
docs/architecture.md follows it step by step.
"""
