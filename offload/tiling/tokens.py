"""Finds a call's tokens: which arguments have a row for each, and which are the same for all."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload.model.arguments import CallArguments
from offload.model.contents import ATOMS, leaves_of
from offload.tiling.indices import is_index_tensor

ALIGNMENT = 16
"""Float8 kernels need a multiple of so many tokens, so a sample that is long enough has one."""


class Leeway(NamedTuple):
    """Says what a probe allows that a token-wise module wouldn't do."""

    is_routed: bool = False
    """The tokens come with experts' indices, so the module may sort and count them."""
    may_route: bool = False
    """The same holds from the moment that the module has chosen experts for each token."""
    tokens_are_rows: bool = False
    """What the probe takes for a token is a whole row of the batch, within which anything may mix."""


class TokenCall:
    """A module's arguments, of which the first floating-point tensor has the tokens.

    They are in all of its dimensions but the last. Other tensors that begin with the same dimensions, such as
    a residual or experts' indices, are split with it. The other arguments go to every tile as they are.
    """

    def __init__(self, call: CallArguments) -> None:
        self.call = call
        self._values = [*call[0], *call[1].values()]
        hidden = next(filter(_could_be_tokens, self._values), None)
        self.shape = torch.Size() if hidden is None else hidden.shape[:-1]
        """The shape of the tokens. It is empty if the call has none."""
        self.count = self.shape.numel() if self.shape else 0
        found = {id(each): each for each in (hidden, *self._values) if self.shape and self._has_rows(each)}
        self.tensors: list[Any] = list(found.values())
        """The tensors that have a row for each token: each once, with the hidden states first."""
        order = list(found)
        self._places = [
            (at, order.index(id(each))) for at, each in enumerate(self._values) if id(each) in found
        ]

    @property
    def has_indices(self) -> bool:
        """Whether each token comes with integers, as it does for experts."""
        return any(map(is_index_tensor, self.tensors))

    @property
    def leeway(self) -> Leeway:
        return Leeway(is_routed=self.has_indices)

    def shared_tensors(self) -> list[Tensor]:
        """Returns the tensors that every tile gets whole."""
        return [each for each in self._values if isinstance(each, Tensor) and not self._has_rows(each)]

    def has_length_argument(self) -> bool:
        """Whether an argument is the number of tokens, or of those in a sequence, which a tile would lack."""
        lengths = {self.count, self.shape[-1]} - {1}
        return any(type(each) is int and each in lengths for each in leaves_of(self._values))

    def has_only_tensors_and_settings(self) -> bool:
        return not has_objects(self._values)

    def kind(self) -> Hashable:
        """Returns a key that is equal for calls that differ only in their values and numbers of tokens."""
        rank = len(self.shape)
        described = (
            (each.dtype, each.device, self._has_rows(each), each.shape[rank * self._has_rows(each) :])
            if isinstance(each, Tensor)
            else each
            for each in self._values
        )
        return *described, *self.call[1], *(size > 1 for size in self.shape)

    def first_token(self) -> list[Tensor]:
        """Returns the first token's part of each tensor."""
        index = (slice(1),) * len(self.shape)
        return [each.detach()[index].requires_grad_(each.requires_grad) for each in self.tensors]

    def run(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """Makes the call with `tensors` in the places of its own."""
        if len(self._values) == len(self.call[0]) == 1:  # This shortcut serves most modules, for every tile.
            return function(tensors[0])
        values, positional = self._values.copy(), len(self.call[0])
        for at, number in self._places:
            values[at] = tensors[number]
        return function(*values[:positional], **dict(zip(self.call[1], values[positional:], strict=True)))

    def sample_across_rows(self, tile: int) -> tuple[int, ...]:
        """Returns the shape of a sample with a few tokens along every dimension."""
        length = 3 * ALIGNMENT // 2 if tile >= 3 * ALIGNMENT else 13
        return *(min(size, 2) for size in self.shape[:-1]), min(self.shape[-1], length)

    def long_sample(self, tokens: int) -> tuple[int, ...]:
        """Returns the shape of a sample of up to so many consecutive tokens."""
        sample: list[int] = []
        for size in reversed(self.shape):
            sample.insert(0, min(size, max(1, tokens // math.prod(sample))))
        return tuple(sample)

    def _has_rows(self, value: object) -> bool:
        return type(value) is Tensor and not value.is_nested and value.shape[: len(self.shape)] == self.shape


def has_a_row_for_each(output: object, tokens: Sequence[int]) -> bool:
    """Whether a module's output is one tensor that begins with the tokens' shape."""
    return type(output) is Tensor and output.is_floating_point() and output.shape[: len(tokens)] == tokens


def _could_be_tokens(value: object) -> bool:
    is_strided = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return is_strided and isinstance(value, Tensor) and value.dim() > 1 and value.is_floating_point()


def has_objects(arguments: Sequence[Any]) -> bool:
    """An object, such as a cache, could be changed by each tile, or hold something for every token."""
    return not all(isinstance(each, Tensor) or is_setting(each) for each in arguments)


def is_setting(value: object) -> bool:
    return all(map(is_setting, value)) if isinstance(value, tuple) else isinstance(value, tuple(ATOMS))
