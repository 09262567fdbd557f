"""Puts examples at the top of each command's `--help`."""

import argparse
from typing import Any

EXAMPLES = {
    "offload": [
        "offload doctor /mnt/nvme",
        "offload plan --model llama-8b --lora 16 --seq 128k --gpu h100",
        "offload run --auto --dir /mnt/nvme train.py",
    ],
    "offload run": [
        "offload run --auto --dir /mnt/nvme train.py --epochs 3",
        "offload run --auto --memory 20GiB -m my_package.train",
    ],
    "offload plan": [
        "offload plan --model llama-70b --lora 16 --seq 32k --gpu rtx4090",
        "offload plan --model Qwen/Qwen3-8B --lora 16 --seq max --gpu h100 --drive-speed 6GB/s",
    ],
    "offload bench": ["offload bench io /mnt/nvme", "offload bench train --dir /mnt/nvme"],
    "offload bench io": ["offload bench io /mnt/nvme", "offload bench io /mnt/nvme0 /mnt/nvme1 --size 32MiB"],
    "offload bench train": [
        "offload bench train --dir /mnt/nvme --length 4096",
        "offload bench train --variant checkpoint --variant recompute=all_but_attention",
    ],
    "offload doctor": ["offload doctor /mnt/nvme"],
    "offload demo": ["offload demo /mnt/nvme"],
}


def add_examples(parser: argparse.ArgumentParser) -> None:
    """Adds the command's examples to its description."""
    examples = "\n".join(f"  {line}" for line in EXAMPLES[parser.prog])
    parser.description = f"{parser.description}\n\nexamples:\n{examples}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def add_command(commands: Any, name: str, summary: str, description: str | None) -> argparse.ArgumentParser:
    """Adds a subcommand with its examples. `commands` is what `add_subparsers` has returned."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=description)
    add_examples(parser)
    return parser
