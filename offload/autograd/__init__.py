"""The saved-tensor hooks, what they give autograd to hold, and warnings about a step."""
