"""Tells the memory that we may replace from memory that something outside torch can still write to.

`torch.from_numpy(array)` borrows the array's memory. If that tensor were streamed or copied, it would no
longer see writes to the array, so it is left alone. The tensors of a memory-mapped checkpoint are borrowed
too, but nobody writes to those, so we *claim* them.
"""

import re
from collections.abc import Container
from pathlib import Path

from torch import Tensor, UntypedStorage, nn

from offload._torch.dispatch import has_torch_dispatch
from offload._torch.tensors import as_dense, borrows_memory, is_sole_user
from offload.autograd.geometry import Geometry
from offload.autograd.streamed import STREAMED

# Torch aligns a CPU's allocations to this many bytes. The tensors in a mapped checkpoint are less aligned.
_ALIGNMENT = 64
_MAPPED_CHECKPOINT = re.compile(r"^(\w+)-(\w+) ...p \S+ \S+ [1-9].*(?<!\.npy)$", re.MULTILINE)
_MAPPING_WITH_SIZE = re.compile(r"^(\w+)-(\w+) ...p \S+ \S+ [1-9].*\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE)


def is_dense(tensor: Tensor) -> bool:
    """Returns whether the tensor's values are just the bytes that it views, on a CPU or a GPU."""
    dense = None if has_torch_dispatch(type(tensor)) or nn.parameter.is_lazy(tensor) else as_dense(tensor)
    return dense is not None and not (dense.conjugate or dense.negative)


def is_foreign(tensor: Tensor) -> bool:
    """Returns whether a tensor in RAM may lie in a file, or in memory that torch didn't allocate."""
    return is_dense(tensor) and tensor.is_cpu and not tensor.untyped_storage().resizable()


def claim(storage: UntypedStorage) -> None:
    vars(storage).setdefault(STREAMED, None)


def is_borrowed(tensor: Tensor) -> bool:
    """Returns whether a dense tensor's memory belongs to another library, and hasn't been claimed."""
    return tensor.nbytes > 0 and not hasattr(tensor.untyped_storage(), STREAMED) and borrows_memory(tensor)


def checkpoint_views(tensors: list[Tensor]) -> list[Tensor]:
    """Returns those that lie in a private mapping of a file, as safetensors and `torch.load` make them."""
    borrowed = list(filter(is_foreign, tensors))
    mappings = _MAPPED_CHECKPOINT.findall(Path("/proc/self/maps").read_text()) if borrowed else []
    spans = [range(int(start, 16), int(end, 16)) for start, end in mappings]
    return [each for each in borrowed if any(each.data_ptr() in span for span in spans)]


def unread_checkpoint_bytes(model: nn.Module) -> int:
    """Returns the bytes of mapped weights that nothing has read, and that so take no memory yet."""
    views = checkpoint_views(list(model.parameters()))
    mappings = _MAPPING_WITH_SIZE.findall(Path("/proc/self/smaps").read_text()) if views else []
    addresses = [each.data_ptr() for each in views]
    resident = sum(
        int(kibibytes) << 10
        for start, end, kibibytes in mappings
        if any(address in range(int(start, 16), int(end, 16)) for address in addresses)
    )
    return max(0, sum(each.nbytes for each in views) - resident)


def unmap_checkpoint(model: nn.Module, but: Container[int] = ()) -> None:
    """Copies the tensors that are views of a mapped checkpoint, except those whose `id` is in `but`.

    While any such view exists, every page of the file that was read stays in the process's memory.
    """
    tensors = [each for each in (*model.parameters(), *model.buffers()) if id(each) not in but]
    for tensor in checkpoint_views(tensors):
        if is_sole_user(tensor, foreign=True) and not tensor.is_inference():
            tensor.data = Geometry.of(tensor).on(copy_of(tensor.untyped_storage()))


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    """Returns a copy with the same alignment, since some CPU kernels round differently by address."""
    lead, nbytes = storage.data_ptr() % _ALIGNMENT, storage.nbytes()
    if not lead:
        return storage.clone()  # type: ignore[no-any-return]
    copy: UntypedStorage = UntypedStorage(lead + nbytes, device=storage.device)[lead:]
    copy.copy_(storage)
    claim(copy)
    return copy
