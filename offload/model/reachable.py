"""Finds the state that a training step can change, and puts it back."""

import gc
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

# No user's model lives in these, and through them everything in the process could be reached.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)


class Snapshot:
    """The gradients, module buffers and random generators that `step` can reach, as they are now.

    They are found by following references, not by watching a run, which would miss what reentrant
    checkpoints hide from the graph and change what `torch.compile` does.
    """

    def __init__(self, step: Callable[[], object]) -> None:
        modules: list[nn.Module] = []
        tensors: list[torch.Tensor] = []
        generators: list[object] = [torch.default_generator, random, np.random]
        for found in _reachable_from(step):
            # Not `isinstance`, which would wake lazy proxies.
            if issubclass(type(found), nn.Module):
                modules.append(found)
            elif issubclass(type(found), torch.Tensor):
                tensors.append(found)
            elif issubclass(type(found), _GENERATORS) and type(found) is not random.SystemRandom:
                generators.append(found)
        if torch.cuda.is_initialized():
            generators += torch.cuda.default_generators

        self._undo = [_saved_generator(generator) for generator in generators]
        self._names: dict[int, str] = {}
        self.leaves: list[torch.Tensor] = []
        """The tensors that backward can give a gradient to."""

        self.models = _roots(modules)
        for root in self.models:
            for name, parameter in root.named_parameters():
                self.add_leaf(parameter, name)
            for name, buffer in root.named_buffers(remove_duplicate=False):
                owner, _, attribute = name.rpartition(".")
                self._undo.append(partial(setattr, root.get_submodule(owner), attribute, buffer))
                self._save_values(buffer)
        for tensor in tensors:
            self.add_leaf(tensor)

    def add_leaf(self, tensor: torch.Tensor, name: str = "") -> None:
        if id(tensor) in self._names or not (tensor.requires_grad and tensor.is_leaf):
            return
        self._names[id(tensor)] = name
        self.leaves.append(tensor)
        self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
        if tensor.grad is not None:
            self._save_values(tensor.grad)  # It may be a view of a bucket that backward fills again.

    def name_of(self, leaf: torch.Tensor) -> str:
        return self._names[id(leaf)] or f"a tensor of shape {list(leaf.shape)}"

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save_values(self, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        tensor = local_part(tensor)
        if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested):
            self._undo.append(partial(_put_back, tensor, tensor.to("cpu", copy=True)))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or else the whole tensor, detached."""
    detached = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU. Unlike values, bytes tell -0.0 from 0.0 and make NaN equal to itself."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return dense.view(-1).view(torch.uint8)


def _put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # What is unchanged may be read-only. Through `data`, so that a graph that saved it stays valid.
    if not torch.equal(bytes_of(tensor), bytes_of(values)):
        tensor.data.copy_(values)


def _saved_generator(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.BitGenerator):
        return partial(setattr, generator, "state", generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _roots(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def _reachable_from(root: object) -> Iterator[Any]:
    libraries = [
        module for name, module in sys.modules.copy().items() if name.partition(".")[0] in _LIBRARIES
    ]
    # The objects are kept, so that no id is used twice.
    seen = {id(item): item for item in (sys.modules, *libraries, *gc.get_referents(*libraries))}
    level = [root]
    while level:
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen |= fresh
        yield from fresh.values()
        level = gc.get_referents(*fresh.values())
