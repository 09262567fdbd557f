"""Tells whether a model fits on a GPU, and at what speed and wear. It needs neither weights nor a GPU."""

import argparse
import contextlib
import gc
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from offload.cli.arguments import Flags, add_directories, add_options, count_up_to, flag_type
from offload.cli.output import print_json, progress, say
from offload.cli.plots import add_plot, check_plot, plot_memory
from offload.errors import ConfigError
from offload.options import Config
from offload.planning.advice import whole_mebibytes
from offload.planning.bandwidth import Bandwidth
from offload.planning.gpus import GPUS, choose_gpu, parse_teraflops
from offload.planning.hardware import Drives, Hardware, find_drives, parse_amount, parse_tbw, ram_to_pin
from offload.planning.job import OPTIMIZERS, Job
from offload.planning.models import SHAPES, load_config
from offload.planning.models.libraries import silenced
from offload.planning.models.quantization import QUANTIZATIONS, stored_as
from offload.planning.report import as_document
from offload.planning.savings import options_for_auto, parse_for_plan
from offload.sizes import parse_size

_SCHEMA = 1
_MAX_TOKENS = 1 << 26
_SAVINGS = ("auto", "stream_weights", "tile", "tile_layers")
_OBJECTS_BETWEEN_COLLECTIONS = 500_000

_amount = flag_type(parse_amount)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL --seq N [--lora RANK] [--gpu GPU] [options]"
    _add_main_flags(parser)
    _add_storage_flags(parser.add_argument_group("RAM and drives"))
    _add_training_flags(parser.add_argument_group("how the model trains"))
    _add_card_flags(parser.add_argument_group("several GPUs, or another card"))
    by_hand = parser.add_argument_group(
        "choosing by hand", "The plan streams and tiles where auto=True would, unless you fix these."
    )
    add_options(by_hand, _SAVINGS)
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print JSON instead of text")
    add_plot(output)


def _add_main_flags(flags: Flags) -> None:
    add = flags.add_argument
    add("--model", required=True, help=f"a Hugging Face name, a folder, or one of {', '.join(SHAPES)}")
    text = "tokens in a sequence, or patches of an image or a video, such as 64k, or max"
    add("--seq", required=True, type=_or_max(_tokens), metavar="N", help=text)
    text = "sequences, or max (default: 1)"
    add("--batch", type=_or_max(count_up_to(1 << 20)), default=1, metavar="N", help=text)
    add("--lora", type=count_up_to(1 << 16), metavar="RANK", help="train adapters (default: all weights)")
    text = "the frozen weights (default: as the model says)"
    add("--quantize", type=str.lower, choices=QUANTIZATIONS, help=text)
    add("--gpu", help=f"one of {', '.join(GPUS)} (default: the one in this machine)")


def _add_storage_flags(flags: Flags) -> None:
    add = flags.add_argument
    add("--ram", type=flag_type(_ram), metavar="SIZE", help="RAM to pin (default: half of what is free here)")
    add_directories(flags)
    text = "of each drive, such as 3GB/s (default: measured)"
    add("--drive-speed", type=_amount, metavar="SPEED", help=text)
    text = "how many such drives (default: one for each --dir)"
    add("--drives", type=count_up_to(1024), metavar="N", help=text)
    add("--tbw", type=flag_type(parse_tbw), metavar="TB", help="terabytes that each drive is rated to write")


def _add_training_flags(flags: Flags) -> None:
    add = flags.add_argument
    text = "the modules that get adapters, such as q_proj v_proj (default: all linear layers)"
    add("--lora-targets", nargs="+", metavar="NAME", help=text)
    text = "default: bfloat16. PEFT's own default is float32"
    add("--adapter-dtype", choices=("bfloat16", "float32"), help=text)
    add("--optimizer", type=_optimizer, choices=OPTIMIZERS, default="adamw", help="default: adamw")
    add("--master-weights", action="store_true", help="the optimizer works on float32 copies")
    text = "steps for each optimizer step"
    add("--accumulate", type=count_up_to(1 << 20), default=1, metavar="N", help=text)
    text = "use transformers' own loss in all rows (default: those without attach get a chunked one)"
    add("--full-logits", action="store_true", help=text)


def _add_card_flags(flags: Flags) -> None:
    add = flags.add_argument
    text = "ranks of FSDP2 on one machine (default: 1)"
    add("--gpus", type=count_up_to(64), default=1, metavar="N", help=text)
    add("--memory", type=_amount, metavar="SIZE", help="the GPU's memory (default: as the card reports)")
    text = "the GPU's dense TFLOP/s in bfloat16. With --memory, it stands for any card"
    add("--tflops", type=flag_type(parse_teraflops), metavar="N", help=text)
    text = "of the GPU, such as 700GB/s (default: as published, or 6 GB/s for each TFLOP/s)"
    add("--memory-bandwidth", type=_amount, metavar="SPEED", help=text)


