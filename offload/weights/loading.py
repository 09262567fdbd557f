"""Sends each weight to the drives as transformers or diffusers loads it. This is `load_to_ssd`.

Both libraries build a model on the meta device, and then set its weights one at a time, after converting and
quantizing each. We wrap the function that does so. While it runs, the layers' modules report each tensor that
is set, and a module's weights are written once the loader has gone on to another module.
"""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from offload._torch.modules import reporting_assignments
from offload.autograd.geometry import Geometry
from offload.autograd.streamed import STREAMED
from offload.engine.counters import Counters
from offload.engine.engine import Engine
from offload.errors import OffloadError, PendingWarnings
from offload.model.hugging_face import is_pretrained_model
from offload.model.layers import find_layers
from offload.model.listener import ModelListener
from offload.model.patching import patched
from offload.weights.candidates import Candidate, all_tensors_in, own_weights, refuse_sharding, tensors_of
from offload.weights.collector import WeightCollector
from offload.weights.ownership import claim, is_foreign, unmap_checkpoint
from offload.weights.pool import WeightPool
from offload.weights.progress import progress_bar
from offload.weights.saving import patch_savers
from offload.weights.stored import StreamedStorage

Function = Callable[..., Any]

# With threads, transformers reads all weights ahead of setting them:
# https://github.com/huggingface/transformers/pull/42632
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"

# The bytes that an element takes once bitsandbytes has quantized it, with its share of the scales.
_QUANTIZED_BYTES = {"Params4bit": 0.5625, "Int8Params": 1}


class _Destination:
    def __init__(
        self, open_engine: Callable[[], Engine], counters: Counters, fits: Callable[[int], bool] | None
    ) -> None:
        self.open_engine, self.counters, self._fits = open_engine, counters, fits
        self._decisions: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

    def takes(self, model: nn.Module) -> bool:
        """Decides once for each model, while it is still on the meta device, whether it is streamed."""
        if model not in self._decisions:
            sizes = (
                each.numel() * _QUANTIZED_BYTES.get(type(each).__name__, each.itemsize)
                for each in model.parameters()
            )
            fits = self._fits is not None and self._fits(int(sum(sizes)))
            self._decisions[model] = not fits and bool(find_layers(model))
        return self._decisions[model]


_destinations: list[_Destination] = []
"""There is one for each `loading_to` block that is open. The innermost gets the weights."""


@contextlib.contextmanager
def loading_to(
    open_engine: Callable[[], Engine], counters: Counters, fits: Callable[[int], bool] | None = None
) -> Iterator[None]:
    """Streams the weights of the models that are loaded inside the block, unless `fits` accepts their bytes.

    It imports neither library, since a script may set their variables first. They are patched when a module
    is first built after their import, which is early enough for that very model.
    """
    waiting = dict(_PATCHES)
    with contextlib.ExitStack() as undo:

        def patch_imported_libraries(*_: object) -> None:
            for library in [name for name in list(waiting) if name in sys.modules]:
                for path, wrap in waiting.pop(library, {}).items():
                    *classes, name = path.split(".")
                    owner = functools.reduce(getattr, classes, sys.modules[library])
                    if name in vars(owner):
                        undo.enter_context(patched(owner, name, wrap))

        _destinations.append(destination := _Destination(open_engine, counters, fits))
        undo.callback(_destinations.remove, destination)
        undo.enter_context(register_module_module_registration_hook(patch_imported_libraries))
        yield


class _LayerWriter:
    """Writes one model's weights while they are being loaded."""

    def __init__(self, model: nn.Module, layers: list[nn.Module], engine: Engine, counters: Counters) -> None:
        self.pool = WeightPool(len(layers), engine, counters, PendingWarnings())
        self.collector = WeightCollector(model, layers, self.pool, ModelListener())
        self._names = {module: name for name, module in model.named_modules()}
        self.layer_of = {module: index for index, layer in enumerate(layers) for module in layer.modules()}
        self._lock = threading.Lock()  # diffusers can load several shards at once.
        self._unfinished: nn.Module | None = None
        self._writing: deque[StreamedStorage] = deque()
        self._layer_bytes = Counter[int]()

    def tensor_was_set(self, module: nn.Module | None) -> None:
        """Writes the previous module's weights. A quantizer may not have finished with this one's yet."""
        with self._lock:
            finished, self._unfinished = self._unfinished, module
            if finished not in (None, module):
                self._start_writing(finished)
            # The writes overlap with the loader's work, as long as they hold less than half a layer.
            room = max(self._layer_bytes.values(), default=0) // 2 if module else 0
            while sum(stored.nbytes for stored in self._writing) > room:
                self._finish_writing(self._writing.popleft())

    def _start_writing(self, module: Any) -> None:
        index = self.layer_of[module]
        for part in (module, *getattr(module, "parametrizations", {}).values()):
            for name, tensor in own_weights(part):
                candidate = Candidate(tensor, f"{self._names[module]}.{name}", part, [index])
                for each in tensors_of(candidate):
                    _detach_from_checkpoint(each)
                storages = list(dict.fromkeys(weight.stored for weight in self.collector.add(candidate)))
                self.pool.start_writes(storages)
                self._writing += storages
                self._layer_bytes[index] += sum(stored.nbytes for stored in storages)

    def _finish_writing(self, stored: StreamedStorage) -> None:
        try:
            self.pool.release(stored)
        except OSError as error:
            self._writing.appendleft(stored)  # transformers catches some errors, so the next call raises too.
            raise OffloadError(
                f"load_to_ssd can't write {stored.name} to "
                f"{error.filename or ', '.join(self.pool.engine.config.directories)}: {error.strerror}. The "
                "drives need room for all of the layers' weights."
            ) from error


