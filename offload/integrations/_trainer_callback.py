"""The callback for Hugging Face's `Trainer`. The flag and the mixin are built on it."""

from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from offload.errors import ConfigError
from offload.integrations._metrics import TOTAL_WRITTEN, Meter
from offload.integrations._session import Session, wants_report
from offload.options import (
    File,
    Layers,
    Size,
    Switch,
    explains_unknown_keywords,
    given_options,
    parse_with_model,
)
from offload.paths import Directories
from offload.report.report import Report
from offload.stats import Stats


class OffloadCallback(TrainerCallback):
    """Offloads the training of any `Trainer`, with no subclass.

        trainer = Trainer(..., callbacks=[OffloadCallback("/mnt/nvme", auto=True)])

    Args:
        path: Where saved activations go: one directory for each drive.
        report: Print a report after the first steps, on rank 0. By default it does.
        auto, memory, recompute, tile, tile_layers, layers, stream_weights, keep, host, disk, min_bytes,
            backend, checksum, max_write_rate, trace, enabled: As for `offload.attach`.

    Raises:
        ConfigError: An option is wrong, or competes with one of the trainer's.
    """

    @explains_unknown_keywords
    def __init__(
        self,
        path: Directories = None,
        *,
        auto: Switch = None,
        report: Switch = None,
        memory: Size = None,
        recompute: str | None = None,
        tile: Switch | int = None,
        tile_layers: Switch = None,
        layers: Layers = None,
        stream_weights: Switch = None,
        keep: Size = None,
        host: Size = None,
        disk: Size = None,
        min_bytes: Size = None,
        backend: str | None = None,
        checksum: Switch = None,
        max_write_rate: Size = None,
        trace: File = None,
        enabled: Switch = None,
    ) -> None:
        options = given_options(locals())
        parse_with_model(path, options)  # A wrong option fails before the model and the data are loaded.
        self._settings = path, options, wants_report(report)
        self._session: Session | None = None
        self._logged_step = 0

    @property
    def stats(self) -> Stats | None:
        """This process's counters for the latest training, or `None` before it."""
        return self._session.offloader.stats if self._session else None

    @property
    def report(self) -> Report | None:
        """What the peak of the latest training's first steps was made of, or `None` before them."""
        return self._session.offloader.report if self._session else None

    def remove(self) -> None:
        """Detaches from the model, which with `tile` or streamed weights stays attached after training.

        Raises:
            OffloadError: Streamed weights don't fit in memory. The model then goes on streaming.
        """
        if self._session:
            self._session.remove()

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        model, for_model = kwargs["model"], parse_with_model(*self._settings[:2])[1]
        # The trainer resumes before `on_train_begin`, and can't load into what a `device_map` has offloaded.
        has_device_map = for_model.stream_weights and any(each.is_meta for each in model.parameters())
        if has_device_map or for_model.tile:  # An evaluation may come before the training.
            self._open(args).attach(model, wrap_forward=True)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        # Streamed weights stay with the session of `on_init_end`. Otherwise we attach again, since TRL's
        # trainers have replaced the model's `forward` since then.
        session = self._session
        if not (session and session.offloader.report is None and session.for_model.stream_weights):
            session = self._open(args)
        session.attach(kwargs["model"], wrap_forward=True)
        self._logged_step = state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.print_report(state.is_world_process_zero)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # Reporters have seen the logs by now. The history and the console still get the metrics.
        if metrics := self._metrics(kwargs["logs"], state, state.global_step - self._logged_step):
            self._logged_step = state.global_step
            kwargs["logs"].update(metrics)
            state.log_history[-1].update(metrics)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.print_report(state.is_world_process_zero, training_ended=True)
            self._session.end_training()

    def __getstate__(self) -> dict[str, object]:
        return {"_settings": self._settings, "_session": None, "_logged_step": 0}

    def _open(self, args: TrainingArguments) -> Session:
        if self._session:
            self._session.end_training()  # `on_train_end` isn't called after an error.
        self._session = Session(*self._settings)
        if self._session.enabled:
            refuse_conflicts(args)
            _refuse_data_parallel(args)
        self._meter = Meter(self._session.offloader)
        return self._session

    def _metrics(self, logs: dict[str, float], state: TrainerState, steps: int) -> dict[str, float]:
        if not (self._session and self._session.enabled and ("loss" in logs or "train_loss" in logs)):
            return {}
        # A checkpoint holds the history, so the total carries on after resuming.
        totals = (entry[TOTAL_WRITTEN] for entry in state.log_history[::-1] if TOTAL_WRITTEN in entry)
        return self._meter.read(steps, next(totals, 0))


def refuse_conflicts(args: TrainingArguments) -> None:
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


def _refuse_data_parallel(args: TrainingArguments) -> None:
    if args.n_gpu > 1:
        raise ConfigError(
            f"offload_dir can't work with DataParallel, which one process with {args.n_gpu} GPUs uses. "
            "Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
