"""A small language model that needs no transformers, and a way to see whether logits were ever whole."""

import torch
from torch import nn

import offload
from offload.tiling.logits import deferred
from tests.harness.tiling import WIDTH, Mlp

VOCABULARY, TILE = 53, 16


class Gpt(nn.Module):
    def __init__(self, seed=0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(Mlp(), Mlp())
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.to(dtype)

    def forward(self, words):
        embedded = self.words(words)
        return self.head(embedded + self.blocks(embedded))


def words(*shape, seed=0):
    return torch.randint(VOCABULARY, shape or (3, 14), generator=torch.Generator().manual_seed(seed))


def attached(model, path, **options):
    offload.attach(model, path, **{"tile": TILE, "layers": [Mlp], **options})
    return model


def gradients(*models):
    """Returns the models' gradients, and clears them."""
    found = [weight.grad for model in models for weight in model.parameters()]
    for model in models:
        model.zero_grad()
    return found


def record_whole_logits(monkeypatch):
    """Returns a list that gets the shape of each lazy tensor that is computed whole."""
    shapes, compute = [], deferred.DeferredTensor._values

    def recorded(tensor):
        shapes.append(tuple(tensor.shape))
        return compute(tensor)

    monkeypatch.setattr(deferred.DeferredTensor, "_values", recorded)
    return shapes
