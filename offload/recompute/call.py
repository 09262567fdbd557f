"""One recomputed call of a layer, from its first run to the second, which backward's first unpack starts."""

import weakref
from typing import Any

from torch import Tensor

from offload._torch.autograd import current_backward, keeps_graph
from offload._torch.dispatch import never_compiled
from offload.model.layer_call import LayerCall, LayerListener
from offload.recompute.dropped_outputs import unshared
from offload.recompute.first_run import FirstRun, OnTensor
from offload.recompute.record import CallRecord
from offload.recompute.rehearsal import Rehearsal
from offload.recompute.saved import Placeholder, nbytes_of
from offload.recompute.second_run import SecondRun


class RecomputedCall:
    """The graph keeps this object alive, through its hooks, for as long as it needs one of the tensors."""

    def __init__(self, record: CallRecord, holds_saves: bool, on_tensor: OnTensor | None) -> None:
        self.first_run = FirstRun(record, holds_saves, on_tensor)
        self._record = record
        self._on_tensor = on_tensor
        self._unused: set[int] = set()
        """The indices that backward hasn't unpacked yet. The check at its end ignores what is still here."""

    def run(self) -> Any:
        """Runs the layer in forward, and returns its output. Raises FailedRehearsal."""
        record = self._record
        record.call.listeners = (*record.call.listeners, _DropsTensors(record))
        rehearsal = Rehearsal(record) if record.will_rehearse else None
        output = self.first_run.run(self._unpack)
        if rehearsal and self.first_run.is_repeatable and record.placeholders:
            output = unshared(output)
            rehearsal.run(output, self.first_run.measurement)
        return output

    @never_compiled
    def _unpack(self, placeholder: Placeholder) -> Tensor:
        if not self.first_run.has_ended:
            return self.first_run.unpack(placeholder)
        self._record.call.enter_backward()
        if placeholder.version_alias is not None:
            placeholder.check_version(placeholder.version_alias)
        if placeholder.fallback:
            return placeholder.fallback.get()[0]
        if placeholder.recomputed is None:
            self._run_again(placeholder.index)
        tensor = placeholder.recomputed
        assert tensor is not None
        self._unused.discard(placeholder.index)
        if keeps_graph():  # Otherwise autograd drops the placeholder, and the tensor with it.
            placeholder.recomputed = None
        if self._on_tensor:
            self._on_tensor(nbytes_of(tensor), False)
        return tensor

    def _run_again(self, wanted: int) -> None:
        second_run = SecondRun(self._record)
        tensors = second_run.run()
        for index, tensor in tensors.items():
            if placeholder := self._record.placeholders[index]():
                placeholder.fill(tensor)

        # What this pass never asks for may differ, as after an optimizer's step on another part of the layer.
        self._unused = tensors.keys() - {wanted}
        second_run.expect_same_values(self._unused)
        if current_backward() == -1:
            _drop_tensors(self._record, but=wanted)


class _DropsTensors(LayerListener):
    """Frees what a second run has made and this backward pass has not used."""

    def __init__(self, record: CallRecord) -> None:
        self._record = weakref.ref(record)

    def post_backward(self, call: LayerCall) -> None:
        if record := self._record():
            _drop_tensors(record)


def _drop_tensors(record: CallRecord, but: int = -1) -> None:
    for placeholder in record.live_placeholders():
        if placeholder.index != but:
            placeholder.recomputed = None
