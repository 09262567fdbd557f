"""Follows a first run's graph, to find the operators whose changes no checksum would show.

Some saved tensors aren't read: bytes, sparse tensors, and what a fused kernel may have left uninitialized.
A change to one still shows if its operator's result goes into an activation that is read:

    side = layer_norm(x)      # It saves its statistics, which are not read.
    return side + mlp(x)      # No saved activation depends on `side`, so the layer's output has to be read.

A rehearsal can't stand in for this, since a workspace that is never filled often holds the same bytes twice.
"""

import bisect
import itertools
from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from offload._torch.autograd import makes_only_scalars, next_sequence_number, sequence_number_of
from offload.model.checkable import CHECKED_TYPES, is_checkable
from offload.recompute.saved import Placeholder

# An operator that saves more is a fused kernel. Its workspaces, such as attention's seed, may be left unset.
_SIMPLE_OPERATOR_SAVES = 2


class BlindSpots:
    """Follows one first run. An operator is known by the sequence number of its autograd node."""

    def __init__(self) -> None:
        self.fused: set[int] = set()
        self._began = next_sequence_number()
        self._nodes: list[int] = []
        """For each tensor that has been saved so far, the operator that saved it."""
        self._unseen: set[int] = set()
        self._seen_in: dict[int, int] = {}
        """For an operator that was unseen, the index of a saved activation that its result went into."""
        self._visited: set[int] = set()

    def tensor_saved(self, placeholder: Placeholder, tensor: Tensor) -> None:
        node, nodes = placeholder.sequence_number, self._nodes
        is_fused = len(nodes) >= _SIMPLE_OPERATOR_SAVES and nodes[-_SIMPLE_OPERATOR_SAVES] == node
        nodes.append(node)
        if is_fused and node not in self.fused:
            self.fused.add(node)
            self._unseen.add(node)
        if placeholder.weight_offset is not None:  # A weight is known by its identity.
            return
        # This is asked of every activation, and the placeholder knows the answer for nearly all.
        is_usual = placeholder.packed_geometry is not None and placeholder.dtype in CHECKED_TYPES
        if not (is_usual or is_checkable(tensor)):
            self._unseen.add(node)
        elif self._unseen and placeholder.requires_grad:
            for seen in self._leading_to([tensor], self._unseen, self._visited):
                self._unseen.remove(seen)
                self._seen_in[seen] = placeholder.index

    def unseen(self, read: Container[int]) -> set[int]:
        """Returns the operators with unread tensors whose results reach no tensor that is `read`."""
        return self._unseen | {node for node, index in self._seen_in.items() if index not in read}

    def leading_to(self, tensors: Iterable[Tensor], operators: set[int]) -> set[int]:
        """Returns those of the `operators` whose results have gone into one of the tensors."""
        return self._leading_to(tensors, operators, set())

    def _leading_to(self, tensors: Iterable[Tensor], operators: set[int], visited: set[int]) -> set[int]:
        """The search stops at a scalar, since a large change may move a mean by less than rounding."""
        found: set[int] = set()
        oldest = min(operators)
        graph_nodes: list[Any] = [each.grad_fn for each in tensors if each.dim() and not each.is_leaf]
        while graph_nodes and len(found) < len(operators):
            number = sequence_number_of(graph_node := graph_nodes.pop())
            if (node := self._node_of(graph_node, number)) in operators:
                found.add(node)
            if number > oldest and number not in visited:
                visited.add(number)
                earlier = (each for each, _ in graph_node.next_functions if each is not None)
                graph_nodes += itertools.filterfalse(makes_only_scalars, earlier)
        return found

    def _node_of(self, graph_node: Any, number: int) -> int:
        """An autograd function saves after its forward, in which other functions may have taken numbers."""
        if self._began <= number < self._nodes[-1] and isinstance(graph_node, BackwardCFunction):
            return self._nodes[bisect.bisect_left(self._nodes, number)]
        return number
