"""Removes each CUDA ordering from a copy of the engine in turn, and checks that its test then fails."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STAGED = "csrc/cuda/staged_transfer.cpp"
AWAIT_READY = "for (const auto& event : ready_) event.wait();"


class Removal(NamedTuple):
    test: str
    file: str
    edits: dict[str, str]


REMOVALS = [
    Removal(
        "a_download_follows_the_producer",
        STAGED,
        {AWAIT_READY: f"if (direction() == Direction::kRead) {AWAIT_READY}"},
    ),
    Removal(
        "an_upload_follows_the_last_user_of_its_memory",
        STAGED,
        {AWAIT_READY: f"if (direction() == Direction::kWrite) {AWAIT_READY}"},
    ),
    Removal("a_slot_goes_to_disk_only_after_its_download", STAGED, {"downloaded.wait();": ""}),
    Removal(
        "a_slot_is_refilled_only_after_its_upload",
        STAGED,
        # The transfer still ends only after its uploads, but the slot is given back before.
        {
            "uploaded.wait();": "",
            "StagingPool::Slot slot": "{ StagingPool::Slot slot",
            "read(chunk, slot.data());": "read(chunk, slot.data()); } cuda::Event end(stage_->context); "
            "end.record(stage_->upload_stream); end.wait();",
        },
    ),
    Removal(
        "an_unused_prefetch_ends_before_its_memory_is_freed",
        "csrc/bindings.cpp",
        {"if (transfer_->done()) return;": "return;"},
    ),
    Removal(
        "a_late_download_follows_the_stream_that_saved",
        "offload/engine/block.py",
        {"self.storage, self.streams)": "self.storage, [stream])"},
    ),
    Removal(
        "a_late_download_follows_the_stream_that_let_go",
        "offload/engine/block.py",
        {"self.used_on(stream)": "pass"},
    ),
    Removal(
        "the_source_lives_until_its_download_ends",
        "offload/engine/block.py",
        {"transfer.start(route.max_rate)": "transfer.start(route.max_rate); self.storage.resize_(0)"},
    ),
    Removal(
        "backward_waits_for_the_upload",
        "offload/engine/scheduler.py",
        {"return block.transfer\n": "return block.storage\n"},
    ),
    Removal(
        "memory_prefetched_on_one_stream_lives_while_another_reads_it",
        "offload/engine/scheduler.py",
        {"self._device.share_with_current_stream(block.storage)": "pass"},
    ),
]


def gives_wrong_values(copy: Path, removal: Removal) -> bool:
    """Whether the test fails on what it compares, rather than on something else that the edit broke."""
    file = copy / removal.file
    edited = file.read_text()
    for old, new in removal.edits.items():
        if edited.count(old) != 1:
            sys.exit(f"{removal.file} should have exactly one {old!r}; update this script")
        edited = edited.replace(old, new)
    file.write_text(edited)
    if file.suffix == ".cpp":
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", "--force"]
        subprocess.run(build, cwd=copy, check=True)
    test = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"tests/storage/test_cuda_orderings.py::test_{removal.test}",
    ]
    output = subprocess.run(test, cwd=copy, capture_output=True, text=True).stdout
    return any(sign in output for sign in ("differs", "assert not True", "checksum mismatch"))


def main() -> int:
    unnoticed = 0
    for removal in REMOVALS:
        with tempfile.TemporaryDirectory() as directory:
            copy = Path(directory) / "copy"
            shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "dist"))
            noticed = gives_wrong_values(copy, removal)
        unnoticed += not noticed
        print(f"{'fails, as it must' if noticed else 'NOT NOTICED':<20}test_{removal.test}", flush=True)
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main())
