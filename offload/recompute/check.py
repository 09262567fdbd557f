"""Chooses the tensors that show whether a layer's second run differs, and takes both runs' checksums."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from offload.model.arguments import leaves_of
from offload.model.checksums import Checksums
from offload.recompute.layer import Findings
from offload.recompute.saved import Placeholder, Save

# An operator that saves more is a fused kernel. Its workspaces, such as attention's seed, may be left unset.
_SIMPLE_OPERATOR_SAVES = 2


class RunCheck:
    """For one call of a layer. A saved tensor goes by its index, which is the same in every run."""

    def __init__(self, findings: Findings, is_on_cpu: bool) -> None:
        self._findings = findings
        self._is_on_cpu = is_on_cpu
        # Until the layer has been inspected, its kernels aren't known to be deterministic.
        self._began_exact = is_on_cpu and findings.calls > 0 and not findings.may_round_differently
        self.first = Checksums(self._began_exact)
        self.needs_output = False
        """Whether the last operator to save is fused, so that only the layer's output shows what it did."""
        self._sampled: list[int] = []
        self._summed: list[int] = []

    def letting_go(self, index: int, tensor: Tensor) -> None:
        """The first run won't hold this one until it ends."""
        self.first.add([(index, tensor)], in_full=True)

    def first_run_ended(
        self, saves: Sequence[Save], held: Sequence[tuple[Placeholder, Tensor]], output: Any
    ) -> None:
        self._choose([save.node for save in saves], held)
        self.first.exact = self._is_on_cpu and not self._findings.may_round_differently
        self._add_chosen(self.first, {placeholder.index: tensor for placeholder, tensor in held}, output)

    def second_run_ended(
        self, checksums: Checksums, tensors: Mapping[int, Tensor], output: Any, let_go: Sequence[int]
    ) -> None:
        if let_go:
            checksums.exact = self._began_exact
            checksums.add([(index, tensors[index]) for index in let_go], in_full=True)
        checksums.exact = self.first.exact
        self._add_chosen(checksums, tensors, output)

    def _choose(self, nodes: Sequence[int], held: Sequence[tuple[Placeholder, Tensor]]) -> None:
        """A change spreads forward, so later calls read only the last activation in full."""
        fused = {
            node for node, later in zip(nodes, nodes[_SIMPLE_OPERATOR_SAVES:], strict=False) if node == later
        }
        not_weights = [pair for pair in held if pair[0].owner is not None]
        if not not_weights:
            return
        self.needs_output = nodes[not_weights[-1][0].index] in fused
        activations = (nodes[each.index] for each, _ in reversed(not_weights) if each.requires_grad)
        last_activation, is_thorough, sampled = next(activations, None), self._findings.is_new, {}
        for placeholder, tensor in not_weights:
            node = nodes[placeholder.index]
            if node in fused and not placeholder.requires_grad:
                continue
            if is_thorough or node == last_activation:
                self._summed.append(placeholder.index)
            elif type(tensor) is not Tensor:
                self._sampled.append(placeholder.index)
            else:  # The projections of queries, keys and values each save the same view of one tensor.
                sampled[id(placeholder.owner), placeholder.shape, tensor.storage_offset()] = placeholder.index
        self._sampled += sampled.values()

    def _add_chosen(self, checksums: Checksums, tensors: Mapping[int, Tensor], output: Any) -> None:
        checksums.add([(index, tensors[index]) for index in self._sampled], in_full=False)
        checksums.add([(index, tensors[index]) for index in self._summed], in_full=True)
        if self.needs_output:
            outputs = [each for each in leaves_of(output) if isinstance(each, Tensor) and each.requires_grad]
            checksums.add([(("output", place), each) for place, each in enumerate(outputs)], in_full=True)
        checksums.finish()
