"""Finds the configuration of a model for `offload plan`. Code that comes with a model is never run.

`LanguageModel` and `DiffusionModel` are the two families that can be built from one. They have the same
methods: some build the model and run its step, and those named `*_code` write the program that does the same.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offload.errors import ConfigError
from offload.model.hub_config import load_hub_config
from offload.planning.models.libraries import first_line, import_library


def _llama(layers: int, width: int, intermediate: int, heads: int, tied: bool) -> dict[str, object]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": tied,
    }


SHAPES: Mapping[str, Mapping[str, object]] = {
    "llama-1b": _llama(16, 2048, 8192, 32, tied=True),
    "llama-3b": _llama(28, 3072, 8192, 24, tied=True),
    "llama-8b": _llama(32, 4096, 14336, 32, tied=False),
    "llama-70b": _llama(80, 8192, 28672, 64, tied=False),
}
"""The configurations of Llama 3.1 and 3.2, which are built in."""

_HUB_NAMES = {
    "llama-1b": "meta-llama/Llama-3.2-1B",
    "llama-3b": "meta-llama/Llama-3.2-3B",
    "llama-8b": "meta-llama/Llama-3.1-8B",
    "llama-70b": "meta-llama/Llama-3.1-70B",
}


@dataclass(frozen=True)
class DiffusersConfig:
    settings: Mapping[str, Any]
    subfolder: str
    """The model's folder within a pipeline, or an empty string."""

    @property
    def quantization_config(self) -> Any:
        return self.settings.get("quantization_config")


def load_config(name: str) -> Any:
    """Returns the configuration of a built-in shape, a folder or a model on the Hub."""
    transformers = import_library("transformers")
    if _is_built_in(name):
        return transformers.LlamaConfig(**SHAPES[name.lower()])
    try:
        config = load_hub_config(transformers, name)
    except Exception as error:  # From the Hub's client, the JSON parser or the configuration's own checks.
        if diffusers_config := _diffusers_config(transformers, name):
            return diffusers_config
        if os.path.isdir(name) and not os.path.exists(os.path.join(name, "config.json")):
            raise ConfigError(f"model {name!r}: that folder has no config.json") from error
        raise ConfigError(
            f"unknown model {name!r}: expected a Hugging Face name, a folder with a config.json, or one of "
            f"{', '.join(SHAPES)}. transformers says: {first_line(error)}"
        ) from error
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or not any(type(config) in mapping for mapping in known):
        raise ConfigError(
            f"model {name!r} is a {config.model_type}, not a causal language model, a vision-language model "
            "or a diffusers transformer. offload.plan(step) plans for any model."
        )
    return config


def pretrained_name(name: str) -> str:
    """Returns the name under which `from_pretrained` finds the model."""
    if os.path.isfile(name):
        return os.path.dirname(name) or os.curdir
    return _HUB_NAMES[name.lower()] if _is_built_in(name) else name


def _is_built_in(name: str) -> bool:
    return name.lower() in SHAPES and not os.path.exists(name)


def _diffusers_config(transformers: Any, name: str) -> DiffusersConfig | None:
    for subfolder in ("transformer", ""):
        with contextlib.suppress(OSError, ValueError, TypeError):  # There is no such file, or it is no JSON.
            file = transformers.utils.cached_file(pretrained_name(name), "config.json", subfolder=subfolder)
            if "_class_name" in (settings := json.loads(Path(file).read_bytes())):
                return DiffusersConfig(settings, subfolder)
    return None
