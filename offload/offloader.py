"""`to_ssd` and the context manager that it returns."""

import os
from typing import Self

from torch.autograd.graph import saved_tensors_hooks

from offload._torch import Hook, innermost_hooks, never_compiled
from offload.autograd.hooks import Hooks
from offload.autograd.recorder import StepRecorder
from offload.autograd.report import Report, Settings
from offload.config import MODEL_OPTIONS, Config, ModelConfig
from offload.engine.counters import Counters
from offload.engine.engine import Engine, engine_for
from offload.paths import Directories
from offload.stats import Stats


class Offloader:
    """Offloads what autograd saves inside its `with` block. Get one from `to_ssd`.

    It can be entered again, nested, and used from several threads. Copies start with fresh counters.
    """

    def __init__(self, config: Config, _settings: Settings | None = None) -> None:
        self._settings = _settings
        self._config = config
        self._counters = Counters()
        self._hooks: Hooks | None = None
        # A directory or backend that can't be used raises now, not in the middle of forward.
        if hooks := self._current_hooks():
            hooks.engine.warnings.emit()

    @never_compiled
    def __enter__(self) -> Self:
        if hooks := self._current_hooks():
            hooks.advisor.forward_begins()
            saved_tensors_hooks(*_hooks_to_install(hooks)).__enter__()
        return self

    @never_compiled
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if hooks := self._hooks:
            saved_tensors_hooks(hooks.pack, hooks.unpack).__exit__()
            if error_type is None:
                hooks.advisor.forward_ends()
                hooks.engine.report()
            else:
                hooks.engine.release_finished()

    @never_compiled
    def flush(self) -> None:
        """Waits until every saved storage that may leave memory has left it, whatever `keep` says."""
        if self._hooks:
            self._hooks.engine.flush()

    @property
    def stats(self) -> Stats:
        """A frozen snapshot of this object's counters."""
        if self._hooks is None:
            return self._counters.snapshot(backend="disabled")
        self._hooks.engine.release_finished()
        return self._counters.snapshot(self._hooks.engine.backend_name)

    @property
    def report(self) -> Report | None:
        """What the peak of the first steps was made of, and what would help. `None` before a backward."""
        return self._hooks.recorder.report if self._hooks else None

    def __repr__(self) -> str:
        return f"<Offloader to {', '.join(self._config.directories)}>"

    def __reduce__(self) -> tuple[type[Self], tuple[Config]]:
        return type(self), (self._config,)

    def _current_hooks(self) -> Hooks | None:
        if self._config.enabled and (self._hooks is None or self._hooks.engine.inherited):
            engine = self._open_engine()
            recorder = StepRecorder(engine, self._settings) if self._settings else None
            self._hooks = Hooks(engine, self._config.min_bytes, self._counters, recorder)
            self._counters.trace = self._hooks.engine.trace
        return self._hooks

    def _open_engine(self) -> Engine:
        return engine_for(self._config)


def _hooks_to_install(ours: Hooks) -> tuple[Hook, Hook]:
    """Only the innermost hooks see a saved tensor, so ours hide any that are in force."""
    outer = innermost_hooks()
    if outer is None or isinstance(getattr(outer[0], "__self__", None), Hooks):
        return ours.pack, ours.unpack
    name = getattr(outer[0], "__qualname__", type(outer[0]).__name__)
    if "_swap_with_cloned" in name:
        ours.engine.warnings.add(
            "allow_mutation",
            "Nothing is offloaded inside allow_mutation_on_saved_tensors, whose hooks must see every tensor.",
        )
        return outer
    ours.engine.warnings.add(
        "outer hooks",
        f"Offloading hides the saved-tensor hooks that were already in force ({name}): they won't see what "
        "is saved inside it. If those are a checkpoint's, put the offloading around the checkpoint instead.",
    )
    return ours.pack, ours.unpack


@never_compiled
def to_ssd(path: Directories = None, **options: object) -> Offloader:
    """Moves the activations saved inside a `with` block to disk, and back just ahead of backward.

        with offload.to_ssd("/mnt/nvme"):
            loss = model(batch)
        loss.backward()

    Calls with equal settings share files, threads and buffers, so a fresh call in every step is cheap.

    Args:
        path: A directory, or a sequence with one per drive, created if missing. `None` means `$OFFLOAD_DIR`,
            else a folder in the user's cache.
        **options: Such as `memory`, `keep` and `host`. docs/reference.md lists them.
    """
    offloader = Offloader(Config.parse(path, options))
    if hooks := offloader._hooks:
        for variable in (f"OFFLOAD_{name.upper()}" for name in MODEL_OPTIONS):
            if os.environ.get(variable):
                hooks.engine.warnings.add(
                    variable, f"${variable} needs the model, so to_ssd ignores it: use attach."
                )
        hooks.engine.warnings.emit()
    return offloader


def offloader_for_model(config: Config, for_model: ModelConfig) -> Offloader:
    """With a report of its own, whose advice knows the model's settings."""
    return Offloader(
        config, Settings(True, for_model.recompute, bool(for_model.tile), config.memory is not None)
    )
