"""Runs one call of a layer under torch's non-reentrant checkpoint, at a given level of recomputation."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from offload._torch import Operator, call_attribute, innermost_hooks, intercepted_by, keeps_graph, version_of
from offload.autograd.saved import KeptTensor
from offload.errors import OffloadError
from offload.model.arguments import Arguments, Call
from offload.model.hugging_face import own_checkpointing_off
from offload.model.saving import SavedTensors
from offload.model.side_effects import ModuleState, RandomState
from offload.model.wrapping import Forward
from offload.options import Level
from offload.recompute.inspection import Inspection
from offload.recompute.stored_results import StoredResults, stays_in_memory

OnTensor = Callable[[int, bool], None]
"""Is told the size of each tensor that the layer saves (True) or that its backward uses (False)."""


class _Saved:
    """What autograd holds for one tensor of the layer."""

    __slots__ = ("__weakref__", "fallback", "nbytes", "placeholder")

    def __init__(self, placeholder: object, nbytes: int) -> None:
        self.placeholder = placeholder
        self.nbytes = nbytes
        self.fallback: Callable[[], Tensor] | None = None
        """Gives the tensor without recomputing it."""


class RecomputedCall:
    """The graph keeps this object alive, through the checkpoint's hooks, until the layer's backward ends."""

    def __init__(self, layer: nn.Module, forward: Forward, level: Level, on_tensor: OnTensor | None) -> None:
        self.obstacle: str | None = None
        """Set by an inspected run that found the layer unsafe. Its tensors were then saved as usual."""
        self._layer = layer
        self._forward = forward
        self._level = level
        self._on_tensor = on_tensor
        self._outer_hooks = innermost_hooks() or stays_in_memory()
        # Compiled code reuses its buffers as it likes.
        is_compiled = call_attribute(layer) != "forward" or hasattr(layer, "_orig_mod")
        self.results = StoredResults(level, self._outer_hooks, copy_all=is_compiled)
        self._first_call: Call | None = None
        self._inputs: SavedTensors | None = None
        self.inspection: Inspection | None = None

    def run(self, call: Call, inspect: bool) -> Any:
        self._arguments, tensors = Arguments.split(call)
        self._random_state = RandomState({tensor.device for tensor in tensors}, python_too=True)
        self._module_state = ModuleState(self._layer)
        self._first_call = call
        if inspect:
            self.inspection = Inspection(self._layer, tensors, Arguments.others_in(call))
        versions = _versions_of(tensors)

        # The checkpoint gets no arguments: we restore the generators, and save the inputs, ourselves.
        output = checkpoint(self._run_layer, use_reentrant=False, preserve_rng_state=False)

        self._module_state.forward_ended()
        if self.obstacle is None:
            if _versions_of(tensors) != versions:
                raise OffloadError(
                    f"{type(self._layer).__name__} has changed its input in place, which it didn't at first, "
                    "so it can't be recomputed. Leave it out with layers=."
                )
            # Last, because the second run wants them first, and the engine prefetches from newest to oldest.
            self._inputs = SavedTensors(*tensors)
        return output

    def _run_layer(self) -> Any:
        call, self._first_call = self._first_call, None
        return self._run_again() if call is None else self._run_first(call)

    def _run_first(self, call: Call) -> Any:
        hooks = innermost_hooks()
        assert hooks is not None
        drop, recompute = hooks
        # While it isn't known whether the layer can be repeated, its saved tensors are held as well.
        held: list[tuple[weakref.ref[_Saved], KeptTensor]] = []

        def pack(tensor: Tensor) -> _Saved:
            elements = tensor.numel()
            saved = _Saved(drop(tensor), elements * tensor.element_size() if isinstance(elements, int) else 0)
            if self.inspection:
                self.inspection.tensor_saved(tensor)
                held.append((weakref.ref(saved), KeptTensor(tensor, order=-1)))
            self.results.tensor_saved()
            if self._on_tensor and not isinstance(tensor, nn.Parameter):
                self._on_tensor(saved.nbytes, True)
            return saved

        def unpack(saved: _Saved) -> Tensor:
            tensor: Tensor = saved.fallback() if saved.fallback else recompute(saved.placeholder)
            if self._on_tensor:
                self._on_tensor(saved.nbytes, False)
            return tensor

        watched = self.inspection is not None or self._level is not Level.ALL
        mode = intercepted_by(self._record, plain_only=True) if watched else contextlib.nullcontext()
        try:
            with saved_tensors_hooks(pack, unpack), mode:
                output = self._forward(*call[0], **call[1])
            self.results.first_run_ended()
            if self.inspection:
                self.obstacle = self.inspection.obstacle()
                self.inspection.first_run_ended()
                if self.obstacle:
                    self._save_after_all(held)
        finally:
            held.clear()
        return output

    def _record(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.inspection:
            result, stopwatch = self.inspection.run(operator, args, kwargs)
        else:
            result, stopwatch = operator(*args, **kwargs), None
        self.results.record(operator, result, stopwatch)
        return result

    def _save_after_all(self, held: Sequence[tuple[weakref.ref[_Saved], KeptTensor]]) -> None:
        with saved_tensors_hooks(*self._outer_hooks):
            for reference, kept in held:
                if saved := reference():
                    try:
                        tensors = SavedTensors(kept.get())
                    except RuntimeError:  # It was changed in place, which is for backward to report.
                        saved.fallback = kept.get
                    else:
                        saved.fallback = functools.partial(_only_one_of, tensors)

    def _run_again(self) -> None:
        if self._inputs is None:
            raise OffloadError(
                f"{type(self._layer).__name__} can't be recomputed, because it runs a backward pass inside "
                "its forward, or its graph has been freed. Leave it out with layers=."
            )
        args, kwargs = self._arguments.join(self._inputs.get())
        if not keeps_graph():
            self._inputs = None
        loaded = self.results.load()
        replay = functools.partial(self.results.replay, loaded)
        mode = intercepted_by(replay, plain_only=True) if loaded else contextlib.nullcontext()
        with (
            self._random_state.rewound(),
            self._module_state.rewound(),
            own_checkpointing_off([self._layer]),
            mode,
        ):
            self._forward(*args, **kwargs)


def _only_one_of(tensors: SavedTensors) -> Tensor:
    return tensors.get()[0]


def _versions_of(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if torch.is_inference(tensor) else version_of(tensor) for tensor in tensors]
