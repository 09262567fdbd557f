"""The tensor subclass that a streamed weight becomes outside its layer.

An evicted tensor has no memory, and fetches its values for each function or operator that needs them. Asking
for its shape, dtype or device reads nothing. Neither does `detach`, so a `state_dict` costs no memory until
its values are used. See [Note: resident and evicted weights].
"""

import contextlib
import copy
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.dispatch import (
    swapping_data,
    unobserved,
    without_subclass_overrides,
    without_torch_function,
)
from offload._torch.operators import Operator
from offload._torch.runtime import not_profiled
from offload._torch.serialization import reduce_lazily
from offload._torch.tensors import (
    as_dense,
    drop_storage,
    has_python_dispatch,
    is_parameter_constructor,
    retyped,
    swap_contents,
)
from offload._torch.trees import tree_flatten, tree_map_only
from offload.autograd.geometry import Geometry
from offload.autograd.origin import BEFORE_ASSIGNED
from offload.autograd.saved import version_alias
from offload.errors import OffloadError
from offload.model.contents import leaves_of
from offload.weights.callers import is_torch_save, keeps_all_results, only_compares_storages
from offload.weights.stored import StreamedStorage

if TYPE_CHECKING:
    from offload.weights.pool import WeightPool

_LOCATION = "_offload_location"
_NO_MEMORY = (
    "This weight is streamed by offload, and has no memory outside its layer's forward and backward. "
    "Pass a clone of it, or call remove() on the handle first."
)

_NAMES_OF_METADATA = """
    shape dtype device layout ndim nbytes itemsize requires_grad grad grad_fn grad_dtype is_leaf retains_grad
    names output_nr _version _base _backward_hooks _post_accumulate_grad_hooks is_cpu is_cuda is_meta is_xpu
    is_mps is_xla is_sparse is_sparse_csr is_quantized is_nested is_mkldnn size dim ndimension numel nelement
    stride storage_offset element_size get_device is_contiguous is_floating_point is_complex is_conj is_neg
    is_inference is_signed __len__ __dir__ _use_count _is_view _has_compatible_shallow_copy_type
"""
# These attributes and methods never look at a tensor's values.
_METADATA = frozenset(_NAMES_OF_METADATA.split())
# These return the tensor itself if there is nothing to do, as when a trainer moves a model to its own device.
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "half", "bfloat16", "contiguous"})
# These change the tensor object itself, so they can't be applied to a temporary that has its values.
_CHANGES_OF_LAYOUT = frozenset(
    "data set_ resize_ resize_as_ as_strided_ t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_".split()  # noqa: SIM905
)

pools: "weakref.WeakSet[WeightPool]" = weakref.WeakSet()


class Location(NamedTuple):
    """Says where an evicted tensor's values are, and how the tensor views them."""

    stored: StreamedStorage
    geometry: Geometry
    version_alias: Tensor
    """An empty, plain tensor that shares the weight's version counter."""

    def values(self) -> Tensor:
        """Returns an ordinary tensor on the storage, which is read first if it isn't in memory."""
        return self.geometry.on(self.stored.load(), self.version_alias)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a tensor's attributes, as `async_save` makes, gets an empty value in its place."""
        return OrderedDict, ()


