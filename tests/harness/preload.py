"""Builds the harness's C++ libraries and gets them into new processes."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = REPOSITORY / "build" / "harness"
COMPILER = ("g++", "-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", "-pthread")


def build(directory: Path, name: str, flags: Sequence[str] = ()) -> Path:
    """Compile the sources in `directory` into the library `name`, unless the cache has it."""
    sources = sorted(directory.glob("*.cpp"))
    # Without an export list, a preloaded library's template instances would replace everyone else's.
    exports = directory / "exports.map"
    command = [*COMPILER, *flags, *map(str, sources), f"-Wl,-soname,{name},--version-script,{exports}"]

    digest = hashlib.sha256(" ".join(command).replace(str(REPOSITORY), "").encode())
    for path in [*sources, *sorted(directory.glob("*.h")), exports]:
        digest.update(path.read_bytes())
    library = CACHE / f"{directory.name}-{digest.hexdigest()[:16]}" / name

    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_name("unfinished")
            result = subprocess.run([*command, "-ldl", "-o", unfinished], capture_output=True, text=True)
            if result.returncode != 0:
                raise RuntimeError(f"could not build {name}:\n{result.stderr}")
            unfinished.rename(library)
    return library


def dependency_on(library: Path) -> list[str]:
    """Flags for `build` that link to this very file, whatever name it has for itself."""
    # The linker records a library's own name, so it is shown an empty one whose name is the path.
    empty = CACHE / f"dependency-{hashlib.sha256(bytes(library)).hexdigest()[:16]}.so"
    if not empty.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = empty.with_suffix(f".{os.getpid()}")
        command = ["g++", "-shared", "-xc++", os.devnull, f"-Wl,-soname,{library}", "-o", unfinished]
        subprocess.run(command, check=True)
        unfinished.rename(empty)
    return ["-Wl,--no-as-needed", str(empty)]


def environment_with(library: Path, base: Mapping[str, str] | None = None) -> dict[str, str]:
    """`base` (by default this process's environment) with `library` preloaded and `tests` importable."""
    environment = dict(os.environ if base is None else base)
    for variable, entry in (("LD_PRELOAD", library), ("PYTHONPATH", REPOSITORY)):
        environment[variable] = ":".join(filter(None, [str(entry), environment.get(variable)]))
    return environment


def stop_inheritance() -> None:
    """Keep the harness's libraries out of the processes that this one starts."""
    entries = os.environ.pop("LD_PRELOAD", "").split(":")
    if foreign := [entry for entry in entries if entry and not entry.startswith(str(CACHE))]:
        os.environ["LD_PRELOAD"] = ":".join(foreign)


def is_loaded(symbol: str) -> bool:
    return hasattr(ctypes.CDLL(None), symbol)
