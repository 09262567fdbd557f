"""Chooses the tensors that show whether a layer's second run differs, and takes both runs' checksums."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from offload.model.arguments import leaves_of
from offload.model.checkable import is_checkable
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
        """Whether what the layer saves last can't all be read, so that only its output shows what it did."""
        self.is_blind = False
        """Whether the end of the layer can't be checked at all."""
        self._sampled: list[int] = []
        self._summed: list[int] = []

    def letting_go(self, index: int, tensor: Tensor) -> None:
        """The first run won't hold this one until it ends."""
        self.first.add([(index, tensor)], in_full=True)

    def first_run_ended(
        self, saves: Sequence[Save], held: Sequence[tuple[Placeholder, Tensor]], output: Any
    ) -> None:
        not_weights = [pair for pair in held if pair[0].owner is not None]
        self.first.exact = self._is_on_cpu and not self._findings.may_round_differently
        if not_weights:
            self._choose([save.node for save in saves], not_weights, output)
        self._add_chosen(self.first, {each.index: tensor for each, tensor in not_weights}, output)

    def second_run_ended(
        self, checksums: Checksums, tensors: Mapping[int, Tensor], output: Any, let_go: Sequence[int]
    ) -> None:
        if let_go:
            checksums.exact = self._began_exact
            checksums.add([(index, tensors[index]) for index in let_go], in_full=True)
        checksums.exact = self.first.exact
        self._add_chosen(checksums, tensors, output)

    def _choose(self, nodes: Sequence[int], held: Sequence[tuple[Placeholder, Tensor]], output: Any) -> None:
        """A change spreads forward, so later calls read only the last activation in full."""
        fused = {
            node for node, later in zip(nodes, nodes[_SIMPLE_OPERATOR_SAVES:], strict=False) if node == later
        }
        activations = (nodes[each.index] for each, _ in reversed(held) if each.requires_grad)
        last_activation, is_thorough, sampled = next(activations, -1), self._findings.is_new, {}
        self.needs_output = nodes[held[-1][0].index] in fused
        for placeholder, tensor in held:
            index = placeholder.index
            if nodes[index] in fused and not placeholder.requires_grad:
                continue
            if nodes[index] >= last_activation and not is_checkable(tensor):
                self.needs_output, self.is_blind = True, not any(map(is_checkable, _activations_in(output)))
            elif is_thorough or nodes[index] == last_activation:
                self._summed.append(index)
            elif self.first.exact or type(tensor) is not Tensor:
                self._sampled.append(index)
            else:  # A sample costs an operator, and the query, key and value projections save the same view.
                sampled[id(placeholder.owner), placeholder.shape, tensor.storage_offset()] = index
        self._sampled += sampled.values()

    def _add_chosen(self, checksums: Checksums, tensors: Mapping[int, Tensor], output: Any) -> None:
        checksums.add([(index, tensors[index]) for index in self._sampled], in_full=False)
        checksums.add([(index, tensors[index]) for index in self._summed], in_full=True)
        if self.needs_output:
            outputs = _activations_in(output)
            checksums.add([(("output", place), each) for place, each in enumerate(outputs)], in_full=True)
        checksums.finish()


def _activations_in(output: Any) -> list[Tensor]:
    return [each for each in leaves_of(output) if isinstance(each, Tensor) and each.requires_grad]