class EvictedTensor(Tensor):
    """Calls from Python arrive at `__torch_function__`, and those from C++ at `__torch_dispatch__`."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_setter = name == "__set__"
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name in ("requires_grad_", "share_memory_") or (is_setter and name == "requires_grad"):
            # A weight that trains, or that other processes share, can't be streamed any longer.
            if all([*args[1:], *kwargs.values()]):
                _pool_of(args[0]).stop_streaming(args[0])
                make_resident(args[0])
                return func(*args, **kwargs)
        elif name == "detach":
            return _alias_of(args[0])
        elif is_setter and name == "data" and args[0] is args[1]:
            return None
        elif name in _CHANGES_OF_LAYOUT and (is_setter or name != "data") and is_evicted(args[0]):
            pool = _pool_of(args[0])
            make_resident(args[0])
            result = func(*args, **kwargs)
            if is_setter:  # A `state_dict` that is taken next would otherwise keep the new data in memory.
                pool.evict_idle()
            return result
        elif name not in _METADATA and not (name in _CONVERSIONS and _converts_in_cpp(args[0])):
            # The weight stays evicted for `weight.data = change(weight.data)`, so that we see the assignment.
            result = _call_with_values(func, args, kwargs, in_place=name != "data")
            return _evicted_if_kept(result, next(filter(is_evicted, leaves_of(args)), None))
        with without_subclass_overrides(), not_profiled():
            result = func(*args, **kwargs)
        return _evicted_if_kept(result, args[0]) if name in _CONVERSIONS else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return _alias_of(args[0])
        # The dispatcher holds the arguments now, so they can't be made resident in place.
        return _call_with_values(func, args, kwargs or {}, in_place=False)

    # The rest are methods, so that they also work where `__torch_function__` is switched off.

    def detach(self) -> Tensor:
        if not is_parameter_constructor(sys._getframe(1)):
            return _alias_of(self)
        # `nn.Parameter(weight)` wants a result of the weight's own type.
        make_resident(self)
        return retyped(self, type(self))

    def untyped_storage(self) -> torch.UntypedStorage:
        if only_compares_storages(sys._getframe(1)):
            return _identity_of(self)  # type: ignore[no-any-return]
        return _exposed(self).untyped_storage()

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        """A tensor of the weight's own shape starts out with its values.

        Code that copies a subclass with no storage makes one, and expects attributes to hold the values.
        `async_save` does so since torch 2.16, and would write whatever the new memory had in it.
        """
        values = read_only_values(self)
        result = values.new_empty(*args, **kwargs)
        if result.shape == values.shape:
            result.detach().copy_(values)
        return result

    def is_pinned(self, device: object = None) -> bool:
        return False

    def storage(self) -> Any:
        return _exposed(self).storage()

    def data_ptr(self) -> int:
        if only_compares_storages(sys._getframe(1)):
            return int(_identity_of(self).data_ptr() + self.storage_offset() * self.element_size())
        return _exposed(self).data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _pool_of(self).materialized(self, in_place=True) as values:
            return copy.deepcopy(values, memo) if values is self else values.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (
            type(self) is EvictedTensor
            and vars(self).keys() == {_LOCATION}
            and is_torch_save(sys._getframe(1))
        ):
            stored = location_of(self).stored
            return reduce_lazily(self, stored.nbytes, stored.read_only)
        with _pool_of(self).materialized(self, in_place=True) as values:
            function, arguments = values.__reduce_ex__(protocol)[:2]
            # The weight's own `__dict__` is among the arguments, and will get a location again on eviction.
            return function, tuple(dict(each) if each is vars(self) else each for each in arguments)


def is_evicted(tensor: object) -> bool:
    return issubclass(type(tensor), EvictedTensor)


def location_of(evicted: Tensor) -> Location:
    if location := vars(evicted).get(_LOCATION):
        return location  # type: ignore[no-any-return]
    # Someone has put the weight's attributes back as they were while it was resident.
    return next(pool.weights[id(evicted)].location for pool in list(pools) if id(evicted) in pool.weights)


def evicted_twin(tensor: Tensor) -> Tensor:
    """Returns a tensor with no memory for `swap_out`. It has this tensor's shape and version counter."""
    with torch.inference_mode(False), unobserved():
        twin = retyped(tensor, _evicted_class(type(tensor)))
        twin.requires_grad = tensor.requires_grad
        drop_storage(twin, _NO_MEMORY)
    return twin


def swap_out(tensor: Tensor, twin: Tensor, location: Location) -> bool:
    """Makes this Python object an evicted tensor, and its twin takes over the memory. See `_swap`."""
    vars(tensor)[_LOCATION] = location
    return _swap(tensor, twin)


def swap_in(evicted: Tensor, twin: Tensor, location: Location) -> bool:
    """Makes this Python object the ordinary tensor that `twin` was. See `_swap`.

    The twin becomes the evicted tensor, for any C++ code that has kept a reference to that.
    """
    with without_torch_function():
        twin.requires_grad = evicted.requires_grad  # Unlike the method, this is allowed under `vmap`.
    vars(twin)[_LOCATION] = location
    if is_swapped := _swap(evicted, twin):
        vars(evicted).pop(_LOCATION, None)
    return is_swapped


def swap_in_values(evicted: Tensor, values: Tensor) -> bool:
    """Like `swap_in`, with a new twin on the memory of `values`."""
    with torch.inference_mode(False), unobserved():
        return swap_in(evicted, retyped(values, _resident_class(evicted)), location_of(evicted))


def _swap(tensor: Tensor, twin: Tensor) -> bool:
    """Returns False, with both unchanged, if the profiler or the JIT's tracer has recorded either."""
    try:
        swap_contents(tensor, twin)
    except RuntimeError:
        return False
    return True


def evict_in_place(tensor: Tensor, twin: Tensor) -> None:
    """Evicts a tensor for which `swap_out` has failed, by changing its class and dropping its memory.

    Calls from Python then work as for any evicted tensor. Those from C++ raise, until it is next resident.
    """
    with unobserved(), swapping_data():
        tensor.__class__, tensor.data = type(twin), twin


def restore_in_place(evicted: Tensor, values: Tensor) -> None:
    """Undoes `evict_in_place`."""
    with unobserved(), swapping_data():
        evicted.data, evicted.__class__ = values, _resident_class(evicted)
    vars(evicted).pop(_LOCATION, None)


