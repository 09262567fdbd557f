"""Watches the operators of one run on a sample, for what tiles could not repeat and no values would show."""

import contextlib
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from offload._torch.autograd import current_backward
from offload._torch.interception import intercepted_by
from offload._torch.operators import Operator, arguments_by_name, name_of
from offload._torch.tensors import is_plain, version_of
from offload.model.contents import leaves_of
from offload.model.operators import Kind, draws_numbers, kind_of, may_round_differently
from offload.model.writes import is_rebinding, storages_written_by
from offload.tiling.indices import IndexGuard, check_bounds, is_index_tensor
from offload.tiling.obstacles import ATTENDS, DRAWS_NUMBERS, HOOKS_TENSOR, MIXES, CannotTile
from offload.tiling.switches import Switches
from offload.tiling.tokens import Leeway

# Capacities and auxiliary losses depend on the whole batch, and a sample might not show it.
_ROUTING = re.compile(r"aten::(topk|sort|argmax|nonzero|cumsum|bincount|histc|_local_scalar_dense)")
_CHOOSING = ("aten::topk", "aten::sort", "aten::argmax")
_WINDOWS = re.compile(r"aten::(_?convolution|\w+_pool\dd\w*|im2col|col2im)")
_POSITIONS = ("aten::arange", "aten::linspace", "aten::slice")
_ROUTES = "it routes tokens, or branches on their values"
# A slice with no end has one at least this large.
_OPEN_END = sys.maxsize // 2


