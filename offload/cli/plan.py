"""Estimates memory, time and drive wear for a language model on a GPU. It needs neither weights nor a GPU."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from offload.cli.arguments import add_directories, count_up_to
from offload.cli.output import print_json, say
from offload.cli.plots import check_plot
from offload.config import Config
from offload.errors import ConfigError
from offload.planning.gpus import GPUS, find_gpu
from offload.planning.hardware import Drives, Hardware, measure_drives, parse_amount, parse_tbw, usable
from offload.planning.link import Link
from offload.planning.models import SHAPES, load_config
from offload.planning.plot import plot_memory
from offload.planning.report import as_document
from offload.sizes import parse_size
from offload.storage.free_memory import host_memory

_Value = TypeVar("_Value")

_SCHEMA = 1
_MAX_TOKENS = 1 << 26


def configure(parser: argparse.ArgumentParser) -> None:
    amount = _checked(parse_amount)
    add = parser.add_argument
    add("--model", required=True, help=f"a Hugging Face name, a folder, or one of {', '.join(SHAPES)}")
    add("--seq", required=True, type=_tokens, metavar="N", help="tokens in a sequence, such as 65536 or 64k")
    add("--batch", type=count_up_to(1 << 20), default=1, metavar="N", help="sequences in a step (default: 1)")
    add("--lora", type=count_up_to(1 << 16), metavar="RANK", help="train adapters (default: all weights)")
    add("--full-logits", action="store_true", help="use transformers' own loss (default: a chunked one)")

    add("--gpu", required=True, help=f"one of {', '.join(GPUS)}")
    add("--memory", type=amount, metavar="SIZE", help="the GPU's memory (default: as published)")
    add("--ram", type=_checked(_ram), metavar="SIZE", help="RAM to pin (default: most of what is free here)")
    add_directories(parser)
    add(
        "--drive-speed", type=amount, metavar="SPEED", help="of each drive, such as 3GB/s (default: measured)"
    )
    add(
        "--drives",
        type=count_up_to(1024),
        metavar="N",
        help="how many such drives (default: one for each --dir)",
    )
    add("--tbw", type=_checked(parse_tbw), metavar="TB", help="terabytes that each drive is rated to write")

    add("--json", action="store_true", help="print JSON instead of text")
    add("--plot", type=Path, metavar="FILE", help="draw memory over the step, as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    from offload.planning.projection import (  # Slow to load, and the other commands don't need it.
        Job,
        project,
    )

    gpu = find_gpu(arguments.gpu)
    if picture := arguments.plot and arguments.plot.expanduser():
        check_plot(picture)
    job = Job(
        name=arguments.model,
        config=load_config(os.path.expanduser(arguments.model)),
        seq=arguments.seq,
        batch=arguments.batch,
        gpu=gpu,
        lora_rank=arguments.lora,
        full_logits=arguments.full_logits,
    )
    hardware = Hardware(
        memory=arguments.memory or gpu.memory,
        drives=_drives(arguments),
        bus=gpu.bus,
        ram=usable(host_memory().free) if arguments.ram is None else arguments.ram,
    )
    plan = project(job, hardware)
    if arguments.json:
        print_json(_SCHEMA, as_document(plan))
    else:
        say(str(plan))
    if picture:
        plot_memory(plan, picture)
    return 0


def _drives(arguments: argparse.Namespace) -> Drives:
    config = Config.parse(arguments.directories, {})
    named = len(config.directories)
    count = arguments.drives or named
    if named not in (1, count):
        raise ConfigError(f"--drives {count} contradicts the {named} directories: give one, or one for each")
    if arguments.drive_speed:
        speed = arguments.drive_speed * named
        drives = Drives(directories=config.directories, link=Link(speed, speed))
    else:
        drives = measure_drives(config, torch.device("cpu"))
    copies = count // named
    if copies > 1:
        drives = replace(
            drives,
            directories=[f"{config.directories[0]}{index}" for index in range(count)],
            link=Link(drives.link.write_speed * copies, drives.link.read_speed * copies),
            room=drives.room * copies,
        )
    return replace(drives, tbw=arguments.tbw)


def _tokens(text: str) -> int:
    digits = text.lower().removesuffix("k")
    if not digits.isdecimal() or int(digits) == 0:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a number of tokens, such as 65536 or 64k")
    if len(digits) > 9 or parse_size(text) > _MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"{text!r}: the limit is {_MAX_TOKENS:,} tokens")
    return parse_size(text)


def _ram(text: str) -> int:
    return 0 if text == "0" else parse_amount(text)


def _checked(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return convert
