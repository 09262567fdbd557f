"""Takes a layer's call apart into tensors and the rest, and calls the layer with a tile's tensors instead."""

import contextvars
import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from offload._torch.trees import tree_flatten, tree_unflatten
from offload.model.contents import leaves_of
from offload.model.hugging_face import is_cache
from offload.model.wrapping import Forward
from offload.tiling.obstacles import KEEPS_SOMETHING, CannotTile
from offload.tiling.tokens import is_setting

PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""These keywords of transformers describe packed sequences."""

UNCUT = (*PACKING, "num_items_in_batch")
"""These are about the whole batch, and can't be cut as the tokens are. The last is only for the loss."""


class Withheld:
    """Replaces an argument that only the attention seam may read. Any other use fails the proof."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Torch asks every argument whether it overrides its functions.
            raise AttributeError(name)
        raise CannotTile("it reads the bounds of packed sequences, or positions, outside of its attention")


class LayerOutput(NamedTuple):
    """All that one run of a layer gives out."""

    leaves: list[Any]
    """What it has returned, and then what it has appended to lists in context variables."""
    structure: Any
    appended: tuple[int, ...]
    """How many items each of those lists got. Transformers' hooks collect a router's logits in this way."""

    def handed_over(self) -> Any:
        """Appends to the caller's own lists, and returns what the layer returns."""
        leaves = self.leaves.copy()
        for collected, count in reversed(list(zip(lists_in_context(), self.appended, strict=True))):
            collected += leaves[len(leaves) - count :]
            del leaves[len(leaves) - count :]
        return tree_unflatten(leaves, self.structure)


class LayerArguments:
    """The structure of a call's arguments. It holds neither their tensors nor their cache."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._uncut = {name: kwargs[name] for name in UNCUT if kwargs.get(name) is not None}
        others = {name: value for name, value in kwargs.items() if name not in self._uncut}
        leaves, self._structure = tree_flatten((args, others))
        if not all(is_setting(each) or is_cache(each) or _is_strided(each) for each in leaves):
            raise CannotTile("it takes other arguments than tensors, numbers and a key-value cache")
        self.settings = tuple(filter(is_setting, leaves))
        numbers = {id(each): number for number, each in enumerate(self.tensors_in(args, others))}
        self._leaves = [
            _CACHE if is_cache(each) else _TensorNumber(numbers[id(each)]) if id(each) in numbers else each
            for each in leaves
        ]
        self.padding_mask = numbers.get(id(kwargs.get("attention_mask")))
        """The number of the tensor that transformers' layers take as their mask."""

    @staticmethod
    def tensors_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Returns each tensor once, in the order in which `call` takes them."""
        leaves = tree_flatten((args, {name: each for name, each in kwargs.items() if name not in UNCUT}))[0]
        return list({id(each): each for each in leaves if isinstance(each, Tensor)}.values())

    def kind(self) -> Hashable:
        """Returns a key that is equal for calls that differ only in their tensors."""
        return repr(self._structure), tuple(self._leaves), tuple(self._uncut)

    def for_first_tokens(self, count: int) -> "LayerArguments":
        """Returns these arguments for the first tokens of one packed row."""
        shorter = copy.copy(self)
        shorter._uncut = {
            name: torch.tensor(sorted({min(end, count) for end in value.tolist()})).to(value)
            if name.startswith("cu_")
            else min(int(value), count)
            for name, value in self._uncut.items()
        }
        return shorter

    def call(
        self,
        forward: Forward,
        tensors: Sequence[Tensor],
        cache: object,
        withheld: Collection[str] = (),
        more_keywords: Mapping[str, Any] | None = None,
    ) -> LayerOutput:
        """Runs the layer with these tensors. Call it in a copy of the context, whose lists it appends to."""
        leaves = [
            cache if each is _CACHE else tensors[each.number] if type(each) is _TensorNumber else each
            for each in self._leaves
        ]
        args, kwargs = tree_unflatten(leaves, self._structure)
        keywords = {
            name: Withheld(value) if name in withheld and value is not None else value
            for name, value in (kwargs | self._uncut | dict(more_keywords or {})).items()
        }
        lists, before = lists_in_context(), _context_contents()
        lengths = list(map(len, lists))
        returned, structure = tree_flatten(forward(*args, **keywords))

        appended = [collected[length:] for collected, length in zip(lists, lengths, strict=True)]
        for collected, length in zip(lists, lengths, strict=True):
            del collected[length:]
        if _context_contents() != before:
            raise CannotTile(KEEPS_SOMETHING)
        # The tile has its own copies of lists and dicts, so the caller would never see the change.
        if list(map(id, tree_flatten((args, kwargs))[0])) != list(map(id, leaves)):
            raise CannotTile("it writes to one of its arguments")
        leaves = [*returned, *(item for items in appended for item in items)]
        return LayerOutput(leaves, structure, tuple(map(len, appended)))


class _TensorNumber(NamedTuple):
    number: int


_CACHE = object()


def lists_in_context() -> list[list[Any]]:
    """Returns the lists that context variables hold, by themselves or in a dict."""
    values = [value for _, value in sorted(contextvars.copy_context().items(), key=lambda each: id(each[0]))]
    items = (item for value in values for item in (value.values() if type(value) is dict else [value]))
    return [item for item in items if type(item) is list]


def _context_contents() -> dict[Any, list[int]]:
    return {
        variable: list(map(id, leaves_of(value))) for variable, value in contextvars.copy_context().items()
    }


def _is_strided(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested
