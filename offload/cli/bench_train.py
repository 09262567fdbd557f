"""Peak memory, step time, stall and bytes moved for plain training, offloading and the alternatives."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from offload.benchmark.footprint import scratch_needed
from offload.benchmark.trainer import Setup
from offload.benchmark.training import compare, count_steps
from offload.benchmark.variants import VARIANTS
from offload.benchmark.workloads import BuiltInCnn, BuiltInTransformer, Pretrained
from offload.cli.arguments import add_directories, add_rounds, available_device, positive_count
from offload.cli.comparison import Comparison
from offload.cli.output import print_json, progress, say
from offload.cli.plots import plot_training
from offload.config import BACKENDS, Config
from offload.engine.machine import best_device, describe_device, describe_machine, require_space
from offload.errors import ConfigError
from offload.storage import check_backend

_SCHEMA = 1
_BUILT_IN: dict[str, Any] = {"transformer": BuiltInTransformer, "cnn": BuiltInCnn}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SIZES = {
    "batch": "sequences or images in a step",
    "length": "tokens in a sequence, or pixels along an image's side",
    "layers": "layers of a built-in model",
    "width": "hidden size or channels of a built-in model",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_directories(parser)
    parser.add_argument(
        "--model",
        default="transformer",
        help="transformer (default), cnn, or the Hugging Face name or folder of a causal language model",
    )
    for name, meaning in _SIZES.items():
        parser.add_argument(f"--{name}", type=positive_count, metavar="N", help=meaning)
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: float32")
    parser.add_argument(
        "--variant",
        action="append",
        choices=VARIANTS,
        metavar="NAME",
        help=f"{', '.join(VARIANTS)}; may be repeated; the first is the baseline (default: all)",
    )
    parser.add_argument("--backend", choices=BACKENDS, help="what carries offload's bytes (default: auto)")
    parser.add_argument(
        "--device", type=available_device, help="cpu, cuda or cuda:N (default: a GPU, if any)"
    )
    parser.add_argument(
        "--threads", type=positive_count, metavar="N", help="compute threads (default: torch's)"
    )
    add_rounds(parser, default=7)


def run(arguments: argparse.Namespace) -> int:
    workload = _choose_workload(arguments)
    config = Config.parse(arguments.directories, {"backend": arguments.backend})
    device = arguments.device or best_device()
    setup = Setup(workload, config, device, _DTYPES[arguments.dtype], arguments.threads)
    variants = _choose_variants(arguments.variant, device)
    check_backend(config)
    require_space(config.directories, 0)  # An unusable directory should fail before a model is loaded.
    with progress("Checking for disk space", 1) as advance:
        require_space(config.directories, scratch_needed(setup, variants) // len(config.directories))
        advance("there is room")

    with progress("Training", count_steps(setup, variants, arguments.rounds)) as advance:
        comparison = Comparison(compare(setup, variants, arguments.rounds, advance))

    sizes = {name: value for name, value in dataclasses.asdict(workload).items() if name in _SIZES}
    title = ", ".join([arguments.model, *(f"{name} {n}" for name, n in sizes.items()), arguments.dtype])
    title += f"\non {describe_device(device)}" + (f", threads {setup.threads}" if setup.threads else "")
    if arguments.json:
        settings = {name: getattr(arguments, name) for name in ("model", "dtype", "threads", "rounds")}
        settings |= sizes | {
            "device": str(device),
            "backend": config.backend,
            "directories": config.directories,
        }
        print_json(
            _SCHEMA, {"machine": describe_machine([device]), "settings": settings, **comparison.as_json()}
        )
    else:
        say(title)
        comparison.print()
    if arguments.plot:
        plot_training(comparison.finished, title, arguments.plot)
    comparison.check()
    return 0


def _choose_workload(arguments: argparse.Namespace) -> Any:
    sizes = {name: value for name in _SIZES if (value := getattr(arguments, name)) is not None}
    if arguments.model in _BUILT_IN:
        return _BUILT_IN[arguments.model](**sizes)
    for name in sizes.keys() & {"layers", "width"}:
        raise ConfigError(f"--{name} is for the built-in models, and {arguments.model!r} is not one of them")
    return Pretrained(arguments.model, **sizes)


def _choose_variants(named: Sequence[str] | None, device: torch.device) -> list[str]:
    possible = [name for name, variant in VARIANTS.items() if device.type == "cuda" or not variant.needs_gpu]
    for name in named or ():
        if name not in possible:
            raise ConfigError(f"--variant {name} needs a GPU: on the CPU it frees nothing")
    return list(dict.fromkeys(named or possible))
