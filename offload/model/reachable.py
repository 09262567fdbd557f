"""Finds the state that a training step can change, for `verify` and `plan` to put back."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from offload._torch.tensors import local_part_of
from offload.model.generators import PYTHON_GENERATORS, RandomState, is_generator
from offload.model.state import ModuleState
from offload.model.tensor_values import TensorValues

# No user's model lives in these, and through them everything in the process could be reached.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}


class Reachable:
    """Finds the models, leaves and random generators that `step` can reach.

    They are found by following references, not by watching a run, which would miss what reentrant
    checkpoints hide from the graph and change what `torch.compile` does.
    """

    def __init__(self, step: Callable[[], object]) -> None:
        modules: list[nn.Module] = []
        tensors: list[torch.Tensor] = []
        self._generators: list[object] = [torch.default_generator, *PYTHON_GENERATORS]
        for found in _reachable_from(step):
            # Not `isinstance`, which would wake lazy proxies.
            if issubclass(type(found), nn.Module):
                modules.append(found)
            elif issubclass(type(found), torch.Tensor):
                tensors.append(found)
            elif is_generator(found):
                self._generators.append(found)
        if torch.cuda.is_initialized():
            self._generators += torch.cuda.default_generators

        self.models = _roots(modules)
        self.leaves: list[torch.Tensor] = []
        """The tensors that backward can give a gradient to."""
        self._names: dict[int, str] = {}
        self._gradients: list[torch.Tensor | None] = []
        # A gradient may be a view of a bucket that backward fills again.
        self._gradient_values = TensorValues((), device="cpu")
        for root in self.models:
            for name, parameter in root.named_parameters():
                self.add_leaf(parameter, name)
        for tensor in tensors:
            self.add_leaf(tensor)

    def add_leaf(self, tensor: torch.Tensor, name: str = "") -> None:
        if id(tensor) in self._names or not (tensor.requires_grad and tensor.is_leaf):
            return
        self._names[id(tensor)] = name
        self.leaves.append(tensor)
        self._gradients.append(tensor.grad)
        if tensor.grad is not None:
            self._gradient_values.add(local_part_of(tensor.grad))

    def name_of(self, leaf: torch.Tensor) -> str:
        return self._names[id(leaf)] or f"a tensor of shape {list(leaf.shape)}"

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """The block starts with no gradients, and leaves those, modules and generators as they were."""
        state = ModuleState(self.models, inside_hooks=False)
        buffers = TensorValues(map(local_part_of, state.buffers), device="cpu")
        try:
            for leaf in self.leaves:
                leaf.grad = None
            with state.preserved(), RandomState(self._generators).rewound():
                yield
        finally:
            buffers.restore()
            self._gradient_values.restore()
            for leaf, gradient in zip(self.leaves, self._gradients, strict=True):
                leaf.grad = gradient


def _roots(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def _reachable_from(root: object) -> Iterator[Any]:
    libraries = [
        module for name, module in sys.modules.copy().items() if name.partition(".")[0] in _LIBRARIES
    ]
    # Each module refers to its importer, and pytest's leads on to every test and fixture.
    ends = sys.modules, *sys.meta_path, *libraries, *gc.get_referents(*libraries)
    # The objects are kept, so that no id is used twice.
    seen = {id(item): item for item in ends}
    level = [root]
    while level:
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen |= fresh
        yield from fresh.values()
        level = gc.get_referents(*fresh.values())
