"""Recognises the functions of other libraries that would otherwise bring a whole streamed model into memory.

An evicted tensor answers these differently. If a library renames one, it gets the ordinary answer, which is
just as right and takes more memory.
"""

from types import FrameType

# These ask for the address or the size of a tensor's memory, only to find out which tensors share it.
_COMPARE_STORAGES = frozenset(
    {
        "accelerate.utils.modeling.id_tensor_storage",
        "huggingface_hub.serialization._torch.get_torch_storage_size",
        "huggingface_hub.serialization._torch.storage_ptr",
        "safetensors.torch._is_complete",
        "safetensors.torch.storage_ptr",
        "safetensors.torch.storage_size",
        "torch.distributed.checkpoint.filesystem._OverlappingCpuLoader._refill",
        "torch.distributed.checkpoint.filesystem._SerialCpuLoader.values",
    }
)
# These make a view or a copy of every tensor in a model, and keep them all.
_KEEP_ALL_RESULTS = frozenset(
    {
        "torch.distributed.checkpoint.filesystem._write_files_from_queue",
        "torch.nn.modules.module.Module._apply",
        "transformers.core_model_loading.revert_weight_conversion",
    }
)


def only_compares_storages(caller: FrameType) -> bool:
    return _name_of(caller) in _COMPARE_STORAGES


def is_torch_save(caller: FrameType) -> bool:
    return _name_of(caller) == "torch.serialization._save"


def keeps_all_results(caller: FrameType | None) -> bool:
    """Returns whether such a function is anywhere on the stack."""
    while caller is not None and _name_of(caller) not in _KEEP_ALL_RESULTS:
        caller = caller.f_back
    return caller is not None


def _name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
