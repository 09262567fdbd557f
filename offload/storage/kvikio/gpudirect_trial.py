"""The child process of `gpudirect.try_round_trip`. Its arguments are a device and a directory."""

import os
import sys

import torch

from offload.storage.extras import KVIKIO
from offload.storage.kvikio.file import StreamOrderedFile, round_trip
from offload.storage.scratch.file import open_named_scratch_file

# Above the sizes that cuFile may be configured to copy through the host.
_TRIAL_BYTES = 4 << 20


def main(device: str, directory: str) -> str | None:
    """Returns the cause of a failure."""
    torch.cuda.set_device(device)
    try:
        with open_named_scratch_file(directory) as scratch:
            os.posix_fallocate(scratch.fileno(), 0, _TRIAL_BYTES)  # A write into a hole may not go direct.
            round_trip(StreamOrderedFile(scratch.fileno()), _TRIAL_BYTES, torch.device(device))
    except OSError as error:
        return error.strerror
    if KVIKIO.load("cufile_driver").get("allow_compat_mode"):
        return "cuFile would not turn its compatibility mode off"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
