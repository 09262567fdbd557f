"""`stream_weights`: keeps the layers' frozen weights on the drives, and reads them ahead of their use."""
