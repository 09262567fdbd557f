"""Runs a model's repeated layers a second time in backward, in place of saving their activations."""
