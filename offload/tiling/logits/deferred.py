"""A tensor that has a recipe in place of memory, and how it becomes an ordinary one."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from offload._torch.autograd import gradient_hooks_of
from offload._torch.dispatch import outside_inference_mode
from offload._torch.tensors import tensor_without_storage, version_of
from offload.errors import OffloadError
from offload.tiling.logits.head import ASK_FOR_ORDINARY
from offload.tiling.logits.recipe import Recipe
from offload.tiling.logits.rows import Dims, from_rows


class DeferredTensor(Tensor):
    """Logits, or something made from them, as a part of the graph that has no memory.

    Once it has been computed whole, everything has to use that tensor, which may be written to or get hooks.
    """

    recipe: Recipe
    token_dims: Dims
    view_of: tuple["DeferredTensor", Callable[[Tensor], Tensor]] | None = None
    """The base, and how this is made from it. Their whole tensors share memory, so a write shows in both."""
    is_bypassed = False
    """Whether some of its gradient doesn't pass through the whole tensor."""
    _memory: Tensor | None = None
    _whole: Tensor | None = None
    """The same memory, as a part of the graph."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        dims: Dims,
        like: Tensor,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> Self:
        """Returns one with the dtype and the device of `like`."""
        tensor = tensor_without_storage(cls, shape, like, strides)
        tensor.recipe, tensor.token_dims = recipe, dims
        return tensor

    def is_lazy(self) -> bool:
        return self._memory is None and (self.view_of is None or self.view_of[0].is_lazy())

    def tokens(self) -> tuple[int, ...]:
        """Returns the shape of the tokens."""
        return tuple(self.shape[dim] for dim in self.token_dims)

    def has_vocabulary_last(self) -> bool:
        """Whether all dimensions but the last count tokens."""
        return self.token_dims == tuple(range(-self.dim(), -1))

    def whole(self) -> Tensor:
        """Returns an ordinary tensor with the same values and gradient. It is computed once."""
        if self._whole is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                self._whole = self.view_of[1](self.view_of[0].whole()) if self.view_of else _Fill.apply(self)
        assert self._whole is not None
        return self._whole

    def _values(self) -> Tensor:
        if self.view_of:
            return self.view_of[1](self.view_of[0]._values())
        if self._memory is None:
            with outside_inference_mode():
                (rows,) = self.recipe.values()
                self._memory = from_rows(rows, self.token_dims, self.tokens())
                if self._memory.stride() != self.stride():
                    self._memory = rows.new_empty_strided(self.shape, self.stride()).copy_(self._memory)
            if self.requires_grad or len(rows) > self.recipe.tile_size():
                self.recipe.heads[0].note_whole_logits()
            del self.recipe
        return self._memory.detach()

    def _values_for_custom_function(self) -> Tensor:
        """A custom autograd function joins the graph here, and misses what was done to the whole tensor."""
        whole = self._whole if self.requires_grad else None
        if whole is not None and (
            version_of(whole) or gradient_hooks_of(whole) or whole.retains_grad or whole.is_leaf
        ):
            raise OffloadError(
                "With `tile`, logits that were changed in place or have hooks can't go to a custom autograd "
                f"function. Give it a clone of them. {ASK_FOR_ORDINARY}"
            )
        self.is_bypassed |= self.requires_grad
        if self.view_of:
            self.view_of[0]._values_for_custom_function()
        return self._values()


class _Fill(torch.autograd.Function):
    """Leads from a deferred tensor to the whole one."""

    @staticmethod
    def forward(ctx: Any, tensor: DeferredTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor._values()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
