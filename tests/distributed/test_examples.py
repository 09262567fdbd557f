"""The examples that `torchrun` launches."""

import re
from pathlib import Path

import pytest

from tests.harness.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["fsdp2.py", "pipeline.py"])
@pytest.mark.slow
def test_both_ranks_move_bytes_on_their_own_drives(tmp_path, example):
    output = run_ranks(EXAMPLES / example, tmp_path / "nvme{local_rank}").stdout
    assert len(re.findall(r"^read +[\d.]+ MiB", output, re.MULTILINE)) == 2, output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nvme0", "nvme1"]