class OperatorWatcher:
    """Raises CannotTile at the first operator that tiles could not repeat, before it has any effect."""

    def __init__(
        self, sample: Sequence[Tensor], tokens: int, guard: IndexGuard, switches: Switches, leeway: Leeway
    ) -> None:
        self.tokens = tokens
        self.made_bytes = self.saved_bytes = 0
        self.epsilon = 0.0
        """The epsilon of the coarsest type that the module computes in."""
        self.has_dropout = self.may_round_differently = False
        self.makes_indices = False
        """Whether it casts floating-point values to integers."""
        self.bumped_versions: set[int] = set()
        """The `id`s of weights whose version it bumps with no write."""
        self._switches = switches
        self.is_routed = leeway.is_routed
        self._guard = guard
        self._leeway = leeway
        self._in_forward = True
        self._backward_passes = {current_backward()}
        # These are numbers of elements: of all results, of those computed from tokens, and of positions.
        self._sizes: set[int] = set()
        self._sizes_from_tokens: set[int] = set()
        self._position_counts: set[int] = set()
        self._inputs = weakref.WeakSet(_storages_in(sample))
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._saved: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._from_tokens = self._inputs.copy()

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with (
            saved_tensors_hooks(self._pack, _unpack),
            intercepted_by(self._run_operator, plain_only=True),
            _FunctionWatcher(self._check_function),
        ):
            yield

    def backward(self) -> contextlib.AbstractContextManager[object]:
        self._in_forward = False
        return intercepted_by(self._run_operator, plain_only=True)

    def tensors_escaped(self) -> bool:
        """Whether something still holds a result. Ask when the sample, the output and the graph are gone."""
        return bool(self._from_tokens)

    def expect_proportional_to(self, shorter: "OperatorWatcher") -> None:
        """Raises CannotTile unless each result has a fixed size, or a fixed size for each token.

        Sizes show what no values could. On a sample of 32 tokens, `x * (arange(length) < 1000)` changes
        nothing, but the range grows with the sample. And `where(self.is_on, x / x.amax(), x)` is token-wise
        while it is off, but the maximum comes from the tokens and doesn't grow with them.
        """

        def scaled(sizes: set[int]) -> set[float]:
            return {size * self.tokens / shorter.tokens for size in sizes}

        if not (
            self._sizes <= shorter._sizes | scaled(shorter._sizes)
            and self._sizes_from_tokens <= scaled(shorter._sizes_from_tokens)
            and self._position_counts == shorter._position_counts
        ):
            raise CannotTile(MIXES)

    def _check_function(self, function: object, arguments: object) -> None:
        """Sees each tensor that the module touches, be it only for its shape or its address."""
        if function in (Tensor.register_hook, Tensor.retain_grad):
            raise CannotTile(HOOKS_TENSOR)
        for tensor in filter(is_index_tensor, leaves_of(arguments)):
            if self._is_from_outside(tensor):
                self._guard.check(tensor)

    def _run_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, given = name_of(operator), _storages_in((args, kwargs))
        self._check_effects(operator, name, args, kwargs)
        self._check_inputs(operator, name, args, kwargs)
        if self._in_forward:
            self._check_mixing(operator, name, args, kwargs)
        if self._in_forward and draws_numbers(operator, args, kwargs):
            result = self._without_dropout(operator, args)
        else:
            result = operator(*args, **kwargs)

        results = [each for each in leaves_of(result) if isinstance(each, Tensor) and is_plain(each)]
        # `torch.tensor` makes its storage unseen, and then calls this operator.
        new = {each for each in _storages_in(results) if each not in given or name == "aten::lift_fresh"}
        self._made.update(new)
        if self._in_forward:
            self.made_bytes += sum(storage.nbytes() for storage in new)
            self.may_round_differently |= may_round_differently(operator, args, kwargs)
            self._note_types(results, args)
            uses_tokens = any(each in self._from_tokens for each in given)
            if uses_tokens:
                self._from_tokens.update(each for each in _storages_in(results) if each in self._made)
            # Some kernels pad what attention returns for its backward, which autograd then detaches.
            if not self.is_routed and name != "aten::detach":
                sizes = [
                    each.numel() for each in (results[:1] if kind_of(operator) is Kind.ATTENTION else results)
                ]
                self._sizes.update(sizes)
                if uses_tokens and new and not name.startswith("aten::new_"):
                    self._sizes_from_tokens.update(sizes)
                if name in _POSITIONS and all(map(self._is_outside, given)):
                    self._position_counts.update(sizes)
        return result

    def _check_effects(
        self, operator: Operator, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Refuses what would outlast the call, and so happen once for each tile."""
        if kind_of(operator) is Kind.COLLECTIVE:
            raise CannotTile("it communicates")
        # A backward pass of the module's own could leave gradients in the weights.
        self._backward_passes.add(current_backward())
        if len(self._backward_passes) > (1 if self._in_forward else 2):
            raise CannotTile("it runs a backward pass of its own")
        if is_rebinding(operator):
            self.bumped_versions.add(id(args[0]))
        for storage in storages_written_by(operator, args, kwargs):
            if storage in self._inputs and self._in_forward:
                raise CannotTile("it changes its input in place")
            if self._is_outside(storage):
                raise CannotTile("it writes to a buffer, a weight or another tensor that outlasts the call")

    def _check_inputs(
        self, operator: Operator, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Refuses indices that are out of range, and collects the switches."""
        tensors = [each for each in leaves_of(args) if isinstance(each, Tensor)]
        if any(map(is_index_tensor, tensors)):
            check_bounds(operator, args, kwargs)
        if name == "aten::lift_fresh":  # `torch.tensor` has made it from a list.
            self._guard.check(args[0])
        else:
            for tensor in filter(self._is_from_outside, tensors):
                self._switches.add(tensor)

    def _check_mixing(
        self, operator: Operator, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Refuses the operators whose mixing a short sample can hide."""
        if name in _CHOOSING and self._leeway.may_route:
            self.is_routed |= self._is_along_features(
                args[0], arguments_by_name(operator, args, kwargs).get("dim")
            )
        if self._leeway.tokens_are_rows:
            reads_tokens = any(each in self._from_tokens for each in _storages_in(args))
            if reads_tokens and _ROUTING.fullmatch(name) and not (self.is_routed or name == "aten::cumsum"):
                raise CannotTile(_ROUTES)
            return
        # Cross-attention treats each query alone, so only keys and values count.
        if kind_of(operator) is Kind.ATTENTION and any(
            each in self._from_tokens for each in _storages_in(args[1:])
        ):
            raise CannotTile(ATTENDS)
        # A convolution's own padding can hide a tap that reaches further than the sample.
        if _WINDOWS.fullmatch(name) and len(args[0]) % self.tokens and not _is_pointwise(name, args):
            raise CannotTile(MIXES)
        if self.is_routed or not (name == "aten::slice" or _ROUTING.fullmatch(name)):
            return
        given = arguments_by_name(operator, args, kwargs)
        if self._is_along_features(args[0], given.get("dim")):
            return
        if name != "aten::slice":
            raise CannotTile(_ROUTES)
        # A shift by more tokens than the sample has would seem to do nothing.
        length = args[0].shape[given["dim"]]
        if any(length < abs(given[bound] or 0) < _OPEN_END for bound in ("start", "end")):
            raise CannotTile(MIXES)

    def _is_along_features(self, tensor: Tensor, dim: object) -> bool:
        has_rows = tensor.dim() > 1 and tensor.shape[:-1].numel() % self.tokens == 0
        return has_rows and dim in (-1, tensor.dim() - 1)

    def _is_outside(self, storage: UntypedStorage) -> bool:
        return storage not in self._made and storage not in self._inputs

    def _is_from_outside(self, tensor: Tensor) -> bool:
        return all(map(self._is_outside, _storages_in(tensor)))

    def _without_dropout(self, operator: Operator, args: Sequence[Any]) -> Any:
        self.has_dropout = True
        result = dropout_as_identity(operator, args)
        if result is None or args[0].numel() % self.tokens:
            raise CannotTile(DRAWS_NUMBERS)
        return result

    def _note_types(self, results: Sequence[Tensor], args: Sequence[Any]) -> None:
        for result in results:
            if result.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps if result.itemsize > 1 else 0)
            elif result.dtype is not torch.bool and len(results) == 1 and args:
                is_cast = isinstance(args[0], Tensor) and args[0].shape == result.shape
                self.makes_indices |= is_cast and args[0].is_floating_point()

    def _pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        for storage in _storages_in(tensor):
            if storage in self._made and storage not in self._saved:
                self._saved.add(storage)
                self.saved_bytes += storage.nbytes()
        return tensor.detach(), version_of(tensor)


class _FunctionWatcher(TorchFunctionMode):
    def __init__(self, check: Callable[[object, object], None]) -> None:
        self._check = check

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._check(func, (args, kwargs))
        return func(*args, **kwargs or {})


def dropout_as_identity(operator: Operator, args: Sequence[Any]) -> Any:
    """Returns a dropout's result if it drops nothing, or `None` for any other operator.

    Tiles draw other masks than the whole input does, so only this way can the two be compared.
    """
    if name_of(operator) == "aten::bernoulli_":
        return args[0].fill_(1)
    if name_of(operator) == "aten::native_dropout":
        return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
    return None


def without_dropout(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an operator, for `intercepted_by`. A dropout drops nothing."""
    result = dropout_as_identity(operator, args)
    return operator(*args, **kwargs) if result is None else result


def _is_pointwise(name: str, args: Sequence[Any]) -> bool:
    return "convolution" in name and args[1].shape[2:].numel() == 1


def _unpack(saved: tuple[Tensor, int]) -> Tensor:
    """Hooks switch autograd's own check of versions off. Untiled, the module will get PyTorch's error."""
    tensor, version = saved
    if version_of(tensor) != version:
        raise CannotTile("it changes a tensor in place that its backward needs")
    return tensor


def _storages_in(values: object) -> list[UntypedStorage]:
    return [
        each.untyped_storage() for each in leaves_of(values) if isinstance(each, Tensor) and is_plain(each)
    ]
