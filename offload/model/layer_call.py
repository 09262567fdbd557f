"""The life cycle of one call of a repeated layer, which every feature that works on layers shares.

Each layer has one `LayerWrapper`, which makes a `LayerCall` for each call. The call has one *runner*, which
decides how the layer's code runs: plainly, or so that it is recomputed. Everything else is a *listener*:
streamed weights, the tuner, the report and the planner. They hear of the call in this order:

    pre_forward     Weights are fetched, and the level of recomputation is chosen.
    around_run      The layer's own code runs.
    post_forward
    ...
    pre_backward    Backward has reached this call.
    around_run      The layer's own code runs again, if the call is recomputed.
    post_backward   Backward has gone on to another call, or has ended.

The life cycle adds no node to the graph, since that would cost time and could reorder sums of gradients.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from offload._torch.autograd import (
    after_backward,
    current_backward,
    is_recomputing,
    next_sequence_number,
    sequence_number_of,
)
from offload._torch.dispatch import never_compiled
from offload.model.compilation import CompiledForward, prepare_to_repeat
from offload.model.contents import leaves_of
from offload.model.wrapping import Around, Forward, Wrapping, wrappings_on
from offload.options import Level, Tiling

_Result = TypeVar("_Result")


class LayerPhase(Enum):
    FORWARD = auto()
    """The run whose output the model gets."""
    SECOND_RUN = auto()
    """A later run, which only makes the saved tensors again. The graph that it builds is never used."""
    CHECKPOINT_RUN = auto()
    """A checkpoint that isn't ours runs the layer again in backward, and may use the graph that it builds."""


class _Current(threading.local):
    """What this thread is doing, for code that a layer calls and that gets no arguments from us."""

    def __init__(self) -> None:
        # These have no defaults on the class, which torch 2.11's Dynamo would read in place of the thread's.
        self.layer_call: LayerCall | None = None
        """The innermost call whose layer's code is running."""
        self.backward_call: weakref.ref[LayerCall] | None = None
        """The call that backward has reached last."""
        self.in_tile = False
        """Whether a tile is being computed. Tiles also run outside of layers, as for the loss."""
        self.visit_tiles: Callable[[range], Iterable[int]] = iter
        """The planner replaces this, to simulate a few tiles in place of all."""

    @property
    def in_second_run(self) -> bool:
        return self.layer_call is not None and self.layer_call.phase is LayerPhase.SECOND_RUN


current = _Current()


class LayerListener:
    """Hears of the calls of layers. The module's docstring has the order of the events."""

    follows_inference = False
    """Whether it also hears of calls under `no_grad`."""
    follows_all_backwards = False
    """Whether it needs `pre_backward` for calls that aren't recomputed, which takes a hook on the graph."""

    def pre_forward(self, call: "LayerCall") -> None: ...

    def post_forward(self, call: "LayerCall") -> None:
        """This is skipped if forward raises. What must happen in any case goes on `call.cleanup`."""

    def around_run(self, call: "LayerCall") -> contextlib.AbstractContextManager[object] | None:
        """Returns a context for one run of the layer's own code, if the listener needs one."""
        return None

    def pre_backward(self, call: "LayerCall") -> None: ...

    def post_backward(self, call: "LayerCall") -> None: ...


