"""Runs a model in float64 throughout, as the reference for what rounding does to float32."""

import copy

import torch
from torch.overrides import TorchFunctionMode


class WithoutFloat32(TorchFunctionMode):
    """Gives float64 to code that asks for float32, as transformers' norms and recurrent layers do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        function = torch.Tensor.double if function is torch.Tensor.float else function
        kwargs = {name: _widened(each) for name, each in (kwargs or {}).items()}
        return function(*map(_widened, args), **kwargs)


def _widened(argument):
    return torch.float64 if argument is torch.float32 else argument


def gradients_in_float64(model, loss_of):
    """Works on a copy of the model, which must not checkpoint: the mode doesn't reach a run in backward."""
    model = copy.deepcopy(model).double()
    model.zero_grad()
    if hasattr(model, "set_experts_implementation"):  # The grouped product has no kernel for float64.
        model.set_experts_implementation("eager")
    with WithoutFloat32():
        loss = loss_of(model)
    loss.backward()
    return [weight.grad for weight in model.parameters() if weight.grad is not None]
