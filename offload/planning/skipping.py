"""Traces a deep model quickly, by running only a few of its layers and copying their events for the rest.

A plan for Llama 70B would take a minute if every layer were traced. Of its 80 layers, five run:

    layer       0  1  2  3  4 ... 77  78  79
    template    0  1  2  2  2 ...  2  78  79

The first and the last layer behave differently, and a template's neighbours must be typical too.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from offload._torch.autograd import is_recomputing
from offload.planning.trace import Allocate, LayerBackward, LayerBoundary, Pack, Release, Trace

_MARGIN = 2
_LONGEST_PERIOD = 12
_NUMBERING = re.compile(r"idx|index|layer_(id|num)|depth")
# These fields of an event hold a number that one kind of event introduces.
_INTRODUCED_BY: dict[str, Any] = {"storage": Allocate, "order": Pack}


def kind_of(name: str, layer: nn.Module) -> int:
    """Returns a number that is equal for layers in one list with the same parts, weights and settings."""
    settings = (item for part in layer.modules() for item in vars(part).items())
    return hash(
        (
            name.rpartition(".")[0],
            *map(type, layer.modules()),
            *((weight.shape, weight.requires_grad) for weight in layer.parameters()),
            *(item for item in settings if isinstance(item[1], int | str) and not _NUMBERING.search(item[0])),
        )
    )


def find_templates(kinds: Sequence[Hashable]) -> list[int]:
    """Returns for each layer the one whose events stand for it. A layer that has to run is its own template.

    Kinds may repeat with a period, as when every sixth layer has full attention.
    """
    templates, index = list(range(len(kinds))), 0
    while index < len(kinds):
        for period in range(1, min(_LONGEST_PERIOD, index - _MARGIN) + 1):
            window = kinds[index - period - _MARGIN : index + period + _MARGIN]
            if len(window) == 2 * (period + _MARGIN) and window[period:] == window[:-period]:
                templates[index : index + period] = templates[index - period : index]
                index += period - 1
                break
        index += 1
    return templates


@contextlib.contextmanager
def skipping(model: nn.Module, names: Sequence[str], templates: Sequence[int]) -> Iterator[None]:
    """Within the block, each named layer that has another as its template only hands on the last output."""
    skipped = {index for index, template in enumerate(templates) if template != index}
    outputs: list[Any] = []
    with contextlib.ExitStack() as undo:
        for index, name in enumerate(names):
            layer = model.get_submodule(name)
            if index in skipped:
                undo.callback(model.set_submodule, name, layer)
                model.set_submodule(name, _Skipped(layer, outputs, is_last=index + 1 not in skipped))
            elif index + 1 in skipped:
                hook = layer.register_forward_hook(
                    lambda *call: None if is_recomputing() else outputs.append(call[2])
                )
                undo.enter_context(hook)
        yield


class _Skipped(nn.Module):
    """Stands in for a layer, and shows that layer's attributes to the model's loop."""

    def __init__(self, layer: nn.Module, outputs: list[Any], is_last: bool) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _outputs=outputs, _is_last=is_last)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._outputs.pop() if self._is_last else self._outputs[-1]


def with_skipped_layers(trace: Trace, templates: Sequence[int]) -> Trace:
    """Returns the trace that all layers would have given. Raises KeyError if the copies don't fit together.

    A storage or a saved tensor is named by the call that made it and its position there. So "the tenth
    storage of the previous call", which may be that call's output, means the right thing in each copy too.
    """
    if list(trace.called_layers) != sorted(set(trace.called_layers)):
        raise KeyError("the layers aren't called once each, in order")
    layers = [index for index, template in enumerate(templates) if template in trace.called_layers]
    sources = [trace.called_layers.index(templates[index]) for index in layers]
    segments, names = _split(trace), {}
    for (direction, call), events in segments.items():
        for field, kind in _INTRODUCED_BY.items():
            for position, event in enumerate(each for each in events if type(each) is kind):
                size = trace.sizes[event[0]] if kind is Allocate else 0
                names[field, event[0]] = call, (direction, position, size)
    numbers: dict[str, dict[Any, int]] = {field: {} for field in _INTRODUCED_BY}

    def copied(event: Any, call: int) -> Any:
        source = sources[call]
        if type(event) in (LayerBoundary, LayerBackward):
            return type(event)(event[0] + call - source)
        # A call may use its neighbours' tensors, and those from before or after all layers, such as a mask.
        owners = {
            source - 1: call - 1,
            source: call,
            source + 1: call + 1,
            0: 0,
            sources[-1]: len(sources) - 1,
        }
        for field, kind in _INTRODUCED_BY.items():
            if (number := getattr(event, field, None)) is not None:
                owner, name = names[field, number]
                if type(event) is kind:
                    numbers[field][owners[owner], name] = len(numbers[field])
                event = event._replace(**{field: numbers[field][owners[owner], name]})
        return event

    calls = range(len(sources))
    return replace(
        trace,
        forward=[copied(event, call) for call in calls for event in segments["forward", sources[call]]],
        backward=[
            copied(event, call) for call in calls[::-1] for event in segments["backward", sources[call]]
        ],
        sizes=[size for _, (_, _, size) in numbers["storage"]],
        called_layers=layers,
    )


def _split(trace: Trace) -> dict[tuple[str, int], list[Any]]:
    """Groups the events by pass and layer call.

    The embedding goes with the first call, the loss with the last.
    """
    segments, boundaries = defaultdict(list), 0
    for event in trace.forward:
        boundaries += type(event) is LayerBoundary
        call = max(0, boundaries - 1) // 2
        segments["forward", call].append(event)
    for event in trace.backward:
        call = event.call if type(event) is LayerBackward else call
        # A tiled layer keeps an empty tensor for as long as the graph, which no neighbour's copy could name.
        if type(event) is not Release or trace.sizes[event.storage]:
            segments["backward", call].append(event)
    return segments
