"""`stream_weights`: keeps the layers' frozen weights on the drives, and reads them ahead of their use.

[Note: resident and evicted weights]
A streamed weight is always the same Python object, and is in one of two states.

- It is *resident* while its layer runs. It is then an ordinary tensor, so every kernel can take it.
- Otherwise it is *evicted*: a tensor subclass with the right shape, dtype and device, and no memory. Using it
  *materializes* it, which means that its values are fetched for that one use.

For example, `layer.weight.shape` reads nothing, `layer.weight.sum()` reads one weight, and `layer(x)` finds
all of the layer's weights read ahead. Results therefore never depend on the schedule, and only speed does.

Eviction concerns the tensor. The memory behind it is *released* separately, once nothing else holds it.

From the top down: `streamer.py` follows a model's calls, `pool.py` decides what is in memory, `weight.py`
switches one tensor between its states, and `stored.py` moves one storage's bytes.
"""
