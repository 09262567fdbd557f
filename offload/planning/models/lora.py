"""Adds LoRA adapters with PEFT itself, so that the plan counts what its printed program gets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from offload.errors import ConfigError
from offload.planning.models.libraries import import_library


def lora_settings(model: nn.Module, rank: int, targets: Sequence[str]) -> dict[str, object]:
    """Returns arguments for `peft.LoraConfig`. With no `targets`, they select PEFT's "all-linear"."""
    linears = {name.rpartition(".")[2] for name, part in model.named_modules() if isinstance(part, nn.Linear)}
    if targets:
        _check_targets(model, targets, linears)
        return {"r": rank, "target_modules": list(targets)}
    # A router may return a tuple, and Mamba's kernels read `out_proj.weight` and so bypass its adapter.
    unfit = {"router", "out_proj"} if _has_mamba_layers(model) else {"router"}
    excluded = sorted(unfit & linears)
    return {"r": rank, "target_modules": "all-linear"} | ({"exclude_modules": excluded} if excluded else {})


def add_adapters(model: nn.Module, settings: dict[str, object], in_float32: bool) -> Any:
    peft = import_library("peft")
    config = peft.LoraConfig(**settings)
    adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False).get_base_model()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(torch.float32 if in_float32 else torch.bfloat16)
    return adapted


def _check_targets(model: nn.Module, targets: Sequence[str], linears: set[str]) -> None:
    """Raises for a misspelt name, which PEFT ignores as long as another name matches."""
    paths = [f".{name}" for name, _ in model.named_modules()]
    for target in targets:
        if not any(path.endswith(f".{target}") for path in paths):
            raise ConfigError(
                f"--lora-targets: the model has no module named {target!r}. "
                f"Its linear layers are: {', '.join(sorted(linears))}"
            )


def _has_mamba_layers(model: nn.Module) -> bool:
    return any(type(part).__name__.endswith("Mixer") and hasattr(part, "A_log") for part in model.modules())
