"""Traces a real step, with checkpointing and without, and paces the traces by the clock."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from offload.config import Config
from offload.engine.devices import open_device
from offload.engine.engine import Engine
from offload.offloader import Offloader
from offload.planning.hardware import usable
from offload.planning.layers import checkpointing, find_layers, noting_calls
from offload.planning.live import LiveStep
from offload.planning.models import first_line
from offload.planning.recorder import Step
from offload.planning.replay import replay_plain
from offload.planning.trace import Trace
from offload.sizes import format_size


class _TrialOffloader(Offloader):
    """An engine gives each warning once. With one of its own, trials leave those to the user's run."""

    def _open_engine(self) -> Engine:
        return Engine(self._config)


class Study:
    def __init__(self, step: Step, config: Config, memory: int | None = None) -> None:
        ssd = _TrialOffloader(replace(config, keep=0, host=0, trace=None, enabled=True))
        self._live = LiveStep(step, ssd, config.min_bytes)
        with noting_calls() as called:
            trace = self._live.trace()
        self.device = trace.device
        self._free = open_device(self.device).memory().free
        self.memory = memory or self._free + trace.weight_bytes
        self.notes = [_describe_weights(trace)]
        self.toll = 0.0
        self.checkpoint_code: str | None = None

        self.plain: Trace | None = self._calibrated(trace)
        self.checkpointed: Trace | None = None
        if trace.recomputes:
            self.plain, self.checkpointed = None, self.plain
            self.notes.append("The step checkpoints already. Slowdowns are against it as it is.")
        elif layers := find_layers(called):
            self._try_checkpointing(layers)
        else:
            self.notes.append("The step has no list of repeated layers to try checkpointing on.")

    def _calibrated(self, trace: Trace) -> Trace:
        """Also finds what moving a byte costs the computation."""
        plain = self._live.time(self.device, offloaded=False) if self._can_run_plainly(trace) else None
        offloaded = self._live.time(self.device, offloaded=True)
        if plain is None:
            self.notes.append(
                "The step is too large to run plainly, so it was timed with offloading, less the waits for "
                "the drive. Slowdowns leave out what moving bytes costs the processor."
            )
        else:
            self.notes.append("The step was timed here. A step is one forward and one backward pass.")
            if offloaded.bytes_moved:
                self.toll = max(0.0, offloaded.seconds - plain.seconds) / offloaded.bytes_moved
        timing = plain or offloaded
        return trace.paced(timing.forward, timing.backward)

    def _try_checkpointing(self, layers: Sequence[torch.nn.Module]) -> None:
        kinds = " and ".join(dict.fromkeys(type(layer).__name__ for layer in layers))
        try:
            with checkpointing(layers):
                trace = self._live.trace()
                timing = self._live.time(self.device, offloaded=not self._can_run_plainly(trace))
        except Exception as error:  # A layer with side effects, such as a cache, can fail in any way.
            self.notes.append(f"Checkpointing each {kinds} was tried, and failed: {first_line(error)}")
            return
        self.checkpointed = trace.paced(timing.forward, timing.backward)
        self.checkpoint_code = (
            f"x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)  # {kinds}"
        )
        self.notes.append(f"Checkpointing is of each {kinds}, {len(layers)} in all.")

    def _can_run_plainly(self, trace: Trace) -> bool:
        peak = replay_plain(trace).peak_bytes
        growth = peak - trace.weight_bytes - trace.optimizer_bytes
        return peak <= usable(self.memory) and growth <= usable(self._free)


def _describe_weights(trace: Trace) -> str:
    return (
        f"Peaks count tensors only. They include weights and inputs ({format_size(trace.weight_bytes)}), "
        f"gradients ({format_size(trace.trained_bytes)}, freed after each step) and AdamW's state "
        f"({format_size(trace.optimizer_bytes)})."
    )
