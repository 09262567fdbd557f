"""Two gloo ranks under each kind of parallelism. `cases.py` is what they run."""

import pytest
import torch

from tests.distributed import cases
from tests.harness.parity import assert_same_bits
from tests.harness.ranks import run_ranks

pytestmark = pytest.mark.slow

each_case = pytest.mark.parametrize("case", cases.CASES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(cases.__file__, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(cases.RANKS)]


@each_case
def test_gradients_and_final_weights_are_identical(ranks, case):
    for results in ranks:
        assert_same_bits(results[case]["tensors"], results[case]["expected"])


@each_case
def test_every_stage_on_every_rank_moves_bytes(ranks, case):
    # Each layer saves a tensor of this size or more. The first's and the last's may still be in use.
    least = cases.STEPS * (cases.LAYERS - 2) * cases.ROWS * cases.WIDTH * 4
    for results in ranks:
        for stats in results[case]["stats"]:
            assert stats.bytes_written >= least
            assert stats.bytes_read >= least


@each_case
def test_no_weights_are_written(ranks, case):
    for results in ranks:
        assert {nbytes % cases.ROWS for nbytes in results[case]["sizes"]} == {0}


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_prefetch_follows_the_micro_batch_whose_backward_is_running(ranks, schedule):
    for results in ranks:
        (stats,) = results[schedule]["stats"]
        assert stats.prefetch_misses < 0.1 * stats.reads


def test_prefetch_foresees_the_weights_pass_of_a_zero_bubble_schedule(ranks):
    for results in ranks:
        for stats in results["zero_bubble"]["stats"]:
            assert stats.prefetch_misses < 0.1 * stats.reads


def test_streamed_weights_work_with_ddp_and_are_refused_with_fsdp(ranks):
    for results in (each["streamed"] for each in ranks):
        assert_same_bits(results["tensors"], results["expected"])
        assert (
            results["stats"].weight_bytes_read > cases.STEPS * results["stats"].weight_bytes_written / 2 > 0
        )
        assert "FSDP, which already shards" in results["refusal"]


def test_a_shared_directory_is_left_empty(folder):
    assert list((folder / "shared").iterdir()) == []


def test_placeholders_give_each_rank_its_own_directory(folder, ranks):
    for rank, results in enumerate(ranks):
        (file,) = results["placeholders"]["files"]
        assert file.startswith(f"{folder}/own/drive{10 + rank}/rank{rank}/")
        assert results["placeholders"]["stats"][0].bytes_written > 0


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2"])
def test_auto_may_tile_on_one_rank_alone(ranks, parallelism):
    for rank, results in enumerate(ranks):
        gradients, report, plain, warnings = results["auto"][parallelism]
        assert bool(report.tiled) == (rank == 0)
        assert sum("in tiles from now on" in warning for warning in warnings) == (rank == 0)
        for actual, expected in zip(gradients, plain, strict=True):
            assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2"])
def test_whole_layers_in_tiles_are_within_rounding(ranks, parallelism):
    for results in ranks:
        tiled, report, untiled = results["whole_layers"][parallelism]
        assert "tiled 2 whole layers" in report.coverage
        for actual, expected in zip(tiled, untiled, strict=True):
            assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp1", "fsdp2"])
def test_a_tiled_language_model_is_within_rounding(ranks, parallelism):
    for results in ranks:
        tiled, report, untiled = results["language_model"][parallelism]
        assert {"LlamaMLP", "Linear"} <= report.tiled.keys()
        assert "whole logits" not in str(report)
        for actual, expected in zip(tiled, untiled, strict=True):
            assert (actual - expected).norm() <= 1e-5 * expected.norm()