def make_resident(tensor: Tensor) -> None:
    """Makes an evicted tensor an ordinary one. The pool evicts a weight again later, and never an alias."""
    if not is_evicted(tensor):
        return
    with _pool_of(tensor).materialized(tensor, in_place=True) as values:
        if values is not tensor and not swap_in_values(tensor, values):
            raise recorded_by_profiler()


def recorded_by_profiler() -> OffloadError:
    return OffloadError(
        "A streamed weight can't become an ordinary tensor while torch's profiler or tracer refers to it. No "
        "weight is lost. Delete the profile or the trace, and do this again."
    )


def read_only_values(tensor: Tensor) -> Tensor:
    """Returns any tensor's values, for a caller that won't write to them."""
    if not is_evicted(tensor):
        return tensor.detach()
    return location_of(tensor).geometry.on(location_of(tensor).stored.read_only())


def _resident_class(evicted: Tensor) -> type[Tensor]:
    return Tensor if type(evicted) is EvictedTensor else type(evicted).__bases__[1]


@functools.cache
def _evicted_class(kind: type[Tensor]) -> type[Tensor]:
    """The class keeps the name of `kind`, because PEFT recognises bitsandbytes' weights by that name."""
    if kind is Tensor:
        return EvictedTensor
    return type(kind.__name__, (EvictedTensor, kind), {"__module__": __name__})


def _converts_in_cpp(tensor: Tensor) -> bool:
    """Returns whether a conversion can go on to `__torch_dispatch__`, which it reaches only if it has work.

    Other classes, such as bitsandbytes', wrap the result of a conversion again, which takes the values.
    """
    return type(tensor) in (EvictedTensor, _evicted_class(nn.Parameter)) and has_python_dispatch(tensor)


def _evicted_if_kept(result: Any, source: object) -> Any:
    """Evicts what has been made from an evicted `source`, if the caller keeps such results for a whole model.

    For example, `save_pretrained` splits every layer's fused experts before it writes any of them.
    """
    if type(source) is not EvictedTensor or not keeps_all_results(sys._getframe()):
        return result

    def evict(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.requires_grad or not (tensor.nbytes and as_dense(tensor)):
            return tensor
        if source.is_cuda and tensor.is_cpu:  # The copy may still be on its way.
            torch.cuda.synchronize(source.device)
        twin, stored = evicted_twin(tensor), _pool_of(source).stream_storage(tensor, "a copy of a weight")
        vars(twin)[_LOCATION] = Location(stored, Geometry.of(tensor), version_alias(tensor))
        return twin

    return tree_map_only(Tensor, evict, result)


def _identity_of(evicted: Tensor) -> Any:
    """Returns a substitute for the storage. Its address is negative, so that it equals no real one."""
    stored = location_of(evicted).stored
    return SimpleNamespace(
        data_ptr=lambda: -id(stored), nbytes=lambda: stored.nbytes, size=lambda: stored.nbytes
    )


def _pool_of(evicted: Tensor) -> "WeightPool":
    return location_of(evicted).stored.pool


def _alias_of(evicted: Tensor) -> Tensor:
    with torch.inference_mode(False), unobserved(), not_profiled():
        alias = retyped(evicted, EvictedTensor)
    vars(alias)[_LOCATION] = location_of(evicted)
    return alias


def _exposed(evicted: Tensor) -> Tensor:
    """Returns the values for a caller that wants their address, which then has to stay valid."""
    pool, stored = _pool_of(evicted), location_of(evicted).stored
    with pool.materialized(evicted, in_place=False) as values:
        pool.expose(stored)
        return values


def _give_memory(evicted: Tensor) -> None:
    """Prepares for `other.data = evicted`, which copies the storage pointer and calls no operator."""
    with _pool_of(evicted).materialized(evicted, in_place=False) as values, unobserved(), swapping_data():
        evicted.data = values


setattr(EvictedTensor, BEFORE_ASSIGNED, _give_memory)


def _call_with_values(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], in_place: bool
) -> Any:
    """Calls `func` with each evicted argument materialized."""
    evicted = {id(each): each for each in tree_flatten((args, kwargs))[0] if is_evicted(each)}
    if not evicted:  # It is inside a container that we can't see into, so `__torch_dispatch__` will get it.
        with without_subclass_overrides():
            return func(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        # In backward, materializing one weight makes all of its layer's weights resident.
        values = {
            key: stack.enter_context(_pool_of(each).materialized(each, in_place))
            for key, each in evicted.items()
            if is_evicted(each)
        }
        args, kwargs = tree_map_only(Tensor, lambda each: values.get(id(each), each), (args, kwargs))
        result = func(*args, **kwargs)
    # An in-place operation returns its own argument.
    return next((evicted[key] for key, each in values.items() if each is result), result)
