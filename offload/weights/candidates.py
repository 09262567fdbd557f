"""Finds the tensors that make up the layers' weights, and refuses models that shard them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from offload._torch.modules import own_parameters, persistent_buffers
from offload._torch.tensors import local_part_of
from offload.errors import ConfigError
from offload.model.contents import is_plain_object, leaves_of
from offload.model.layers import is_fsdp_unit
from offload.weights.evicted import is_evicted
from offload.weights.ownership import is_borrowed, is_dense


@dataclass
class Candidate:
    """A parameter or a buffer that may be streamed, because no module outside the layers has it."""

    tensor: Tensor
    name: str
    module: nn.Module
    layers: list[int] = field(default_factory=list)


def find_candidates(model: nn.Module, layers: Sequence[nn.Module]) -> list[Candidate]:
    """Returns them in the layers' order. A weight that is tied to an embedding or a head is left out."""
    names = {module: name for name, module in model.named_modules()}
    inside = {module for layer in layers for module in layer.modules()}
    outside = {id(tensor) for module in names.keys() - inside for _, tensor in own_weights(module)}
    found: dict[int, Candidate] = {}
    for index, layer in enumerate(layers):
        for module in layer.modules():
            for name, tensor in own_weights(module):
                if (key := id(tensor)) not in outside:
                    candidate = found.setdefault(
                        key, Candidate(tensor, f"{names.get(module)}.{name}", module)
                    )
                    candidate.layers += [] if index in candidate.layers else [index]
    return list(found.values())


def own_weights(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Returns a module's own parameters, and the buffers that look like weights, with their names.

    GPTQ and AWQ keep their weights in buffers. A vector of floats, such as BatchNorm's running mean, and a
    buffer that checkpoints leave out, such as a cache, are state that forward is likely to change.
    """
    buffers = {
        name: each
        for name, each in persistent_buffers(module).items()
        if each is not None and not nn.parameter.is_lazy(each) and each.dim() > each.is_floating_point()
    }
    tensors = (own_parameters(module) | buffers).items()
    return [(name, each) for name, each in tensors if each is not None and not nn.parameter.is_lazy(each)]


def frozen_bytes_by_layer(model: nn.Module, layers: Sequence[nn.Module], min_bytes: int) -> list[int]:
    """Returns the bytes that would be streamed. A shared weight counts for the first layer that has it."""
    sizes = [0] * len(layers)
    for candidate in find_candidates(model, layers):
        if not candidate.tensor.requires_grad:
            sizes[candidate.layers[0]] += sum(
                each.nbytes for each in tensors_of(candidate) if each.nbytes >= min_bytes
            )
    return sizes


def tensors_of(candidate: Candidate) -> list[Tensor]:
    """Returns the tensor, or those inside a torchao one, with the scales and aliases that go with it."""
    tensor, module = candidate.tensor, candidate.module
    holders: list[object] = [tensor]
    # bitsandbytes has an alias in an 8-bit layer's `state`, and scales in a parametrization's `quant_state`.
    if type(tensor).__name__ not in ("Parameter", "Tensor", "EvictedTensor"):
        holders += filter(is_plain_object, vars(module).values())
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        holders += [each.quant_state for each in module if hasattr(each, "quant_state")]
    tensors = [*plain_parts(tensor), *(each for holder in holders for each in _attributes_of(holder))]
    return list({id(each): each for each in tensors}.values())


def all_tensors_in(model: nn.Module) -> list[Tensor]:
    """Returns each tensor of the model's modules once, whether it is a weight, a buffer or an attribute."""
    found = {
        id(part): part
        for module in model.modules()
        for value in leaves_of(vars(module))
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        for part in tensors_of(Candidate(value, "", module))
    }
    return list(found.values())


def reason_not_to_stream(tensor: Tensor) -> str | None:
    """The text completes the sentence "Linear is not streamed, because its weights are ..."."""
    if local_part_of(tensor) is not tensor:
        return "sharded"
    if not is_dense(tensor) or tensor.is_inference() or not tensor.is_leaf:
        return "not ordinary dense tensors on a CPU or a GPU"
    if tensor.is_cpu and tensor.is_shared():
        return "in shared memory"
    return "borrowed from NumPy or another library" if is_borrowed(tensor) else None


def refuse_sharding(model: nn.Module) -> None:
    for module in model.modules():
        if is_fsdp_unit(module) or getattr(module, "_is_fsdp_managed_module", False):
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


def _attributes_of(holder: object) -> Iterator[Tensor]:
    """Yields the tensors that hang on an object, such as those of a parameter's `quant_state`."""
    for value in list(vars(holder).values()):  # A signal's handler may evict the tensor meanwhile.
        for each in vars(value).values() if is_plain_object(value) else [value]:
            if isinstance(each, Tensor) and not each.requires_grad:
                yield from plain_parts(each)
