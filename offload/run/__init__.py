"""One training run: its steps, memory samples and warnings."""
