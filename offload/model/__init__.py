"""What needs the user's model: finding its layers, recomputation, tiles and the memory target."""
