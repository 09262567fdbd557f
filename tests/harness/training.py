"""Two training steps, and all that they leave behind."""

import copy
import random
import secrets
from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import offload
from tests.harness.parity import assert_same_bits

LEVELS = ["cheap", "all_but_attention", "all"]


def train(model, loss_of, steps=2, micro_batches=1, autocast=False):
    """Losses, gradients, buffers, and the next random numbers."""
    torch.manual_seed(1)
    random.seed(1)
    device = next(model.parameters()).device
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, results = torch.optim.SGD(weights, lr=0.05), []
    for _ in range(steps):
        for _ in range(micro_batches):
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = loss_of(model)
            loss.backward()
            results.append(loss.detach())
        results += [weight.grad for weight in weights if weight.grad is not None]
        optimizer.step()
        optimizer.zero_grad()
    return [
        *results,
        *model.buffers(),
        torch.rand(3),
        torch.rand(3, device=device),
        torch.tensor(random.random()),
    ]


def attach_flushing(model, path, **options):
    """It waits for the drive after each forward, so that no count depends on how fast that is."""
    handle = offload.attach(model, path, **{"min_bytes": 0, **options})
    model.register_forward_hook(lambda *_: handle._offloader.flush())
    return handle


def assert_trains_alike(model, loss_of, path, options, reference=None, **settings):
    """`reference` has the options of the other run, which is otherwise plain. Returns the handle."""
    twin = copy.deepcopy(model)
    if reference:
        offload.attach(twin, path, keep="1GiB", **reference)
    handle = attach_flushing(model, path, **options)
    assert_same_bits(train(model, loss_of, **settings), train(twin, loss_of, **settings))
    assert handle.stats.bytes_read > 0 or handle.stats.bytes_kept.get("host")
    return handle


class Log:
    """A list for what a test observes inside a layer. A real list would lose what a second run appends."""

    def __new__(cls):
        return object.__new__(cls)  # Snapshots leave an object alone if its class has its own `__new__`.

    def __init__(self):
        self.items = []

    def append(self, item):
        self.items.append(item)


def garbage():
    """A number that no snapshot can make repeat itself."""
    return float(secrets.randbelow(1 << 20))


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


class Block(nn.Module):
    """Four products, of which a second run needs three, and one attention."""

    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def attend(self, query, key, value):
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    def forward(self, hidden):
        attended = self.attend(*self.qkv(self.norm(hidden))[:, None].chunk(3, -1))[:, 0]
        hidden = hidden + self.out(attended)
        return hidden + self.mlp(hidden)


def tower(block=Block, depth=3, width=32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), *(block(width) for _ in range(depth)))


def loss_on(*shape, device="cpu"):
    batch = torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(device)
    return lambda model: model(batch).float().square().mean()
