"""Finds the modules that are worth trying in tiles, and what rules one out before any probe."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from offload._torch.compiler import original_module
from offload._torch.modules import module_hooks
from offload.model.hugging_face import is_pretrained_model
from offload.model.layers import is_fsdp_unit, parts_of

# Torch's other modules are single operators, which make nothing between their input and their output.
_COMPOSITE = ("container", "normalization", "transformer")
_OUR_HOOKS = ("offload.",)
_ATTENTION = re.compile("attention|attn|mixer|rotary")


def candidates_in(model: nn.Module, layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the layers, their parts at any depth, and small modules beside them, such as a final norm.

    Whichever is outermost and token-wise is tiled: a whole MLP, or else the experts beside a router.
    """
    found = [each for layer in layers for each in _with_parts(layer)]
    known = set(layers)
    for module in model.modules():
        parts = list(parts_of(module))
        if not known.isdisjoint(parts):
            found += [part for part in parts if part not in known and not any(True for _ in part.children())]
    return [module for module in dict.fromkeys(found) if not _is_one_product_or_operator(module)]


def _with_parts(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    # An adapter changes what it wraps for the length of its call, so only the two together can run again.
    if not (isinstance(module, torch.jit.ScriptModule) or without_adapters(module) is not module):
        for part in parts_of(module):
            yield from _with_parts(part)


def without_adapters(module: nn.Module) -> nn.Module:
    """Returns what PEFT's adapters wrap, or else the module itself."""
    base = dict(module.named_children()).get("base_layer")
    return module if base is None else without_adapters(base)


def _is_one_product_or_operator(module: nn.Module) -> bool:
    """A Linear with an adapter counts: its tiles would repeat the product to save next to nothing."""
    kind = type(without_adapters(module))
    package, _, name = kind.__module__.rpartition(".")
    is_stock = package == "torch.nn.modules" and name not in _COMPOSITE
    return is_stock or issubclass(kind, nn.Linear | nn.Embedding | torch.jit.ScriptModule)


def output_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the output layers of the transformers models in `model`."""
    models: list[Any] = list(filter(is_pretrained_model, model.modules()))
    heads = (each.get_output_embeddings() for each in models)
    return list(dict.fromkeys(original_module(head) for head in heads if isinstance(head, nn.Module)))


def other_heads(model: nn.Module, layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the Linear layers outside the repeated ones that have an output for each embedded word."""
    inside = {module for layer in layers for module in layer.modules()}
    outside = [module for module in model.modules() if module not in inside]
    vocabularies = {each.num_embeddings for each in outside if isinstance(each, nn.Embedding)}
    linears = (each for each in outside if isinstance(each, nn.Linear))
    return [
        each for each in linears if each.out_features in vocabularies and each.out_features > each.in_features
    ]


def has_inline_mlp(layer: nn.Module) -> bool:
    """Whether the layer's own forward calls a widening and a narrowing Linear, as OPT's and BART's do."""
    bases = map(without_adapters, layer.children())
    sizes = {(each.in_features, each.out_features) for each in bases if isinstance(each, nn.Linear)}
    return any(narrow < wide and (wide, narrow) in sizes for narrow, wide in sizes)


def obstacle_in(module: nn.Module, harmless_hooks: tuple[str, ...] = _OUR_HOOKS) -> str | None:
    """Returns the reason that rules the module out, if there is one."""
    parts = list(module.modules())[1:]
    if any(map(_is_sharded, module.parameters())) or any(map(is_fsdp_unit, parts)) or _is_fsdp1(module):
        return "its weights are sharded, and ranks may have different numbers of tiles"
    if any(each.is_inference() for each in (*module.parameters(), *module.buffers())):
        return "its weights were made under inference_mode, so nothing would show a write to them"
    if any(has_hooks(part, harmless_hooks) for part in parts):
        return "its parts have hooks, which must see the whole input"
    return None


def has_hooks(module: nn.Module | None, harmless: tuple[str, ...] = _OUR_HOOKS) -> bool:
    """Whether the module has hooks from other packages. `None` asks about the hooks on every module."""
    return not all(str(getattr(each, "__module__", "")).startswith(harmless) for each in module_hooks(module))


def _is_sharded(weight: nn.Parameter) -> bool:
    """Whether it is a DTensor, or DeepSpeed's ZeRO-3 gathers it for each call."""
    return hasattr(weight, "device_mesh") or hasattr(weight, "ds_id")


def _is_fsdp1(module: nn.Module) -> bool:
    """FSDP1 gathers weights inside its forward. FSDP2 does so in hooks, which are outside the tiles."""
    return type(module).__name__ == "FullyShardedDataParallel"


# Names never decide whether tiles are safe. They label the report, and keep notes on attention out of it.


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def is_attention(module: nn.Module) -> bool:
    return bool(_ATTENTION.search(type(module).__name__.lower()))


def role_of(module: nn.Module, has_indices: bool) -> str:
    if is_norm(module):
        return "norm"
    return "cross-attention" if is_attention(module) else "experts" if has_indices else "MLP"
