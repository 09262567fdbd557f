"""What recomputation, tiles and streamed weights share.

It finds a model's layers, wraps them, follows their calls, takes snapshots of what a call can change, and
checks that a second run computed what the first did.
"""
