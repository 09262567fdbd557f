"""How much disk space a comparison will take, found before anything is written."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.autograd.graph import saved_tensors_hooks

from offload.benchmark.trainer import Setup
from offload.benchmark.variants import VARIANTS, TorchSave, Variant
from offload.benchmark.worker import Worker

_COUNTED = "_offload_counted"


def scratch_needed(setup: Setup, variants: Sequence[str]) -> int:
    """An upper bound, in bytes. It takes a forward pass for each variant that uses the disk."""
    on_disk = [VARIANTS[name] for name in variants if VARIANTS[name].uses_disk]
    if not on_disk:
        return 0
    # Not in a variant's own process, where it would leave a heap that hides some of training's growth.
    with Worker("the trial forward pass", functools.partial(_counter, setup, on_disk), {}) as worker:
        worker.wait_until_built()
        return worker()


def _counter(setup: Setup, variants: Sequence[Variant]) -> Callable[[], int]:
    return lambda: sum(_saved_bytes(setup, variant) for variant in variants)


def _saved_bytes(setup: Setup, variant: Variant) -> int:
    task = setup.build(variant.checkpointed)
    weights = {weight.untyped_storage().data_ptr() for weight in task.model.parameters()}
    total = 0

    def count_and_drop(tensor: torch.Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        # `torch.save` writes a storage again for every view of it.
        is_new = variant.saver is TorchSave or not hasattr(storage, _COUNTED)
        if is_new and storage.data_ptr() not in weights and storage.nbytes() >= setup.config.min_bytes:
            total += storage.nbytes()
            setattr(storage, _COUNTED, True)

    with saved_tensors_hooks(count_and_drop, lambda dropped: dropped):
        task.loss(*setup.draw_batch(task))
    return total
