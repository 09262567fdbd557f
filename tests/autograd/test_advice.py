"""Offloading that does little says so, once, with the remedy."""

import warnings

import pytest
import torch

import offload
from tests.harness.parity import KIB, MIB, chain, gradients, leaf


def warnings_of(forward, x, path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            gradients(forward, [x], offload.to_ssd(path, **options), flush=False)
    return [str(warning.message) for warning in caught if warning.category is offload.OffloadWarning]


def test_activations_that_someone_holds(tmp_path):
    x = leaf(8 * MIB)
    cache = []

    def forward():
        cache[:] = [x + 1]
        for _ in range(5):
            cache.append(cache[-1].sin())
        return cache[-1].sum()

    (message,) = warnings_of(forward, x, tmp_path)
    assert "Nothing was offloaded, although 40.0 MiB" in message
    assert "use_cache" in message


def test_activations_below_min_bytes(tmp_path):
    x = leaf(8 * MIB)
    (message,) = warnings_of(lambda: chain(x, 5), x, tmp_path, min_bytes="1GiB")
    assert "below `min_bytes`" in message


@pytest.mark.parametrize(("nbytes", "options"), [(8 * MIB, {"keep": "1GiB"}), (8 * KIB, {})])
def test_a_run_that_fits_or_is_tiny_is_left_in_peace(tmp_path, nbytes, options):
    x = leaf(nbytes)
    assert warnings_of(lambda: chain(x, 5), x, tmp_path, **options) == []


def test_a_whole_model_compile(tmp_path):
    x, weight = leaf(8 * MIB), torch.randn(8, 8, requires_grad=True)

    @torch.compile(backend="aot_eager")
    def model(hidden):
        for _ in range(6):
            hidden = (hidden @ weight).tanh()
        return hidden.sum()

    (message,) = warnings_of(lambda: model(x.view(-1, 8)), x, tmp_path)
    assert "Compile each block" in message


def test_a_step_that_mostly_waits(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.Device.window", 0)
    x = leaf(256 * KIB)
    (message,) = warnings_of(lambda: chain(x, 8), x, tmp_path, max_write_rate="2MiB")
    assert "waiting for the drive" in message
    assert "`keep`" in message


def test_a_directory_in_ram():
    with pytest.warns(offload.OffloadWarning, match="/dev/shm is in RAM"):
        offload.to_ssd("/dev/shm", min_bytes=12345)
