"""Records the memory of a run on a small sample, in a form that predicts it for any number of tokens.

Each tensor has a fixed size, as a dequantized weight has, or grows with the tokens, or with their square, as
attention's scores do. The three kinds are counted apart at each operator, since the moment of the peak
depends on the length. For example, with a sample of 112 tokens:

    after the scores     0 MiB fixed    2 MiB linear    1 MiB quadratic
    in the MLP          28 MiB fixed    9 MiB linear    0 MiB quadratic

At 1,120 tokens that is 120 MiB after the scores, and 118 MiB in the MLP.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.dispatch import not_intercepted
from offload._torch.interception import intercepted_by
from offload._torch.operators import Operator, name_of
from offload._torch.tensors import is_plain
from offload.model.contents import leaves_of

_FIXED, _LINEAR, _QUADRATIC = range(3)
# The backward of flash attention has buffers that no operator returns: the query's gradient in float32, and
# gradients of the keys and values for every head. Together they are this many times as large as the query.
_ATTENTION_WORKSPACE = 4


class Size(NamedTuple):
    """The size of a layer's input."""

    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def is_within(self, other: "Size") -> bool:
        return self.tokens <= other.tokens and self.length <= other.length


class Footprint(NamedTuple):
    """The memory that one call of a layer takes, besides its inputs and weights."""

    sample: Size
    moments: Sequence[tuple[int, ...]]
    """The fixed, linear and quadratic bytes that were in use at each operator."""

    def peak_for(self, size: Size) -> int:
        more_tokens, longer = size.tokens / self.sample.tokens, size.length / self.sample.length
        peaks = (fixed + more_tokens * (linear + longer * square) for fixed, linear, square in self.moments)
        return int(max(peaks, default=0))


class FootprintRecorder:
    """Follows the tensors that a run on a sample allocates and frees."""

    def __init__(self, size: Size, inputs: Iterable[Tensor], weights: Iterable[Tensor]) -> None:
        """No number of features may be a multiple of the sample's length, or it would pass for tokens."""
        self._size = size
        self._from_tokens = weakref.WeakSet(each.untyped_storage() for each in inputs)
        self._weight_shapes = {tuple(sorted(each.shape)) for each in weights}
        self._live: dict[weakref.ref[UntypedStorage], tuple[int, int]] = {}
        self._freed: deque[weakref.ref[UntypedStorage]] = deque()
        self._bytes = [0, 0, 0]
        self._moments: set[tuple[int, ...]] = set()

    def footprint(self) -> Footprint:
        return Footprint(self._size, tuple(self._moments))

    def recording(self) -> contextlib.AbstractContextManager[object]:
        return intercepted_by(self._run_operator, plain_only=True)

    @contextlib.contextmanager
    def offloading(self) -> Iterator[None]:
        """Counts a tensor that is saved in the block as out of memory, until backward asks for it."""

        def pack(tensor: Tensor) -> tuple[Tensor, bool]:
            if not (is_plain(tensor) and weakref.ref(tensor.untyped_storage()) in self._live):
                return tensor.detach(), False
            with not_intercepted():
                copy = tensor.detach().clone()
            if tensor.untyped_storage() in self._from_tokens:
                self._from_tokens.add(copy.untyped_storage())
            return copy, True

        with saved_tensors_hooks(pack, lambda saved: saved[0].clone() if saved[1] else saved[0]):
            yield

    def _run_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        while self._freed:
            kind, nbytes = self._live.pop(self._freed.popleft())
            self._bytes[kind] -= nbytes
        result = operator(*args, **kwargs)
        given = {each.untyped_storage() for each in _plain_tensors_in((args, kwargs))}
        uses_tokens = any(each in self._from_tokens for each in given)
        results = _plain_tensors_in(result)
        for tensor in results:
            storage = tensor.untyped_storage()
            kind = self._kind_of(tensor, uses_tokens)
            if kind != _FIXED and storage not in given:
                self._from_tokens.add(storage)
            if storage not in given and weakref.ref(storage) not in self._live:
                self._live[weakref.ref(storage, self._freed.append)] = kind, storage.nbytes()
                self._bytes[kind] += storage.nbytes()
        moment = self._bytes.copy()
        if "attention_backward" in name_of(operator) and results[0].is_cuda and results[0].itemsize == 2:
            moment[_LINEAR] += _ATTENTION_WORKSPACE * results[0].nbytes
        self._moments.add(tuple(moment))
        return result

    def _kind_of(self, tensor: Tensor, uses_tokens: bool) -> int:
        token_dims = sum(size > 1 and size % self._size.length == 0 for size in tensor.shape)
        if token_dims and self._size.length > 1:
            return min(token_dims, _QUADRATIC)
        # An expert's share of the tokens has any length. A weight's gradient comes from the tokens too.
        return _LINEAR if uses_tokens and tuple(sorted(tensor.shape)) not in self._weight_shapes else _FIXED


def _plain_tensors_in(values: object) -> list[Tensor]:
    return [each for each in leaves_of(values) if isinstance(each, Tensor) and is_plain(each)]