def run(arguments: argparse.Namespace) -> int:
    # This import is slow, and the other commands don't need it.
    from offload.planning.projection import DIMENSIONS, project

    if arguments.seq == arguments.batch == "max":
        raise ConfigError("only one of --seq and --batch can be max")
    gpu = choose_gpu(arguments.gpu, arguments.memory, arguments.tflops, arguments.memory_bandwidth)
    if arguments.plot:
        check_plot(arguments.plot)
    name = os.path.expanduser(arguments.model)
    with silenced():
        config = load_config(name)
    stored = stored_as(config)
    if stored and arguments.quantize not in (None, stored):
        raise ConfigError(
            f"--quantize {arguments.quantize} contradicts the model, which is stored in {stored}"
        )
    options = {name: getattr(arguments, name) for name in _SAVINGS}
    asked = parse_for_plan(arguments.directories, options)
    job = Job(
        name=name,
        config=config,
        seq=1 if arguments.seq == "max" else arguments.seq,
        batch=1 if arguments.batch == "max" else arguments.batch,
        gpu=gpu,
        lora_rank=arguments.lora,
        lora_targets=_lora_targets(arguments.lora_targets),
        full_logits=arguments.full_logits,
        quantize=stored if stored in QUANTIZATIONS else arguments.quantize,
        dequantize=stored == "mxfp4",
        float32_adapters=arguments.adapter_dtype == "float32",
        master_weights=arguments.master_weights,
        optimizer=arguments.optimizer,
        accumulate=arguments.accumulate,
        gpus=arguments.gpus,
    )
    ram = ram_to_pin() if arguments.ram is None else arguments.ram
    hardware = Hardware(
        memory=arguments.memory or gpu.memory,
        drives=_drives(arguments),
        bus=gpu.bus,
        ram=ram // job.gpus,
        ranks=job.gpus,
    )
    searched = next((name for name in DIMENSIONS if getattr(arguments, name) == "max"), None)
    auto_options = options_for_auto(asked, options)
    if auto_options and arguments.memory:
        auto_options["memory"] = whole_mebibytes(hardware.usable_memory)
    if auto_options and arguments.ram is not None:
        auto_options["host"] = whole_mebibytes(hardware.ram)
    with _rare_collections():
        job, plan = project(job, hardware, searched, asked, auto_options, progress)
    if arguments.json:
        print_json(_SCHEMA, {"seq": job.seq, "batch": job.batch, **as_document(plan)})
    else:
        say(str(plan))
    if arguments.plot:
        plot_memory(plan, arguments.plot)
    return 0


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Collects garbage less often. Tracing makes millions of objects, and each full collection walks them
    all.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _drives(arguments: argparse.Namespace) -> Drives:
    config = Config.parse(arguments.directories, {})
    named = len(config.directories)
    count = arguments.drives or named
    if named not in (1, count):
        raise ConfigError(f"--drives {count} contradicts the {named} directories: give one, or one for each")
    drives = find_drives(config, torch.device("cpu"), arguments.drive_speed, arguments.tbw)
    copies = count // named
    if copies > 1:
        drives = replace(
            drives,
            directories=[f"{config.directories[0]}{index}" for index in range(count)],
            bandwidth=Bandwidth(drives.bandwidth.write_speed * copies, drives.bandwidth.read_speed * copies),
            room=drives.room * copies,
        )
    return drives


@flag_type
def _tokens(text: str) -> int:
    digits = text.lower().removesuffix("k")
    if not digits.isdecimal() or not float(digits):
        raise ValueError("expected a number of tokens, such as 65536 or 64k")
    if len(digits) > 9 or parse_size(text) > _MAX_TOKENS:
        raise ValueError(f"the limit is {_MAX_TOKENS:,} tokens")
    return parse_size(text)


def _lora_targets(words: list[str] | None) -> tuple[str, ...]:
    """Parses module names, which may be pasted from a trainer's settings with commas, quotes or brackets."""
    names = tuple(re.findall(r"[^\s,\[\]\"']+", " ".join(words or ())))
    if words and not names:
        raise ConfigError("--lora-targets: expected names of modules, such as q_proj v_proj")
    return () if names == ("all-linear",) else names


def _or_max(parse: Callable[[str], int]) -> Callable[[str], int | str]:
    return lambda text: "max" if text.strip().lower() == "max" else parse(text)


def _optimizer(text: str) -> str:
    return re.sub(r"[-_]?8-?bit", "-8bit", text.lower())


def _ram(text: str) -> int:
    return 0 if text == "0" else parse_amount(text)
