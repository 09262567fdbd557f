"""A small language model, and the peaks of its steps as torch's own allocator counts them."""

import contextlib
import gc
import warnings

import torch
from torch import nn

import offload
from tests.harness.training import Block

WIDTH = 64


class LanguageModel(nn.Module):
    """Only its layers' vectors train, as with adapters."""

    def __init__(self, words=512, depth=3, block=Block, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.Sequential(*(block(width) for _ in range(depth)))
        self.head = nn.Linear(width, words, bias=False)
        for weight in self.parameters():
            weight.requires_grad_(weight.dim() == 1)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)))


def tokens_for(model, rows=8, length=128):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(len(model.embedding.weight), (rows, length), generator=generator).to(
        model.head.weight.device
    )


def cross_entropy(model, tokens):
    logits = model(tokens)
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()), logits


def in_use():
    gc.collect()
    return torch.cuda.memory_allocated()


def step(model, tokens, loss_of=cross_entropy):
    """Returns the peak, and the loss and gradients on the CPU. The logits live through backward."""
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    loss, _logits = loss_of(model, tokens)
    if torch.is_grad_enabled():
        loss.backward()
    results = [
        loss.detach().cpu(),
        *(each.grad.cpu() for each in model.parameters() if each.grad is not None),
    ]
    model.zero_grad()
    return torch.cuda.max_memory_allocated() if tokens.is_cuda else None, results


@contextlib.contextmanager
def collecting_warnings():
    """Yields a list that has the texts of our warnings once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is offload.OffloadWarning]
