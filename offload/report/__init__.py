"""What a step was made of, and what would help."""
