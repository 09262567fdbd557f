"""Takes over from accelerate's hooks, which load a `device_map`'s offloaded weights for each call."""

import functools
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.tensors import retyped, swap_contents
from offload.errors import ConfigError, PendingWarnings
from offload.weights.adapters import EmptyLora, empty_loras
from offload.weights.ownership import claim


class _Source(NamedTuple):
    """Says where accelerate keeps the values of a meta tensor, and which device they belong on."""

    tensor: Tensor
    weights_map: Mapping[str, Tensor]
    name: str
    device: torch.device


class DeviceMap:
    """Loads the weights that a `device_map` has left on the meta device, and removes accelerate's hooks.

    It only ever reads the checkpoint. For a model that has no offloaded weights, it does nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        """Raises ConfigError, before anything is changed, if a weight has no values anywhere."""
        self._model = model
        self._hooks = [(module, hook) for module in model.modules() for hook in _hooks_on(module)]
        self._sources: dict[int, _Source] = {}
        for module, hook in self._hooks:
            if hook.offload:
                self._add_sources(module, hook)
        self.has_offloaded_weights = has_offloaded_weights(model)
        self._empty_loras = list(self._loras_on_offloaded_weights())
        fillable = {id(weight) for lora, _ in self._empty_loras for weight in lora.weights()}
        for name, parameter in model.named_parameters():
            if parameter.is_meta and id(parameter) not in self._sources and id(parameter) not in fillable:
                raise ConfigError(
                    f"stream_weights: {name} is on the meta device, and has no values. PEFT drops an "
                    'adapter\'s values if a device_map has "disk" or "cpu", and only those of a new, plain '
                    "LoRA can be drawn again. Call offload.attach straight after from_pretrained, and add or "
                    "load the adapters afterwards."
                )

    def initialize_adapters(self, warnings: PendingWarnings) -> None:
        for lora, device in self._empty_loras:
            lora.initialize(device)
            warnings.add(
                "adapters initialized",
                "PEFT left the LoRA weights of offloaded layers with no values, so they were initialized "
                "again, as their LoraConfig says. For the values that your seed gives without a device_map, "
                "or for values of your own, add or load the adapters after offload.attach.",
            )

    def load(self, tensor: Tensor) -> None:
        """Gives a meta tensor its values. It stays the same object, and so tied to whatever it was."""
        if source := self._sources.get(id(tensor)):
            values = source.weights_map[source.name].to(source.device, tensor.dtype)
            if values.is_cpu and _was_saved_again(source.weights_map, source.name):
                values = values.clone()  # Aligned as if it had been built in memory: see `copy_of`.
            claim(values.untyped_storage())
            swap_contents(tensor, retyped(values, type(tensor)).requires_grad_(tensor.requires_grad))
            del self._sources[id(tensor)]

    def finish(self) -> None:
        """Loads what isn't streamed, and leaves the model as if all of it had been loaded to its devices."""
        if not self.has_offloaded_weights:
            return
        for source in list(self._sources.values()):
            self.load(source.tensor)
        for _, hook in self._hooks:
            hook.offload, hook.weights_map = False, None
        devices = {
            _device(hook.execution_device) for _, hook in self._hooks if hook.execution_device is not None
        }
        for module in self._model.modules():
            if len(devices) > 1:  # The hooks still carry the activations from one GPU to the next.
                _replace_offloaded_places(vars(module).get("hf_device_map", {}))
                continue
            if "_old_forward" in vars(module):  # PEFT's wrappers pass off their model's as their own.
                _remove_hook(module)
            vars(module).pop("hf_device_map", None)
            if vars(module).get("forward") == MethodType(type(module).forward, module):
                del vars(module)["forward"]

    def _loras_on_offloaded_weights(self) -> Iterator[tuple[EmptyLora, torch.device]]:
        for lora in empty_loras(self._model):
            base_weights = lora.layer.get_base_layer().parameters()
            if source := next(filter(None, (self._sources.get(id(each)) for each in base_weights)), None):
                yield lora, source.device

    def _add_sources(self, module: nn.Module, hook: Any) -> None:
        recurse = hook.place_submodules
        for name, tensor in (
            *module.named_parameters(recurse=recurse),
            *module.named_buffers(recurse=recurse),
        ):
            if not tensor.is_meta or not _has(hook.weights_map, name):
                continue
            if type(tensor) not in (Tensor, nn.Parameter):
                raise ConfigError(
                    f"stream_weights can't take over the {type(tensor).__name__} weights that a device_map "
                    "has offloaded. Load the quantized model inside offload.load_to_ssd instead."
                )
            self._sources[id(tensor)] = _Source(
                tensor, hook.weights_map, name, _device(hook.execution_device)
            )


def has_offloaded_weights(model: nn.Module) -> bool:
    return any(hook.offload for module in model.modules() for hook in _hooks_on(module))


def _remove_hook(module: Any) -> None:
    """Removes accelerate's hook, but not a patch that someone has since put on top of its `forward`."""
    from accelerate.hooks import ModelHook, remove_hook_from_module

    forward, inner = module.forward, module._old_forward
    remove_hook_from_module(module)
    if not (isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks"):
        # The patch calls accelerate's `forward`, which needs a hook. This one does nothing.
        vars(module).update(forward=forward, _old_forward=inner, _hf_hook=ModelHook())


def _hooks_on(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if hasattr(each, "weights_map")]


def _has(weights_map: Any, name: str) -> bool:
    """This looks at the keys alone, since `name in weights_map` would load the tensor."""
    weights_map, name = _without_prefix(weights_map, name)
    return name in iter(weights_map or ())


def _was_saved_again(weights_map: Any, name: str) -> bool:
    """transformers gives each weight that it has converted, such as fused experts, a file of its own."""
    weights_map, name = _without_prefix(weights_map, name)
    entry = getattr(weights_map, "index", {}).get(name, {})
    return str(entry.get("safetensors_file")).endswith(f"{name}.safetensors")


def _without_prefix(weights_map: Any, name: str) -> tuple[Any, str]:
    while hasattr(weights_map, "prefix"):
        weights_map, name = weights_map.dataset, weights_map.prefix + name
    return weights_map, name


def _device(place: int | str | torch.device) -> torch.device:
    return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)


def _replace_offloaded_places(places: dict[str, Any]) -> None:
    """Takes "cpu" and "disk" out of the map, or PEFT and `save_pretrained` would look in the hooks."""
    gpus = [place for place in places.values() if place not in ("cpu", "disk")]
    places.update({name: gpus[0] for name, place in places.items() if place in ("cpu", "disk")})
