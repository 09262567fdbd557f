"""What is known of one module from its probes, and for how long that holds."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from offload.model.call_snapshot import ObservedSideEffects
from offload.model.state import ModuleState
from offload.tiling.obstacles import CannotTile
from offload.tiling.settings import settings_in, shared_settings
from offload.tiling.switches import Switches, switch_values

_Result = TypeVar("_Result")

# A setting that follows a schedule asks for a new probe in every step, so old results are dropped.
_REMEMBERED_RESULTS = 64


class ModuleProfile:
    """Remembers the results of a module's probes, for each combination of its settings."""

    def __init__(self, find_obstacle: Callable[[nn.Module], str | None]) -> None:
        """`find_obstacle` tells what rules the module out without a probe."""
        self.side_effects = ObservedSideEffects()
        self.uses_outer_graph = False
        """Whether a call has used a tensor that was computed outside the module. See `TileGraphs`."""
        self.was_undone = False
        """Whether a call has ever had to give up tiles after it had begun them."""
        self._find_obstacle = find_obstacle
        self._state: ModuleState | None = None
        self._settings: Hashable = None
        self._obstacle: str | None = None
        self._results: dict[Hashable, tuple[Any, Switches]] = {}

    def current_state(self, module: nn.Module) -> ModuleState:
        """Returns a snapshot of the module, or raises CannotTile. The last snapshot usually still serves."""
        if self._state is None or not self._state.is_current():
            state = self.side_effects.state = ModuleState([module])
            self._settings = settings_in(state)
            self._obstacle = "its weights aren't made yet" if state.is_lazy else self._find_obstacle(module)
            self._state = state
        if self._obstacle:
            raise CannotTile(self._obstacle)
        return self._state

    def forget_state(self) -> None:
        """Drops the snapshots, which keep the module alive."""
        self._state = self.side_effects.state = None

    def situation(self, state: ModuleState, device: torch.device, arguments: Sequence[Tensor]) -> Hashable:
        """Returns all that a proof rests on besides the call's shapes. `arguments` may hold flags."""
        kind = device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        flags = [each for each in arguments if each.dtype is torch.bool]
        return self._settings, autocast, switch_values([*state.small_buffers, *flags])

    def remembered(self, key: Hashable, probe: Callable[[Switches], _Result]) -> _Result:
        """Returns what `probe` returned for this key, or raises its CannotTile. It runs only if need be."""
        result, switches = self._results.get((key, self._shared_settings()), (None, None))
        if switches is None or not switches.are_unchanged():
            switches = Switches()
            try:
                result = probe(switches)
            except CannotTile as obstacle:
                result = str(obstacle)
            if len(self._results) >= _REMEMBERED_RESULTS:
                self._results.clear()
            # The probe may have found more variables.
            self._results[key, self._shared_settings()] = result, switches
        if isinstance(result, str):
            raise CannotTile(result)
        return cast(_Result, result)

    def _shared_settings(self) -> Hashable:
        assert self._state is not None
        shared = self.side_effects.variables.snapshot(self._state)
        return shared_settings(shared), switch_values(shared.small_buffers)
