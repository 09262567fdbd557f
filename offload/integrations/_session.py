"""The part that all trainers share: attaching to a model, printing the report once, and detaching."""

import os
import sys
import warnings
from collections.abc import Mapping

from torch import nn

from offload.api.attachment import Attachment
from offload.api.offloader import open_offloader
from offload.errors import ConfigError, OffloadError, OffloadWarning
from offload.model.hugging_face import entry_points
from offload.options import parse_switch, parse_with_model
from offload.paths import Directories


class Session:
    """The offloading of one training. Make it in the process that trains, once that knows its rank."""

    def __init__(self, path: Directories, options: Mapping[str, object], report: object = None) -> None:
        config, self.for_model = parse_with_model(path, options)
        self.enabled = config.enabled
        self.offloader = open_offloader(config, self.for_model)
        self._prints_report = wants_report(report)
        self._model: nn.Module | None = None
        self._attachment: Attachment | None = None

    def attach(self, model: nn.Module, wrap_forward: bool) -> None:
        """Without `wrap_forward`, the trainer enters `offloader` itself, and so covers its own loss too."""
        if model is not self._model:
            self.detach()
            entries = entry_points(model) if wrap_forward else []
            self._attachment, self._model = Attachment(model, self.offloader, self.for_model, entries), model

    def detach(self) -> None:
        if self._attachment:
            try:
                self._attachment.remove()
            except OffloadError as error:  # Raising would cost the user a finished training.
                warnings.warn(str(error), OffloadWarning, stacklevel=2)
        self._attachment = self._model = None

    def print_report(self, is_first_rank: bool, training_ended: bool = False) -> None:
        """Prints the report as soon as it is final, and never again."""
        run = self.offloader._run
        if not (self._prints_report and is_first_rank and run):
            return
        if (training_ended or run.report_is_final) and (report := run.report):
            self._prints_report = False
            print(f"offload: report of the first steps\n{report}", file=sys.stderr, flush=True)


def wants_report(value: object) -> bool:
    source = "report"
    if value is None:
        source, value = "OFFLOAD_REPORT", os.environ.get("OFFLOAD_REPORT") or True
    try:
        return parse_switch(value)
    except ValueError as error:
        raise ConfigError(f"{source}={value!r}: {error}") from None
