"""The one snapshot of everything that a module's call depends on, so that the call can run a second time.

Recomputed layers and tiled modules both use it. It has the arguments (arguments.py), the modules and the
variables that their code names (state.py), the random generators, and the thread's settings.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch.interception import intercepted_by
from offload._torch.operators import Operator
from offload._torch.runtime import settle_attention_priorities
from offload._torch.tensors import is_plain, version_of
from offload.errors import OffloadError
from offload.model.arguments import Arguments, CallArguments
from offload.model.generators import PYTHON_GENERATORS, RandomState, torch_generators
from offload.model.operators import draws_on_cpu
from offload.model.saving import SavedTensors
from offload.model.side_effects import SideEffects
from offload.model.state import ModuleState
from offload.model.tensor_values import TensorValues
from offload.model.thread_state import ThreadState
from offload.model.variables import NamedVariables
from offload.model.writes import WriteWatch


@dataclass
class ObservedSideEffects:
    """What earlier calls of a module have shown, which tells the next call what to take a snapshot of."""

    state: ModuleState | None = None
    """The latest snapshot of the module, which the next call shares if nothing has changed."""
    variables: NamedVariables = field(default_factory=NamedVariables)
    draws_on_cpu: bool = False
    """Whether the module has been seen to draw from torch's generator for the CPU."""
    allows_dispatch_mode: bool = True
    """False if torch picks other operators for this module under a dispatch mode, as for `ctc_loss`."""
    written_weights: set[int] = field(default_factory=set)
    """The `id`s of small weights that it writes to, which are copied as small buffers are."""
    bumped_versions: set[int] = field(default_factory=set)
    """The `id`s of weights whose version it bumps with no write, as PEFT's adapters on experts do."""


