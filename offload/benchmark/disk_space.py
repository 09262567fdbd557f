"""Finds how much disk space a comparison will take, before anything is written."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.autograd.graph import saved_tensors_hooks

from offload.api.patch import patching
from offload.benchmark.trainer import Setup
from offload.benchmark.variants import TorchSave, Variant, variant_named
from offload.benchmark.worker import Worker
from offload.benchmark.workloads import enable_checkpointing
from offload.options import ModelConfig

_COUNTED = "_offload_counted"


def scratch_needed(setup: Setup, variants: Sequence[str]) -> int:
    """Returns an upper bound in bytes. It runs a forward pass for each variant that uses the disk."""
    on_disk = [variant for variant in map(variant_named, variants) if variant.uses_disk]
    if not on_disk:
        return 0
    # In a variant's own process, the trial would leave a heap that hides some of training's growth.
    with Worker("the trial forward pass", functools.partial(_make_counter, setup, on_disk), {}) as worker:
        worker.wait_until_built()
        return worker()


def _make_counter(setup: Setup, variants: Sequence[Variant]) -> Callable[[], int]:
    saved_bytes = functools.cache(functools.partial(_saved_bytes, setup))

    def most_bytes_of(variant: Variant) -> int:
        options = variant.model_options(setup.config)
        if options.recompute == "auto":  # It may choose to recompute nothing.
            options = ModelConfig(tile=options.tile, stream_weights=options.stream_weights)
        return saved_bytes(variant.checkpointed, variant.forward_context is TorchSave, options)

    return lambda: sum(map(most_bytes_of, variants))


def _saved_bytes(setup: Setup, checkpointed: bool, counts_each_view: bool, options: ModelConfig) -> int:
    task = setup.build_task()
    if checkpointed:
        enable_checkpointing(task.model)
    weights = {weight.untyped_storage().data_ptr() for weight in task.model.parameters()}
    total = sum(weight.nbytes for weight in task.model.parameters()) if options.stream_weights else 0

    def count_and_drop(tensor: torch.Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        # `torch.save` writes a storage again for every view of it.
        is_new = counts_each_view or not hasattr(storage, _COUNTED)
        if is_new and storage.data_ptr() not in weights and storage.nbytes() >= setup.config.min_bytes:
            total += storage.nbytes()
            setattr(storage, _COUNTED, True)

    with patching([task.model], options), saved_tensors_hooks(count_and_drop, lambda dropped: dropped):
        task.loss(*setup.draw_batch(task))
    return total
