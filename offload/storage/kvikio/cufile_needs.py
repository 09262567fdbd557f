"""What cuFile needs even where it copies through the host. Checking loads nothing.

Without these it spins for ever, crashes the process, or gives an error that names no cause.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_SYSTEM_CONFIG = "/etc/cufile.json"
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_GIVE_IT_THREADS = (
    'Give it "execution": {"max_io_threads": 4, "max_io_queue_depth": 128, "parallel_io": true, '
    '"min_io_threshold_size_kb": 8192, "max_request_parallelism": 4}.'
)


class Obstacle(NamedTuple):
    cause: str
    remedy: str


def config_path() -> Path | None:
    """Where cuFile and kvikio look for it."""
    candidates = os.environ.get("CUFILE_ENV_PATH_JSON", ""), _SYSTEM_CONFIG
    return next((Path(name) for name in candidates if os.path.isfile(name)), None)


def setting(section: str, key: str) -> Any:
    """From cufile.json. `None` if it isn't there, or the file can't be understood."""
    path = config_path()
    try:
        return _read_config(path)[section][key] if path else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def obstacles_to_starting() -> Iterator[Obstacle]:
    if not os.access("/proc/modules", os.R_OK):
        yield Obstacle(
            "/proc/modules can't be read, and cuFile would spin for ever without it",
            "Use a kernel with loadable modules (CONFIG_MODULES), and a container that shows the file.",
        )
    if obstacle := _config_obstacle():
        yield obstacle


def obstacles_to_registering(directory: str) -> Iterator[Obstacle]:
    """cuFile asks udev about the block device under each file."""
    try:
        device = os.stat(directory).st_dev
    except OSError:
        return
    record = f"/run/udev/data/b{os.major(device)}:{os.minor(device)}"
    # Major 0 is for file systems with no block device, such as those on a network.
    if os.major(device) != 0 and not os.access(record, os.R_OK):
        yield Obstacle(
            f"udev has no record of the drive ({record}), so cuFile registers no file on it",
            "Start the container with `-v /run/udev:/run/udev:ro`, on a host that runs udev.",
        )


def _config_obstacle() -> Obstacle | None:
    path = config_path()
    if path is None:
        return Obstacle(
            "there is no cufile.json, without which kvikio refuses the stream-ordered calls",
            "Install nvidia-gds, which provides /etc/cufile.json, or point CUFILE_ENV_PATH_JSON at a copy.",
        )
    try:
        _read_config(path)
    except (OSError, ValueError) as error:
        return Obstacle(f"{path} can't be read as JSON ({error})", "Correct it.")
    # cuFile takes what the file leaves out as 0, not as the documented default.
    if not setting("execution", "max_io_threads"):
        return Obstacle(f"{path} gives cuFile no threads (execution.max_io_threads)", _GIVE_IT_THREADS)
    if setting("execution", "parallel_io") and not setting("execution", "max_request_parallelism"):
        cause = f"{path} has parallel_io without max_request_parallelism, which crashes cuFile"
        return Obstacle(cause, _GIVE_IT_THREADS)
    return None


def _read_config(path: Path) -> Any:
    """NVIDIA's own file has comments."""
    return json.loads(_STRING_OR_COMMENT.sub(r"\1", path.read_text(errors="replace")), strict=False)
