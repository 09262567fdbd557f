"""Finds the tensors that make up the layers' weights, and refuses models that shard them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from offload._torch.dispatch import has_torch_dispatch
from offload._torch.tensors import as_dense, local_part_of
from offload.errors import ConfigError
from offload.model.contents import is_plain_object
from offload.weights.evicted import is_evicted


@dataclass
class Candidate:
    """A parameter that may be streamed, because no module outside the layers has it."""

    parameter: Tensor
    name: str
    module: nn.Module
    layers: list[int] = field(default_factory=list)


def find_candidates(model: nn.Module, layers: Sequence[nn.Module]) -> list[Candidate]:
    """Returns them in the layers' order. A weight that is tied to an embedding or a head is left out."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    inside = {module for layer in layers for module in layer.modules()}
    outside = {
        id(each) for module in model.modules() if module not in inside for each in module.parameters(False)
    }
    found: dict[int, Candidate] = {}
    for index, layer in enumerate(layers):
        for module in layer.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if (key := id(parameter)) not in outside and not nn.parameter.is_lazy(parameter):
                    candidate = found.setdefault(key, Candidate(parameter, names.get(key, name), module))
                    candidate.layers += [] if index in candidate.layers else [index]
    return list(found.values())


def frozen_bytes_by_layer(model: nn.Module, layers: Sequence[nn.Module], min_bytes: int) -> list[int]:
    """Returns the bytes that would be streamed. A shared weight counts for the first layer that has it."""
    sizes = [0] * len(layers)
    for candidate in find_candidates(model, layers):
        if not candidate.parameter.requires_grad:
            sizes[candidate.layers[0]] += sum(
                each.nbytes for each in tensors_of(candidate) if each.nbytes >= min_bytes
            )
    return sizes


def tensors_of(candidate: Candidate) -> list[Tensor]:
    """Returns the parameter, or the tensors inside a torchao one, with the scales and aliases beside it."""
    parameter = candidate.parameter
    tensors = [*plain_parts(parameter), *_attributes_of(parameter)]
    if type(parameter) is not nn.Parameter:  # bitsandbytes' 8-bit layers keep an alias in their `state`.
        states = filter(is_plain_object, vars(candidate.module).values())
        tensors += [each for state in states for each in vars(state).values() if isinstance(each, Tensor)]
    return list({id(each): each for each in tensors}.values())


def reason_not_to_stream(tensor: Tensor) -> str | None:
    """The text completes the sentence "Linear is not streamed, because ..."."""
    if local_part_of(tensor) is not tensor:
        return "its weights are sharded"
    dense = None if has_torch_dispatch(type(tensor)) else as_dense(tensor)
    if dense is None or dense.conjugate or dense.negative or tensor.is_inference() or not tensor.is_leaf:
        return "its weights are not ordinary dense tensors on a CPU or a GPU"
    if tensor.is_cpu and tensor.is_shared():
        return "its weights are in shared memory"
    return None


def refuse_sharding(model: nn.Module) -> None:
    for module in model.modules():
        is_fsdp = any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__)
        if is_fsdp or getattr(module, "_is_fsdp_managed_module", False):
            raise _refusal("FSDP")
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise _refusal("DeepSpeed's ZeRO-3")


def _refusal(sharder: str) -> ConfigError:
    return ConfigError(
        f"stream_weights can't be used with {sharder}, which already shards the weights. Leave "
        "stream_weights out, or use DistributedDataParallel."
    )


def plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensors inside a wrapper subclass, such as torchao's, or else the tensor itself."""
    if is_evicted(tensor) or local_part_of(tensor) is not tensor or not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), Tensor):
            yield from plain_parts(part)


def _attributes_of(parameter: Tensor) -> Iterator[Tensor]:
    """Yields the tensors that hang on a parameter, such as those of bitsandbytes' `quant_state`."""
    for value in vars(parameter).values():
        for each in vars(value).values() if is_plain_object(value) else [value]:
            if isinstance(each, Tensor) and not each.requires_grad:
                yield from plain_parts(each)
