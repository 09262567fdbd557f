"""Reading whole files through one long-lived DALI pipeline."""

import errno
import os
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from offload.storage.extras import DALI
from offload.storage.scratch.file import drop_cached_pages


class DaliReader:
    """For one thread at a time.

    DALI's `readers.*` operators read ahead and return what a file held earlier. Here each path is fed when it
    is wanted, and nothing is queued behind it.
    """

    def __init__(self) -> None:
        self._pipeline: Any = None

    def read(self, path: str) -> torch.Tensor:
        """The file's bytes, in host memory that is good until the next call."""
        # Opened here as well, for an errno if it is missing, and to drop the pages that DALI leaves cached.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return self._run(path)
        finally:
            drop_cached_pages(descriptor, 0, 0, dirty=False)
            os.close(descriptor)

    def _run(self, path: str) -> torch.Tensor:
        # A pipeline that has failed stays broken, so it is kept only after a success.
        pipeline, self._pipeline = self._pipeline or _build_pipeline(), None
        try:
            pipeline.feed_input("path", [np.frombuffer(os.fsencode(path), dtype=np.uint8)])
            (batch,) = pipeline.run()
        except RuntimeError as error:
            raise OSError(errno.EIO, f"DALI failed: {' '.join(str(error).split())}") from error
        self._pipeline = pipeline
        return from_dlpack(batch[0])


def _build_pipeline() -> Any:
    dali = DALI.load()
    pipeline = dali.Pipeline(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        path = dali.fn.external_source(name="path", dtype=dali.types.UINT8)
        pipeline.set_outputs(dali.fn.io.file.read(path, dont_use_mmap=True))
    pipeline.build()
    return pipeline
