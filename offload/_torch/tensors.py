"""What a tensor is made of: its storage, its version counter, and who else holds them."""

import functools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from offload._torch.dispatch import never_compiled, not_intercepted, unobserved, without_torch_function

_C: Any = torch._C

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
_DENSE_KEYS = {"ADInplaceOrView", "Conjugate", "Negative"} | {
    prefix + device for prefix in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")
}


class Dense(NamedTuple):
    """What a plain strided tensor on CPU or CUDA has besides its storage and geometry."""

    cuda: bool
    conjugate: bool
    negative: bool


class StorageHolder(Protocol):
    storage: torch.UntypedStorage | None


_dense_by_keys: dict[int, Dense | None] = {}


def as_dense(tensor: torch.Tensor) -> Dense | None:
    """`None` for anything else. Dispatch keys are allow-listed, so kinds yet to be invented are safe."""
    keys = _C._dispatch_keys(tensor)
    bits = keys.raw_repr()
    if bits not in _dense_by_keys:
        names = set(repr(keys).removeprefix("DispatchKeySet(").removesuffix(")").split(", "))
        dense = Dense("CUDA" in names, "Conjugate" in names, "Negative" in names)
        _dense_by_keys[bits] = dense if names <= _DENSE_KEYS else None
    return _dense_by_keys[bits]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is one strided view of one storage."""
    return type(tensor) in _PLAIN_TYPES and _has_storage(tensor) and not tensor.is_nested


def holds_alone(holder: StorageHolder) -> bool:
    """Whether `holder.storage` is the only reference to its storage, from C++ and from Python.

    All Python holders share one storage object, which counts once in C++, hence both tests. The two
    references in the first are the holder's and the argument's.
    """
    return (
        sys.getrefcount(holder.storage) == 2
        and holder.storage is not None
        and _C._storage_Use_Count(holder.storage._cdata) == 1
    )


@never_compiled
def is_sole_user(tensor: torch.Tensor, foreign: bool = False) -> bool:
    """Whether this tensor is all of a torch storage that no other tensor and no Python code has.

    With `foreign`, of a storage that torch didn't allocate, such as part of a mapped file.
    """
    return _fills_private_storage(tensor, foreign) and _storage_references(tensor) == _references_when_alone()


def _fills_private_storage(tensor: torch.Tensor, foreign: bool) -> bool:
    storage = tensor.untyped_storage()
    if (tensor.is_cpu and storage.is_shared()) or storage.resizable() == foreign:
        return False
    return tensor.is_contiguous() and storage.nbytes() == tensor.nbytes


def _storage_references(tensor: torch.Tensor) -> tuple[int, int]:
    """Counts the references to the storage, from C++ and from Python.

    The storage is never a variable or an argument here. Those count once or twice, depending on whether
    Dynamo or a debugger is watching frames, and one holder more would then go unnoticed.
    """
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata), sys.getrefcount(tensor.untyped_storage())


@functools.cache
def _references_when_alone() -> tuple[int, int]:
    """Whether a tensor also counts as a Python reference differs between versions of torch."""
    with not_intercepted():
        tensor = torch.empty(1, device="cpu")
    return _storage_references(tensor)


def holders_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Counts the references to the tensor itself, from C++ and from Python."""
    return _C.TensorBase._use_count(tensor), sys.getrefcount(tensor)


def has_one_owner(tensor: torch.Tensor) -> bool:
    """Whether only its Python object holds it, and no view, graph or other C++ code."""
    with without_torch_function():
        return bool(_C.TensorBase._use_count(tensor) == 1)


# Not functions, since the hooks ask these of every tensor.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")

storage_address: Callable[[torch.Tensor], int] = _C._data_address
"""Of a strided tensor. It is 0 if there is no memory, where a view's `data_ptr` is its offset."""


def set_versions(tensors: Sequence[torch.Tensor], versions: Sequence[int]) -> None:
    if tensors:
        _C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each Python object becomes the other tensor. Unlike `swap_tensors`, it leaves attributes in place.

    Raises RuntimeError, and changes nothing, if C++ has a weak reference to either. The profiler and the
    JIT's tracer keep one to each tensor that they have seen: https://github.com/pytorch/pytorch/issues/170137
    """
    kinds = type(first), type(second)
    # No call comes between the classes and the contents, so a signal's handler can't either.
    second.__class__, first.__class__ = kinds
    try:
        _C._swap_tensor_impl(first, second)
    except RuntimeError:
        first.__class__, second.__class__ = kinds
        raise


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    """Returns whether calls from C++ reach the tensor's `__torch_dispatch__`."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors lie on the storage."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def borrows_memory(tensor: torch.Tensor) -> bool:
    """Returns whether torch didn't allocate a dense tensor's memory, as after `from_numpy`.

    Such a storage can't be resized, but nor can those of `torch.load`. Only the latter can be cloned lazily.
    """
    if tensor.untyped_storage().resizable():
        return False
    try:
        with unobserved():
            torch._lazy_clone(tensor)
    except RuntimeError:
        return True
    tensor.data_ptr()  # The clone is gone, so this ends copy-on-write without a copy.
    return False


def drop_storage(tensor: torch.Tensor, message: str) -> None:
    """It keeps its shape. C++ code that asks for its memory gets a RuntimeError with the message."""
    _C._set_storage_access_error_msg(tensor, message)


def retyped(tensor: torch.Tensor, kind: type[_Tensor]) -> _Tensor:
    """A detached alias of that type, on the same version counter. No constructor runs."""
    return torch.Tensor._make_subclass(kind, tensor)


def tensor_without_storage(
    kind: type[_Tensor], shape: Sequence[int], like: torch.Tensor, strides: Sequence[int] | None = None
) -> _Tensor:
    """A tensor of that subclass and shape with no memory, and the dtype and device of `like`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=like.dtype, device=like.device)


def local_part_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, with no operator run, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def ragged_parts_of(nested: Any) -> dict[str, torch.Tensor]:
    """A jagged tensor's offsets and lengths. Its shape equals another's only if they are the same objects."""
    parts = vars(nested)
    return {name: parts[name] for name in ("_offsets", "_lengths") if parts.get(name) is not None}


def with_ragged_parts(jagged: Any, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    names, context = jagged.__tensor_flatten__()
    inner = {name: getattr(jagged, name) for name in names} | parts
    twin: torch.Tensor = type(jagged).__tensor_unflatten__(inner, context, jagged.size(), jagged.stride())
    return twin


def is_parameter_constructor(caller: FrameType) -> bool:
    return caller.f_code is torch.nn.Parameter.__new__.__code__


def norm_of_each(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Returns their norms in float32, on a GPU with one launch for all that have the same type."""
    return torch._foreach_norm(tensors, 2, torch.float32)


add_to_each: Callable[[list[torch.Tensor], list[torch.Tensor]], object] = torch._foreach_add_
"""In place, and on a GPU with one launch."""
