"""How recomputation, tiles and streamed weights tell the training run what they did, for its report."""

from collections.abc import Hashable, Iterable
from typing import Literal

import torch
from torch import nn

from offload.model.layer_call import LayerListener

Technique = Literal["recomputed", "tiled", "tiled as a whole", "streamed", "streamed in full"]


class ModelListener(LayerListener):
    """`Run` implements this. The base class ignores everything, which is what the planner wants."""

    watches_tensors = False
    """Whether it wants `layer_tensor`, which takes time."""

    def warn(self, topic: Hashable, message: str) -> None:
        """Gives a warning, once for each topic."""

    def skipped(self, technique: Technique, module: nn.Module, why: str, warn: bool = False) -> None:
        """Notes that a module was left out. `why` completes "it is not recomputed, because"."""

    def note(self, sentence: str) -> None:
        """Adds a note to the report."""

    def count_module(self, technique: Technique, module: nn.Module, role: str) -> None:
        """Counts a module in the report. A tiled module's role is "MLP", "experts", "norm" or "head".

        A layer is "offered" for recomputation, and perhaps also a recomputed "layer" with stored "attention".
        """

    def count_unsaved_bytes(self, technique: Technique, name: str, nbytes: int) -> None:
        """A call has left `nbytes` of activations unsaved."""

    def weights_copied(self, copies: Iterable[torch.Tensor]) -> None:
        """Lazy logits hold these copies of the output layer's weights."""

    def layer_tensor(self, device: torch.device, nbytes: int, saving: bool) -> None:
        """A recomputed layer saves a tensor, or its backward uses one. The engine's hooks see neither."""
