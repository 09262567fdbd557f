"""Public functions: `tiled_loss` for a loss that `tile` can't reach, and `ordinary_logits`."""

from collections.abc import Callable

from torch import Tensor

from offload.errors import ConfigError
from offload.tiling.logits.output_layer import ordinary_logits
from offload.tiling.sums import tiled_sum

__all__ = ["ordinary_logits", "tiled_loss"]


def tiled_loss(fn: Callable[..., Tensor], *tensors: Tensor, tile: int | None = None) -> Tensor:
    """Sums `fn` over tiles of the tensors' first dimension, with the memory of one tile.

        def loss_of(hidden, labels):
            return F.cross_entropy(model.lm_head(hidden), labels, reduction="sum")

        loss = offload.tiled_loss(loss_of, hidden.flatten(0, 1), labels.flatten()) / labels.numel()

    `fn` runs once for each tile, and that tile's gradients are taken at once. Backward hands them to
    `tensors` and to every other tensor that `fn` used, such as the head's weights. It needs no `attach`.

    Args:
        fn: Takes a tile of each tensor. It returns the sum of their rows' losses, or a loss for each row.
            Take a mean by dividing the result. A mean inside `fn` would be over one tile.
        tensors: All have the same length.
        tile: The rows in a tile. By default an eighth of the tokens, between 128 and 1,024.

    Returns:
        The sum, with the gradients of the untiled sum up to rounding.

    Raises:
        ConfigError: The tensors differ in length, `tile` is no positive number, or `fn` returns no
            floating-point tensor.
        OffloadError: `fn` uses a tensor in a way that tiles can't follow.
    """
    if not tensors or not all(isinstance(each, Tensor) and each.dim() for each in tensors):
        raise ConfigError(
            "tiled_loss: expected one or more tensors after fn, each with at least one dimension"
        )
    if len({len(each) for each in tensors}) > 1:
        shapes = ", ".join(str(list(each.shape)) for each in tensors)
        raise ConfigError(f"tiled_loss: expected tensors of equal length, but their shapes are {shapes}")
    if tile is not None and (type(tile) is not int or tile < 1):
        raise ConfigError(f"tile={tile!r}: expected the rows in a tile, or None")
    return tiled_sum(fn, tensors, tile)
