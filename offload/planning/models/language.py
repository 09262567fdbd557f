"""The family of transformers' language models: dense, hybrid, with experts, or with a vision tower."""

import contextlib
import copy
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from offload.api.loss import tiled_loss
from offload.layer_tiling.seam import through_seam
from offload.model.patching import patched
from offload.planning.job import Job
from offload.planning.models.kernels import Scans, flash_attention, fused_attention
from offload.planning.models.libraries import import_library
from offload.sizes import format_size

_STAND_IN = "offload_plan"
_IGNORED = -100
_PACKAGES = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm"}


class LanguageModel:
    """Builds and runs a language model. `longest` is the most tokens that a sequence will have."""

    library = "transformers"

    def __init__(self, job: Job, longest: float = math.inf) -> None:
        self._job, self._longest = job, longest
        self.tiles_layers = job.tile_layers
        self._transformers = import_library("transformers")
        self._text = job.config.get_text_config()
        self._sees_images = (
            self._text is not job.config
            and type(job.config) in self._transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        )
        self._loader = "AutoModelForImageTextToText" if self._sees_images else "AutoModelForCausalLM"
        is_renamed = hasattr(self._transformers.PreTrainedModel, "activation_checkpointing_enable")
        self._checkpointing = "activation_checkpointing" if is_renamed else "gradient_checkpointing"

    def build(self) -> Any:
        """Returns the model in bfloat16, on the default device."""
        config = copy.deepcopy(self._job.config)
        vars(config).pop("quantization_config", None)
        model = getattr(self._transformers, self._loader).from_config(config, dtype=torch.bfloat16)
        self._scans = Scans(model)
        self._body = self._name_of_body(model)
        self._is_eager = model.config.get_text_config()._attn_implementation == "eager"
        self._attentions = self._better_attentions(model)
        if self._attention:
            # A tiled layer can catch flash attention, but not flex attention.
            attend = _attend_through_seam if "flash_attention_2" in self._attentions else _attend_without_mask
            self._transformers.AttentionInterface.register(_STAND_IN + attend.__name__, attend)
            model.set_attn_implementation(_STAND_IN + attend.__name__)
        return model

    @contextlib.contextmanager
    def kernels(self, model: Any) -> Iterator[None]:
        """Makes the model call stand-ins for the GPU's fused kernels within the block."""
        # No sequences are packed. transformers would need the positions' values to find that out.
        masks = importlib.import_module("transformers.masking_utils")
        unpacked = patched(masks, "find_packed_sequence_indices", lambda _: lambda *_: None)
        with fused_attention(), self._scans.fused(), unpacked:
            yield

    def supports_checkpointing(self, model: Any) -> bool:
        return bool(model.supports_gradient_checkpointing)

    @contextlib.contextmanager
    def checkpointing(self, model: Any) -> Iterator[None]:
        getattr(model, f"{self._checkpointing}_enable")()
        try:
            yield
        finally:
            getattr(model, f"{self._checkpointing}_disable")()
            model.disable_input_require_grads()  # The first call turns that on, and the second not off.

    def loss(self, model: Any, batch: int, seq: int, own_loss: bool) -> Tensor:
        """Runs forward.

        With `own_loss` the model gets labels, and otherwise the loss is computed in chunks.
        """
        tokens = torch.zeros(batch, seq, dtype=torch.int64, device="meta")
        if own_loss:
            loss: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            return loss
        hidden = model.get_submodule(self._body)(input_ids=tokens, use_cache=False)[0].flatten(0, 1)
        targets = nn.functional.pad(tokens[:, 1:], (0, 1), value=_IGNORED).flatten()
        return tiled_loss(functools.partial(_cross_entropy, model), hidden, targets) / tokens[:, 1:].numel()

    def assumptions(self, batch: int, seq: int) -> Iterator[str]:
        if self._attention:
            without = "scores" if self._is_eager else "a mask"
            yield (
                f"Attention is {self._attention}, which the program below asks for. By default this model "
                f"would make {without} for every pair of tokens."
            )
        elif self._is_eager:
            yield "This model has no fused attention, so any scores of its own are counted in full."
        else:
            yield "Attention is torch's fused kernel, on rows without padding."
        for library in sorted(self._scans.libraries):
            yield (
                f"The recurrent layers use the kernels of {_PACKAGES[library]}, whose time and temporaries "
                "are rough. Without that package they are far slower and larger."
            )
        if self._sees_images:
            yield "The tokens include those of images. Of the vision encoder, only the weights are counted."
        if self._job.full_logits:
            yield "The loss is transformers' own, which makes all logits at once."
        else:
            logits = format_size(4 * batch * seq * self._text.vocab_size)
            where = ", except in the rows for recompute" * self._job.attaches_to_own_loss
            yield (
                f"The loss is computed in chunks{where}. transformers' own makes several tensors of "
                f"{logits}: see --full-logits."
            )
        if seq > (longest := getattr(self._text, "max_position_embeddings", seq)):
            yield f"The model is extended beyond the {longest:,} positions in its configuration."

    def setup_code(self) -> Iterator[str]:
        """Yields the lines that come before the model is loaded."""
        for library in sorted(self._scans.libraries):
            yield 'if device == "cuda":'
            yield f"    import {library}  # The plan counts on its kernels: pip install {_PACKAGES[library]}"
        if self._attention:
            yield f'attention = "{self._attention}" if device == "cuda" else None  # It trains only on a GPU.'

    def loader_code(self) -> tuple[str, list[str]]:
        """Returns the class that loads the model, and the keyword arguments that the plan relies on."""
        return f"transformers.{self._loader}", ["attn_implementation=attention"] * bool(self._attention)

    def checkpointing_code(self) -> str:
        return f"model.{self._checkpointing}_enable()"

    def forward_code(self, own_loss: bool) -> Iterator[str]:
        """Yields the lines that replace the model's `forward`, before it is sharded or attached."""
        if own_loss:
            return
        yield from [
            "",
            "def cross_entropy(hidden, targets):  # Add the model's soft cap or scale, if it has one.",
            "    logits = model.get_output_embeddings()(hidden).float()",
            '    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")',
            "",
            "def chunked_loss(tokens):  # The logits are never whole.",
            f"    hidden = model.{self._body}(input_ids=tokens, use_cache=False)[0].flatten(0, 1)",
            f"    targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value={_IGNORED}).flatten()",
            "    return offload.tiled_loss(cross_entropy, hidden, targets) / tokens[:, 1:].numel()",
            "",
            "model.forward = chunked_loss",
        ]

    def batch_code(self, batch: int, seq: int) -> Iterator[str]:
        yield f"tokens = torch.zeros({batch}, {seq}, dtype=torch.long, device=device)  # Your batch."

    def loss_code(self, own_loss: bool) -> str:
        return "model(input_ids=tokens, labels=tokens, use_cache=False).loss" if own_loss else "model(tokens)"

    def _name_of_body(self, model: Any) -> str:
        """Returns the name of the outermost module that takes tokens and has no output layer."""
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        for name, part in model.named_modules():
            if isinstance(part, self._transformers.PreTrainedModel):
                inside = set(part.modules())
                if embeddings in inside and head not in inside:
                    return str(name)
        return str(model.base_model_prefix)

    @property
    def _attention(self) -> str | None:
        """Flex attention is preferred, since it comes with torch. Tiled layers need flash attention."""
        return self._attentions[-1 if self.tiles_layers else 0] if self._attentions else None

    def _better_attentions(self, model: Any) -> list[str]:
        """Names the attention implementations that a model supports, if SDPA would serve it badly.

        SDPA has no attention sinks or soft cap, and takes a sliding window only as a mask over all pairs of
        tokens.
        """
        windows = [getattr(self._text, name, None) for name in ("sliding_window", "attention_chunk_size")]
        if not (self._is_eager or any(window and window <= self._longest for window in windows)):
            return []
        parts = [part for part in model.modules() if isinstance(part, self._transformers.PreTrainedModel)]
        flags = {"flex_attention": "_supports_flex_attn", "flash_attention_2": "_supports_flash_attn"}
        usable = (name for name, flag in flags.items() if all(getattr(part, flag) for part in parts))
        return list(usable) if model._can_set_attn_implementation() else []


def _attend_through_seam(*args: Any, **options: Any) -> Any:
    options.pop("position_ids", None)  # They have no values, and no sequences are packed.
    return through_seam(_attend_without_mask)(*args, **options)


def _attend_without_mask(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> tuple[Tensor, None]:
    span = options.get("sliding_window") or query.shape[-2]
    return flash_attention(query, key, value, span, None, 0.0)[0], None


def _cross_entropy(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(
        model.get_output_embeddings()(hidden).float(), targets, reduction="sum"
    )
