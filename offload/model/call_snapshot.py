"""All that a module's call depends on and that can be put back, so that it can run a second time."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch.tensors import is_plain, version_of
from offload.model.arguments import Arguments, Call
from offload.model.generators import PYTHON_GENERATORS, RandomState, torch_generators
from offload.model.saving import SavedTensors
from offload.model.state import ModuleState, TensorValues
from offload.model.thread_state import ThreadState


@dataclass
class ObservedSideEffects:
    """What a close look at one call of a module has shown, for the calls after it."""

    state: ModuleState | None = None
    """The latest picture, which the next call shares if nothing has changed."""
    uses_python_generators: bool = True
    state_with_no_draws: ModuleState | None = None
    """In this state, it takes nothing from torch's generator for the CPU."""
    written_weights: set[int] = field(default_factory=set)
    """The `id`s of small weights that it writes to, which are copied as small buffers are."""
    bumped_versions: set[int] = field(default_factory=set)
    """The `id`s of weights whose version it bumps with no write, as PEFT's adapters on experts do."""


class CallSnapshot:
    """Make it just before a call, and call `first_run_ended` just after."""

    def __init__(self, module: nn.Module, call: Call, side_effects: ObservedSideEffects) -> None:
        self.arguments = Arguments(call)
        if side_effects.state is None or not side_effects.state.is_current():
            side_effects.state = ModuleState([module])
        self.state = side_effects.state
        self.thread = ThreadState()
        self._side_effects = side_effects
        self._states, copied = [self.state], self.state.small_buffers.copy()
        self._own_generators = self.arguments.generators + self.state.generators
        if self.arguments.modules:
            passed = ModuleState(self.arguments.modules, inside_hooks=False)
            self._states.append(passed)
            copied += passed.small_buffers
            self._own_generators += passed.generators
        if side_effects.written_weights:
            copied += [each for each in self.state.large_tensors if id(each) in side_effects.written_weights]
        self.values = TensorValues(copied)
        self.gpus = [each.device for each in self.arguments.tensors + self.state.weights[:1] if each.is_cuda]
        self._random_state = RandomState(self._generators())
        self._input_versions = _versions_of(self.arguments.tensors)
        self._state_versions = _versions_of(self.state.large_tensors)
        self._inputs: SavedTensors | None = None

    def changed_inputs(self) -> bool:
        """Whether the call has changed one in place."""
        return _versions_of(self.arguments.tensors) != self._input_versions

    def changed_state(self) -> list[Tensor]:
        """The weights and large buffers whose version the call has bumped, and that have no copy."""
        tensors, side_effects = self.state.large_tensors, self._side_effects
        if (versions := _versions_of(tensors)) == self._state_versions:
            return []
        changed = (
            each
            for each, now, then in zip(tensors, versions, self._state_versions, strict=True)
            if now != then
        )
        return [
            each
            for each in changed
            if id(each) not in side_effects.written_weights | side_effects.bumped_versions
        ]

    def first_run_ended(self) -> None:
        """Also saves the inputs, unless that has been done."""
        self._random_state.forget_unused(self._left_to_others() if threading.active_count() > 1 else ())
        if self._inputs is None:
            self.save_inputs()

    def save_inputs(self) -> None:
        """Saves the call's tensors through the hooks in force."""
        tensors, self.arguments.tensors = self.arguments.tensors, []
        self._requires_grad = [tensor.requires_grad for tensor in tensors]
        self._inputs = SavedTensors(*tensors)

    def inputs(self) -> list[Tensor]:
        """Cut off from the graph, so that hooks which a second run puts on them reach nothing.

        Raises autograd's error if one has been changed in place.
        """
        assert self._inputs is not None
        with torch.enable_grad():
            return list(map(_cut_off, self._inputs.get(), self._requires_grad))

    def release_inputs(self) -> None:
        self._inputs = None

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the modules, the generators and the thread are as at the call. It leaves no trace."""
        contexts = [state.rewound() for state in self._states]
        if self.values:
            contexts.append(self.values.rewound())
        if self._random_state:
            contexts.append(self._random_state.rewound())
        if not self.thread.is_current():
            contexts.append(self.thread.entered())
        return contexts[0] if len(contexts) == 1 else _all_of(contexts)

    def _left_to_others(self) -> list[Any]:
        """The shared generators that this call is known not to draw from."""
        unused = [torch.default_generator] if self._side_effects.state_with_no_draws is self.state else []
        if not self._side_effects.uses_python_generators:
            unused += [each for each in PYTHON_GENERATORS if each not in self._own_generators]
        return unused

    def _generators(self) -> list[Any]:
        # With no other thread, whatever moves them is this call, and their states tell.
        is_alone = threading.active_count() == 1
        python = PYTHON_GENERATORS if self._side_effects.uses_python_generators or is_alone else ()
        return [*torch_generators(self.gpus), *python, *self._own_generators]


@contextlib.contextmanager
def _all_of(contexts: Sequence[contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for context in contexts:
            undo.enter_context(context)
        yield


def _cut_off(tensor: Tensor, requires_grad: bool) -> Tensor:
    if not requires_grad or isinstance(tensor, nn.Parameter):
        return tensor
    leaf = tensor.detach().requires_grad_()
    return leaf.view_as(leaf) if is_plain(leaf) else leaf  # Autocast would cache its cast of a leaf.


def _versions_of(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(version_of, tensors))
