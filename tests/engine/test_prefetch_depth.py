"""A CPU prefetches only as many small blocks as the drive's workers can read at once."""

import pytest
import torch

import offload

BLOCKS, BLOCK_BYTES = 200, 64 << 10


@pytest.mark.parametrize(("keep", "most_blocks"), [(0, 8), (12 * BLOCK_BYTES, 12)])
def test_small_blocks_dont_fill_the_window(tmp_path, keep, most_blocks):
    hidden, ahead = torch.randn(BLOCK_BYTES // 4, requires_grad=True), []
    with offload.to_ssd(tmp_path, min_bytes=0, keep=keep) as ssd:
        for _ in range(BLOCKS):
            hidden = hidden.sin()
            hidden.register_hook(lambda _: ahead.append(policy.resident_bytes // BLOCK_BYTES))
    ssd.flush()
    policy = ssd._run.engine.scheduler_for(hidden.device).policy
    hidden.sum().backward()
    assert max(ahead) == most_blocks
    assert ssd.stats.prefetch_misses <= 1
