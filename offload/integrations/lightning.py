"""Offloading for Lightning's `Trainer`, as a callback."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from offload.api.offloader import to_ssd
from offload.integrations._metrics import TOTAL_WRITTEN, Meter
from offload.integrations._session import Session, wants_report
from offload.migrations import LIGHTNING_CALLBACK_FORMAT_1_DEFAULTS
from offload.options import given_options, parse_with_model
from offload.report.report import Report
from offload.stats import Stats

__all__ = ["OffloadCallback"]


class OffloadCallback(Callback):
    """Runs each training batch inside `to_ssd`, and logs `offload/` metrics.

    The options are those of `attach`, spelt out because LightningCLI reads them from the signature.

    Args:
        path: Where saved activations go: one directory for each drive.
        auto: Choose whatever makes the step fit, and change no bit unless that is needed.
        min_bytes: Smaller storages stay in memory.
        keep: Saved activations that may stay on a device: a size, or auto.
        host: Pinned RAM for the newest activations that leave a GPU: a size, or auto.
        disk: Cap on each process's scratch space.
        backend: What carries the bytes: auto, native, kvikio or dali.
        checksum: Verify what comes back.
        max_write_rate: Cap on each process's writes, such as 500MB/s.
        trace: File for a timeline that Perfetto opens.
        enabled: False makes the callback do nothing.
        memory: Target for the step's peak: a size, a share, or auto.
        recompute: none, cheap, all_but_attention, all, or auto for the fastest mix.
        tile: Tile MLPs, norms and the loss head: true, auto, head, or the tokens in a tile.
        tile_layers: Run whole layers in tiles: true or auto. It needs recompute.
        layers: The repeated layers, as the names of their classes, or as classes or modules.
        stream_weights: Keep the layers' frozen weights on the drives: true or auto.
        report: Print a report after the first steps, on rank 0. By default it does.
    """

    def __init__(
        self,
        path: str | Path | list[str | Path] | None = None,
        *,
        auto: bool | str | None = None,
        min_bytes: int | float | str | None = None,
        keep: int | float | str | None = None,
        host: int | float | str | None = None,
        disk: int | float | str | None = None,
        backend: str | None = None,
        checksum: bool | str | None = None,
        max_write_rate: int | float | str | None = None,
        trace: str | Path | None = None,
        enabled: bool | str | None = None,
        memory: int | float | str | None = None,
        recompute: str | None = None,
        tile: bool | int | str | None = None,
        tile_layers: bool | str | None = None,
        layers: str | list[Any] | None = None,
        stream_weights: bool | str | None = None,
        report: bool | None = None,
    ) -> None:
        self._path = path
        self._options = given_options(locals())
        self._enabled = parse_with_model(path, self._options)[0].enabled
        self._prints_report = wants_report(report)
        self._session: Session | None = None
        self._offloader = to_ssd(enabled=False)
        self._meter = Meter(self._offloader)
        self._batch = contextlib.ExitStack()
        self._logged_step = 0
        self._total_written = 0.0

    @property
    def stats(self) -> Stats:
        """This process's counters for the latest `fit`."""
        return self._offloader.stats

    @property
    def report(self) -> Report | None:
        """What the peak of the latest `fit`'s first steps was made of."""
        return self._offloader.report

    def remove(self) -> None:
        """Detaches from the model, which with `tile` or streamed weights stays attached after `fit`."""
        if self._session:
            self._session.remove()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The constructor may run before this process exists or knows its rank, so the session starts here.
        self._session = Session(self._path, self._options, self._prints_report)
        self._session.attach(pl_module, wrap_forward=False)
        self._offloader = self._session.offloader
        self._meter = Meter(self._offloader)
        self._logged_step = trainer.global_step

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        # This spans the whole batch, as manual optimization and L-BFGS run more forwards after a backward.
        self._batch.enter_context(self._offloader)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        self._batch.close()
        if self._enabled and trainer.global_step != self._logged_step:
            self._logged_step = trainer.global_step
            self._log(pl_module)
        if self._session:
            self._session.print_report(trainer.is_global_zero)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A module that returns -1 from its own `on_train_batch_start` skips the end of the batch.
        self._batch.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._batch.__exit__(type(exception), exception, exception.__traceback__)
        self._end_session()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.print_report(trainer.is_global_zero, training_ended=True)
        self._end_session()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(LIGHTNING_CALLBACK_FORMAT_1_DEFAULTS | state)

    def state_dict(self) -> dict[str, Any]:
        return {"total_bytes_written": self._total_written} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._total_written = state_dict["total_bytes_written"]

    def _end_session(self) -> None:
        if self._session:
            self._session.end_training()

    def _log(self, module: LightningModule) -> None:
        metrics = self._meter.read(1, self._total_written)
        self._total_written = metrics[TOTAL_WRITTEN]
        for name, value in metrics.items():
            # Lightning would round a number to float32 and copy it to the GPU, which waits for the GPU.
            module.log(name, torch.tensor(value, dtype=torch.float64, device="cpu"), batch_size=1)
