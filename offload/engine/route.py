"""The way that one device's storages take: a backend, perhaps with the RAM tier before it."""

import errno
from collections.abc import Sequence
from typing import Any

import torch

from offload.engine.counters import BlockStats
from offload.errors import OffloadError, PendingWarnings
from offload.sizes import format_size
from offload.stats import Reason
from offload.storage import Backend, Transfer
from offload.storage.ram_tier import RamTier
from offload.storage.scratch import Scratch


class FailureReporter:
    """Puts I/O errors into words."""

    def __init__(self, scratch: Scratch, warnings: PendingWarnings) -> None:
        self._scratch = scratch
        self._warnings = warnings

    def write_failed(self, error: OSError) -> Reason:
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

    def read_failed(self, error: OSError, nbytes: int) -> OffloadError:
        return OffloadError(
            f"Can't read {format_size(nbytes)} of saved activations back from {self._directory_of(error)}: "
            f"{error.strerror}. This step's gradients are incomplete."
        )

    def _directory_of(self, error: OSError) -> str:
        return error.filename or ", ".join(drive.directory for drive in self._scratch.drives)


class Route:
    def __init__(
        self,
        backend: Backend[Any],
        failures: FailureReporter,
        max_rate: float = 0,
        tier: RamTier | None = None,
    ) -> None:
        self.backend = backend
        self.failures = failures
        self.max_rate = max_rate
        self.tier = tier

    def write(
        self, stats: BlockStats, storage: torch.UntypedStorage, after: Sequence[int], earlier: Any
    ) -> tuple[Transfer, Any]:
        if self.tier:
            return self.tier.write(stats, storage, after)
        return self.backend.write(storage, after, earlier)

    def read(self, record: Any, after: Sequence[int]) -> tuple[Transfer, torch.UntypedStorage]:
        return (self.tier or self.backend).read(record, after)
