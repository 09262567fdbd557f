"""Finds out, on a few random tokens, whether a module treats each token alone."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from offload._torch import Operator, intercepted_by, is_plain, is_random, name_of
from offload.model.generators import RandomState, torch_generators
from offload.model.operators import Kind, kind_of
from offload.model.state import ModuleState, TensorValues, is_small
from offload.tiling.tiles import ModuleSnapshot

# Two rows of six tokens, against uneven tiles that cut across them.
_BATCH, _LENGTH, _TILES = 2, 6, (5, 7)
_TOKENS = _BATCH * _LENGTH

# Capacities and auxiliary losses depend on the whole batch, and a dozen tokens might not show it.
_ROUTING = re.compile(r"aten::(topk|sort|argmax|nonzero|cumsum|bincount|histc|_local_scalar_dense)")


class Verdict(NamedTuple):
    obstacle: str | None
    """It completes "not tiled, because"."""
    saved_per_token: float = 0
    """Bytes that the module saves beyond its input and weights."""
    temporaries_per_token: float = 0
    """Bytes that it allocates besides its output."""
    has_dropout: bool = False


class _Rejected(Exception):
    pass


def probe(module: nn.Module, forward: Callable[[Tensor], Any], like: Tensor) -> Verdict:
    """Compares outputs and gradients with and without tiles. It leaves no trace on the module."""
    if any(map(_is_sharded, module.parameters())):
        return Verdict("its weights are sharded, and ranks may have different numbers of tiles")
    state = ModuleState([module])
    try:
        values = TensorValues(filter(is_small, state.buffers))
        with RandomState(torch_generators([like.device])).rewound(), state.preserved(), values.rewound():
            verdict = _Trial(module, forward, like).run()
            if not state.is_current():
                return Verdict("it keeps something from each call, such as an auxiliary loss")
            return verdict
    except _Rejected as rejection:
        return Verdict(str(rejection))
    except Exception:  # Any module's code, on a shape that it may never have met.
        return Verdict("it needs inputs of one particular shape")


def as_batch(rows: Tensor, dimensions: int) -> Tensor:
    """Rows of tokens as a batch of one, since modules may expect the rank that they were called with."""
    return rows[(None,) * (dimensions - 2)]


class _Trial:
    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Any], like: Tensor) -> None:
        self._snapshot = ModuleSnapshot(module, like.device)
        self._forward = forward
        self._like = like
        self._generator = torch.Generator().manual_seed(0)
        self._saved: dict[int, torch.UntypedStorage] = {}
        self._made: dict[int, torch.UntypedStorage] = {}
        self._tokens = _TOKENS
        self._has_dropout = False

    def run(self) -> Verdict:
        rows = self._random(_TOKENS, self._like.shape[-1], dtype=self._like.dtype).requires_grad_()
        rank = self._like.dim()
        with (
            self._snapshot.applied() as weights,
            saved_tensors_hooks(self._note_saved, lambda tensor: tensor),
            # On a GPU's own autograd thread, these gradients would pass for products of the enclosing layer.
            torch.autograd.set_multithreading_enabled(False),
        ):
            whole = self._call(rows.view(*[1] * (rank - 3), _BATCH, _LENGTH, -1) if rank > 2 else rows)
            self._saved.pop(id(rows.untyped_storage()), None)
            saved = sum(storage.nbytes() for storage in self._saved.values())
            for known in (rows, whole):
                self._made.pop(id(known.untyped_storage()), None)
            made = sum(storage.nbytes() for storage in self._made.values())
            tiled = torch.cat([self._call(as_batch(tile, rank)) for tile in rows.split(_TILES)])
            gradient = self._random(*whole.shape, dtype=whole.dtype)
            # Gradients too, since a branch that starts at zero hides nothing from them.
            expected, actual = (
                (output, *torch.autograd.grad(output, [rows, *weights], gradient, materialize_grads=True))
                for output in (whole, tiled)
            )
        precise = whole.dtype in (torch.float32, torch.float64) and not self._snapshot.autocasts
        if not rows.is_meta and not all(
            map(_are_close, expected, actual, [1e-3 if precise else 0.1] * len(actual))
        ):
            raise _Rejected("a token's result depends on other tokens or on its position")
        return Verdict(None, saved / _TOKENS, made / _TOKENS, self._has_dropout)

    def _call(self, hidden: Tensor) -> Tensor:
        self._tokens = hidden.shape[:-1].numel()
        with intercepted_by(self._run_operator, plain_only=True):
            output = self._forward(hidden)
        if not isinstance(output, Tensor) or output.shape[:-1] != hidden.shape[:-1]:
            raise _Rejected("it doesn't return one tensor with a row for each token")
        return output.reshape(self._tokens, -1)

    def _run_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if kind_of(operator) in (Kind.ATTENTION, Kind.COLLECTIVE):
            raise _Rejected(
                "it attends to other tokens" if kind_of(operator) is Kind.ATTENTION else "it communicates"
            )
        if _ROUTING.fullmatch(name_of(operator)):
            raise _Rejected("it routes tokens, or branches on their values")
        if not is_random(operator):
            result = operator(*args, **kwargs)
            if isinstance(result, Tensor) and is_plain(result) and self._has_token_rows(result):
                self._made[id(result.untyped_storage())] = result.untyped_storage()
            return result
        # Dropout is made to keep everything, so that two runs can be compared.
        self._has_dropout = True
        if args[0].numel() % self._tokens == 0:
            if operator.overloadpacket is torch.ops.aten.bernoulli_:
                return args[0].fill_(1)
            if operator.overloadpacket is torch.ops.aten.native_dropout:
                return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        raise _Rejected("it draws random numbers other than a dropout mask for each token")

    def _note_saved(self, tensor: Tensor) -> Tensor:
        if is_plain(tensor) and self._tokens == _TOKENS and self._has_token_rows(tensor):
            self._saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor.detach()

    def _has_token_rows(self, tensor: Tensor) -> bool:
        """Unlike a weight, or autocast's copy of one."""
        return tensor.dim() > 0 and tensor.shape[:-1].numel() == _TOKENS

    def _random(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._like.device, dtype)


def _is_sharded(weight: Tensor) -> bool:
    """By DTensor, or by DeepSpeed's ZeRO-3, whose hooks gather it for each call."""
    return hasattr(weight, "device_mesh") or hasattr(weight, "ds_id")


@torch.no_grad()
def _are_close(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    return bool((expected.float() - actual.float()).norm() <= tolerance * expected.float().norm() + 1e-12)
