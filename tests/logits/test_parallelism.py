"""Logits stay lazy on their way out through DDP and FSDP, whose ranks have different numbers of tiles."""

import pytest
import torch

from tests.harness.ranks import run_ranks
from tests.harness.tiling import assert_within_rounding
from tests.logits import ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(ranks.__file__, folder)
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("wrapper", ranks.WRAPPERS)
def test_a_loss_outside_the_model_and_an_evaluation(results, wrapper):
    for (tiled, report), (untiled, _) in (each[wrapper] for each in results):
        assert_within_rounding(tiled, untiled, 1e-9)
        assert "the head" in report.coverage
        assert "whole logits" not in str(report)
