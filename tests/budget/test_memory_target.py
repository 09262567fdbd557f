"""`memory=` against torch's own allocator, whose counts don't depend on timing as a resident size does."""

import copy
import functools
import gc

import pytest
import torch

import offload
from tests.harness.parity import MIB, assert_same_bits
from tests.harness.training import OperatorCounter, tower

WIDTH, DEPTH, ROWS = 64, 8, 16
SIZES = [ROWS // 2, ROWS // 2, ROWS, ROWS // 4, ROWS]

pytestmark = pytest.mark.usefixtures("deterministic")


class Run:
    """Trains with momentum, and notes each step's peak above the memory that was in use at the start."""

    def __init__(self, device):
        self.device = device
        self.model = tower(depth=1, width=WIDTH).to(device)
        self.step(1)  # A real GPU's libraries allocate their workspaces at first use.
        self.model = tower(depth=DEPTH, width=WIDTH).to(device)
        gc.collect()
        self.base = torch.cuda.memory_allocated(device)

    def step(self, rows, context=None):
        batch = torch.randn(rows, 128, WIDTH, generator=torch.Generator().manual_seed(rows)).to(self.device)
        with context or torch.enable_grad():
            loss = self.model(batch).square().mean()
        loss.backward()

    def peaks(self, sizes, context=None):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        peaks = []
        for rows in sizes:
            torch.cuda.reset_peak_memory_stats(self.device)
            self.step(rows, context)
            optimizer.step()
            optimizer.zero_grad()
            peaks.append(torch.cuda.max_memory_allocated(self.device) - self.base)
        return peaks

    def weights(self):
        return [weight.detach().cpu() for weight in self.model.parameters()]


@functools.cache
def plain_training(device):
    run = Run(device)
    return max(run.peaks(SIZES)), run.weights()


@pytest.mark.parametrize("recompute", ["none", "all_but_attention", "auto", "to_ssd"])
@pytest.mark.slow
def test_the_target_holds_from_the_first_step_and_as_inputs_change(tmp_path, plain_cuda, recompute):
    peak, expected = plain_training(plain_cuda)
    room = peak // 2
    run = Run(plain_cuda)
    options = {"memory": run.base + room, "min_bytes": 0}
    if recompute == "to_ssd":
        handle = context = offload.to_ssd(tmp_path, **options)
    else:
        handle, context = offload.attach(run.model, tmp_path, recompute=recompute, **options), None
    peaks = run.peaks(SIZES, context)

    assert max(peaks) <= room
    assert_same_bits(run.weights(), expected)
    assert handle.stats.bytes_read > 0
    if recompute != "all_but_attention":  # That level has too little to keep to fill the room.
        assert peaks[-1] > 0.75 * room, "the room is not used"


def test_with_room_for_everything_nothing_is_written_or_recomputed(tmp_path, unslowed_device):
    model = tower().to(unslowed_device)
    batch = torch.randn(4, 64, 32, device=unslowed_device)

    def products_in_backward(model):
        loss = model(batch).square().mean()
        with OperatorCounter() as counter:
            loss.backward()
        return counter.calls["addmm"]

    assert products_in_backward(copy.deepcopy(model)) == 0
    handle = offload.attach(model, tmp_path, recompute="auto", min_bytes=0)
    assert products_in_backward(model) > 0
    written = handle.stats.bytes_written
    assert written > 0
    assert [products_in_backward(model) for _ in range(3)] == [0, 0, 0]
    assert handle.stats.bytes_written == written


def test_an_unreachable_target_gives_one_warning_and_the_right_result(tmp_path, unslowed_device):
    model = tower(width=WIDTH).to(unslowed_device)
    twin, batch = copy.deepcopy(model), torch.randn(ROWS, 128, WIDTH, device=unslowed_device)
    handle = offload.attach(model, tmp_path, recompute="auto", memory=2 * MIB, min_bytes=0)

    def train(model):
        for _ in range(3):
            model(batch).square().mean().backward()
        return [weight.grad for weight in model.parameters()]

    with pytest.warns(
        offload.OffloadWarning, match="can't be reached.*lowest peak was .* of weights"
    ) as given:
        gradients = train(model)
    assert len(given) == 1
    assert_same_bits(gradients, train(twin))
    assert handle.stats.bytes_read >= 3 * batch.nbytes


def test_the_users_peak_counter_is_left_alone(tmp_path, plain_cuda):
    run = Run(plain_cuda)
    torch.empty(256 * MIB, dtype=torch.uint8, device=plain_cuda)
    peak = torch.cuda.max_memory_allocated(plain_cuda)
    handle = offload.attach(run.model, tmp_path, recompute="auto", memory=run.base + 32 * MIB, min_bytes=0)
    for _ in range(2):
        run.step(ROWS // 2)
    assert handle.stats.bytes_read > 0
    assert torch.cuda.max_memory_allocated(plain_cuda) == peak


def peaks_with_loss_outside(device, path, distils, earlier_peak=0, **options):
    """As shares of the room. `distils` says for each step whether it has a loss that takes most of that."""
    model = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(6))
    )
    batch, head = torch.randn(1024, WIDTH, device=device), torch.randn(WIDTH, 3 * WIDTH, device=device)
    model.to(device)(batch).sum().backward()
    gc.collect()
    base, room = torch.cuda.memory_allocated(device), 13 * batch.nbytes
    torch.cuda.reset_peak_memory_stats(device)
    torch.empty(earlier_peak, dtype=torch.uint8, device=device)
    offload.attach(model, path, memory=base + room, min_bytes=0, **options)
    peaks = []
    for is_distilling in distils:
        output = model(batch)
        ((output @ head).log_softmax(-1) if is_distilling else output).mean().backward()
        del output
        peaks.append((torch.cuda.max_memory_allocated(device) - base) / room)
        torch.cuda.reset_peak_memory_stats(device)
    return peaks


