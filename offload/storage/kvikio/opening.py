"""Opens the scratch files for kvikio, once a round trip has worked. It raises rather than hangs."""

import errno
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from offload._native import PAGE
from offload.errors import OffloadError
from offload.storage.extras import KVIKIO
from offload.storage.kvikio import cufile_needs
from offload.storage.kvikio.cufile_needs import Obstacle
from offload.storage.kvikio.file import BlockingFile, KvikioFile, StreamOrderedFile, round_trip
from offload.storage.scratch import Drive, Scratch
from offload.storage.scratch.file import open_named_scratch_file, open_scratch_file

# cuFile starts in a few seconds, even with many GPUs and drives to survey.
_OPENING_SECONDS = 120.0

_Result = TypeVar("_Result")

_overdue: list[Future[Any]] = []


def refuse_if_stuck() -> None:
    """An attempt that never returned holds locks, so any further call would hang too."""
    if not all(attempt.done() for attempt in _overdue):
        raise KVIKIO.refusal(
            f"kvikio or cuFile has not answered in {_OPENING_SECONDS:g} s",
            "Restart with backend='auto', and run `offload doctor` and NVIDIA's `gdscheck -p`.",
        )


def open_files(device: torch.device, scratch: Scratch, through_cufile: bool) -> dict[Drive, KvikioFile]:
    """Raises OffloadError, with the cause and its cure, unless every directory works."""
    if through_cufile and (obstacles := list(cufile_needs.obstacles_to_starting())):
        raise _refusal(obstacles)

    def open_all() -> dict[Drive, KvikioFile]:
        files: dict[Drive, KvikioFile] = {}
        for directory in [drive.directory for drive in scratch.drives]:
            try:
                _try_round_trip(device, directory, through_cufile)
                files |= _open(scratch, directory, through_cufile)
            except OSError as error:
                cause = f"a round trip from {device} through {directory} failed ({error.strerror})"
                # Only now, since not every version of cuFile may need them.
                likely = list(cufile_needs.obstacles_to_registering(directory)) if through_cufile else []
                raise _refusal([Obstacle(cause, f"Run `offload doctor {directory}`."), *likely]) from error
        return files

    return _on_a_thread_of_its_own(open_all)


def _open(scratch: Scratch, directory: str, through_cufile: bool) -> dict[Drive, KvikioFile]:
    if through_cufile:
        drive = scratch.use_registered_file(directory, StreamOrderedFile)
        return {drive: drive.registration}
    return {drive: BlockingFile(drive.descriptor) for drive in scratch.drives if drive.directory == directory}


def _try_round_trip(device: torch.device, directory: str, through_cufile: bool) -> None:
    kind = StreamOrderedFile if through_cufile else BlockingFile
    try:
        with (open_named_scratch_file if through_cufile else open_scratch_file)(directory) as trial:
            os.posix_fallocate(trial.fileno(), 0, PAGE)  # cuFile wouldn't say that the disk is full.
            round_trip(kind(trial.fileno()), PAGE, device)
    except OSError as error:
        # A full disk is no fault of kvikio's. The first real write reports it, and keeps its tensor.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def _on_a_thread_of_its_own(work: Callable[[], _Result]) -> _Result:
    """The round trip changes its thread's stream, and cuFile may never return."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    # A daemon, since exit would wait for an executor's thread.
    threading.Thread(target=run, name="offload-kvikio", daemon=True).start()
    if not wait([outcome], _OPENING_SECONDS).done:
        _overdue.append(outcome)
        refuse_if_stuck()
    return outcome.result()


def _refusal(obstacles: Sequence[Obstacle]) -> OffloadError:
    causes, remedies = zip(*obstacles, strict=True)
    return KVIKIO.refusal("; ".join(causes), " ".join(remedies))
