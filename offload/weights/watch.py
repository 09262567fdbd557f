"""Watches a layer's forward for writes to its streamed weights, and for views of them that it keeps."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from offload._torch.operators import Operator, is_mutating, is_view, name_of, written_arguments
from offload._torch.tensors import has_one_owner, is_plain
from offload._torch.trees import tree_flatten
from offload.autograd.geometry import Geometry
from offload.autograd.saved import version_alias
from offload.autograd.streamed import source_of
from offload.weights.evicted import Location, evicted_twin, swap_out
from offload.weights.stored import StreamedStorage


class Watch:
    """It sees every operator, so also writes through `.data`, which bump no version."""

    def __init__(self) -> None:
        self.written: set[StreamedStorage] = set()
        self.rebound: set[StreamedStorage] = set()
        """Their version has moved with no write, as PEFT's adapters on experts make it."""
        self._views: list[weakref.ref[Tensor]] = []

    def run(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_mutating(operator):
            targets = map(_stored_under, tree_flatten(written_arguments(operator, args, kwargs))[0])
            (self.rebound if name_of(operator) == "aten::set_" else self.written).update(
                filter(None, targets)
            )
        result = operator(*args, **kwargs)
        if hasattr(operator, "is_view") and is_view(operator) and _stored_under(args[0]):
            self._views += map(weakref.ref, [result] if isinstance(result, Tensor) else result)
        return result

    def evict_views(self) -> None:
        """One that is left on `ctx`, as bitsandbytes does it, would hold the weight until backward."""
        while self._views:
            view = self._views.pop()()
            if view is None or view.requires_grad or view.is_conj() or not has_one_owner(view):
                continue
            if (stored := _stored_under(view)) and stored not in self.written:
                swap_out(view, evicted_twin(view), Location(stored, Geometry.of(view), version_alias(view)))


def _stored_under(value: object) -> StreamedStorage | None:
    source = source_of(value.untyped_storage()) if isinstance(value, Tensor) and is_plain(value) else None
    return source if isinstance(source, StreamedStorage) else None