def _detach_from_checkpoint(tensor: torch.Tensor) -> None:
    """Gives a view of a checkpoint a storage object of its own, since diffusers still holds the original."""
    if is_foreign(tensor) and not hasattr(tensor.untyped_storage(), STREAMED):
        tensor.data = Geometry.of(tensor).on(tensor.untyped_storage()[:])
        claim(tensor.untyped_storage())


def _writing_weights(original: Any) -> Any:
    """Wraps a function, or a class's static or class method, that loads a checkpoint into a model."""
    if isinstance(original, staticmethod | classmethod):
        return type(original)(_writing_weights(original.__func__))

    def load(*args: Any, **kwargs: Any) -> Any:
        model = next(each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module))
        if not (destination := _destinations[-1]).takes(model):
            return original(*args, **kwargs)
        refuse_sharding(model)
        writer = _LayerWriter(model, find_layers(model), destination.open_engine(), destination.counters)
        total = sum(len(own_weights(module)) for module in writer.layer_of)
        # transformers shows a bar of its own.
        with (
            progress_bar(total, is_shown=not is_pretrained_model(model)) as advance,
            _variable_set(_NO_THREADS),
        ):

            def on_assignment(module: nn.Module) -> None:
                advance(1)
                writer.tensor_was_set(module)

            with reporting_assignments(writer.layer_of, on_assignment):
                result = original(*args, **kwargs)
            writer.tensor_was_set(None)
        writer.pool.collector = writer.collector
        for tensor in all_tensors_in(model):
            _detach_from_checkpoint(tensor)
        unmap_checkpoint(model)
        patch_savers()
        return result

    return load


@contextlib.contextmanager
def _variable_set(name: str) -> Iterator[None]:
    before = os.environ.pop(name, None)
    try:
        os.environ[name] = "1"
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _without_warm_up(original: Function) -> Function:
    """The loaders warm up the GPU's allocator by reserving as much memory as the whole model takes.

    See https://github.com/huggingface/transformers/issues/37436.
    """

    def warm_up(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not _destinations[-1].takes(model):
            original(model, *args, **kwargs)

    return warm_up


def _without_offloading(original: Function) -> Function:
    """Wraps the function that resolves a `device_map`, so that accelerate has nothing to offload."""

    def resolve(model: nn.Module, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        if device_map is not None and _destinations[-1].takes(model):
            device_map = _on_compute_devices(device_map)
        return original(model, device_map, *args, **kwargs)

    return resolve


def _on_compute_devices(device_map: str | dict[str, Any]) -> dict[str, Any]:
    """Turns "auto" and the like into one device, and "disk" or "cpu" beside a GPU into that GPU."""
    default = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    if isinstance(device_map, str):
        return {"": default}
    places = list(device_map.values())
    gpus = [place for place in places if str(place) not in ("cpu", "disk")]
    main = gpus[0] if gpus else "cpu" if "cpu" in map(str, places) else default
    moved = {name: place if place in gpus else main for name, place in device_map.items()}
    return moved if len(set(gpus)) > 1 else {"": main}


_PATCHES: dict[str, dict[str, Callable[[Any], Any]]] = {
    "transformers.modeling_utils": {
        "PreTrainedModel._load_pretrained_model": _writing_weights,
        "caching_allocator_warmup": _without_warm_up,
        "_get_device_map": _without_offloading,
    },
    "diffusers.models.modeling_utils": {
        "ModelMixin._load_pretrained_model": _writing_weights,
        "_caching_allocator_warmup": _without_warm_up,
        "_determine_device_map": _without_offloading,
    },
    "diffusers.loaders.single_file_model": {
        "load_model_dict_into_meta": _writing_weights,
        "_caching_allocator_warmup": _without_warm_up,
    },
}
