"""Peak memory, step time, stall and bytes moved for plain training, offloading and the alternatives."""

import argparse
import dataclasses
import itertools
import os
from typing import Any

import torch

from offload.benchmark.disk_space import scratch_needed
from offload.benchmark.trainer import Setup
from offload.benchmark.training import allocator_settings, targets_between
from offload.benchmark.variants import VARIANTS, variant_named
from offload.benchmark.workloads import BuiltInCnn, BuiltInTransformer, Pretrained
from offload.cli.arguments import (
    add_directories,
    add_options,
    add_rounds,
    available_device,
    count_up_to,
    help_for,
    require_memory,
)
from offload.cli.comparison import Comparison, train
from offload.cli.output import print_json, progress, say
from offload.cli.plots import plot_training
from offload.engine.machine import best_device, describe_device, describe_machine, require_space
from offload.errors import ConfigError
from offload.options import Config
from offload.parsers import BACKENDS
from offload.storage import check_backend

_SCHEMA = 1
_BUILT_IN: dict[str, Any] = {"transformer": BuiltInTransformer, "cnn": BuiltInCnn}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# With a limit, far above what any machine trains, so that a slip is refused before anything is built.
_SIZES = {
    "batch": ("sequences or images in a step", 1 << 20),
    "length": ("tokens in a sequence, or pixels along an image's side", 1 << 24),
    "layers": ("layers of a built-in model", 10_000),
    "width": ("hidden size or channels of a built-in model", 1 << 16),
}
_MOST_THREADS = 1024
_SHARED_OPTIONS = ("keep", "host", "disk", "min_bytes", "checksum", "max_write_rate")
_LEANEST = "recompute=all"
_DEFAULT_VARIANT = "recompute=all_but_attention"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    add_directories(parser)
    parser.add_argument(
        "--model",
        default="transformer",
        help="transformer (default), cnn, or the Hugging Face name or folder of a causal language model",
    )
    parser.add_argument(
        "--variant",
        action="append",
        metavar="NAME",
        help=f"{', '.join(VARIANTS)}, checkpoint=N for the first N layers, or options of attach, such as "
        f"{_DEFAULT_VARIANT}; may be repeated; the first is the baseline "
        "(default: all that can run, but checkpoint=N)",
    )
    model = parser.add_argument_group("the size of the step")
    for name, (meaning, limit) in _SIZES.items():
        model.add_argument(f"--{name}", type=count_up_to(limit), metavar="N", help=meaning)
    model.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: float32")
    options = parser.add_argument_group("options of attach")
    for name in ("recompute", "memory"):
        options.add_argument(f"--{name}", action="append", help=f"{help_for(name)}; each adds a variant")
    add_options(options, ("tile", "tile_layers", "stream_weights", *_SHARED_OPTIONS))
    options.add_argument("--backend", choices=BACKENDS, help="what carries offload's bytes (default: auto)")
    measuring = parser.add_argument_group("measuring")
    measuring.add_argument(
        "--device", type=available_device, help="cpu, cuda or cuda:N (default: a GPU, if any)"
    )
    measuring.add_argument(
        "--threads", type=count_up_to(_MOST_THREADS), metavar="N", help="compute threads (default: torch's)"
    )
    add_rounds(measuring, default=7)


def run(arguments: argparse.Namespace) -> int:
    workload = _choose_workload(arguments)
    options = {name: getattr(arguments, name) for name in ("backend", *_SHARED_OPTIONS)}
    config = Config.parse(arguments.directories, options)
    device = arguments.device or best_device()
    setup = Setup(workload, config, device, _DTYPES[arguments.dtype], arguments.threads)
    sizes = {name: value for name, value in dataclasses.asdict(workload).items() if name in _SIZES}
    title = ", ".join([arguments.model, *(f"{name} {n}" for name, n in sizes.items()), arguments.dtype])
    require_memory(device, workload.least_elements() * setup.dtype.itemsize, title)
    variants = _choose_variants(arguments, setup)
    if any(variant_named(name).model_options(config).stream_weights for name in variants):
        setup, title = dataclasses.replace(setup, frozen=True), f"{title}, the layers' matrices frozen"
    check_backend(config)
    require_space(config.directories, 0)  # An unusable directory should fail before a model is loaded.
    if arguments.plot and not (arguments.variant or _variants_from_flags(arguments) or config.keep):
        variants += _variants_for_curve(setup)
    if any(variant_named(name).has_memory_target for name in variants):
        setup = dataclasses.replace(setup, untimed_steps=2)  # They measure in their first step.
    with progress("Checking for disk space", 1) as advance:
        require_space(config.directories, scratch_needed(setup, variants) // len(config.directories))
        advance("there is room")

    comparison = Comparison(train(setup, variants, arguments.rounds, may_run_out=True))

    title += f"\non {describe_device(device)}" + (f", threads {setup.threads}" if setup.threads else "")
    if arguments.json:
        settings = {name: getattr(arguments, name) for name in ("model", "dtype", "threads", "rounds")}
        settings |= sizes | {
            "device": str(device),
            "frozen": setup.frozen,
            "backend": config.backend,
            "directories": config.directories,
            "environment": allocator_settings(setup),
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


def _choose_variants(arguments: argparse.Namespace, setup: Setup) -> list[str]:
    has_gpu, asked = setup.device.type == "cuda", _variants_from_flags(arguments)
    is_hugging_face = isinstance(setup.workload, Pretrained)
    possible = (name for name, each in VARIANTS.items() if is_hugging_face or not each.transformers_offload)
    everything = [*(name for name in possible if has_gpu or not VARIANTS[name].needs_gpu), _DEFAULT_VARIANT]
    names = [*(arguments.variant or (["plain", "checkpoint"] if asked else everything)), *asked]
    for name in names:
        variant_named(name).model_options(setup.config)
        if variant_named(name).needs_gpu and not has_gpu:
            raise ConfigError(f"--variant {name} needs a GPU: on the CPU it frees nothing")
        if variant_named(name).transformers_offload and not is_hugging_face:
            raise ConfigError(f"--variant {name} needs a Hugging Face model, which --model names")
    return list(dict.fromkeys(names))


def _variants_from_flags(arguments: argparse.Namespace) -> list[str]:
    """A variant for each combination of these flags, or of their variables."""
    given = {
        "recompute": arguments.recompute,
        "memory": arguments.memory,
        "tile": arguments.tile and [arguments.tile],
        "tile_layers": arguments.tile_layers and [arguments.tile_layers],
        "stream_weights": arguments.stream_weights and [arguments.stream_weights],
    }
    choices = [
        [f"{name}={value}" for value in values]
        for name, flags in given.items()
        if any(values := flags or [os.environ.get(f"OFFLOAD_{name.upper()}")])
    ]
    return [",".join(combination) for combination in itertools.product(*choices) if combination]


def _variants_for_curve(setup: Setup) -> list[str]:
    """`recompute="auto"` at targets from the lowest peak to that of plain training."""
    plain, leanest = train(setup, ["plain", _LEANEST], 1, "Finding the range of memory", may_run_out=True)
    if leanest.failure:
        return []
    highest = 2 * leanest.peak_bytes if plain.failure else plain.peak_bytes
    return [f"recompute=auto,memory={target}" for target in targets_between(leanest.peak_bytes, highest)]
