"""Removes each CUDA ordering from a copy of the engine in turn, and checks that its test then fails."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pybind11

ROOT = Path(__file__).resolve().parent.parent
STAGED = "csrc/cuda/staged_transfer.cpp"
BARRIERS = "offload/storage/barriers.py"
DOWNLOAD_BARRIER = "streams, _PATIENCE_SECONDS"


class Removal(NamedTuple):
    test: str
    file: str
    edits: dict[str, str]


REMOVALS = [
    Removal(
        "a_download_follows_the_producer",
        STAGED,
        {"wait_for_producer() const { wait_for_earlier_work(); }": "wait_for_producer() const {}"},
    ),
    Removal(
        "an_upload_follows_the_last_user_of_its_memory",
        STAGED,
        {"wait_for_last_user() const { wait_for_earlier_work(); }": "wait_for_last_user() const {}"},
    ),
    Removal("a_slot_goes_to_disk_only_after_its_download", STAGED, {"downloaded.wait();": ""}),
    Removal(
        "a_slot_is_refilled_only_after_its_upload",
        STAGED,
        # The transfer still ends only after its uploads, but the slot is given back before.
        {
            "uploaded.wait();": "",
            "void read(const Layout::Chunk& chunk) {": "void read(const Layout::Chunk& chunk) { {",
            "final_step([&] { upload(chunk, slot.data()); });": "step([&] { upload(chunk, slot.data()); });"
            "} cuda::Event end(stage_->context); end.record(stage_->upload_stream); end.wait();"
            "final_step([] {});",
        },
    ),
    Removal(
        "an_unused_prefetch_ends_before_its_memory_is_freed",
        "csrc/python/ownership.h",
        {"if (transfer->done()) return;": "return;"},
    ),
    Removal(
        "a_late_download_follows_the_stream_that_saved", BARRIERS, {DOWNLOAD_BARRIER: "streams[1:], None"}
    ),
    Removal(
        "a_late_download_follows_the_stream_that_let_go", BARRIERS, {DOWNLOAD_BARRIER: "streams[:1], None"}
    ),
    Removal("a_download_follows_a_stream_that_nobody_named", BARRIERS, {DOWNLOAD_BARRIER: "streams, None"}),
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
        {"self.device.share_with_current_stream(block.storage)": "pass"},
    ),
]


def build_extension(copy: Path) -> None:
    """As one unoptimised translation unit, which is several times quicker than setup.py."""
    sources = "".join(f'#include "{source}"\n' for source in sorted(copy.glob("csrc/**/*.cpp")))
    includes = [f"-I{path}" for path in ("csrc", pybind11.get_include(), sysconfig.get_path("include"))]
    target = f"offload/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", *includes]
    subprocess.run(
        [*command, "-x", "c++", "-", "-ldl", "-o", target], input=sources, text=True, cwd=copy, check=True
    )


def gives_wrong_values(copy: Path, removal: Removal) -> bool:
    """Whether the test fails on what it compares, rather than on something else that the edit broke."""
    file = copy / removal.file
    edited = file.read_text()
    for old, new in removal.edits.items():
        if edited.count(old) != 1:
            sys.exit(f"{removal.file} should have exactly one {old!r}; update this script")
        edited = edited.replace(old, new)
    file.write_text(edited)
    if file.suffix != ".py":
        build_extension(copy)
    test = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"tests/storage/test_cuda_orderings.py::test_{removal.test}",
    ]
    result = subprocess.run(test, cwd=copy, capture_output=True, text=True)
    noticed = any(sign in result.stdout for sign in ("differs", "assert not True", "checksum mismatch"))
    if not noticed:  # The test passed, or failed for another reason. Only its output tells which.
        print(result.stdout, result.stderr, flush=True)
    return noticed


def is_noticed(removal: Removal) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory) / "copy"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "dist", "build"))
        if (ROOT / "build/harness").is_dir():  # Spares building the stand-in again.
            shutil.copytree(ROOT / "build/harness", copy / "build/harness")
        noticed = gives_wrong_values(copy, removal)
    print(f"{'fails, as it must' if noticed else 'NOT NOTICED':<20}test_{removal.test}", flush=True)
    return noticed


def main() -> int:
    with ThreadPoolExecutor(2) as pool:
        return 0 if all(list(pool.map(is_noticed, REMOVALS))) else 1


if __name__ == "__main__":
    sys.exit(main())
