"""Chooses which of a call's tensors are checked, and how precisely, and takes each run's checksums.

Reading every saved tensor in full would cost a pass over all activations, twice. But a change spreads
forward, so after a layer's first calls only its last activation is read in full, and the rest are sampled.
"""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor

from offload._torch.dispatch import unobserved
from offload._torch.tensors import storage_address
from offload.model.checkable import checkable_part_of, is_checkable
from offload.model.checksums import Checksums, Keyed
from offload.model.contents import is_plain_object, leaves_of
from offload.recompute.blind_spots import BlindSpots
from offload.recompute.profile import LayerProfile
from offload.recompute.saved import Placeholder

Held = Sequence[tuple[Placeholder, Tensor]]


class Precision(Enum):
    EXACT = auto()
    ROUNDED = auto()
    FIRST_ROW = auto()
    """For a tensor whose later rows may be garbage. It allows rounding too."""


ALL_PRECISIONS = tuple(Precision)
_EXACT, _ROUNDED, _FIRST_ROW = ((precision,) for precision in Precision)


class RunChecksums(dict[Precision, Checksums]):
    """The checksums of one run, at each precision that it has needed."""

    def __missing__(self, precision: Precision) -> Checksums:
        return self.setdefault(precision, Checksums(exact=precision is Precision.EXACT))

    def add(self, tensors: list[Keyed], precisions: Iterable[Precision], in_full: bool = True) -> None:
        for precision in precisions:
            self[precision].add(
                _first_rows(tensors) if precision is Precision.FIRST_ROW else tensors, in_full
            )

    def freed(self) -> list[Hashable]:
        return [key for checksums in self.values() for key in checksums.freed]


