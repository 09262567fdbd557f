"""A plugin for Axolotl. In its YAML:

plugins:
  - offload.integrations.axolotl.OffloadPlugin
offload_dir: /mnt/nvme
"""

import contextlib
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import create_model

from offload.errors import ConfigError
from offload.integrations._session import loading_if_streamed
from offload.integrations.transformers import OffloadCallback
from offload.options import ALL_OPTIONS

__all__ = ["OffloadPlugin"]

_SETTINGS = ("dir", "report", *ALL_OPTIONS)

# The fields accept any type, since our own parsers give better messages.
_fields: dict[str, Any] = {f"offload_{name}": (Any, None) for name in _SETTINGS}
OffloadArgs = create_model("OffloadArgs", __module__=__name__, **_fields)

_loading = contextlib.ExitStack()


class OffloadPlugin(BasePlugin):  # type: ignore[misc]
    """Adds `offload_dir`, and an `offload_` key for each option of `attach`."""

    def get_input_args(self) -> str:
        return f"{__name__}.OffloadArgs"

    def pre_model_load(self, cfg: Any) -> None:
        path, options, _ = _callback_for(cfg)._settings  # A wrong option fails before the model is loaded.
        _loading.enter_context(loading_if_streamed(path, options))

    def post_model_build(self, cfg: Any, model: Any) -> None:
        _loading.close()

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        trainer.add_callback(_callback_for(cfg))


def _callback_for(cfg: Any) -> OffloadCallback:
    settings = {name: cfg.get(f"offload_{name}") for name in _SETTINGS}
    if cfg.get("activation_offloading") and settings["enabled"] is not False:
        raise ConfigError(
            "offload_dir competes with activation_offloading for the same activations. Turn one off."
        )
    return OffloadCallback(settings.pop("dir"), **settings)
