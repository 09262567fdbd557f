"""`--offload_dir` for Hugging Face's `Trainer` and for trainers built on it, such as TRL's."""

import contextlib
import os
import sys
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainingArguments

from offload.config import OPTIONS
from offload.errors import ConfigError, OffloadWarning
from offload.integrations._metrics import TOTAL_WRITTEN, Meter
from offload.offloader import Offloader, to_ssd
from offload.paths import resolve_directories
from offload.stats import Stats

__all__ = ["OffloadArgumentsMixin", "OffloadTrainer", "OffloadTrainerMixin", "OffloadTrainingArguments"]

# A real base would bring its own field defaults along, which would override those of TRL's configs.
if TYPE_CHECKING:
    _Arguments = TrainingArguments
    _Trainer = Trainer
else:
    _Arguments = _Trainer = object


def _flag(description: str, **for_argparse: object) -> Any:
    return field(default=None, kw_only=True, metadata={"help": description, **for_argparse})


@dataclass
class OffloadArgumentsMixin(_Arguments):
    """Adds `offload_dir`, and an `offload_` field for each option of `to_ssd`. `None` means not given.

    List it before `TrainingArguments` or its subclass, and make the new class a dataclass.
    """

    # `HfArgumentParser` reads a flag as the second type of its union, so the order matters.
    offload_dir: list[str] | str | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "Where saved activations go: one directory for each drive.", "nargs": "+"},
    )
    offload_min_bytes: int | str | None = _flag("Smaller storages stay in memory.")
    offload_keep: int | str | None = _flag("Saved activations that may stay on a device: a size, or auto.")
    offload_host: int | str | None = _flag("Pinned RAM for the newest activations that leave a GPU.")
    offload_disk: int | str | None = _flag("Cap on each process's scratch space.")
    offload_backend: str | None = _flag("What carries the bytes: auto, native, kvikio or dali.")
    offload_checksum: bool | None = _flag("Verify what comes back.", nargs="?", const=True)
    offload_max_write_rate: int | str | None = _flag("Cap on each process's writes, such as 500MB/s.")
    offload_trace: str | None = _flag("File for a timeline that Perfetto opens.")
    offload_enabled: bool | None = _flag(
        "False overrides offload_dir. True without it uses the default directory.", nargs="?", const=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        # Reporters write the arguments as JSON.
        self.offload_dir, self.offload_trace = _as_text(self.offload_dir), _as_text(self.offload_trace)
        # The trainer checks again. This is for failing before the model and the data are loaded.
        options = _parse_options(self)
        if _is_requested(self):
            _refuse_conflicts(self)
        elif options and "enabled" not in options:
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


class OffloadTrainerMixin(_Trainer):
    """Offloads as the `offload_` arguments say, and logs `offload/` metrics. List it before the trainer."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(OffloadTrainerMixin)]:
            raise TypeError(f"{cls.__name__} must list OffloadTrainerMixin before the trainer in its bases")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._offloader = _open_offloader(self.args)
        self._offload_meter = Meter(self._offloader) if self._offloader else None
        self._offload_unlogged_steps: set[int] = set()

    @property
    def offload_stats(self) -> Stats | None:
        """This process's counters since the trainer was made, or `None` if it doesn't offload."""
        return self._offloader.stats if self._offloader else None

    def compute_loss_context_manager(self) -> contextlib.ExitStack:
        contexts = super().compute_loss_context_manager()
        if self._offloader and torch.is_grad_enabled():
            self._offload_unlogged_steps.add(self.state.global_step)
            contexts.enter_context(self._offloader)
        return contexts

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # What a callback adds in `on_log` comes too late for `log_history` and the reporters.
        if self._offload_meter and ("loss" in logs or "train_loss" in logs):
            # A checkpoint holds the history, so the total carries on after resuming.
            totals = (
                entry[TOTAL_WRITTEN] for entry in self.state.log_history[::-1] if TOTAL_WRITTEN in entry
            )
            logs.update(self._offload_meter.read(len(self._offload_unlogged_steps), next(totals, 0)))
            self._offload_unlogged_steps.clear()
        super().log(logs, *args, **kwargs)


@dataclass
class OffloadTrainingArguments(OffloadArgumentsMixin, TrainingArguments):
    """`TrainingArguments` with `offload_dir`, and an `offload_` field for each option of `to_ssd`."""


class OffloadTrainer(OffloadTrainerMixin, Trainer):
    """A `Trainer` that offloads if its arguments have an `offload_dir`, and else is the stock one."""


def _open_offloader(args: TrainingArguments) -> Offloader | None:
    if not isinstance(args, OffloadArgumentsMixin) or not _is_requested(args):
        return None
    _refuse_conflicts(args)
    if args.n_gpu > 1:
        raise ConfigError(
            f"offload_dir can't work with DataParallel, which one process with {args.n_gpu} GPUs uses. "
            "Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    offloader = to_ssd(args.offload_dir, **_given_options(args))
    return None if offloader.stats.backend == "disabled" else offloader


def _is_requested(args: OffloadArgumentsMixin) -> bool:
    return bool(_parse_options(args).get("enabled", args.offload_dir is not None))


def _given_options(args: OffloadArgumentsMixin) -> dict[str, object]:
    return {name: value for name in OPTIONS if (value := getattr(args, f"offload_{name}")) is not None}


def _parse_options(args: OffloadArgumentsMixin) -> dict[str, object]:
    """Errors name the field as the user typed it."""
    if args.offload_dir is not None:
        try:
            resolve_directories(args.offload_dir)
        except ConfigError as error:
            raise ConfigError("offload_dir" + str(error).removeprefix("path")) from None
    options = {}
    for name, value in _given_options(args).items():
        try:
            options[name] = OPTIONS[name](value)
        except ValueError as error:
            raise ConfigError(f"offload_{name}={value!r}: {error}") from None
    return options


def _refuse_conflicts(args: TrainingArguments) -> None:
    """These options install hooks of their own, and only the innermost hooks see a tensor."""
    conflicts = ["activation_offloading"] if getattr(args, "activation_offloading", False) else []
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        if (getattr(args, name, None) or {}).get("offload"):
            conflicts.append(f"{name}['offload']")
    if conflicts:
        raise ConfigError(
            f"offload_dir competes with {' and '.join(conflicts)} for the same activations. Turn one off; "
            "offload_host keeps the newest activations in RAM."
        )


def _as_text(path: Any) -> Any:
    if isinstance(path, list | tuple):
        return [_as_text(entry) for entry in path]
    return os.fspath(path) if isinstance(path, os.PathLike) else path