@pytest.mark.parametrize("earlier_peak", [0, 64 * MIB], ids=["highest so far", "below an earlier peak"])
@pytest.mark.parametrize("recompute", ["none", "auto"])
def test_a_loss_outside_the_model_counts(tmp_path, plain_cuda, recompute, earlier_peak):
    peaks = peaks_with_loss_outside(plain_cuda, tmp_path, [True] * 3, earlier_peak, recompute=recompute)
    assert 0.5 < max(peaks[1:]) <= 1


def test_a_loss_that_appears_later_overshoots_once_and_says_so(tmp_path, plain_cuda):
    with pytest.warns(offload.OffloadWarning, match="A step went .* over memory") as given:
        peaks = peaks_with_loss_outside(plain_cuda, tmp_path, [False, False, True, True, True])
    assert [peak > 1 for peak in peaks] == [False, False, True, False, False]
    assert len(given) == 1


class StoredSmall(torch.nn.Sequential):
    """Its weights are cast up for each call, as with diffusers' layerwise casting."""

    def __init__(self, width):
        super().__init__(torch.nn.Linear(width, 4096), torch.nn.Tanh(), torch.nn.Linear(4096, width))
        self.requires_grad_(False).half()

    def forward(self, hidden):
        self.float()
        hidden = super().forward(hidden)
        self.half()
        return hidden


def test_weights_that_are_cast_for_each_call_count(tmp_path, plain_cuda):
    run = Run(plain_cuda)
    run.model = tower(StoredSmall, DEPTH, WIDTH).to(plain_cuda)
    gc.collect()
    run.base, room = torch.cuda.memory_allocated(plain_cuda), 16 * MIB
    handle = offload.attach(run.model, tmp_path, recompute="auto", memory=run.base + room, min_bytes=0)
    assert max(run.peaks([1] * 3)) <= room
    assert handle.report.recomputed
