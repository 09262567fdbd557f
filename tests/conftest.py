"""Fixtures and markers for every test. The machinery behind them is in `tests/harness`."""

import gc
import math
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pytest
import torch

from offload.report import alerts
from tests.harness import machine, relay, standin, streams
from tests.harness.faults import Faults

# For deterministic matrix products. cuBLAS reads it once, when it starts.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

_CUDA_FIXTURES = {"cuda", "plain_cuda", "second_cuda"}
_FROZEN_MODULES = pytest.StashKey[int]()
_MARKERS = [
    "cuda: runs on a GPU, or else on the CUDA stand-in (the CUDA fixtures add this marker)",
    "slow: takes about ten seconds or more, so `make test` leaves it to `make test-slow`",
    "standin: needs the CUDA stand-in's controls, so it is skipped on a real GPU",
]


@pytest.fixture(autouse=True)
def one_thread() -> Iterator[None]:
    """On tensors this small, more threads only spin and take the cores from the I/O workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_stall_warning() -> Iterator[None]:
    """Test graphs compute next to nothing, so whether it is given would depend on the machine's load."""
    with mock.patch.object(alerts, "_NOTABLE_STALL_SECONDS", math.inf):
        yield


@pytest.fixture
def contained(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Trainers write to the working directory, set variables, and share one state in the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def only_these_drives(monkeypatch: pytest.MonkeyPatch) -> None:
    """The `disk` cap is the whole process's, and earlier tests' models may still hold scratch space."""
    monkeypatch.setattr("offload.storage.scratch.space._drives", weakref.WeakValueDictionary())


@pytest.fixture
def search_only_tests(monkeypatch: pytest.MonkeyPatch) -> None:
    """`verify` and `plan` follow a step's references, which takes seconds once every library is loaded.

    The examples in the docs still get the whole search.
    """
    packages = {name.partition(".")[0] for name in sys.modules}
    monkeypatch.setattr("offload.model.reachable._LIBRARIES", packages - {"tests"})


@pytest.fixture(params=streams.SCHEDULES)
def cuda(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """The first CUDA device, once with its default stream slow and once with its other streams slow."""
    with streams.scheduled(request.param):
        yield torch.device("cuda", 0)


@pytest.fixture
def plain_cuda() -> Iterator[torch.device]:
    """The first CUDA device, at full speed."""
    with streams.scheduled(None):
        yield torch.device("cuda", 0)


@pytest.fixture
def second_cuda() -> torch.device:
    """Another CUDA device, for a test that also uses `cuda` or `plain_cuda`."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in streams.SCHEDULES)])
def device(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """The CPU, then the first CUDA device under each schedule."""
    if request.param == "cpu":
        yield torch.device("cpu")
    else:
        with streams.scheduled(request.param):
            yield torch.device("cuda", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def unslowed_device(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """The CPU, then the first CUDA device at full speed."""
    if request.param == "cpu":
        yield torch.device("cpu")
    else:
        with streams.scheduled(None):
            yield torch.device("cuda", 0)


@pytest.fixture
def deterministic() -> Iterator[None]:
    """Without this, two runs of a real model on a GPU differ anyway."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def faults() -> Iterator[Faults]:
    """The system-call fault injector."""
    injector = Faults()
    yield injector
    injector.reset()


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if standin.is_loaded():
        standin.simulate_kernels()
    relay.install(config, _preloads_for)


def pytest_itemcollected(item: pytest.Item) -> None:
    if _CUDA_FIXTURES & _fixtures_of(item) or item.get_closest_marker("standin"):
        item.add_marker(pytest.mark.cuda)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    _freeze_imports(item.config)
    if item.get_closest_marker("standin"):
        machine.require_standin()
    elif item.get_closest_marker("cuda"):
        machine.require_cuda()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Iterator[None]:
    """Make an exception in a simulated kernel fail the test that launched it."""
    try:
        return (yield)
    finally:
        if standin.is_loaded():
            standin.reset()


def _freeze_imports(config: pytest.Config) -> None:
    """Spares the garbage collector torch and the trainers, which add most of a second to each full pass."""
    if len(sys.modules) > config.stash.get(_FROZEN_MODULES, 0) + 100:
        config.stash[_FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()


def _fixtures_of(item: pytest.Item) -> set[str]:
    return set(getattr(item, "fixturenames", ()))


def _preloads_for(item: pytest.Item) -> machine.Preloads:
    if item.get_closest_marker("cuda") and machine.uses_standin():
        return machine.Preloads(standin=True, faults=True)  # One child serves both kinds of CUDA test.
    return machine.Preloads(faults="faults" in _fixtures_of(item))