class LayerCall:
    """One call of a layer. The graph keeps it alive, so it lets go of the arguments when forward ends."""

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        listeners: Sequence[LayerListener],
        is_compiled: bool = False,
    ) -> None:
        self.layer, self.is_compiled = layer, is_compiled
        self.name = name
        """The layer's class and its place in the model, for messages."""
        self.args, self.kwargs = args, kwargs
        self.listeners = listeners
        self.is_nested = current.layer_call is not None
        """Whether another call's layer has made this call, which is then recomputed as a part of that one."""
        self.phase = LayerPhase.CHECKPOINT_RUN if is_recomputing() else LayerPhase.FORWARD
        if current.in_second_run:
            self.phase = LayerPhase.SECOND_RUN
        self.level: Level | None = None
        """How much is recomputed, if a listener has chosen that in `pre_forward`."""
        self.tiling: Tiling | None = current.layer_call.tiling if current.layer_call else None
        """What runs in tiles, if that was chosen for this call. Its second run then gets the same tiles."""
        self.runs_in_tiles = False
        """Whether the layer as a whole runs in tiles. It is known after forward."""
        self.on_measured: Callable[..., None] | None = None
        """A listener sets this in `pre_forward` to be told what each level would cost."""
        self.cleanup: contextlib.ExitStack | None = None
        """It is closed when forward ends, with or without an error. From then on it is `None`."""
        self.output: Any = None
        """What forward returns. It is set only while `cleanup` is being closed."""
        self._forward = forward
        self._backward = -1

    def input_tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves_of((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def device(self) -> torch.device:
        """Returns the device of the first input."""
        return next((tensor.device for tensor in self.input_tensors()), torch.device("cpu"))

    def run_layer(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the layer's own code once. A runner may do so several times, and with other arguments."""
        return self.run_with(lambda forward: forward(*args, **kwargs))

    def run_with(self, function: Callable[[Forward], _Result]) -> _Result:
        """Gives `function` the layer's own code. However often it calls that, listeners see one run."""
        outer_call = current.layer_call
        try:
            current.layer_call = self
            with contextlib.ExitStack() as contexts:
                for listener in self.listeners:
                    if context := listener.around_run(self):
                        contexts.enter_context(context)
                return function(self._forward)
        finally:
            current.layer_call = outer_call

    def enter_backward(self) -> None:
        """Tells the listeners that backward is in this call, unless they know that already."""
        if (backward := current_backward()) == self._backward or backward == -1:
            return
        _leave_backward(current.backward_call)
        current.backward_call, self._backward = weakref.ref(self), backward
        after_backward(functools.partial(_leave_backward, current.backward_call))
        for listener in self.listeners:
            listener.pre_backward(self)

    @never_compiled
    def run_forward(self, runner: "Runner") -> Any:
        """Takes the call from `pre_forward` to `post_forward`, and returns its output."""
        first_node = next_sequence_number()
        try:
            if self.phase is not LayerPhase.FORWARD:  # Listeners have heard of the call that this repeats.
                return runner(self)
            with contextlib.ExitStack() as self.cleanup:
                for listener in self.listeners:
                    listener.pre_forward(self)
                output = self.output = runner(self)
        finally:
            self.args, self.kwargs, self.cleanup, self.output = (), {}, None, None
        if any(listener.follows_all_backwards for listener in self.listeners):
            for leaf in leaves_of(output):
                # An input that the layer hands on has an older node, which backward reaches much later.
                if (node := getattr(leaf, "grad_fn", None)) and sequence_number_of(node) >= first_node:
                    node.register_prehook(lambda _: self.enter_backward())
        for listener in reversed(self.listeners):
            listener.post_forward(self)
        return output


@never_compiled
def _leave_backward(reference: weakref.ref[LayerCall] | None) -> None:
    if reference and (call := reference()) and call._backward != -1:
        call._backward = -1
        for listener in reversed(call.listeners):
            listener.post_backward(call)


Runner = Callable[[LayerCall], Any]
"""Computes a call's output, with `run_layer`."""


def run_plainly(call: LayerCall) -> Any:
    return call.run_layer(*call.args, **call.kwargs)


class LayerWrapper(Wrapping):
    """The one wrapper around a layer's `forward`."""

    def __init__(
        self,
        layer: nn.Module,
        place: str = "",
        listeners: Sequence[LayerListener] = (),
        runner: Runner = run_plainly,
        around_forward: Around | None = None,
        inference_runner: Runner = run_plainly,
        may_tile: Callable[[], bool] = lambda: False,
    ) -> None:
        """`place` is the layer's name in the model. `around_forward` counts as the layer's own code."""
        super().__init__(layer, self._call, is_idle=self._is_idle)
        self.listeners = tuple(listeners)
        self._name = f"{type(layer).__name__} {place!r}" if place else type(layer).__name__
        self._runner, self._inference_runner = runner, inference_runner
        self._around_forward = around_forward
        self._may_tile = may_tile

    def remove_listener(self, listener: LayerListener) -> None:
        self.listeners = tuple(each for each in self.listeners if each is not listener)

    def _is_idle(self) -> bool:
        """Whether a call would only run the layer's code, whole and once."""
        return not (
            torch.is_grad_enabled()
            or any(each.follows_inference for each in self.listeners)
            or self._may_tile()
        )

    def _call(self, layer: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        is_compiled = isinstance(forward, CompiledForward)
        if is_compiled and not self._is_idle():
            prepare_to_repeat(layer, forward, leaves_of((args, kwargs)))
        if self._around_forward:
            forward = functools.partial(_call_through, self._around_forward, layer, forward)
        listeners, runner = self.listeners, self._runner
        if not torch.is_grad_enabled():
            listeners = tuple([each for each in listeners if each.follows_inference])
            runner = self._inference_runner
            if not listeners and runner is run_plainly:
                return forward(*args, **kwargs)
        # A deep copy of the model shares its wrappers.
        name = self._name if layer is self.module else type(layer).__name__
        return LayerCall(layer, name, forward, args, kwargs, listeners, is_compiled).run_forward(runner)


def _call_through(around: Around, layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return around(layer, forward, args, kwargs)


@contextlib.contextmanager
def listening_to(layers: Iterable[nn.Module], listener: LayerListener) -> Iterator[None]:
    """Adds a listener to the layers for the block. A layer that has no wrapper gets one meanwhile."""
    with contextlib.ExitStack() as undo:
        for layer in layers:
            ours = (each for each in wrappings_on(layer) if isinstance(each, LayerWrapper) and each.around)
            if (wrapper := next(ours, None)) is None:
                wrapper = LayerWrapper(layer)
                undo.callback(wrapper.remove)
            undo.callback(wrapper.remove_listener, listener)
            wrapper.listeners += (listener,)
        yield
