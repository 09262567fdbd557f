"""The way that one device's storages take: a backend, perhaps with the RAM tier before it."""

import dataclasses
import errno
from collections.abc import Sequence
from typing import Any

import torch

from offload.config import Config
from offload.engine.counters import BlockStats
from offload.errors import OffloadError, PendingWarnings
from offload.sizes import format_size
from offload.stats import Reason
from offload.storage import Transfer, open_backend
from offload.storage.cuda import CudaBackend
from offload.storage.ram_tier import RamTier
from offload.storage.scratch import Scratch


class Route:
    def __init__(
        self, config: Config, device: torch.device, scratch: Scratch, warnings: PendingWarnings
    ) -> None:
        self.max_rate = config.max_write_rate or 0
        self._failures = _Failures(scratch, warnings)
        if config.host:
            config = dataclasses.replace(config, backend="native")
        self.backend = open_backend(config, device, scratch, warnings)
        self.tier = None
        if config.host and isinstance(self.backend, CudaBackend):
            self.tier = RamTier(self.backend, config.host, self.max_rate, self._failures.of_write)

    def write(
        self, stats: BlockStats, storage: torch.UntypedStorage, after: Sequence[int]
    ) -> tuple[Transfer, Any]:
        return self.tier.write(stats, storage, after) if self.tier else self.backend.write(storage, after)

    def read(self, record: Any, after: Sequence[int]) -> tuple[Transfer, torch.UntypedStorage]:
        return (self.tier or self.backend).read(record, after)

    def write_failed(self, error: OSError) -> Reason:
        return self._failures.of_write(error)

    def read_failed(self, error: OSError, nbytes: int) -> OffloadError:
        return self._failures.of_read(error, nbytes)


class _Failures:
    """Puts I/O errors into words."""

    def __init__(self, scratch: Scratch, warnings: PendingWarnings) -> None:
        self._scratch = scratch
        self._warnings = warnings

    def of_write(self, error: OSError) -> Reason:
        self._scratch.report_failure(error.filename)
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        reason = Reason.DISK_FULL if full else Reason.WRITE_FAILED
        directory = self._directory_of(error)
        self._warnings.add(
            (directory, reason),
            f"Can't write saved activations to {directory}: {error.strerror}. They stay in memory, so "
            "results are exact but more memory is used. Offloading resumes once writes succeed.",
        )
        return reason

    def of_read(self, error: OSError, nbytes: int) -> OffloadError:
        return OffloadError(
            f"Can't read {format_size(nbytes)} of saved activations back from {self._directory_of(error)}: "
            f"{error.strerror}. This step's gradients are incomplete."
        )

    def _directory_of(self, error: OSError) -> str:
        return error.filename or ", ".join(drive.directory for drive in self._scratch.drives)