class CallSnapshot:
    """Make this just before a call, and call `first_run_ended` just after it."""

    def __init__(
        self, module: nn.Module, call: CallArguments, observed: ObservedSideEffects, undoable: bool = False
    ) -> None:
        """With `undoable`, the first run can be taken back too. That takes a little longer."""
        self.arguments = Arguments(call)
        if observed.state is None or not observed.state.is_current():
            observed.state = ModuleState([module])
        self.state, self._observed, self._name = observed.state, observed, type(module).__name__
        self.gpus = [each.device for each in self.arguments.tensors + self.state.weights[:1] if each.is_cuda]
        if self.gpus:
            settle_attention_priorities(self.gpus[0])
        self.thread = ThreadState()
        self.effects = SideEffects(self.state, observed.variables) if undoable else None
        self._shared = self.effects.shared if self.effects else [observed.variables.snapshot(self.state)]
        self._states = [self.state]
        if self.arguments.modules:
            self._states.append(ModuleState(self.arguments.modules, inside_hooks=False))
        copied = [buffer for state in self._states for buffer in state.small_buffers]
        if observed.written_weights:
            copied += [each for each in self.state.large_tensors if id(each) in observed.written_weights]
        self.values = TensorValues(copied)
        self._random_state = RandomState(self._generators())
        self._cpu_state_if_drawn = RandomState(())
        """The CPU generator's state, if it moved during the first run, perhaps by another thread."""
        self._input_versions = _versions_of(self.arguments.tensors)
        self.writes = WriteWatch(self.state, self._shared[0], self.gpus[0] if self.gpus else None)
        self._inputs: SavedTensors | None = None
        self._changes_external_state = self._has_shared_tensors = False

    # The first run

    def changed_inputs(self) -> bool:
        """Whether the call has changed one of its inputs in place."""
        return _versions_of(self.arguments.tensors) != self._input_versions

    def changed_state(self) -> list[Tensor]:
        """Returns the weights and large buffers whose version the call has bumped, and that have no copy."""
        bumped, observed = self.writes.bumped(), self._observed
        return [
            each for each in bumped if id(each) not in observed.written_weights | observed.bumped_versions
        ]

    def unversioned_writes(self, waits_for_gpu: bool = False) -> list[Tensor]:
        """Returns the weights and large buffers that changed with no version bump. Ask once, at the end."""
        return self.writes.changed_values(self._observed.written_weights, waits_for_gpu)

    def may_advance_iterator(self) -> bool:
        """Whether the module's code can take items from an iterator, which nothing can put back."""
        names = self._observed.variables.names_beside_next
        return any(each.names_of_iterators() & names for each in (self.state, *self._shared))

    def first_run_ended(self) -> None:
        """Notes which generators and variables the run has changed, and saves any unsaved inputs."""
        if self.effects:
            self._random_state.extend(self.effects.random_state)
        self._random_state.forget_unused()
        if threading.active_count() > 1 and not self._observed.draws_on_cpu:
            self._cpu_state_if_drawn = self._random_state.split_off([torch.default_generator])
        self._changes_external_state = not all(each.contents.is_current() for each in self._shared)
        self._has_shared_tensors = any(each.small_buffers for each in self._shared)
        if self._changes_external_state:
            self._shared = []  # Or the graph would keep alive whatever the variables held before.
        self.effects = None
        if self._inputs is None:
            self.save_inputs()

    def undo(self, effects: SideEffects) -> None:
        """Takes the first run back, given the `effects` that this snapshot had for it."""
        effects.undo()
        self.values.restore()
        self._random_state.restore()
        self._cpu_state_if_drawn.restore()

    # The inputs

    def save_inputs(self) -> None:
        """Saves the call's tensors through the hooks in force, which may offload them."""
        tensors, self.arguments.tensors = self.arguments.tensors, []
        self._requires_grad = [tensor.requires_grad for tensor in tensors]
        self._inputs = SavedTensors(*tensors)

    def inputs(self, originals: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Returns the inputs cut off from the graph, so that a second run's hooks on them reach nothing.

        It reads them back, unless the caller still has the `originals`. It raises autograd's error if one has
        been changed in place.
        """
        assert self._inputs is not None
        tensors = self._inputs.get() if originals is None else originals
        with torch.enable_grad():
            return list(map(_cut_off, tensors, self._requires_grad))

    def release_inputs(self) -> None:
        self._inputs = None

    # A later run

    def external_state_changed_since_forward(self) -> bool:
        """Whether the program has changed a global or a closure that the module's code names."""
        return not all(each.contents.is_current() for each in self._shared)

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block, all is as it was at the call. Whatever the block does to it is undone."""
        self.writes.expect_none_on_gpu(functools.partial(_wrote_on_gpu, self._name))
        contexts = [state.rewound() for state in self._states]
        if self._changes_external_state or self._has_shared_tensors:
            contexts.insert(0, self._observed.variables.snapshot(self.state).preserved())
        if self.values:
            contexts.append(self.values.rewound())
        if self._random_state:
            contexts.append(self._random_state.rewound())
        if self._cpu_state_if_drawn:
            contexts.append(self._cpu_generator_rewound_if_drawn())
        if not self.thread.is_current():
            contexts.append(self.thread.entered())
        return contexts[0] if len(contexts) == 1 else _all_of(contexts)

    @contextlib.contextmanager
    def _cpu_generator_rewound_if_drawn(self) -> Iterator[None]:
        """The CPU's generator moved during the first run, and either the module or another thread moved it.

        A data loader's thread would repeat its samples if the generator were rewound under it. So it is
        rewound only once the module really draws, as one does whose dropout has just been switched on.
        """
        with contextlib.ExitStack() as undo:
            pending = [self._cpu_state_if_drawn]

            def rewind_at_first_draw(
                operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
            ) -> Any:
                if pending and draws_on_cpu(operator, args, kwargs):
                    self._observed.draws_on_cpu = True
                    undo.enter_context(pending.pop().rewound())
                return operator(*args, **kwargs)

            is_watchable = self._observed.allows_dispatch_mode
            with (
                intercepted_by(rewind_at_first_draw, True)
                if is_watchable
                else self._cpu_state_if_drawn.rewound()
            ):
                yield

    def _generators(self) -> list[Any]:
        # With no other thread, whatever moves Python's and NumPy's generators is this call.
        is_ours = self._observed.variables.may_draw or threading.active_count() == 1
        own = [generator for state in (*self._states, *self._shared) for generator in state.generators]
        global_generators = [*torch_generators(self.gpus), *(PYTHON_GENERATORS if is_ours else ())]
        return [*global_generators, *self.arguments.generators, *own]


def _wrote_on_gpu(name: str) -> OffloadError:
    return OffloadError(
        f"{name} has written to one of its weights through .data or a raw pointer, which it didn't do in its "
        "first call, and running it again for backward has repeated that write. Write to the parameter "
        "under torch.no_grad(), make it a buffer, or leave the layer out with layers=."
    )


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
    # Autocast would cache its cast of a leaf. Unlike `view_as`, this alias keeps the strides of dimensions of
    # size 1, by which a convolution tells that a batch of one is channels-last.
    return leaf[...] if is_plain(leaf) else leaf


def _versions_of(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(version_of, tensors))
