"""The table of training comparisons in `benchmarks/`, and the checks of its runner."""

import dataclasses
from argparse import Namespace

import pytest
import torch

from benchmarks import training
from benchmarks.cases import CASES
from offload import OffloadError
from offload.benchmark.measurements import DiskTraffic
from offload.benchmark.trainer import Setup, StepResult
from offload.benchmark.training import VariantResult
from offload.benchmark.variants import Traffic, variant_named
from offload.options import Config

CONFIG = Config(("unused",))
MOVED = Traffic(512, 512, 0.0)


def with_flags(name, **flags):
    unset = dict.fromkeys([*training.SIZES, "variant", "rounds", "dtype"])
    return training.with_flags(CASES[name], Namespace(**unset | flags))


def result(variant, seconds=1.0, growth=100, traffic=MOVED, on_disk=512):
    step = StepResult(1.0, "", seconds, growth, growth, traffic, DiskTraffic(on_disk, on_disk))
    return VariantResult(variant, Setup(None, CONFIG, torch.device("cpu")), [step, step])


@pytest.mark.parametrize("name", CASES)
def test_every_variant_of_a_case_is_valid(name):
    variants = [variant_named(each) for each in with_flags(name).variants]
    assert all(variant.model_options(CONFIG) for variant in variants)
    assert variants[-1].uses_offload


def test_a_resized_case_keeps_its_proportions_and_loses_its_targets():
    assert with_flags("weights", rounds=1).most_time == 1.10
    narrow = with_flags("weights", width=384)
    assert narrow.workload == dataclasses.replace(
        CASES["weights"].workload, width=384, intermediate=1344, heads=6, key_value_heads=1
    )
    assert narrow.most_time is None
    with pytest.raises(OffloadError, match="--width: ResNet50 has no such size"):
        with_flags("resnet-glibc", width=64)


def test_pinned_ram_follows_the_size_of_the_model():
    assert with_flags("gpu-ram").variants[-1].endswith("host=6912MiB")
    assert with_flags("gpu-ram", length=64, width=128).variants[-1].endswith("host=16MiB")


def test_missed_targets_are_named():
    plain = result("plain")
    assert not list(training.missed_targets(CASES["llama-glibc"], [plain, result("offload", 1.1, 25)]))
    assert len(list(training.missed_targets(CASES["llama-glibc"], [plain, result("offload", 1.2, 26)]))) == 2
    three = [plain, result("checkpoint", 1.05), result("offload", 1.1)]
    assert list(training.missed_targets(CASES["llama-tcmalloc-2"], three)) == ["checkpoint is faster"]


def test_bytes_must_have_moved_and_linux_must_have_seen_them():
    training.check_traffic(result("offload"))
    with pytest.raises(OffloadError, match="offloaded nothing"):
        training.check_traffic(result("offload", traffic=Traffic()))
    with pytest.raises(OffloadError, match="that Linux didn't see"):
        training.check_traffic(result("offload", on_disk=0))
