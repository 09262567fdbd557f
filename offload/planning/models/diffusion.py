"""The family of diffusers' transformers. Their inputs are made up from a token count and argument names."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload.errors import ConfigError
from offload.planning.job import Job
from offload.planning.models.kernels import fused_attention
from offload.planning.models.libraries import import_library

_PROMPT_TOKENS = 512
# Models with one of these arguments take latents that are already cut into patches.
_TAKES_PATCHES = {"img_ids", "img_shapes", "num_frames"}
_TEXT_WIDTHS = "joint_attention_dim text_dim text_embed_dim caption_channels cross_attention_dim"


class _Input(NamedTuple):
    """Describes an input of ones. It prints as the code that makes it."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    def make(self) -> Tensor:
        return torch.ones(self.shape, dtype=self.dtype, device="meta")

    def __repr__(self) -> str:
        return f"torch.ones({self.shape}, dtype={self.dtype}, device=device)"


class DiffusionModel:
    """Builds and runs a diffusers transformer. `LanguageModel` documents the methods."""

    library = "diffusers"

    def __init__(self, job: Job) -> None:
        diffusers = import_library("diffusers")
        self._job = job
        name = job.config.settings["_class_name"]
        self._kind: Any = getattr(diffusers, str(name), None)
        if self._kind is None or ".models.transformers." not in getattr(self._kind, "__module__", ""):
            raise ConfigError(
                f"model {job.name!r} is a {name!r}, which is no transformer of diffusers "
                f"{diffusers.__version__}. offload.plan(step) plans for any model."
            )
        if job.full_logits:
            raise ConfigError(f"--full-logits: {name} has no logits")
        self._arguments = inspect.signature(self._kind.forward).parameters

    def build(self) -> Any:
        settings = {
            key: value for key, value in self._job.config.settings.items() if "quantization" not in key
        }
        model = self._kind.from_config(settings)
        precise = model._keep_in_fp32_modules or ()
        for name, weight in model.named_parameters():
            if not any(part in precise for part in name.split(".")):
                weight.data = weight.data.bfloat16()
        self._config = model.config
        return model

    def kernels(self, model: Any) -> contextlib.AbstractContextManager[object]:
        return fused_attention()

    def supports_checkpointing(self, model: Any) -> bool:
        return bool(model._supports_gradient_checkpointing)

    @contextlib.contextmanager
    def checkpointing(self, model: Any) -> Iterator[None]:
        model.enable_gradient_checkpointing()
        try:
            yield
        finally:
            model.disable_gradient_checkpointing()

    def loss(self, model: Any, batch: int, seq: int, own_loss: bool) -> Tensor:
        inputs = {name: _made(value) for name, value in self._inputs(batch, seq).items()}
        prediction: Tensor = model(**inputs)[0]
        return prediction.float().square().mean()

    def assumptions(self, batch: int, seq: int) -> Iterator[str]:
        grid = " x ".join(map(str, self._grid(seq)))
        yield (
            f"The tokens are {grid} patches of latents, with a prompt of {self._prompt_tokens} more. The "
            "text encoder and the VAE are not loaded. Attention is torch's fused kernel."
        )

    def setup_code(self) -> Iterator[str]:
        return iter(())

    def loader_code(self) -> tuple[str, list[str]]:
        subfolder = self._job.config.subfolder
        return f"diffusers.{self._kind.__name__}", [f'subfolder="{subfolder}"'] * bool(subfolder)

    def checkpointing_code(self) -> str:
        return "model.enable_gradient_checkpointing()"

    def forward_code(self, own_loss: bool) -> Iterator[str]:
        return iter(())

    def batch_code(self, batch: int, seq: int) -> Iterator[str]:
        yield "batch = dict(  # Your noisy latents and their conditions."
        yield from (f"    {name}={value!r}," for name, value in self._inputs(batch, seq).items())
        yield ")"

    def loss_code(self, own_loss: bool) -> str:
        return "model(**batch)[0].float().square().mean()"

    @property
    def _prompt_tokens(self) -> int:
        return int(self._config.get("max_text_seq_length", _PROMPT_TOKENS))

    def _grid(self, tokens: int) -> tuple[int, ...]:
        """Returns frames (for video), rows and columns: about as many of each, with the fewest
        spare tokens.
        """
        sides = 2 if "3D" in self._kind.__name__ else 1
        root = math.ceil(tokens ** (1 / (sides + 1)))
        options = itertools.product(range(root, root * 5 // 4 + 1), repeat=sides)
        return min(((math.ceil(tokens / math.prod(each)), *each) for each in options), key=math.prod)

    def _inputs(self, batch: int, tokens: int) -> dict[str, object]:
        config, grid, prompt = self._config, self._grid(tokens), self._prompt_tokens
        tokens = math.prod(grid)
        frames, height, width = (1, *grid)[-3:]
        text_width = next((config[name] for name in _TEXT_WIDTHS.split() if config.get(name)), None)
        axes = len(config.get("axes_dims_rope", ()))
        known: dict[str, object] = {
            "hidden_states": _Input(self._latents(batch, grid)),
            "timestep": _Input((batch,)),
            "encoder_hidden_states": text_width and _Input((batch, prompt, text_width)),
            "img_ids": axes and _Input((tokens, axes), torch.float32),
            "txt_ids": axes and _Input((prompt, axes), torch.float32),
            "img_shapes": [[(frames, height, width)]] * batch,
            "num_frames": frames,
            "height": height,
            "width": width,
        }
        if pooled_width := config.get("pooled_projection_dim"):
            known["pooled_projections"] = _Input((batch, pooled_width))
        if config.get("guidance_embeds"):
            known["guidance"] = _Input((batch,))
        required = [name for name, each in self._arguments.items() if each.default is each.empty][1:]
        if "encoder_attention_mask" in required:
            known["encoder_attention_mask"] = _Input((batch, prompt), torch.bool)
        if unknown := [name for name in required if not known.get(name)]:
            raise ConfigError(
                f"{self._kind.__name__} takes {', '.join(unknown)}, which can't be made up from a count of "
                "tokens. offload.plan(step) runs the real model."
            )
        return {name: known[name] for name in self._arguments if known.get(name)}

    def _latents(self, batch: int, grid: Sequence[int]) -> tuple[int, ...]:
        channels = self._config["in_channels"]
        if not _TAKES_PATCHES.isdisjoint(self._arguments):
            return batch, math.prod(grid), channels
        patch = self._config.get("patch_size") or 1
        if isinstance(patch, int):
            patch = (self._config.get("patch_size_t") or 1, patch, patch)
        sizes = [count * size for count, size in zip(grid, patch[-len(grid) :], strict=True)]
        if self._kind.__name__.startswith("CogVideoX"):  # It has the frames in front of the channels.
            return batch, sizes[0], channels, *sizes[1:]
        return batch, channels, *sizes


def _made(value: object) -> object:
    return value.make() if isinstance(value, _Input) else value
