"""Runs a user's training step for `verify`, and takes digests of its loss and gradients."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from offload._torch.autograd import gradient_dtypes_of, sequence_number_of
from offload._torch.tensors import local_part_of
from offload.api.offloader import Offloader
from offload.errors import ConfigError, OffloadError
from offload.model.reachable import Reachable

StepFunction = Callable[[], torch.Tensor]
"""A function that runs a training step's forward pass on a fixed batch, and returns the loss."""


class Result(NamedTuple):
    """The loss or one gradient.

    It is kept as a digest, so that two sets of gradients needn't fit in memory.
    """

    name: str
    digest: bytes
    values: torch.Tensor | None
    """A copy on the CPU, for the comparison with untiled training."""
    is_low_precision: bool = False
    """Whether the step computes anything below float32. Only the loss's result says so."""


def results_of(step: StepFunction, reachable: Reachable, ssd: Offloader, keep_values: bool) -> list[Result]:
    """Runs forward and backward.

    Returns the loss, and then the gradients from the last layer to the first.
    """
    nodes: list[Node] = []
    loss: Any
    try:
        with torch.enable_grad(), ssd:
            loss = checked_loss(step())
        nodes = _nodes_behind(loss)
        in_graph = [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]  # type: ignore[attr-defined]
        for leaf in in_graph:
            reachable.add_leaf(leaf)
            leaf.grad = None
        ssd.flush()
        loss.backward()

        # Reentrant checkpoints and sharding give gradients to leaves that the graph doesn't show.
        leaves = {id(leaf): leaf for leaf in (*in_graph, *reversed(reachable.leaves))}.values()
        gradients = [
            _result(reachable.name_of(leaf), leaf.grad, keep_values)
            for leaf in leaves
            if leaf.grad is not None
        ]
        if not gradients:
            raise OffloadError("Backward left no gradient to compare. Does a hook consume them?")
        is_low_precision = keep_values and _is_low_precision(nodes, loss)
        return [
            _result("the loss", loss, keep_values)._replace(is_low_precision=is_low_precision),
            *gradients,
        ]
    finally:
        # Nodes that Python has seen free each other recursively, so a long graph must go newest first.
        nodes.sort(key=sequence_number_of)
        loss = None
        while nodes:
            nodes.pop()


def checked_loss(loss: object) -> torch.Tensor:
    """Returns what a step function returned, or raises ConfigError if backward can't start from it."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        )
        raise ConfigError(f"step() must return the loss, a tensor with one element, not {found}")
    if not loss.requires_grad:
        raise ConfigError(
            "step() returned a loss that doesn't require a gradient: is the model frozen, or step() under "
            "torch.no_grad()?"
        )
    return loss


def _nodes_behind(loss: torch.Tensor) -> list[Node]:
    """Returns the nodes of the autograd graph, breadth first from the loss."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def _result(name: str, tensor: torch.Tensor, keep_values: bool) -> Result:
    tensor = local_part_of(tensor.detach())
    if tensor.layout is not torch.strided:
        tensor = tensor.values() if tensor.is_nested else tensor.to_dense()
    digest = hashlib.sha256(bytes_of(tensor).numpy().data).digest()
    return Result(name, digest, tensor.to("cpu", copy=True) if keep_values else None)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor's bytes to the CPU.

    Unlike values, bytes tell -0.0 from 0.0, and make NaN equal itself.
    """
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return dense.view(-1).view(torch.uint8)


def _is_low_precision(nodes: list[Node], loss: torch.Tensor) -> bool:
    uses_tf32 = loss.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return uses_tf32 or any(gradient_dtypes_of(node) & {torch.bfloat16, torch.float16} for node in nodes)
