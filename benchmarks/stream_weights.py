"""Checks the targets of `stream_weights`, and exits with 1 if one is missed. From the repository's root:

python -m benchmarks.stream_weights memory    # peak resident size for a checkpoint loaded to "disk"
python -m benchmarks.stream_weights overlap   # step time over resident weights, with kernels that only sleep
python -m benchmarks.stream_weights others    # forward beside accelerate's and diffusers' offloading
"""

import functools
import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import offload
from offload.benchmark import measurements
from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.benchmark.worker import Worker
from offload.cli.arguments import positive_count, run_script, script_parser
from offload.cli.output import print_table, say
from offload.engine.devices import open_device
from offload.engine.machine import best_device, describe_device, synchronize
from offload.paths import resolve_directories
from offload.sizes import format_size
from offload.weights.ownership import unmap_checkpoint

MOST_PEAK = 0.25
MOST_SLOWDOWN = {"overlap": 1.03}
CPU = torch.device("cpu")
ON_DISK = {"model.layers": "disk"} | dict.fromkeys(
    ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu"
)


class Sample(NamedTuple):
    seconds: float
    peak_bytes: int
    result: str
    """A digest of the gradients, or the loss."""
    weights_read: float
    """In this call, in units of all streamed weights."""
    weight_bytes_written: int


def measured(run: Callable[[], str], device: torch.device, handle: Any = None) -> Callable[[], Sample]:
    def call() -> Sample:
        before = handle and handle.stats
        synchronize(device)
        began = time.perf_counter()
        result = run()
        synchronize(device)
        seconds, read, written = time.perf_counter() - began, 0.0, 0
        if before and before.weight_bytes_written:
            read = (handle.stats.weight_bytes_read - before.weight_bytes_read) / before.weight_bytes_written
            written = handle.stats.weight_bytes_written - before.weight_bytes_written
        return Sample(seconds, open_device(device).usage().peak, result, read, written)

    return call


def configuration(width: int, layers: int, experts: int = 0) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": 2, "vocab_size": 1024}
    if experts:
        return transformers.MixtralConfig(**sizes, num_local_experts=experts, use_cache=False)
    return transformers.LlamaConfig(**sizes, use_cache=False)


def save_checkpoint(config: Any, folder: Path) -> None:
    """In float32, as many CPUs only emulate bfloat16. To save time, all tensors are cut from one noise."""
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    weights = list(model.parameters())
    noise = 0.02 * torch.randn(max(each.numel() for each in weights) + len(weights))
    model.to_empty(device="cpu")
    for index, weight in enumerate(model.parameters()):
        torch.add(noise[index : index + weight.numel()].view_as(weight), weight.dim() == 1, out=weight.data)
    model.save_pretrained(folder, max_shard_size="1GB")


def load(folder: Path, on_disk: bool) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    places = {"device_map": ON_DISK, "offload_folder": folder / "offloaded"} if on_disk else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **places)


def lora_step(model: Any, tokens: int, device: torch.device) -> Callable[[], str]:
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    batch = torch.randint(1024, (1, tokens)).to(device)

    def step() -> str:
        model.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        return measurements.gradient_digest(model)

    return step


def build_memory(arguments: Namespace, folder: Path, streams: bool) -> Callable[[], Sample]:
    model, handle = load(folder, on_disk=streams), None
    # Until they are copied, the weights that stay keep every page of the checkpoint that was read resident.
    # `attach` begins with that. It is done here, so that neither peak counts pages that could be dropped.
    unmap_checkpoint(model)
    measurements.reset_peak_memory(CPU)
    if streams:
        handle = offload.attach(model, arguments.directories, stream_weights=True, recompute="all")
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return measured(lora_step(model, arguments.tokens or 64, CPU), CPU, handle)


def build_forward(arguments: Namespace, folder: Path, how: str) -> Callable[[], Sample]:
    model, handle = load(folder, on_disk=how in ("accelerate", "offload")), None
    if how == "offload":
        handle = offload.attach(model, arguments.directories, stream_weights=True)
    elif how == "diffusers":
        from diffusers.hooks import apply_group_offloading

        places = {"offload_to_disk_path": str(folder / "groups"), "num_blocks_per_group": 1}
        apply_group_offloading(model.model, CPU, offload_type="block_level", **places)
    batch = torch.randint(1024, (1, arguments.tokens or 256), generator=torch.Generator().manual_seed(0))
    measurements.reset_peak_memory(CPU)
    return measured(torch.no_grad()(lambda: repr(model(batch, labels=batch).loss.item())), CPU, handle)


