"""Chooses how many tokens a tile has, when the user leaves that to us."""

import torch

SMALLEST_TILE = 128
"""Fewer tokens make products inefficient."""

FULL_SIZE_FROM = 32768
"""From so many tokens on, a longer input has more tiles, and no larger ones."""

_FEWEST_TILES = 8
_LARGEST_LOSS_TILE = 1024
_LONGEST_MEASURED = 1024
_LAYER_TILES = 32
# A layer's tile launches all of its operators twice, so smaller ones would spend their time in Python.
_SMALLEST_LAYER_TILE_ON_CPU, _SMALLEST_LAYER_TILE_ON_GPU = 256, 1024
_MIB = 1 << 20
# The least and the most that a tile's temporaries should take. Each tile costs launches, which a GPU hides
# only behind larger kernels, while a CPU gains from tiles that stay in its cache.
_BYTES_ON_CPU, _BYTES_ON_GPU = (_MIB // 2, 8 * _MIB), (16 * _MIB, 256 * _MIB)


def longest_measured(device: torch.device) -> int:
    """A GPU's kernels may be tuned for good on a probe's first sample, as flash-linear-attention's are."""
    return SMALLEST_TILE if device.type == "cpu" else _LONGEST_MEASURED


def tokens_to_measure(tokens: int, device: torch.device) -> int:
    """Returns the length of the sample that shows a module's bytes for each token. It is about a tile."""
    return min(max(1 << (tokens // _FEWEST_TILES).bit_length() >> 1, SMALLEST_TILE), longest_measured(device))


def least_tile_bytes(device: torch.device) -> int:
    """Returns the temporaries that a tile has at least, unless the whole call has fewer."""
    return (_BYTES_ON_CPU if device.type == "cpu" else _BYTES_ON_GPU)[0]


def tile_by_bytes(tokens: int, bytes_per_token: float, weight_bytes: int, device: torch.device) -> int:
    """Returns a power of two that is an eighth of the tokens or fewer, as their temporaries allow.

    A light module gets more, so that each tile is worth its launches. For a short input that may be all.
    """
    least, most = _BYTES_ON_CPU if device.type == "cpu" else _BYTES_ON_GPU
    # Every tile reads all of the weights, and makes gradients of their size.
    most = max(most, 2 * weight_bytes)
    worth_launching = min(least / bytes_per_token, FULL_SIZE_FROM / 2)
    fitting = max(worth_launching, min(min(tokens, FULL_SIZE_FROM) / _FEWEST_TILES, most / bytes_per_token))
    return max(SMALLEST_TILE, 1 << int(fitting).bit_length() >> 1)


def tokens_in_layer_tile(tokens: int, device: torch.device) -> int:
    """Returns the size of a whole layer's tiles.

    A layer's temporaries come to about 30 times its input, so 32 tiles leave about one input's worth of them.
    """
    smallest = _SMALLEST_LAYER_TILE_ON_CPU if device.type == "cpu" else _SMALLEST_LAYER_TILE_ON_GPU
    return min(
        max(1 << (tokens // _LAYER_TILES).bit_length() >> 1, smallest), FULL_SIZE_FROM // _FEWEST_TILES
    )


def rows_for_loss(shape: torch.Size) -> int:
    """Returns the rows in a tile of `tiled_loss`, whose function isn't probed. A row may be a sequence."""
    tokens_in_row = max(1, shape[1:-1].numel())
    tokens = min(max(shape[0] * tokens_in_row // _FEWEST_TILES, SMALLEST_TILE), _LARGEST_LOSS_TILE)
    return max(1, tokens // tokens_in_row)
