"""Follows the call of the whole model, for the wrappers inside it, which see only their own arguments."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from offload.model.contents import leaves_of
from offload.model.hugging_face import is_cache, is_inside_generate, is_pretrained_model


class ModelCall(threading.local):
    """The state of the model's call that is running on this thread."""

    def __init__(self) -> None:
        self.depth = 0
        self.has_labels = False
        self.discards_cache = False
        """Whether a key-value cache in the layers' arguments is one that nobody asked for."""
        self.is_generating = False
        """Whether transformers' `generate` has made the call. Tiles leave it alone, so its tokens stay."""
        self._inside_transformers = False

    @contextlib.contextmanager
    def entered(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Goes around a call of the model, or of a transformers model inside it."""
        had_labels, was_inside, is_outermost = self.has_labels, self._inside_transformers, self.depth == 0
        self.has_labels |= any(kwargs.get(name) is not None for name in ("labels", "shift_labels"))
        if is_outermost:
            # With no gradient and no labels, the call may be a prefill whose cache the caller goes on with.
            self.discards_cache = torch.is_grad_enabled() or self.has_labels
            self.is_generating = not torch.is_grad_enabled() and is_inside_generate()
        # Inner models are handed `use_cache=True` by outer ones, when it only comes from the configuration.
        if not was_inside:
            asks_for_cache = kwargs.get("use_cache") or any(map(is_cache, leaves_of((args, kwargs))))
            self.discards_cache &= not asks_for_cache
        self.depth += 1
        self._inside_transformers |= is_pretrained_model(module)
        try:
            yield
        finally:
            self.depth -= 1
            self.has_labels, self._inside_transformers = had_labels, was_inside
            if is_outermost:
                self.discards_cache = self.is_generating = False
