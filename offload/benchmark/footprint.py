"""How much disk space a comparison will take, found before anything is written."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.autograd.graph import saved_tensors_hooks

from offload.api.patch import patching
from offload.benchmark.trainer import Setup
from offload.benchmark.variants import TorchSave, Variant, variant_named
from offload.benchmark.worker import Worker
from offload.options import ModelConfig

_COUNTED = "_offload_counted"


def scratch_needed(setup: Setup, variants: Sequence[str]) -> int:
    """An upper bound, in bytes. It takes a forward pass for each variant that uses the disk."""
    on_disk = [variant for variant in map(variant_named, variants) if variant.uses_disk]
    if not on_disk:
        return 0
    # Not in a variant's own process, where it would leave a heap that hides some of training's growth.
    with Worker("the trial forward pass", functools.partial(_counter, setup, on_disk), {}) as worker:
        worker.wait_until_built()
        return worker()


def _counter(setup: Setup, variants: Sequence[Variant]) -> Callable[[], int]:
    saved_bytes = functools.cache(functools.partial(_saved_bytes, setup))

    def most_for(variant: Variant) -> int:
        for_model = variant.for_model(setup.config)
        if for_model.recompute == "auto":
            for_model = ModelConfig(
                tile=for_model.tile, stream_weights=for_model.stream_weights
            )  # It may choose to recompute nothing.
        return saved_bytes(variant.checkpointed, variant.saver is TorchSave, for_model)

    return lambda: sum(map(most_for, variants))


def _saved_bytes(setup: Setup, checkpointed: bool, each_view: bool, for_model: ModelConfig) -> int:
    task = setup.build(checkpointed)
    weights = {weight.untyped_storage().data_ptr() for weight in task.model.parameters()}
    total = sum(weight.nbytes for weight in task.model.parameters()) if for_model.stream_weights else 0

    def count_and_drop(tensor: torch.Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        # `torch.save` writes a storage again for every view of it.
        is_new = each_view or not hasattr(storage, _COUNTED)
        if is_new and storage.data_ptr() not in weights and storage.nbytes() >= setup.config.min_bytes:
            total += storage.nbytes()
            setattr(storage, _COUNTED, True)

    with patching([task.model], for_model), saved_tensors_hooks(count_and_drop, lambda dropped: dropped):
        task.loss(*setup.draw_batch(task))
    return total