class RunCheck:
    """The check for one call. A saved tensor goes by its index, which is the same in every run.

    A call that is about to be rehearsed takes its checksums at every precision, since it isn't yet known
    which will hold. Its second run takes only those that the rehearsal has chosen.
    """

    def __init__(self, profile: LayerProfile, is_on_cpu: bool) -> None:
        self.first = RunChecksums()
        self.blind_spots = BlindSpots()
        self.repeatability = profile.repeatability
        self.saved_count = 0
        """How many tensors the first run has saved so far."""
        self.released: list[int] = []
        """The indices of the tensors that the first run let go of before it ended. See scores.py."""
        self.needs_output = False
        """Whether only the layer's output would show a change to one of its saved tensors."""
        self.has_uncheckable_tensor = False
        """Whether nothing would show it."""
        self._is_thorough = profile.is_new or self.repeatability is None
        self._is_on_cpu = is_on_cpu
        self._sampled: list[int] = []
        self._read_in_full: list[int] = []

    def precisions_at(self, index: int) -> tuple[Precision, ...]:
        """Returns the precisions for a tensor that is checked in mid-run, when `index` tensors are saved."""
        if (known := self.repeatability) is None:
            return ALL_PRECISIONS
        if known.partly_uninitialized and index >= min(known.partly_uninitialized):
            return _FIRST_ROW
        return _EXACT if index < known.exact_count else _ROUNDED

    def tensor_saved(self, placeholder: Placeholder, tensor: Tensor) -> None:
        self.saved_count += 1
        self.blind_spots.tensor_saved(placeholder, tensor)
        if placeholder.held is None:
            self.first.add([(placeholder.index, tensor)], self.precisions_at(placeholder.index))

    def first_run_ended(self, live: Container[int], held: Held, output: Any) -> None:
        """`live` has the indices of the saved tensors that the graph still needs."""
        activations = {each.index: tensor for each, tensor in held if each.owner is not None}
        if activations:
            self._choose(live, [pair for pair in held if pair[0].index in activations], output)
        self.add_saved(self.first, activations)
        self.add_output(self.first, output)

    def add_saved(self, checksums: RunChecksums, tensors: Mapping[int, Tensor]) -> None:
        """Takes the checksums of the chosen ones among these saved tensors of a run."""
        for indices, in_full in ((self._sampled, False), (self._read_in_full, True)):
            for precisions, group in self._by_precision(indices).items():
                given: list[Keyed] = [(index, tensors[index]) for index in group if index in tensors]
                checksums.add(given, precisions, in_full)

    def add_output(self, checksums: RunChecksums, output: Any) -> None:
        """Ends a run's checksums, with those of its output if they are needed."""
        if self.needs_output or self.repeatability is None:
            outputs: list[Keyed] = [(("output", at), each) for at, each in enumerate(_activations_in(output))]
            for precisions in self._by_precision([self.saved_count], is_output=True):
                checksums.add(outputs, precisions)
        for each in checksums.values():
            each.finish()

    def _by_precision(self, indices: list[int], is_output: bool = False) -> Mapping[Any, list[int]]:
        if (known := self.repeatability) is None:
            return {ALL_PRECISIONS: indices}
        _, exact_count, _, partly_uninitialized = known
        if self.saved_count != known.saved_count:
            # The indices mean other tensors on this path, and on a GPU its operators may add in any order.
            exact_count = math.inf if exact_count == math.inf and self._is_on_cpu else 0
            partly_uninitialized = frozenset(indices if partly_uninitialized and not is_output else ())
        if exact_count == math.inf and not partly_uninitialized:
            return {_EXACT: indices}
        groups: defaultdict[tuple[Precision, ...], list[int]] = defaultdict(list)
        for index in indices:
            groups[
                _FIRST_ROW if index in partly_uninitialized else _EXACT if index < exact_count else _ROUNDED
            ] += [index]
        return groups

    def _choose(self, live: Container[int], held: Held, output: Any) -> None:
        """Decides for each activation whether it is read in full, sampled, or checked through the output."""
        fused, unseen = self.blind_spots.fused, self.blind_spots.unseen(live)
        last_activation = next((each.sequence_number for each, _ in reversed(held) if each.requires_grad), -1)
        sampled, unread = {}, []
        has_garbage = bool(self.repeatability and self.repeatability.partly_uninitialized)
        self.needs_output = held[-1][0].sequence_number in fused or has_garbage
        for placeholder, tensor in held:
            index, node = placeholder.index, placeholder.sequence_number
            may_be_uninitialized = node in fused and not placeholder.requires_grad
            if node in unseen and (may_be_uninitialized or not is_checkable(tensor)):
                unread.append((placeholder, tensor))
            elif may_be_uninitialized:
                continue
            elif self._is_thorough or node == last_activation:
                self._read_in_full.append(index)
            elif self._is_on_cpu or placeholder.packed_geometry is None:
                self._sampled.append(index)
            else:  # A sample costs an operator, and the query, key and value projections save the same view.
                sampled[id(placeholder.owner), placeholder.packed_geometry, tensor.storage_offset()] = index
        self._sampled += sampled.values()
        if unread:
            self._check_through_output(unread, output)

    def _check_through_output(self, unread: Held, output: Any) -> None:
        """Finds another way to check the tensors whose changes no saved activation would show."""
        readable = filter(is_checkable, _activations_in(output))
        shown = self.blind_spots.leading_to(
            readable, {placeholder.sequence_number for placeholder, _ in unread}
        )
        for placeholder, tensor in unread:
            if placeholder.sequence_number in shown:
                self.needs_output = True
            elif is_checkable(tensor):  # A local loss's labels, say. A false alarm is the lesser risk.
                self._read_in_full.append(placeholder.index)
            else:
                self.has_uncheckable_tensor = True


def _first_rows(tensors: list[Keyed]) -> list[Keyed]:
    parts = ((key, checkable_part_of(tensor)) for key, tensor in tensors)
    with unobserved():
        return [
            (key, part[(0,) * (part.dim() - 1)])
            for key, part in parts
            if part is not None and storage_address(part)
        ]


def _activations_in(output: Any) -> list[Tensor]:
    leaves = leaves_of([vars(each) if is_plain_object(each) else each for each in leaves_of(output)])
    return [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]
