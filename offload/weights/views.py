"""Evicts the views of streamed weights that outlive a layer's call.

A view keeps its weight's memory alive. Those that autograd saves go through our hooks, but a layer can also
keep one by itself: bitsandbytes' backward finds `weight.view(-1, 1)` in `ctx.tensors`. Such a view becomes an
evicted tensor too, and fetches its values when it is next used.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from offload._torch.autograd import sequence_number_of
from offload._torch.tensors import has_one_owner
from offload.autograd.geometry import Geometry
from offload.autograd.saved import version_alias
from offload.model.contents import leaves_of
from offload.weights.evicted import Location, evicted_twin, swap_out
from offload.weights.ownership import is_dense
from offload.weights.pool import WeightPool


def evict_views(pool: WeightPool, layer: nn.Module, output: object, first_node: int) -> None:
    """Looks in the layer's modules, and in the nodes from `first_node` on that lead to its output."""
    for holder in (*layer.modules(), *_nodes_behind(output, first_node)):
        for view in leaves_of(getattr(holder, "__dict__", None)):
            stored = pool.storage_under(view) if type(view) is Tensor and is_dense(view) else None
            if stored and id(view) not in pool.weights and has_one_owner(view) and not view.requires_grad:
                swap_out(view, evicted_twin(view), Location(stored, Geometry.of(view), version_alias(view)))


def _nodes_behind(output: object, first_node: int) -> Iterator[object]:
    pending, seen = [getattr(leaf, "grad_fn", None) for leaf in leaves_of(output)], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and sequence_number_of(node) >= first_node:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node
