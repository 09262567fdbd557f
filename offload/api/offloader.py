"""`to_ssd`, and the context manager that it returns.

Entering an `Offloader` installs the saved-tensor hooks of `autograd/hooks.py`. It tells its `Run` where each
forward pass begins and ends, and has counters of its own. `attach` enters one around each call of the model.
"""

import os
from collections.abc import Callable
from typing import Self

from torch.autograd.graph import saved_tensors_hooks

from offload._torch.autograd import Hook, innermost_hooks, pop_hooks
from offload._torch.dispatch import never_compiled
from offload.autograd.hooks import Hooks
from offload.engine.counters import Counters
from offload.options import (
    MODEL_OPTIONS,
    Config,
    File,
    ModelConfig,
    Size,
    Switch,
    explains_unknown_keywords,
    given_options,
)
from offload.paths import Directories
from offload.report.report import Report
from offload.run.run import Run
from offload.run.shared import shared_run
from offload.stats import Stats


class Offloader:
    """Offloads what autograd saves inside its `with` block. Get one from `to_ssd`.

    It can be entered again, nested, and used from several threads. Copies start with fresh counters.
    """

    def __init__(self, config: Config, run: Run | None) -> None:
        self._config = config
        self._run = run
        self._counters = Counters()
        if run:
            self._counters.trace = run.engine.trace
            run.give_warnings()

    @never_compiled
    def __enter__(self) -> Self:
        if run := self._run:
            run.forward_begins(self._counters)
            saved_tensors_hooks(*_hooks_to_install(run, self._counters)).__enter__()
        return self

    @never_compiled
    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if run := self._run:
            pop_hooks()
            if error is None:
                run.forward_ends()
            else:
                run.step_failed(error, "forward")

    @never_compiled
    def flush(self) -> None:
        """Waits until every saved storage that may leave memory has left it, whatever `keep` says.

        A storage that can't be written stays in memory, with a warning.
        """
        if self._run:
            self._run.flush()

    @property
    def stats(self) -> Stats:
        """A frozen snapshot of this object's counters."""
        if self._run is None:
            return self._counters.snapshot(backend="disabled")
        self._run.engine.release_finished()
        return self._counters.snapshot(self._run.engine.backend_name)

    @property
    def report(self) -> Report | None:
        """The report on the first steps' peak and what would lower it, or `None` before any backward."""
        return self._run.report if self._run else None

    def __repr__(self) -> str:
        return f"<Offloader to {', '.join(self._config.directories)}>"

    def __reduce__(self) -> tuple[Callable[[Config], "Offloader"], tuple[Config]]:
        return shared_offloader, (self._config,)


def _hooks_to_install(run: Run, counters: Counters) -> tuple[Hook, Hook]:
    """Returns the pack and unpack hooks for a `with` block, and warns if they hide someone else's.

    Autograd calls only the innermost pair of hooks. The hooks of `allow_mutation_on_saved_tensors` stay in
    charge, since results depend on them (https://github.com/pytorch/pytorch/pull/79056).
    """
    ours, outer = Hooks(run, counters), innermost_hooks()
    if outer is None or isinstance(getattr(outer[0], "__self__", None), Hooks):
        return ours.pack, ours.unpack
    name = getattr(outer[0], "__qualname__", type(outer[0]).__name__)
    if "_swap_with_cloned" in name:
        run.warnings.add(
            "allow_mutation",
            "Nothing is offloaded inside allow_mutation_on_saved_tensors, whose hooks must see every tensor.",
        )
        return outer
    run.warnings.add(
        "outer hooks",
        f"Offloading hides the saved-tensor hooks that were already in force ({name}): they won't see what "
        "is saved inside it. If those are a checkpoint's, put the offloading around the checkpoint instead.",
    )
    return ours.pack, ours.unpack


@never_compiled
@explains_unknown_keywords
def to_ssd(
    path: Directories = None,
    *,
    memory: Size = None,
    keep: Size = None,
    host: Size = None,
    disk: Size = None,
    min_bytes: Size = None,
    backend: str | None = None,
    checksum: Switch = None,
    max_write_rate: Size = None,
    trace: File = None,
    enabled: Switch = None,
) -> Offloader:
    """Moves the activations saved inside a `with` block to disk, and back just ahead of backward.

        with offload.to_ssd("/mnt/nvme"):
            loss = model(batch)
        loss.backward()

    Calls with equal settings share files, threads and buffers, so a fresh call in every step is cheap.
    A size is a number of bytes, or text such as "8GiB". An option left at `None` comes from
    `$OFFLOAD_<NAME>`, else from its default.

    Args:
        path: A directory, or a sequence with one per drive, created if missing. `None` means `$OFFLOAD_DIR`,
            else a folder in the user's cache.
        memory: Target for the step's peak: a size, a share such as "90%", or "auto". It sets `keep`.
        keep: Saved activations that may stay on each device: a size, or "auto". By default none.
        host: Pinned RAM for the newest activations that leave a GPU: a size, or "auto" to pin up to half of
            the free RAM as it is needed. By default none.
        disk: Cap on the process's scratch space. What doesn't fit stays in memory.
        min_bytes: Smaller storages stay in memory. By default 256 KiB.
        backend: What carries the bytes: "auto" (the default), "native", "kvikio" or "dali".
        checksum: Verify what comes back from the drive. By default, wherever it passes through the host.
        max_write_rate: Cap on the process's writes, such as "500MB/s".
        trace: File for a timeline that Perfetto opens.
        enabled: `False` turns offloading off.

    Returns:
        The context manager, which also has `stats`, `report` and `flush()`.

    Raises:
        ConfigError: An option is wrong, or a directory can't be used.
        OffloadError: The backend can't run here. Backward raises it too, if a read fails.
    """
    offloader = shared_offloader(Config.parse(path, given_options(locals())))
    for variable in (f"OFFLOAD_{name.upper()}" for name in MODEL_OPTIONS):
        if offloader._run and os.environ.get(variable):
            offloader._run.warn(variable, f"${variable} needs the model, so to_ssd ignores it: use attach.")
    return offloader


def shared_offloader(config: Config) -> Offloader:
    """Returns an offloader in the run that all `to_ssd` blocks with these settings share.

    Pickles refer to this function by name.
    """
    return Offloader(config, shared_run(config) if config.enabled else None)


def open_offloader(config: Config, for_model: ModelConfig | None = None) -> Offloader:
    """Returns an offloader in a new run, which has its own steps, report and warnings."""
    return Offloader(config, Run(config, for_model) if config.enabled else None)
