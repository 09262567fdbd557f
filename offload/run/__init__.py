"""A training run: where its steps begin and end, its memory samples, and its warnings."""
