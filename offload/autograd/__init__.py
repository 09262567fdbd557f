"""The saved-tensor hooks, and the objects that autograd holds in place of the saved tensors."""
