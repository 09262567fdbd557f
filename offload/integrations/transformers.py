"""A callback and a flag for Hugging Face's `Trainer`, and for trainers built on it, such as TRL's."""

import contextlib
import os
import sys
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainingArguments

from offload.errors import ConfigError, OffloadWarning
from offload.integrations._trainer_callback import OffloadCallback, refuse_conflicts
from offload.options import ALL_OPTIONS, parse_with_model
from offload.paths import resolve_directories
from offload.report.report import Report
from offload.stats import Stats

__all__ = [
    "OffloadArgumentsMixin",
    "OffloadCallback",
    "OffloadTrainer",
    "OffloadTrainerMixin",
    "OffloadTrainingArguments",
]

# A real base would bring its own field defaults along, which would override those of TRL's configs.
if TYPE_CHECKING:
    _Arguments = TrainingArguments
    _Trainer = Trainer
else:
    _Arguments = _Trainer = object


def _flag(option: str, **for_argparse: object) -> Any:
    text = (
        "Print a report after the first steps."
        if option == "report"
        else ALL_OPTIONS[option].help.replace("%", "%%")
    )
    return field(default=None, kw_only=True, metadata={"help": text, **for_argparse})


@dataclass
class OffloadArgumentsMixin(_Arguments):
    """Adds `offload_dir`, and an `offload_` field for each option of `attach`. `None` means not given.

    List it before `TrainingArguments` or its subclass, and make the new class a dataclass.
    """

    # `HfArgumentParser` reads a flag as the second type of its union, so the order matters. It fails on
    # `bool | str`, so an option that takes True or "auto" is declared with `int`, which includes `bool`.
    offload_dir: list[str] | str | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "Where saved activations go: one directory for each drive.", "nargs": "+"},
    )
    offload_auto: bool | None = _flag("auto", nargs="?", const=True)
    offload_min_bytes: int | str | None = _flag("min_bytes")
    offload_keep: int | str | None = _flag("keep")
    offload_host: int | str | None = _flag("host")
    offload_disk: int | str | None = _flag("disk")
    offload_backend: str | None = _flag("backend")
    offload_checksum: bool | None = _flag("checksum", nargs="?", const=True)
    offload_max_write_rate: int | str | None = _flag("max_write_rate")
    offload_trace: str | None = _flag("trace")
    offload_enabled: bool | None = _flag("enabled", nargs="?", const=True)
    offload_memory: int | str | None = _flag("memory")
    offload_recompute: str | None = _flag("recompute")
    offload_tile: int | str | None = _flag("tile", nargs="?", const="true")
    offload_tile_layers: int | str | None = _flag("tile_layers", nargs="?", const="true")
    offload_layers: list[str] | str | None = _flag("layers")  # noqa: RUF009
    offload_stream_weights: int | str | None = _flag("stream_weights", nargs="?", const="true")
    offload_report: bool | None = _flag("report", nargs="?", const=True)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        # Reporters write the arguments as JSON.
        self.offload_dir, self.offload_trace = _as_text(self.offload_dir), _as_text(self.offload_trace)
        # The trainer checks these again, but only after the model and the data have been loaded.
        options = _parse_options(self)
        if _is_requested(self):
            parse_with_model(self.offload_dir, _given_options(self))
            refuse_conflicts(self)
        elif options.keys() - {"auto"} and "enabled" not in options:
            names = ", ".join(f"offload_{name}" for name in options)
            warnings.warn(f"Without offload_dir, {names} has no effect.", OffloadWarning, stacklevel=3)

    def get_process_log_level(self) -> int:
        # Every trainer calls this as it is built, which is our one chance to see which trainer it is.
        trainer = sys._getframe(1).f_locals.get("self")
        if (
            isinstance(trainer, Trainer)
            and not isinstance(trainer, OffloadTrainerMixin)
            and _is_requested(self)
        ):
            warnings.warn(
                f"offload_dir has no effect with {type(trainer).__name__}. Use OffloadTrainer, list "
                "OffloadTrainerMixin first among your trainer's bases, or pass OffloadCallback(path).",
                OffloadWarning,
                stacklevel=3,
            )
        return super().get_process_log_level()  # type: ignore[no-untyped-call, no-any-return]


