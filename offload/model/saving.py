"""Saves tensors for backward outside of any operation."""

from typing import Any

import torch
from torch import Tensor


class SavedTensors:
    """Saves its tensors through the hooks in force, as an operator would, so that they can be offloaded."""

    def __init__(self, *tensors: Tensor) -> None:
        # The result keeps alive a node that is part of no graph, and so never runs.
        self._result = _Save.apply(torch.empty(0, device="cpu", requires_grad=True), *tensors)

    def get(self) -> tuple[Tensor, ...]:
        tensors: tuple[Tensor, ...] = self._result.grad_fn.saved_tensors
        return tensors


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(anchor)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise AssertionError("nothing leads to this node")
