"""A workload describes a model, its data and its loss. It can be pickled, so that a worker can build them."""

import functools
import importlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from offload.benchmark.models import CLASSES, HEAD_WIDTH, Cnn, Transformer
from offload.errors import ConfigError, OffloadError
from offload.model.hub_config import load_hub_config
from offload.model.layers import find_layers


class TrainingTask(NamedTuple):
    """What a workload builds."""

    model: nn.Module
    draw_batch: Callable[[], tuple[Tensor, ...]]
    """Returns the arguments of `loss`, drawn on the CPU from torch's global generator."""
    loss: Callable[..., Tensor]


class Workload(Protocol):
    def build(self) -> TrainingTask: ...


@dataclass(frozen=True)
class BuiltInTransformer:
    """A decoder that learns the Python language reference, which comes with every Python."""

    batch: int = 1
    length: int = 2048
    layers: int = 16
    width: int = 128
    words: int | None = None
    """The size of its vocabulary. Without one, its tokens are bytes."""

    def __post_init__(self) -> None:
        if self.width % HEAD_WIDTH:
            raise ConfigError(f"width={self.width}: the transformer needs a multiple of {HEAD_WIDTH}")

    def least_elements(self) -> int:
        """Counts the weights, their gradients, and one layer's input, queries, keys and values."""
        weights = (12 * self.layers * self.width + self.length) * self.width
        return 2 * weights + 4 * self.batch * self.length * self.width

    def build(self) -> TrainingTask:
        model = Transformer(self.layers, self.width, self.length, self.words or 256)
        text = _tokenize("\n".join(topics.values()), self.words)

        def draw_batch() -> tuple[Tensor, Tensor]:
            positions = torch.randint(len(text), (self.batch, 1)) + torch.arange(self.length + 1)
            passages = text[positions % len(text)]
            return passages[:, :-1].long(), passages[:, 1:].long()

        def loss(tokens: Tensor, next_tokens: Tensor) -> Tensor:
            return cross_entropy(model(tokens).flatten(0, 1), next_tokens.flatten())

        return TrainingTask(model, draw_batch, loss)


@dataclass(frozen=True)
class BuiltInCnn:
    """A residual network that classifies random images whose sides are `length` pixels."""

    batch: int = 64
    length: int = 64
    layers: int = 16
    width: int = 32

    def __post_init__(self) -> None:
        if self.length < 4:
            raise ConfigError(f"length={self.length}: the CNN needs images of at least 4 pixels a side")

    def least_elements(self) -> int:
        """Counts the weights, their gradients, the images, and one layer's input and output."""
        weights = 18 * self.layers * self.width**2
        return 2 * weights + self.batch * (3 * self.length**2 + 2 * self.width * (self.length // 2) ** 2)

    def build(self) -> TrainingTask:
        return classification_task(Cnn(self.layers, self.width), self.batch, self.length)


@dataclass(frozen=True)
class Pretrained:
    """A causal language model from the Hugging Face Hub or a folder, on random tokens."""

    name: str
    batch: int = 1
    length: int = 512

    def least_elements(self) -> int:
        """The model isn't loaded yet, so this counts a very narrow one's hidden state."""
        return self.batch * self.length * HEAD_WIDTH

    def build(self) -> TrainingTask:
        name = os.path.expanduser(self.name)
        if self.name.startswith((".", "/", "~")) and not os.path.isdir(name):
            raise ConfigError(f"model={self.name!r}: there is no such folder")
        try:
            transformers = importlib.import_module("transformers")
        except ImportError as error:
            raise OffloadError(
                f"this model needs transformers ({error}): pip install transformers"
            ) from error
        transformers.logging.disable_progress_bar()
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, config=load_hub_config(transformers, name), use_kernels=False
            )
        except (OSError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"model={self.name!r}: can't load a causal language model: {cause}") from error
        config = model.config.get_text_config()
        config.use_cache = False
        longest = getattr(config, "max_position_embeddings", self.length)
        if self.length > longest:
            raise ConfigError(f"length={self.length}: {self.name} takes at most {longest} tokens")
        return TrainingTask(
            model,
            lambda: (torch.randint(config.vocab_size, (self.batch, self.length)),),
            lambda tokens: model(tokens, labels=tokens).loss,
        )


def enable_checkpointing(model: Any, **options: bool) -> None:
    """Checkpoints every layer, with the model's own method if it has one. `options` are for that method."""
    # The first two are transformers' new name and its old one. The third is diffusers'.
    names = (
        "activation_checkpointing_enable",
        "gradient_checkpointing_enable",
        "enable_gradient_checkpointing",
    )
    if enable := next((getattr(model, name) for name in names if hasattr(model, name)), None):
        enable(**options)
    else:
        checkpoint_layers(find_layers(model) or model.layers)  # One layer alone isn't found.


def checkpoint_layers(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def _tokenize(text: str, words: int | None) -> Tensor:
    if words is None:
        return torch.frombuffer(bytearray(text, "utf-8"), dtype=torch.uint8)
    tokens = re.findall(r"\w+|\S", text)
    ranks = {token: rank for rank, (token, _) in enumerate(Counter(tokens).most_common())}
    return torch.tensor([ranks[token] for token in tokens]).clamp(max=words - 1)  # The rarest share one.


def classification_task(model: nn.Module, batch: int, side: int) -> TrainingTask:
    return TrainingTask(
        model,
        lambda: (torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))),
        lambda images, labels: cross_entropy(model(images), labels),
    )