class _MixinCallback(OffloadCallback):
    """Leaves attaching and logging to the mixin, which covers the trainer's loss and reaches reporters."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        pass


class OffloadTrainerMixin(_Trainer):
    """Offloads as the `offload_` arguments say, and logs `offload/` metrics. List it before the trainer."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(OffloadTrainerMixin)]:
            raise TypeError(f"{cls.__name__} must list OffloadTrainerMixin before the trainer in its bases")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._offload: OffloadCallback | None = None
        self._offload_unlogged_steps: set[int] = set()
        if isinstance(self.args, OffloadArgumentsMixin) and _is_requested(self.args):
            options = _given_options(self.args)
            callback = _MixinCallback(self.args.offload_dir, report=self.args.offload_report, **options)
            self._offload_session = callback._open(self.args)
            if self._offload_session.enabled:
                self._offload = callback
                self._offload_session.attach(self._offload_model, wrap_forward=False)
                self.add_callback(callback)

    @property
    def offload_stats(self) -> Stats | None:
        """This process's counters since the trainer was made, or `None` if it doesn't offload."""
        return self._offload.stats if self._offload else None

    @property
    def offload_report(self) -> Report | None:
        """What the peak of the first steps was made of, or `None` if there were none."""
        return self._offload.report if self._offload else None

    def offload_remove(self) -> None:
        """Detaches from the model, which with `tile` or streamed weights stays attached after training."""
        if self._offload:
            self._offload.remove()

    @property
    def _offload_model(self) -> torch.nn.Module:
        assert isinstance(self.model, torch.nn.Module)
        return self.model

    def compute_loss_context_manager(self) -> contextlib.ExitStack:
        contexts = super().compute_loss_context_manager()
        if self._offload and torch.is_grad_enabled():
            self._offload_unlogged_steps.add(self.state.global_step)
            # A hyperparameter search makes a new model for each trial.
            self._offload_session.attach(self._offload_model, wrap_forward=False)
            contexts.enter_context(self._offload_session.offloader)
        return contexts

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        steps = len(self._offload_unlogged_steps)
        if self._offload and (metrics := self._offload._metrics(logs, self.state, steps)):
            logs.update(metrics)
            self._offload_unlogged_steps.clear()
        super().log(logs, *args, **kwargs)


@dataclass
class OffloadTrainingArguments(OffloadArgumentsMixin, TrainingArguments):
    """`TrainingArguments` with `offload_dir`, and an `offload_` field for each option of `attach`."""


class OffloadTrainer(OffloadTrainerMixin, Trainer):
    """A `Trainer` that offloads if its arguments have `offload_dir` or `offload_auto`, and else is stock."""


def _is_requested(args: OffloadArgumentsMixin) -> bool:
    options = _parse_options(args)
    return bool(options.get("enabled", args.offload_dir is not None or options.get("auto")))


def _given_options(args: OffloadArgumentsMixin) -> dict[str, Any]:
    return {name: value for name in ALL_OPTIONS if (value := getattr(args, f"offload_{name}")) is not None}


def _parse_options(args: OffloadArgumentsMixin) -> dict[str, object]:
    """Parses the `offload_` fields, with errors that name each field as the user typed it."""
    if args.offload_dir is not None:
        try:
            resolve_directories(args.offload_dir)
        except ConfigError as error:
            raise ConfigError("offload_dir" + str(error).removeprefix("path")) from None
    options = {}
    for name, value in _given_options(args).items():
        try:
            options[name] = ALL_OPTIONS[name].parse(value)
        except ValueError as error:
            raise ConfigError(f"offload_{name}={value!r}: {error}") from None
    return options


def _as_text(path: Any) -> Any:
    if isinstance(path, list | tuple):
        return [_as_text(entry) for entry in path]
    return os.fspath(path) if isinstance(path, os.PathLike) else path
