"""From what the user wrote to the absolute paths of the scratch directories."""

import os
from collections.abc import Sequence

from offload.errors import ConfigError

Directory = str | os.PathLike[str]
Directories = Directory | Sequence[Directory] | None


def resolve_directories(path: Directories) -> tuple[str, ...]:
    """Absolute paths without duplicates. Nothing is created yet."""
    if path is None:
        path = [part for part in os.environ.get("OFFLOAD_DIR", "").split(os.pathsep) if part] or _in_cache()
    listed = [path] if isinstance(path, str | bytes | os.PathLike) else path
    if not isinstance(listed, Sequence) or not listed:
        raise ConfigError(f"path={path!r}: expected a directory, or a list with at least one")
    return tuple(dict.fromkeys(_absolute(directory) for directory in listed))


def _in_cache() -> str:
    # Not the temporary directory, which is often RAM.
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "offload")


def _absolute(directory: object) -> str:
    if not isinstance(directory, str | bytes | os.PathLike):
        raise ConfigError(f"path={directory!r}: expected a directory")
    name = os.fsdecode(directory)
    if not name.strip() or "\0" in name:
        raise ConfigError(f"path={directory!r}: that is not the name of a directory")
    expanded = os.path.expanduser(name)
    if expanded.startswith("~"):
        raise ConfigError(f"path={name!r}: no such home directory")
    return os.path.realpath(expanded)
