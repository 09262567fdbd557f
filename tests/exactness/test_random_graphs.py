"""Random programs give the same gradients and the same errors with offloading as without."""

import contextlib
import functools
import inspect
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import offload
from offload.engine.devices import CudaDevice, Device
from tests.harness.leaks import nothing_left_behind, untangle
from tests.harness.parity import bits
from tests.harness.scenarios import IN_PLACE_ERROR

SIDE = 48  # Every value is a square matrix, so that any two can be combined. One spans a few pages.


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def in_a_dispatch_mode(a, b):
    with PassThrough():
        return (a * b).tanh()


def selectively_checkpointed(a, b):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
    knows_hooks = "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters
    options = {"respect_saved_tensors_hooks": True} if knows_hooks else {}
    return checkpoint(lambda p, q: (p * q).sin(), a, b, use_reentrant=False, context_fn=contexts, **options)


# Each takes two values and makes a third.
OPERATIONS = {
    "saves-input": lambda a, b: (a + b).sin(),
    "saves-output": lambda a, b: a.tanh(),
    "saves-both": lambda a, b: a * b,
    "saves-indices": lambda a, b: a.sort(stable=True).values,
    "saves-mask": lambda a, b: torch.where(a > b, a, b.to(a.dtype)),
    "saves-slices": lambda a, b: torch.mul(*torch.cat([a, b], 1).chunk(2, 1)),
    "matmul": lambda a, b: (a.float() @ b.float()).tanh(),
    "complex": lambda a, b: (torch.complex(a.float(), b.float()).conj() * (b.float() + 1j)).conj().imag,
    "checkpoint": lambda a, b: checkpoint(lambda p, q: (p * q).sin(), a, b, use_reentrant=False),
    "transpose": lambda a, b: a.t(),
    "expand": lambda a, b: a[5:6].expand(SIDE, SIDE),
    "offset": lambda a, b: torch.cat([a, b])[7 : 7 + SIDE],
    "detach": lambda a, b: a.detach(),
    "double": lambda a, b: a.double(),
    "bfloat16": lambda a, b: a.bfloat16(),
    "in-place": lambda a, b: a.mul_(b.clone()),
    "in-place-output": lambda a, b: (a + b).tanh_(),
    "in-place-view": lambda a, b: (a[3].add_(1), a)[1],
    "silent": lambda a, b: (a.data[2].fill_(0.5), a)[1],
    "swap-data": lambda a, b: (setattr(a, "data", b.detach().to(a.dtype) + 1), a)[1],
    "in-a-mode": in_a_dispatch_mode,
    "selective": selectively_checkpointed,
}
ACTIONS = ["drop", "drop-all-but", "flush", "backward", "backward-retaining", "backward-creating"]


class Machine:
    """Runs a program, and logs every gradient and error."""

    def __init__(self, ssd, device):
        generator = torch.Generator().manual_seed(0)
        self.ssd = ssd
        self.leaves = [torch.randn(SIDE, SIDE, generator=generator).to(device).requires_grad_() for _ in "ab"]
        self.values = []
        self.log = []

    def run(self, program):
        for name, first, second, offloaded in program:
            if not self.values:
                with self.ssd:
                    self.values = [(leaf + 1).sin() for leaf in self.leaves]
            with self.ssd if offloaded else contextlib.nullcontext():
                self._execute(name, -1 - first % len(self.values), -1 - second % len(self.values))
        while self.values:
            loss = self.values.pop().sum()
            self.ssd.flush()
            self._backward(loss, retain_graph=True)
        return self.log

    def _execute(self, name, first, second):
        match name:
            case "drop":
                del self.values[first]
            case "drop-all-but":
                self.values = [self.values[first]]
            case "flush":
                self.ssd.flush()
            case "backward":
                self._backward(self.values.pop(first).sum())
            case "backward-retaining":
                self._backward(self.values[first].sum(), retain_graph=True)
            case "backward-creating":
                self.values += self._backward(self.values[first].sum(), create_graph=True)
            case _:
                with self._errors_logged():
                    self.values.append(OPERATIONS[name](self.values[first], self.values[second]))

    def _backward(self, loss, **options):
        with self._errors_logged():
            gradients = torch.autograd.grad(loss, self.leaves, materialize_grads=True, **options)
            self.log += [bits(gradient).numpy().tobytes() for gradient in gradients]
            return gradients
        return []

    @contextlib.contextmanager
    def _errors_logged(self):
        try:
            yield
        except RuntimeError as error:
            self.log.append((type(error), IN_PLACE_ERROR if IN_PLACE_ERROR in str(error) else str(error)))
            untangle(error)


instructions = st.tuples(
    st.sampled_from([*OPERATIONS, *ACTIONS]) | st.sampled_from([*list(OPERATIONS)[:4], *ACTIONS[:3]]),
    st.integers(0, 3),
    st.integers(0, 5),
    st.sampled_from([True, True, True, False]),
)


def check_random_programs(path, device, examples, longest):
    moved = []
    # Its first call imports modules, and leaves its caller's frames to the garbage collector.
    for name in ("checkpoint", "in-a-mode", "selective"):
        OPERATIONS[name](torch.ones(1), torch.ones(1))

    @seed(0)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        program=st.lists(instructions, min_size=8, max_size=longest),
        keep=st.sampled_from([0, 30_000]),
        min_bytes=st.sampled_from([0, 5000]),
    )
    def check(program, keep, min_bytes):
        ssd = offload.to_ssd(path, keep=keep, min_bytes=min_bytes)
        with nothing_left_behind():
            offloaded = Machine(ssd, device).run(program)
        assert offloaded == Machine(offload.to_ssd(enabled=False), device).run(program)
        # Every program starts by saving two storages that nothing else holds.
        assert ssd.stats.bytes_written > 0 or {"in_use", "keep", "needed_soon"} & set(ssd.stats.bytes_kept)
        moved.append(ssd.stats.bytes_read > 0)

    check()
    assert sum(moved) > 0.8 * len(moved)


@pytest.mark.parametrize("window", [0, 1 << 20], ids=["no-window", "wide-window"])
def test_random_programs(tmp_path, window):
    with mock.patch.object(Device, "window", window):
        check_random_programs(tmp_path, "cpu", examples=75, longest=30)


def test_random_programs_on_cuda(tmp_path, cuda):
    with mock.patch.object(CudaDevice, "window", 0):
        check_random_programs(tmp_path, cuda, examples=5, longest=12)
