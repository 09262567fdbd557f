"""Turns the `path` that the user gave into the absolute paths of the scratch directories."""

import os
import re
from collections.abc import Sequence

from torch import distributed

from offload.errors import ConfigError

Directory = str | os.PathLike[str]
Directories = Directory | Sequence[Directory] | None

_ROOT = r"(?:[/~$]|\.\.?/)"
_SEPARATOR = re.compile(rf"[\s,:;]+(?={_ROOT})")
_FIELD = re.compile(r"\{\{|\}\}|\$\{(?P<braced>\w+)\}|\$(?P<bare>[A-Za-z_]\w*)|\{[^{}/]*\}?|\}")

# These are set by torchrun, Slurm and Open MPI, in that order.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


def resolve_directories(path: Directories) -> tuple[str, ...]:
    """Returns absolute paths without duplicates, and creates nothing. Raises ConfigError for a bad path."""
    if path is None:
        return _from_environment()
    listed = [path] if isinstance(path, str | bytes | os.PathLike) else path
    if not isinstance(listed, Sequence) or not listed:
        raise ConfigError(f"path={path!r}: expected a directory, or a list with at least one")
    directories: list[str] = []
    for entry in listed:
        try:
            directories += map(resolve_path, _split(entry) if isinstance(entry, str) else [entry])
        except ValueError as error:
            raise ConfigError(f"path={entry!r}: {error}") from None
    return tuple(dict.fromkeys(directories))


def resolve_path(path: object) -> str:
    """Returns an absolute path with `~`, `$NAME`, `{rank}` and `{local_rank}` filled in.

    Raises ValueError.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise ValueError("expected a path")
    name = _FIELD.sub(_fill_in, os.fsdecode(path))
    if not name.strip() or "\0" in name:
        raise ValueError("that is not the name of a file or directory")
    expanded = os.path.expanduser(name)
    if expanded.startswith("~"):
        raise ValueError("no such home directory")
    return os.path.realpath(expanded)


def is_first_rank() -> bool:
    return _rank() == "0"


def _from_environment() -> tuple[str, ...]:
    listed = [part for part in re.split(":(?!//)", os.environ.get("OFFLOAD_DIR", "")) if part]
    if listed:
        return resolve_directories(listed)
    # The temporary directory would be a poor default, since it is often in RAM.
    return resolve_directories(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "offload"))


def _split(text: str) -> list[str]:
    """Splits a string that lists directories, such as `/a,/b`, `/a:/b`, `/a /b` or `[a, b]`.

    A name can hold those characters too, as in `/runs/lr=1,seed=2`, so they separate only where the next part
    starts like a path.
    """
    text = text.strip().rstrip(",")
    if text.startswith("[") and text.endswith("]"):
        return [part.strip().strip("'\"") for part in text[1:-1].split(",")]
    if re.match(r"\w+://", text):
        raise ValueError("expected a directory on this machine, not a URL")
    if text.lower() in ("none", "null", "true", "false"):
        raise ValueError(f"expected a directory; write ./{text} if that is its name")
    if re.match(_ROOT, text):
        return _SEPARATOR.split(text)
    if "," in text or _SEPARATOR.search(text):
        raise ValueError("that could be one directory or several; start each with / or ./")
    return [text]


def _fill_in(field: re.Match[str]) -> str:
    if variable := field["braced"] or field["bare"]:
        if not os.environ.get(variable):
            raise ValueError(f"the environment variable {variable} is not set")
        return os.environ[variable]
    match field[0]:
        case "{rank}":
            return _rank()
        case "{local_rank}":
            return _local_rank()
        case "{{" | "}}":
            return field[0][0]
    raise ValueError(f"unknown placeholder {field[0]}; there are {{rank}} and {{local_rank}}")


def _rank() -> str:
    return str(distributed.get_rank()) if _has_peers() else _first_set(_RANK_VARIABLES) or "0"


def _local_rank() -> str:
    local_rank = _first_set(_LOCAL_RANK_VARIABLES)
    if local_rank is None and _has_peers():
        raise ValueError("{local_rank} needs the environment variable LOCAL_RANK, which torchrun sets")
    return local_rank or "0"


def _has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _first_set(variables: Sequence[str]) -> str | None:
    return next((os.environ[name] for name in variables if os.environ.get(name)), None)
