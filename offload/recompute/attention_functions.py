"""Stores attention kernels that no operator shows: Triton's, compiled flex attention and C++ extensions'.

Each is a `torch.autograd.Function`. Its `forward` is wrapped during a layer's runs, so that the second run
can be handed the results of the first.
"""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function

from offload._torch.tensors import is_plain
from offload.model.patching import patched

FunctionHandler = Callable[[type, Callable[..., Any], Any, Sequence[Any]], Any]
"""Gets the function's class, its own `forward`, `ctx` and the arguments."""

# Linear attention goes by the names of its algorithms.
_NAMES = re.compile(r"attn|attention|fmha|DeltaRule|^Chunk[A-Z]\w*Function$", re.IGNORECASE)
_COMPILED = "CompiledFunction"
_FRAMES_SEARCHED = 20
# This is a multiple of the output's size. A kernel that also saves copies of its inputs is better run again.
_MOST_STORED = 2


class _Thread(threading.local):
    handler: FunctionHandler | None = None


_thread = _Thread()


def attention_functions() -> list[type]:
    """Returns the autograd functions that may be attention, of those imported or compiled so far."""
    return [
        kind
        for kind in _descendants(Function)
        if (_NAMES.search(kind.__name__) or kind.__name__ == _COMPILED)
        and "forward" in vars(kind)
        and kind.setup_context is Function.setup_context  # type: ignore[attr-defined]
    ]


def handled_by(
    handler: FunctionHandler, functions: Sequence[type]
) -> contextlib.AbstractContextManager[None]:
    return _handled_by(handler, functions) if functions else contextlib.nullcontext()


@contextlib.contextmanager
def _handled_by(handler: FunctionHandler, functions: Sequence[type]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for kind in functions:
            undo.enter_context(patched(kind, "forward", functools.partial(_wrap, kind)))
        undo.callback(setattr, _thread, "handler", _thread.handler)
        _thread.handler = handler
        yield


class FunctionResults(NamedTuple):
    """Everything that a function's `forward` made. The numbers index its arguments followed by `tensors`."""

    tensors: list[Tensor]
    returns_tuple: bool
    outputs: list[int | None]
    saved: list[int | None]
    non_differentiable: list[int | None]

    @classmethod
    def of(cls, ctx: Any, args: Sequence[Any], returned: Any) -> "FunctionResults | None":
        """Returns `None` if the results aren't worth storing, or if the call can't be replayed."""
        outputs = returned if isinstance(returned, tuple) else (returned,)
        groups = outputs, ctx.to_save or (), ctx.non_differentiable or ()
        known = set(map(_identity, args))
        results = {_identity(each): each for group in reversed(groups) for each in group if each is not None}
        made = {key: each for key, each in results.items() if key not in known}
        if (
            ctx.dirty_tensors
            or not made
            or not all(isinstance(t, Tensor) and is_plain(t) for t in made.values())
        ):
            return None
        stored = sum(storage.nbytes() for storage in {each.untyped_storage() for each in made.values()})
        if stored > _MOST_STORED * max(each.nbytes for each in outputs if isinstance(each, Tensor)):
            return None
        places = {
            _identity(each): place for place, each in enumerate([*args, *made.values()]) if each is not None
        }
        numbered = ([places.get(_identity(each)) for each in group] for group in groups)
        return cls(list(made.values()), isinstance(returned, tuple), *numbered)

    def repeat(self, ctx: Any, args: Sequence[Any]) -> Any:
        values = [*args, *self.tensors]
        outputs, saved, non_differentiable = (
            [None if place is None else values[place] for place in group]
            for group in (self.outputs, self.saved, self.non_differentiable)
        )
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*non_differentiable)
        return tuple(outputs) if self.returns_tuple else outputs[0]


def _identity(value: object) -> Hashable:
    """Returns a key that a tensor shares with its detached alias, which is what compiled graphs save."""
    if isinstance(value, Tensor) and is_plain(value):
        return value.data_ptr() or id(value), value.shape, value.stride(), value.dtype
    return id(value)


def _wrap(kind: type, original: Any) -> Any:
    forward = getattr(original, "__func__", original)

    @functools.wraps(forward)
    def handled_forward(ctx: Any, *args: Any) -> Any:
        if _thread.handler is None or (kind.__name__ == _COMPILED and not _is_flex_attention()):
            return forward(ctx, *args)
        return _thread.handler(kind, forward, ctx, args)

    return staticmethod(handled_forward)


def _is_flex_attention() -> bool:
    """All compiled graphs have the same name, so flex attention is recognised by its caller."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES_SEARCHED):
        if frame is None or frame.f_code.co_name == "_call_impl":
            return False
        if "flex_attention" in frame.f_code.co_name:
            return True
        frame = frame.f_back
    return False


def _descendants(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
