"""Small models, and a comparison of their tiled training with plain PyTorch's."""

import warnings

import torch
from torch import nn

import offload

WIDTH, TILE = 8, 16


class Mlp(nn.Module):
    """`middle(self, hidden)` comes between its two products."""

    def __init__(self, middle=None):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.middle = middle

    def forward(self, hidden):
        hidden = self.up(hidden).tanh()
        return self.down(self.middle(self, hidden) if self.middle else hidden)


def tokens(*shape):
    shape = shape or (2, 40)
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(1)).requires_grad_()


def attach(model, path, **options):
    return offload.attach(model, path, **{"tile": TILE, "layers": [Mlp], "min_bytes": 0, **options})


def train(model, hidden=None):
    """The output and all gradients of one step."""
    hidden = tokens() if hidden is None else hidden
    output = model(hidden)
    output.square().mean().backward()
    return [output, hidden.grad, *(weight.grad for weight in model.parameters())]


def assert_within_rounding(actual, expected, tolerance=1e-4):
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got is None) == (wanted is None), f"result {number} is missing"
        if wanted is not None:
            assert got.shape == wanted.shape
            assert (got - wanted).float().norm() <= tolerance * wanted.float().norm() + 1e-7, (
                f"result {number} is off by {(got - wanted).norm() / wanted.norm():.1e}"
            )


def compare(program, path, tolerance=1e-4, **options):
    """Runs `program(attach)` plainly, and with tiles. Returns the report of the second run."""
    handles = []
    torch.manual_seed(0)
    expected = program(lambda model: model)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`tile` found nothing")
        actual = program(lambda model: handles.append(attach(model, path, **options)) or model)
    assert_within_rounding(actual, expected, tolerance)
    return handles[0].report


def assert_refused(report, cause):
    assert "Mlp" not in report.tiled
    assert any(note.startswith("Mlp is not tiled") and cause in note for note in report.notes), report.notes


def came_from_tiles(output):
    return type(output.grad_fn).__name__ == "_TiledBackward"
