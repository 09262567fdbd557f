"""Attention as the fused kernels compute it: in float32, and one block of keys at a time."""

import dataclasses
import math

import torch

from tests.harness.standin.atomics import chance

_KEYS_PER_BLOCK = 128


@dataclasses.dataclass
class SoftmaxAttention:
    """One call's arguments. Its tensors are on the host, with dimensions (batch, head, token, feature)."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None
    dropout_p: float
    causal_diagonal: int | None  # Query i sees the keys up to i + causal_diagonal.
    scale: float

    def forward(self, seed: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the output and the logsumexp. A row that is masked out gets zeros and minus infinity."""
        query, key, value = self._widened()
        out = query.new_zeros((*query.shape[:3], value.size(3)))
        largest = query.new_full((*query.shape[:3], 1), -math.inf)
        total = torch.zeros_like(largest)
        for block in self._blocks():
            scores = self._scores(query, key, block)
            previous, largest = largest, largest.maximum(scores.amax(-1, keepdim=True))
            shift = largest.masked_fill(largest == -math.inf, 0)
            weights, decay = scores.sub_(shift).exp_(), (previous - shift).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            out = out * decay + self._drop(weights, block, seed) @ value[:, :, block]
        return out / total.masked_fill(total == 0, 1), (largest + total.log()).squeeze(-1)

    def backward(
        self,
        grad_out: torch.Tensor,
        out: torch.Tensor,
        logsumexp: torch.Tensor,
        seed: int | None,
        grad_bias: torch.Tensor | None,
        *,
        in_order: bool,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the gradients of the query, key and value, and fills in `grad_bias` if there is one.

        The softmax is not normalized again. So with the `out` and `logsumexp` of attention to more keys
        than these, the result is these keys' share of that attention's gradients.
        """
        query, key, value = self._widened()
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        grad_out = grad_out.float().contiguous()
        row_sums = (grad_out * out.float().contiguous()).sum(-1, keepdim=True)
        shift = logsumexp.masked_fill(logsumexp == -math.inf, 0).unsqueeze(-1)

        blocks = self._blocks()
        if not in_order:
            chance.shuffle(blocks)  # On a GPU they run at once, and add to the query's gradient atomically.
        for block in blocks:
            weights = self._scores(query, key, block).sub_(shift).exp_()
            grad_value[:, :, block] = self._drop(weights, block, seed).mT @ grad_out
            grad_scores = (
                self._drop(grad_out @ value[:, :, block].mT, block, seed).sub_(row_sums).mul_(weights)
            )
            if grad_bias is not None:
                grad_bias[..., block] = grad_scores
            grad_query += grad_scores @ key[:, :, block]
            grad_key[:, :, block] = grad_scores.mT @ query
        return (
            grad_query * self.scale,
            _sum_groups(grad_key, self.key.size(1)) * self.scale,
            _sum_groups(grad_value, self.value.size(1)),
        )

    def _widened(self) -> list[torch.Tensor]:
        """The query, key and value in float32, each with as many heads as the query."""
        heads = self.query.size(1)
        tensors = (self.query, self.key, self.value)
        return [tensor.float().repeat_interleave(heads // tensor.size(1), dim=1) for tensor in tensors]

    def _blocks(self) -> list[slice]:
        keys = self.key.size(2)
        return [slice(start, start + _KEYS_PER_BLOCK) for start in range(0, keys, _KEYS_PER_BLOCK)]

    def _scores(self, query: torch.Tensor, key: torch.Tensor, block: slice) -> torch.Tensor:
        scores = (query @ key[:, :, block].mT).mul_(self.scale)
        if self.bias is not None:
            scores += self.bias.expand(*query.shape[:3], key.size(2))[..., block]
        if self.causal_diagonal is not None:
            is_later = torch.ones(scores.shape[2:], dtype=torch.bool).triu(
                self.causal_diagonal - block.start + 1
            )
            scores.masked_fill_(is_later, -math.inf)
        return scores

    def _drop(self, weights: torch.Tensor, block: slice, seed: int | None) -> torch.Tensor:
        """Applies dropout, with a mask that depends only on the seed, the block and the shape."""
        if seed is None:
            return weights
        generator = torch.Generator().manual_seed(seed + block.start)
        is_kept = torch.rand(weights.shape, generator=generator, dtype=torch.float32) >= self.dropout_p
        return torch.where(is_kept, weights / (1 - self.dropout_p), 0)


def _sum_groups(gradient: torch.Tensor, heads: int) -> torch.Tensor:
    """Adds up the gradients that a key's or value's head got from each query head in its group."""
    return gradient.unflatten(1, (heads, -1)).sum(2)
