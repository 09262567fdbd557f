"""The part that all trainers share: attaching to a model, printing the report once, and detaching."""

import contextlib
import functools
import os
import sys
from collections.abc import Mapping

from torch import nn

from offload.api.attachment import Attachment, still_streaming
from offload.api.loading import engine_for_loading
from offload.api.offloader import open_offloader
from offload.auto.weights import fits_when_loaded
from offload.engine.counters import Counters
from offload.errors import ConfigError
from offload.model.hugging_face import entry_points
from offload.options import ModelConfig, parse_with_model
from offload.parsers import parse_switch
from offload.paths import Directories
from offload.weights.loading import loading_to


class Session:
    """The offloading of one training. Make it in the process that trains, once that knows its rank."""

    def __init__(self, path: Directories, options: Mapping[str, object], report: object = None) -> None:
        config, self.for_model = parse_with_model(path, options)
        self.enabled = config.enabled
        self.offloader = open_offloader(config, self.for_model)
        self._prints_report = wants_report(report)
        self._options = options
        self._model: nn.Module | None = None
        self._attachment: Attachment | None = None

    def options_for(self, model: nn.Module) -> ModelConfig:
        return still_streaming(model, self._options, self.for_model)

    def attach(self, model: nn.Module, wrap_forward: bool) -> None:
        """Without `wrap_forward`, the trainer enters `offloader` itself, and so covers its own loss too."""
        if model is not self._model:
            self.end_training()
            entries = entry_points(model) if wrap_forward else []
            self._attachment = Attachment(model, self.offloader, self.options_for(model), entries)
            self._model = model

    def end_training(self) -> None:
        """Detaches from the model, unless it has tiles or streamed weights."""
        if self._attachment:
            self._attachment._end_training()
        self._model = None

    def remove(self) -> None:
        """Detaches in any case. Raises OffloadError, and stays attached, if streamed weights don't fit."""
        if self._attachment:
            self._attachment.remove()
        self._attachment = self._model = None

    def print_report(self, is_first_rank: bool, training_ended: bool = False) -> None:
        """Prints the report as soon as it is final, and never again."""
        run = self.offloader._run
        if not (self._prints_report and is_first_rank and run):
            return
        if (training_ended or run.report_is_final) and (report := run.report):
            self._prints_report = False
            # A trainer's progress bar leaves the cursor at the end of its line.
            print(f"\noffload: report of the first steps\n{report}", file=sys.stderr, flush=True)


def loading_if_streamed(
    path: Directories, options: Mapping[str, object]
) -> contextlib.AbstractContextManager[None]:
    """Returns a context that works like `load_to_ssd` if the options ask for `stream_weights`.

    If they leave that to "auto", only a model that wouldn't fit goes to the drives.
    """
    config, for_model = parse_with_model(path, options)
    if not (config.enabled and for_model.stream_weights):
        return contextlib.nullcontext()
    fits = functools.partial(fits_when_loaded, config=config) if for_model.stream_weights == "auto" else None
    # The drives are opened late, because the script may first choose its GPU and learn its rank.
    return loading_to(lambda: engine_for_loading(parse_with_model(path, options)[0]), Counters(), fits)


def wants_report(value: object) -> bool:
    source = "report"
    if value is None:
        source, value = "OFFLOAD_REPORT", os.environ.get("OFFLOAD_REPORT") or True
    try:
        return parse_switch(value)
    except ValueError as error:
        raise ConfigError(f"{source}={value!r}: {error}") from None
