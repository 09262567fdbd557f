"""Tells whether a call has changed any Python state, and takes those changes back.

A probe for tiles and a failed rehearsal both need that: each has run a module's code in a way that must not
count.
"""

import contextlib
from collections.abc import Callable, Sequence

from offload._torch.tensors import version_of
from offload.model.contents import Variable
from offload.model.generators import RandomState
from offload.model.state import ExternalState, ModuleState
from offload.model.tensor_values import TensorValues
from offload.model.variables import NamedVariables


class SideEffects:
    """Make this just before the call."""

    def __init__(self, state: ModuleState, variables: NamedVariables) -> None:
        self.shared: list[ExternalState] = []
        """Tracing adds a snapshot for each function that names more variables, before that function runs."""
        self.random_state = RandomState(())
        """The state of the generators in `shared`."""
        self._state, self._variables = state, variables
        self._inside = state.present_contents()
        self._buffers, self._versions = state.buffers.copy(), list(map(version_of, state.buffers))
        self._shared_values = TensorValues(())
        self.watch(variables.snapshot(state))

    def watch(self, shared: ExternalState) -> None:
        """Adds more state, as it is now."""
        self.shared.append(shared)
        self.random_state.add(shared.generators)
        for tensor in shared.small_buffers:
            self._shared_values.add(tensor)
        self._buffers += shared.buffers
        self._versions += map(version_of, shared.buffers)

    def tracing(self, on_draw: Callable[[], None] | None = None) -> contextlib.AbstractContextManager[None]:
        """Watches the variables of each function that the block calls.

        `on_draw` is called before a function runs that names a Python random generator, and may raise.
        """

        def on_traced(variables: Sequence[Variable], names_generator: bool) -> None:
            if variables:
                self.watch(ExternalState(variables))
            if names_generator and on_draw:
                on_draw()

        return self._variables.tracing(self._state, on_traced)

    def any(self) -> bool:
        return not (
            self._inside.is_current()
            and self._versions == list(map(version_of, self._buffers))
            and all(shared.contents.is_current() for shared in self.shared)
        )

    def undo(self, outside: bool = True) -> None:
        """Restores all but the values of the module's own tensors. Without `outside`, only the module."""
        for contents in (self._inside, *(each.contents for each in reversed(self.shared) if outside)):
            if not contents.is_current():
                contents.restore()
        if outside:
            self._shared_values.restore()
            self.random_state.restore()
