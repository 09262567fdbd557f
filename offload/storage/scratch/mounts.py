"""Which file system and device a directory is on."""

import os
import re
from typing import NamedTuple

_IN_RAM = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")
_ON_NETWORK = (
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "9p",
    "ceph",
    "lustre",
    "gpfs",
    "beegfs",
    "wekafs",
    "fuse.sshfs",
)
_RAM_DISK = re.compile(r"/dev/z?ram\d+")
_ESCAPE = re.compile(r"\\([0-7]{3})")


class Mount(NamedTuple):
    point: str
    file_system: str
    source: str
    options: frozenset[str]

    @property
    def in_ram(self) -> bool:
        return self.file_system in _IN_RAM or _RAM_DISK.fullmatch(self.source) is not None

    @property
    def on_network(self) -> bool:
        return self.file_system in _ON_NETWORK


def mount_of(directory: str) -> Mount | None:
    """`directory` is a real path, and need not exist. `None` where /proc doesn't say."""
    try:
        with open("/proc/self/mountinfo", errors="surrogateescape") as table:
            mounts = [_parse(line) for line in table]
    except OSError:
        return None
    above = [
        mount for mount in mounts if os.path.join(directory, "").startswith(os.path.join(mount.point, ""))
    ]
    # Of two mounts on one point, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)


def location_warning(directory: str) -> str | None:
    """What is wrong with keeping scratch files there, if anything."""
    mount = mount_of(directory)
    if mount is not None and mount.on_network:
        return (
            f"{directory} is on a network file system ({mount.file_system}), which is usually slower than a "
            "local drive, and is shared with others. Choose a directory on a local SSD."
        )
    if mount is None or not mount.in_ram:
        return None
    kind = mount.file_system if mount.file_system in _IN_RAM else mount.source
    return (
        f"{directory} is in RAM ({kind}), so what is offloaded there still takes host memory. "
        "Choose a directory on an SSD."
    )


def _parse(line: str) -> Mount:
    own, _, shared = line.rstrip("\n").partition(" - ")
    point, mount_options = own.split(" ")[4:6]
    file_system, source, options = shared.split(" ", 2)
    return Mount(
        _unescape(point), file_system, _unescape(source), frozenset(f"{mount_options},{options}".split(","))
    )


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)
