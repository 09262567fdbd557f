"""Loading the optional libraries, and saying what to install when that fails."""

import importlib
import importlib.util
from types import ModuleType
from typing import NamedTuple

import torch

from offload.errors import OffloadError


class Extra(NamedTuple):
    backend: str
    module: str
    package_pattern: str

    def is_installed(self) -> bool:
        """Does not load it."""
        try:
            return importlib.util.find_spec(self.module) is not None
        except (ImportError, ValueError):
            return False

    def load(self, submodule: str = "") -> ModuleType:
        try:
            return importlib.import_module(f"{self.module}.{submodule}" if submodule else self.module)
        except Exception as error:  # A missing shared library is not an ImportError.
            raise self.refusal(f"importing {self.module} failed ({error})", self.how_to_install()) from error

    def how_to_install(self) -> str:
        cuda = "12" if (torch.version.cuda or "").startswith("12") else "13"
        package = self.package_pattern.format(cuda=cuda)
        return f"Install {package} with `pip install 'offload[{self.backend}-cu{cuda}]'`."

    def refusal(self, cause: str, remedy: str) -> OffloadError:
        return OffloadError(f"backend={self.backend!r} can't run: {cause}. {remedy}")


KVIKIO = Extra("kvikio", "kvikio", "kvikio-cu{cuda}")
DALI = Extra("dali", "nvidia.dali", "nvidia-dali-cuda{cuda}0")