def drop_from_page_cache(folder: Path) -> None:
    """A model that is larger than the RAM isn't there either. Pages that a process has mapped stay."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(name: str, build: Callable[..., Any], *arguments: Any) -> Worker[Sample]:
    """In a process of its own. It imports this module by its real name."""
    from benchmarks import stream_weights

    build = functools.partial(getattr(stream_weights, build.__name__), *arguments)
    worker: Worker[Sample] = Worker(name, build, {})
    worker.wait_until_built()
    return worker


def in_turns(calls: Mapping[str, Callable[[], Sample]], rounds: int) -> dict[str, list[Sample]]:
    """Without a first round, which warms up."""
    samples: dict[str, list[Sample]] = {name: [] for name in calls}
    for name in take_turns(list(calls), 1 + rounds):
        samples[name].append(calls[name]())
    return {name: each[1:] for name, each in samples.items()}


def compare_memory(arguments: Namespace, folder: Path) -> dict[str, list[Sample]]:
    save_checkpoint(configuration(arguments.width or 1024, arguments.layers or 24, experts=8), folder)
    say(f"A checkpoint of {format_size(sum(path.stat().st_size for path in folder.iterdir()))}")
    samples = {}
    for name in ("checkpointing", "streamed"):  # One at a time, to spare the RAM.
        with start(name, build_memory, arguments, folder, name == "streamed") as worker:
            samples |= in_turns({name: worker}, arguments.rounds)
    return samples


def compare_others(arguments: Namespace, folder: Path) -> dict[str, list[Sample]]:
    save_checkpoint(configuration(arguments.width or 1024, arguments.layers or 16), folder)
    names = "resident", "offload", "accelerate", "diffusers"
    # Copies, since the resident model's mapping would keep the others' files in the page cache.
    load(folder, on_disk=False).save_pretrained(folder / "resident")
    workers = {
        name: start(name, build_forward, arguments, folder / name if name == "resident" else folder, name)
        for name in names
    }

    def from_the_drive(worker: Worker[Sample]) -> Sample:
        drop_from_page_cache(folder)
        return worker()

    try:
        calls = {name: functools.partial(from_the_drive, worker) for name, worker in workers.items()}
        return in_turns(calls, arguments.rounds)
    finally:
        for worker in workers.values():
            worker.close()


class _Sleep(torch.autograd.Function):
    """It only keeps its stream busy, and twice as long in backward."""

    SECONDS = 0.1

    @staticmethod
    def forward(ctx: Any, link: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        from tests.harness.streams import delay

        ctx.save_for_backward(*weights)
        delay(torch.cuda.current_stream(), _Sleep.SECONDS)
        return torch.empty_like(link)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from tests.harness.streams import delay

        weights = ctx.saved_tensors
        delay(torch.cuda.current_stream(), 2 * _Sleep.SECONDS)
        return gradient, *(None for _ in weights)


class SleepingLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        weights = (torch.empty(2 << 20, device="cuda") for _ in range(4))
        self.weights = nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in weights)

    def forward(self, link: torch.Tensor) -> Any:
        return _Sleep.apply(link, *self.weights)


def compare_overlap(arguments: Namespace, _: Path) -> dict[str, list[Sample]]:
    def build(streams: bool) -> Callable[[], Sample]:
        model = nn.Sequential(*(SleepingLayer() for _ in range(arguments.layers or 12)))
        handle = offload.attach(model, arguments.directories, stream_weights=True) if streams else None

        def step() -> str:
            link = model(torch.empty((), device="cuda", requires_grad=True))
            link.backward(torch.empty_like(link))
            return ""

        return measured(step, torch.device("cuda", 0), handle)

    return in_turns({"resident": build(False), "streamed": build(True)}, arguments.rounds)


def print_and_check(what: str, samples: Mapping[str, list[Sample]]) -> bool:
    baseline, rows, passed = next(iter(samples.values())), [], True
    for name, each in samples.items():
        ratio = Estimate.of_ratios((one.seconds for one in each), (one.seconds for one in baseline))
        peak, read = each[-1].peak_bytes / baseline[-1].peak_bytes, max(one.weights_read for one in each)
        is_equal, written = each[-1].result == baseline[-1].result, each[-1].weight_bytes_written
        row = [name, Estimate.of(one.seconds for one in each).format(), ratio.format(".3f"), f"{read:.2f}"]
        if what != "overlap":  # Its two models share a process, and compute nothing.
            row += [format_size(each[-1].peak_bytes), f"{peak:.2f}", "equal" if is_equal else "DIFFERENT"]
        rows.append(row)
        if name in ("streamed", "offload"):
            passed &= is_equal and 0 < read <= 2 and not written
            passed &= peak <= MOST_PEAK if what == "memory" else ratio.median <= MOST_SLOWDOWN.get(what, 1e9)
    print_table(["", "Seconds", "Ratio", "Weights read", "Peak", "Ratio", "Result"][: len(rows[0])], rows)
    return passed


COMPARISONS = {
    "memory": compare_memory,
    "overlap": compare_overlap,
    "others": compare_others,
}


def main() -> int:
    parser = script_parser(__doc__, rounds=5)
    parser.add_argument("what", choices=COMPARISONS)
    for size in ("layers", "width", "tokens"):
        parser.add_argument(f"--{size}", type=positive_count, metavar="N")
    arguments = parser.parse_args()
    if arguments.what == "overlap" and not torch.cuda.is_available():
        from tests.harness.standin.shell import replace_process

        replace_process([sys.executable, *sys.orig_argv[1:]])
    directory = Path(resolve_directories(arguments.directories)[0])
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        samples = COMPARISONS[arguments.what](arguments, Path(folder))
    device = best_device() if arguments.what == "overlap" else CPU
    say(f"{describe_device(device)}, load {os.getloadavg()[0]:.1f}: {caption(arguments.rounds)}")
    return 0 if print_and_check(arguments.what, samples) else 1


if __name__ == "__main__":
    run_script(main)
