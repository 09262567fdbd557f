"""The two small models that `offload demo` and `offload bench train` can build with torch alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64
CLASSES = 10


class Transformer(nn.Module):
    """A decoder that predicts the next token."""

    def __init__(self, layers: int, width: int, length: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        self.layers = nn.Sequential(*(_DecoderLayer(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.embedding(tokens) + self.positions))
        return logits


class Cnn(nn.Module):
    """A residual network that classifies images."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, kernel_size=4, stride=2, padding=1)
        self.layers = nn.Sequential(*(_ResidualLayer(width) for _ in range(layers)))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.stem(images)).mean(dim=(2, 3)))
        return logits


class _DecoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        by_head = (
            self.attention_in(self.attention_norm(hidden)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        )
        query, key, value = by_head.chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.feed_forward(hidden))


class _ResidualLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential()
        for _ in range(2):
            self.branch.extend([nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)])

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.add(hidden, self.branch(hidden))
