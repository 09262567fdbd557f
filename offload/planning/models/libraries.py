"""Imports and quietens the optional libraries that the planner builds models with."""

import contextlib
import importlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from offload.errors import OffloadError

_PACKAGES = {"transformers": "'offload[transformers]'", "peft": "peft", "diffusers": "diffusers"}


def import_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise OffloadError(
            f"planning for this model needs {name} ({error}): pip install {_PACKAGES[name]}"
        ) from error


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Suppresses the libraries' warnings and logs, which give advice on a run that won't happen."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
