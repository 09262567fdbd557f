"""Chooses the tensors that show whether a layer's second run differs, and takes both runs' checksums."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from offload.model.checkable import is_checkable
from offload.model.checksums import Checksums
from offload.model.contents import is_plain_object, leaves_of
from offload.recompute.blind_spots import BlindSpots
from offload.recompute.profile import LayerProfile
from offload.recompute.saved import Placeholder

Held = Sequence[tuple[Placeholder, Tensor]]


class RunCheck:
    """For one call of a layer. A saved tensor goes by its index, which is the same in every run."""

    def __init__(self, profile: LayerProfile, is_on_cpu: bool) -> None:
        self._profile = profile
        self._is_on_cpu = is_on_cpu
        # Until the layer has been inspected, its kernels aren't known to be deterministic.
        self._began_exact = is_on_cpu and profile.calls > 0 and not profile.may_round_differently
        self.first = Checksums(self._began_exact)
        self.blind_spots = BlindSpots()
        self.needs_output = False
        """Whether only the layer's output would show a change to one of its saved tensors."""
        self.is_blind = False
        """Whether nothing would."""
        self._sampled: list[int] = []
        self._summed: list[int] = []

    def letting_go(self, index: int, tensor: Tensor) -> None:
        """The first run won't hold this one until it ends."""
        self.first.add([(index, tensor)], in_full=True)

    def first_run_ended(self, live: Container[int], held: Held, output: Any) -> None:
        """`live` has the indices of the saved tensors that the graph still needs."""
        not_weights = [pair for pair in held if pair[0].owner is not None]
        self.first.exact = self._is_on_cpu and not self._profile.may_round_differently
        if not_weights:
            self._choose(live, not_weights, output)
        self._add_chosen(self.first, {each.index: tensor for each, tensor in not_weights}, output)

    def second_run_ended(
        self, checksums: Checksums, tensors: Mapping[int, Tensor], output: Any, let_go: Sequence[int]
    ) -> None:
        if let_go:
            checksums.exact = self._began_exact
            checksums.add([(index, tensors[index]) for index in let_go], in_full=True)
        checksums.exact = self.first.exact
        self._add_chosen(checksums, tensors, output)

    def _choose(self, live: Container[int], held: Held, output: Any) -> None:
        """A change spreads forward, so later calls read only the last activation in full."""
        fused, unseen = self.blind_spots.fused, self.blind_spots.unseen(live)
        last_activation = next((each.node for each, _ in reversed(held) if each.requires_grad), -1)
        is_thorough, sampled, unread = self._profile.is_new, {}, []
        self.needs_output = held[-1][0].node in fused
        for placeholder, tensor in held:
            index, node = placeholder.index, placeholder.node
            may_be_unset = node in fused and not placeholder.requires_grad
            if node in unseen and (may_be_unset or not is_checkable(tensor)):
                unread.append((placeholder, tensor))
            elif may_be_unset:
                continue
            elif is_thorough or node == last_activation:
                self._summed.append(index)
            elif self.first.exact or placeholder.packed_geometry is None:
                self._sampled.append(index)
            else:  # A sample costs an operator, and the query, key and value projections save the same view.
                sampled[id(placeholder.owner), placeholder.packed_geometry, tensor.storage_offset()] = index
        self._sampled += sampled.values()
        if unread:
            self._cover(unread, output)

    def _cover(self, unread: Held, output: Any) -> None:
        """For tensors whose changes no saved activation would show."""
        readable = filter(is_checkable, _activations_in(output))
        shown = self.blind_spots.leading_to(readable, {placeholder.node for placeholder, _ in unread})
        for placeholder, tensor in unread:
            if placeholder.node in shown:
                self.needs_output = True
            elif is_checkable(tensor):  # A local loss's labels, say. A false alarm is the lesser risk.
                self._summed.append(placeholder.index)
            else:
                self.is_blind = True

    def _add_chosen(self, checksums: Checksums, tensors: Mapping[int, Tensor], output: Any) -> None:
        checksums.add([(index, tensors[index]) for index in self._sampled], in_full=False)
        checksums.add([(index, tensors[index]) for index in self._summed], in_full=True)
        if self.needs_output:
            outputs = _activations_in(output)
            checksums.add([(("output", place), each) for place, each in enumerate(outputs)], in_full=True)
        checksums.finish()


def _activations_in(output: Any) -> list[Tensor]:
    leaves = leaves_of([vars(each) if is_plain_object(each) else each for each in leaves_of(output)])
    return [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]
