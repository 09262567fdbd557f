"""Small functions that save chosen or unusual tensors for backward."""

import torch


class Save(torch.autograd.Function):
    """Saves `tensors`, and in backward appends what it gets back to `seen`."""

    @staticmethod
    def forward(ctx, x, seen, *tensors):
        ctx.seen = seen
        ctx.save_for_backward(*tensors)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.seen.extend(ctx.saved_tensors)
        return grad, None, *[None] * len(ctx.seen)


def save_and_load(ssd, make):
    """What backward gets for the tensor that `make()` returns."""
    seen = []
    with ssd:
        y = Save.apply(torch.ones((), requires_grad=True), seen, make())
    ssd.flush()
    y.backward()
    return seen[0]


def nested(matrix, layout):
    return torch.nested.as_nested_tensor([matrix[:9], matrix[9:]], layout=layout)


class QuantizedProduct(torch.autograd.Function):
    """Saves its input in eight or sixteen bits, with a fixed scale."""

    @staticmethod
    def forward(ctx, hidden, weight, dtype):
        quantized = (hidden * 16).clamp(-100, 100).to(dtype)
        ctx.save_for_backward(quantized, weight)
        if dtype is torch.int8:
            return torch._int_mm(quantized, (weight * 64).to(dtype)) / 1024
        return quantized.float() / 16 @ weight

    @staticmethod
    def backward(ctx, gradient):
        quantized, weight = ctx.saved_tensors
        return gradient @ weight.T, quantized.float().T / 16 @ gradient, None
