"""Initializes LoRA adapters again that were added to a model with a "disk" `device_map`.

PEFT moves a new adapter to its base weight's device. For an offloaded weight that is the meta device, so the
adapter loses its values.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.tensors import retyped, swap_contents, version_of


class EmptyLora(NamedTuple):
    """One adapter of one PEFT layer, whose random initial values can be drawn again."""

    layer: Any
    name: str
    method: bool | str

    def weights(self) -> list[Tensor]:
        return [*self.layer.lora_A[self.name].parameters(), *self.layer.lora_B[self.name].parameters()]

    def initialize(self, device: torch.device) -> None:
        """Draws the values on the CPU, as PEFT does. It keeps the parameters, which an optimizer may hold."""
        self._replace_values(lambda weight: torch.empty_like(weight, device="cpu"))
        self.layer.lora_A[self.name].reset_parameters()
        self.layer.lora_B[self.name].reset_parameters()
        self.layer.reset_lora_parameters(self.name, self.method)
        self._replace_values(lambda weight: weight.detach().to(device))

    def _replace_values(self, values_for: Callable[[Tensor], Tensor]) -> None:
        for weight in self.weights():
            swap_contents(weight, retyped(values_for(weight), type(weight)).requires_grad_())


def has_adapters(model: nn.Module) -> bool:
    return bool(_configurations(model))


def empty_loras(model: nn.Module) -> Iterator[EmptyLora]:
    """Yields the LoRAs with no values, unless those were loaded, or depend on the base weight as in DoRA."""
    for name, configuration in _configurations(model).items():
        method = getattr(configuration, "init_lora_weights", None)
        if configuration.peft_type != "LORA" or method not in (True, False, "gaussian"):
            continue
        layer: Any
        for layer in model.modules():
            if name in getattr(layer, "lora_A", ()) and name not in layer.lora_variant:
                lora = EmptyLora(layer, name, method)
                # Loading into a meta tensor stores nothing, but it does count as a write.
                if all(
                    each.is_meta and each.requires_grad and not version_of(each) for each in lora.weights()
                ):
                    yield lora


def _configurations(model: nn.Module) -> dict[str, Any]:
    return next((vars(each)["peft_config"] for each in model.modules() if "peft_config" in vars(each)), {})
