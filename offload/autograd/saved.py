"""The objects that autograd holds in place of an ordinary saved tensor.

With hooks installed, autograd no longer checks that a saved tensor is unchanged, so these classes do:

    y = x.sin()
    x.add_(1)
    y.backward()  # Must raise, as in plain PyTorch

A tensor that backward gets must also share the original's version counter, since autograd takes the counter
from whatever the unpack hook returns (https://github.com/pytorch/pytorch/pull/128545).
"""

from collections.abc import Iterable

import torch

from offload._torch.dispatch import detach_with_version, plain_dispatch, swapping_data
from offload._torch.tensors import Dense, negative_view, version_of
from offload.autograd.geometry import Geometry, with_version_counter
from offload.autograd.origin import origin_of
from offload.engine.block import Block

with torch.inference_mode(False):
    _NO_DATA = torch.empty(0, device="cpu")


class KeptTensor:
    """A tensor that stays in memory."""

    __slots__ = ("_tensor", "_version", "order", "origin")

    def __init__(self, tensor: torch.Tensor, order: int) -> None:
        self.order = order
        self._version = version_of(tensor)
        if tensor.is_leaf:
            self._tensor, self.origin = tensor, None
        else:
            # Holding an operator's own output would form a cycle with its node that is never collected:
            # https://github.com/pytorch/pytorch/issues/115255
            self._tensor, self.origin = detach_with_version(tensor), origin_of(tensor)

    def if_unchanged(self) -> torch.Tensor | None:
        """Returns the tensor, or `None` if it has been modified in place since it was saved."""
        return self._tensor if version_of(self._tensor) == self._version else None

    def get(self) -> torch.Tensor:
        if version_of(self._tensor) != self._version:
            shape = "nested" if self._tensor.is_nested else list(self._tensor.shape)
            raise modified_in_place(f"{self._tensor.type()} {shape}", self._tensor, self._version)
        if self.origin is not None and self.origin.swapped is not None:
            return self.origin.swapped
        return self._tensor


class SavedView:
    """The dtype, shape and strides that rebuild a tensor on its block's storage. It doesn't hold that
    storage.
    """

    __slots__ = ("_dense", "_geometry", "_version", "_version_alias", "block", "order", "origin")

    def __init__(self, tensor: torch.Tensor, dense: Dense, block: Block, order: int) -> None:
        self.block = block
        self.order = order
        self.origin = origin_of(tensor)
        self._dense = dense
        self._geometry = Geometry.of(tensor)
        self._version = version_of(tensor)
        self._version_alias = version_alias(tensor)

    def check_version(self) -> None:
        if version_of(self._version_alias) != self._version:
            kind = torch.empty(0, dtype=self._geometry.dtype, device="cpu").type()
            kind = kind.replace("torch.", "torch.cuda.") if self._dense.cuda else kind
            raise modified_in_place(
                f"{kind} {list(self._geometry.shape)}", self._version_alias, self._version
            )

    def original_on(self, storage: torch.UntypedStorage) -> torch.Tensor | None:
        """Returns the saved tensor itself if the program still has it on this storage, which spares a
        rebuild.
        """
        tensor = self.origin()
        if type(tensor) is not torch.Tensor or not self.origin.has_own_data:
            return None
        is_intact = tensor.untyped_storage() is storage and storage.nbytes() == self.block.nbytes
        return tensor if is_intact else None

    def rebuild(self, storage: torch.UntypedStorage) -> torch.Tensor:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.rebuild(storage)
        if storage.nbytes() < self.block.nbytes:
            self._check_fits(storage)
        with plain_dispatch():
            view = self._geometry.view_of(storage)
            if self._dense.conjugate:
                view = view.conj()
            if self._dense.negative:
                view = negative_view(view)
        # It shares the original's version counter, so that changes made during backward are caught too.
        return with_version_counter(view, self._version_alias)

    def _check_fits(self, storage: torch.UntypedStorage) -> None:
        # `set_` would quietly grow the storage, and backward would compute on garbage.
        dtype, offset, size, _ = self._geometry
        if 0 not in size and (offset + self._geometry.span()) * dtype.itemsize > storage.nbytes():
            raise RuntimeError(
                f"A tensor of shape {list(size)} was saved for backward, and its storage has since been "
                f"resized to {storage.nbytes()} bytes."
            )


def version_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an empty tensor that shares the version counter of `tensor`, but not its memory."""
    with swapping_data():
        alias = tensor.detach()
        alias.data = _NO_DATA
    return alias


def version_aliases(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    with swapping_data():
        aliases = [tensor.detach() for tensor in tensors]
        for alias in aliases:
            alias.data = _NO_DATA
    return aliases


def modified_in_place(description: str, tensor: torch.Tensor, expected: int) -> RuntimeError:
    """Returns autograd's error for an in-place change, in autograd's words, since people search for them."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{description}] is at version {version_of(tensor)}; expected version {expected} instead. "
        "Hint: torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
    )
