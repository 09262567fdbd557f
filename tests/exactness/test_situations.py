"""Five situations in which users found other offloaders wrong."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import offload
from tests.harness.parity import KIB, assert_parity, assert_same_bits, chain, leaf


def train(model, batches, ssd=None, scaler=None):
    """A copy of the model, trained. Returns its losses and weights."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    device = next(model.parameters()).device
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    losses = []
    for inputs, labels in batches():
        optimizer.zero_grad()
        with ssd or contextlib.nullcontext(), torch.autocast(device.type, torch.float16, scaler.is_enabled()):
            loss = functional.cross_entropy(model(inputs), labels)
        if ssd:
            ssd.flush()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return [*losses, *model.parameters()]


def assert_trains_alike(model, batches, path, make_scaler=lambda: None):
    ssd = offload.to_ssd(path, min_bytes=0)
    trained = train(model, batches, ssd, make_scaler())
    assert_same_bits(trained, train(model, batches, None, make_scaler()))
    assert not torch.equal(trained[-1], list(model.parameters())[-1])
    assert ssd.stats.bytes_written == ssd.stats.bytes_read > 0
    return ssd.stats


def classifier(device):
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)


def data(rows=64):
    return torch.randn(rows, 16), torch.randint(4, (rows,))


class CifarNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.offloading = contextlib.nullcontext()
        self.convolutions = nn.ModuleList(nn.Conv2d(i, o, 5, padding=2) for i, o in [(3, 4), (4, 8), (8, 8)])
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(8 * 4 * 4, 16), nn.Linear(16, 10))

    def forward(self, images):
        with self.offloading:
            for convolution in self.convolutions:
                images = functional.max_pool2d(convolution(images), 2)
            return self.head(images)


def test_a_cnn_with_the_with_inside_its_forward(tmp_path, device):
    model = CifarNet().to(device)
    images, labels = torch.randn(4, 3, 32, 32).to(device), torch.randint(10, (4,)).to(device)
    ssd = offload.to_ssd(tmp_path, min_bytes=0)

    def gradients(offloading):
        model.offloading = offloading
        loss = functional.cross_entropy(model(images), labels)
        ssd.flush()
        return torch.autograd.grad(loss, list(model.parameters()))

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_same_bits(gradients(ssd), gradients(contextlib.nullcontext()))
    pooled = 4 * (4 * 16 * 16 + 8 * 8 * 8 + 8 * 4 * 4)
    floats = 4 * pooled + pooled + 4 * 16
    assert ssd.stats.bytes_read == 4 * floats + 8 * pooled  # MaxPool's indices are int64.


def test_pinned_batches_moved_without_blocking(tmp_path, cuda):
    pinned = [[tensor.pin_memory() for tensor in data()] for _ in range(2)]

    def batches():
        return ([tensor.to(cuda, non_blocking=True) for tensor in batch] for batch in pinned)

    assert_trains_alike(classifier(cuda), batches, tmp_path)


def test_every_tensor_comes_back_on_the_device_it_left(tmp_path, cuda):
    x = leaf(8 * KIB)
    with offload.to_ssd(tmp_path, min_bytes=0) as ssd:
        nodes = [(x + 1).to(cuda, non_blocking=True).sin(), (x + 1).sin(), (x + 1).pin_memory().sin()]
    ssd.flush()
    saved = [node.grad_fn._saved_self for node in nodes]
    assert_same_bits(saved, [(x + 1).to(cuda), x + 1, x + 1])
    assert [tensor.is_pinned() for tensor in saved] == [False, False, True]
    assert (ssd.stats.bytes_read, ssd.stats.bytes_kept) == (16 * KIB, {"pinned": 8 * KIB})


def test_autocast_with_a_grad_scaler(tmp_path, device):
    batch = [tensor.to(device) for tensor in data()]
    assert_trains_alike(
        classifier(device), lambda: [batch] * 2, tmp_path, lambda: torch.amp.GradScaler(device.type, 256)
    )


def test_four_float_types_in_one_graph(tmp_path, device):
    x = leaf(4 * KIB, device)

    def forward():
        hidden = x
        for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            hidden = hidden.to(dtype).sin()
        return hidden.sum()

    assert assert_parity(forward, [x], tmp_path).bytes_read == (8 + 4 + 2 + 2) * KIB


@pytest.fixture
def no_numpy(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("a tensor was converted to NumPy")

    monkeypatch.setattr(torch.Tensor, "numpy", refuse)
    monkeypatch.setattr(torch.Tensor, "__array__", refuse)


@pytest.mark.usefixtures("no_numpy")
def test_a_data_set_that_lives_on_the_device_is_not_written(tmp_path, device):
    inputs, labels = (tensor.to(device) for tensor in data(rows=4096))
    stats = assert_trains_alike(
        classifier(device), lambda: [(inputs[i : i + 8], labels[i : i + 8]) for i in (0, 8)], tmp_path
    )
    assert stats.bytes_written < labels.nbytes
    assert stats.bytes_kept["in_use"] >= inputs.nbytes
    assert inputs.untyped_storage().resizable()


@pytest.mark.usefixtures("no_numpy")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_data_loader_with_workers(tmp_path, unslowed_device):
    device = unslowed_device  # A GPU's streams are slowed by a dispatch mode, which a worker would inherit.
    loader = DataLoader(TensorDataset(*data()), batch_size=32, num_workers=2)

    def batches():
        return ([tensor.to(device) for tensor in batch] for batch in loader)

    stats = assert_trains_alike(classifier(device), batches, tmp_path)
    assert stats.bytes_kept["in_use"] >= 64 * (16 * 4 + 8)


def test_cuda_as_the_default_device(tmp_path, cuda):
    on_cpu, on_gpu = leaf(8 * KIB), leaf(8 * KIB, cuda)
    torch.set_default_device("cuda")
    try:
        ssd = offload.to_ssd(tmp_path, min_bytes=0)
        generators = [torch.get_rng_state(), torch.cuda.get_rng_state()]
        with ssd:
            loss = chain(on_cpu, 2) + chain(on_gpu, 2)
        ssd.flush()
        offloaded = torch.autograd.grad(loss, [on_cpu, on_gpu])
        assert_same_bits([torch.get_rng_state(), torch.cuda.get_rng_state()], generators)
        assert_same_bits(
            offloaded, torch.autograd.grad(chain(on_cpu, 2) + chain(on_gpu, 2), [on_cpu, on_gpu])
        )
    finally:
        torch.set_default_device(None)
    assert ssd.stats.bytes_read == 4 * 8 * KIB
