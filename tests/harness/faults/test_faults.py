"""Each fault reaches the files under its directory, and no others."""

import errno
import fcntl
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

BLOCK = bytes(4096)


@pytest.fixture
def drive(faults, tmp_path):
    return faults.watch(tmp_path)


@pytest.fixture
def file(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as nameless:
        yield nameless.fileno()


def raises_errno(number):
    return pytest.raises(OSError, check=lambda error: error.errno == number)


def test_writes_fail_a_given_number_of_times(drive, file):
    drive.writes.fail(errno.EIO, times=2, after=1)
    os.pwrite(file, BLOCK, 0)
    with raises_errno(errno.EIO):
        os.pwrite(file, BLOCK, 0)
    with raises_errno(errno.EIO):
        os.pwritev(file, [BLOCK], 0)
    os.pwrite(file, BLOCK, 0)
    assert drive.bytes_written == 2 * len(BLOCK)


def test_reads_fail_until_healed(drive, file):
    os.pwrite(file, BLOCK, 0)
    drive.reads.fail(errno.EIO)
    for _ in range(3):
        with raises_errno(errno.EIO):
            os.pread(file, 1, 0)
    drive.heal()
    assert os.preadv(file, [bytearray(100)], 0) == drive.bytes_read == 100


def test_growing_and_opening_fail(drive, file, tmp_path):
    drive.growth.fail(errno.EDQUOT)
    drive.opens.fail(errno.EROFS)
    with raises_errno(errno.EDQUOT):
        os.ftruncate(file, 1)
    with raises_errno(errno.EDQUOT):
        os.posix_fallocate(file, 0, 1)
    with raises_errno(errno.EROFS):
        (tmp_path / "new").write_bytes(BLOCK)


def test_other_directories_are_spared(faults, file, tmp_path):
    faults.watch(tmp_path / "other").writes.fail(errno.EIO)
    faults.watch(str(tmp_path)[:-1]).writes.fail(errno.EIO)
    assert os.pwrite(file, BLOCK, 0) == len(BLOCK)


def test_short_transfers(drive, file):
    drive.writes.shorten(5)
    drive.reads.shorten(4)
    assert os.pwritev(file, [b"abc", b"defg"], 0) == 5
    assert os.pread(file, 5, 0) == b"abcd"


def test_corrupt_reads(drive, file):
    os.pwrite(file, BLOCK, 0)
    drive.corrupt_reads()
    assert sum(os.pread(file, len(BLOCK), 0)) == 1


def test_files_share_the_capacity(drive, file, tmp_path):
    drive.limit_capacity(3 * len(BLOCK))
    with tempfile.TemporaryFile(dir=tmp_path) as other:
        os.pwrite(other.fileno(), BLOCK, 0)
        with raises_errno(errno.ENOSPC):
            os.posix_fallocate(file, 0, 3 * len(BLOCK))
        assert os.pwrite(file, 3 * BLOCK, 0) == 2 * len(BLOCK)
        with raises_errno(errno.ENOSPC):
            os.pwrite(file, BLOCK, 2 * len(BLOCK))
    assert os.pwrite(file, BLOCK, 2 * len(BLOCK)) == len(BLOCK)


def test_readers_and_writers_share_the_rate(drive, file):
    os.pwrite(file, BLOCK, 0)
    drive.limit_rate(len(BLOCK) / 0.05)
    start = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            pool.submit(os.pwrite, file, BLOCK, 0)
            pool.submit(os.pread, file, len(BLOCK), 0)
    assert time.monotonic() - start >= 0.2


def test_held_writes_wait(drive, file):
    with ThreadPoolExecutor(1) as pool, drive.writes.hold():
        write = pool.submit(os.pwrite, file, BLOCK, 0)
        drive.writes.wait_until_held()
        assert os.pread(file, 1, 0) == b""
    assert write.result() == len(BLOCK)


def test_refused_flags(drive, file, tmp_path):
    drive.refuse_direct()
    drive.refuse_tmpfile()
    with raises_errno(errno.EOPNOTSUPP):
        os.open(tmp_path, os.O_TMPFILE | os.O_RDWR)
    for path in (tmp_path / "new", f"/proc/self/fd/{file}"):
        with raises_errno(errno.EINVAL):
            os.open(path, os.O_CREAT | os.O_RDWR | os.O_DIRECT)
    with raises_errno(errno.EINVAL):
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
