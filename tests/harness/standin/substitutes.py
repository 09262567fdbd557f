"""CPU versions of operators whose own CPU kernel is missing or can't do what the CUDA one does.

Parameters are named as in the operator's schema.
"""

import torch

aten = torch.ops.aten


def _dropout(input, p, train, generator):
    """The CPU kernel takes no generator, so it would draw from the host's."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return input * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _widening(softmax):
    """Only CUDA turns a float16 input into a float32 output, which autocast asks for."""
    return lambda self, dim, half_to_float: softmax(self.float() if half_to_float else self, dim, False)


def _narrowing(softmax_backward):
    def backward(grad_output, output, dim, input_dtype):
        return softmax_backward(grad_output, output, dim, output.dtype).to(input_dtype)

    return backward


def _rms_norm_backward(grad_out, input, normalized_shape, rstd, weight, output_mask):
    dimensions = tuple(range(-len(normalized_shape), 0))
    normalized = input * rstd
    grad = grad_out if weight is None else grad_out * weight
    grad_input = (grad - normalized * (grad * normalized).mean(dimensions, keepdim=True)) * rstd
    grad_weight = (grad_out * normalized).sum_to_size(normalized_shape) if output_mask[1] else None
    return grad_input.to(input.dtype), None if grad_weight is None else grad_weight.to(weight.dtype)


def _mm(self, mat2):
    """A GPU accumulates half precision in float32. Most CPUs are also many times faster that way."""
    is_half = self.dtype == mat2.dtype and self.dtype in (torch.bfloat16, torch.float16)
    return (self.float() @ mat2.float()).to(self.dtype) if is_half else aten.mm(self, mat2)


def _histc(self, bins=100, min=0, max=0):
    """Only CUDA counts integers, as transformers has it do for the tokens of each expert."""
    return aten.histc(self.double(), bins, min, max).to(self.dtype)


SUBSTITUTES = {
    aten.histc.default: _histc,
    aten.mm.default: _mm,
    aten.native_dropout.default: _dropout,
    aten._softmax.default: _widening(aten._softmax),
    aten._log_softmax.default: _widening(aten._log_softmax),
    aten._softmax_backward_data.default: _narrowing(aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: _narrowing(aten._log_softmax_backward_data),
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
}
