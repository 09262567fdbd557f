"""Builds the stand-in's C++ library and declares its controls."""

import ctypes
import functools
import importlib.util
from collections.abc import Mapping
from ctypes import c_bool, c_double, c_int, c_long, c_size_t, c_void_p
from pathlib import Path

import torch

from tests.harness import preload

SUPPORTED_TORCH = "2.14.1"
SUPPORTED_CUDA = "13"
DEVICE_COUNT = 2

_SOURCES = Path(__file__).parent

Kernel = ctypes.CFUNCTYPE(None, c_long)

_SIGNATURES = {
    "standin_launch": (None, [c_int, c_void_p, Kernel, c_long]),
    "standin_assert": (None, [c_int]),
    "standin_has_asserted": (c_bool, [c_int]),
    "standin_occupy": (None, [c_int, c_void_p, c_double]),
    "standin_shadow": (c_void_p, [c_void_p]),
    "standin_stream_brake": (c_void_p, [c_int, c_void_p]),
    "standin_side_brake": (c_void_p, [c_int]),
    "standin_slow_down": (None, [c_void_p, c_double]),
    "standin_hold": (None, [c_void_p]),
    "standin_release": (None, [c_void_p]),
    "standin_fail_registration": (None, [c_bool]),
    "standin_limit_memory": (None, [c_size_t]),
    "standin_registered_bytes": (c_size_t, []),
    "standin_synchronizations": (c_long, [c_int]),
    "standin_copies": (c_long, [c_int]),
    "standin_capture": (None, [c_bool]),
    "standin_record_contexts": (None, [c_bool]),
    "standin_reset": (None, []),
}


def is_loaded() -> bool:
    return preload.is_loaded("standin_launch")


def why_unavailable() -> str | None:
    """The reason why the stand-in can't serve the installed torch, if there is one."""
    release = torch.__version__.partition("+")[0]
    cuda_major = (torch.version.cuda or "").partition(".")[0]
    if (release, cuda_major) != (SUPPORTED_TORCH, SUPPORTED_CUDA):
        return (
            f"the CUDA stand-in needs torch {SUPPORTED_TORCH} built for CUDA {SUPPORTED_CUDA}, "
            f"not {torch.__version__}"
        )
    if not all(_header_directories()):
        return "the CUDA stand-in needs the headers in the nvidia-cuda-runtime and triton wheels"
    return None


def environment(base: Mapping[str, str] | None = None) -> dict[str, str]:
    """The environment for a process that has the stand-in in place of CUDA."""
    flags = [f"-isystem{directory}" for directory in _header_directories()]
    # It answers to cuFile's name, and leaves all but two calls to NVIDIA's library.
    real_cufile = preload.dependency_on(_find_in("nvidia", "cu13/lib") / "libcufile.so.0")
    cufile = preload.build(_SOURCES / "cufile", "libcufile.so.0", [*flags, *real_cufile])
    driver = preload.build(_SOURCES, "libcuda.so.1", flags)
    environment = preload.environment_with(driver, preload.environment_with(cufile, base))
    return {"CUFILE_ENV_PATH_JSON": str(_SOURCES / "cufile" / "cufile.json")} | environment


@functools.cache
def controls() -> ctypes.CDLL:
    if not is_loaded():
        raise RuntimeError("the CUDA stand-in is not preloaded: mark the test with `pytest.mark.standin`")
    library = ctypes.PyDLL(None)  # Keeps the GIL, so that queueing a kernel doesn't yield to running it.
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def _header_directories() -> list[Path | None]:
    # The runtime's headers include crt/, which NVIDIA ships with nvcc and triton happens to bundle.
    return [_find_in("nvidia", "cu13/include"), _find_in("triton", "backends/nvidia/include")]


def _find_in(package: str, subdirectory: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    roots = (spec and spec.submodule_search_locations) or []
    return next((path for root in roots if (path := Path(root, subdirectory)).is_dir()), None)
