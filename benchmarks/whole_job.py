"""Checks the targets of `load_to_ssd`, and exits with 1 if one is missed. From the repository's root:

python -m benchmarks.whole_job experts    # peak memory of a whole job, for 80 layers of experts
python -m benchmarks.whole_job nf4        # the same for a deep model that is quantized as it loads, unmerged
python -m benchmarks.whole_job standin    # the job on a stand-in GPU of a quarter of the model's size
python -m benchmarks.whole_job load       # time to load, over a plain load and one write of the weights

A job loads, trains LoRA with evaluation and checkpoints, loads again, resumes, merges and saves in shards.
Whatever the depth, it takes about 1 GiB, so the model for nf4 is large: it needs 25 GB of the drive.
"""

import functools
import gc
import hashlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import offload
from benchmarks.stream_weights import configuration, drop_from_page_cache
from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.benchmark.worker import Worker
from offload.cli.arguments import positive_count, run_script, script_parser
from offload.cli.output import print_table, say
from offload.engine.devices import wait_for
from offload.engine.engine import shared_engine
from offload.options import Config
from offload.paths import resolve_directories
from offload.sizes import format_size
from offload.weights.candidates import all_tensors_in

MOST_PEAK = {"experts": 0.25, "nf4": 0.35}
MOST_LOADING_TIME = 1.25
SHAPES = {"experts": (384, 80, 8), "nf4": (1536, 256, 0), "standin": (128, 48, 2), "load": (1024, 4, 8)}
"""The width, the layers and the experts."""


class Outcome(NamedTuple):
    weight_bytes: int
    idle_bytes: int
    """The anonymous memory of Python and the libraries, before the job."""
    peak_bytes: int
    digest: str
    """It covers the adapters and the merged model."""


def anonymous_memory() -> int:
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10


def save_checkpoint(config: Any, folder: Path, dtype: torch.dtype) -> None:
    """Writes a shard at a time. To save time, all tensors are cut from one noise."""
    import transformers
    from safetensors.torch import save_file

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = list(transformers.core_model_loading.revert_weight_conversion(model, model.state_dict()).items())
    noise = (0.02 * torch.randn(max(each.numel() for _, each in shapes) + len(shapes))).to(dtype)
    config.save_pretrained(folder)
    files = {}
    for start in range(0, len(shapes), 64):
        shard = {
            name: noise[index : index + like.numel()].view(like.shape) + (like.dim() == 1)
            for index, (name, like) in enumerate(shapes[start : start + 64], start)
        }
        save_file(shard, folder / f"{start}.safetensors")
        files |= dict.fromkeys(shard, f"{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def load(arguments: Namespace, folder: Path, streams: bool) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    settings = {"device_map": "cuda" if arguments.what == "standin" else "cpu", "use_kernels": False}
    settings["dtype"] = torch.float32  # Many CPUs only emulate bfloat16.
    if arguments.what == "standin":  # It lacks a kernel that the grouped implementation needs.
        settings["experts_implementation"] = "eager"
    if arguments.what == "nf4":
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        settings["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    with offload.load_to_ssd(arguments.directories, min_bytes="16KiB", enabled=streams):
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", **settings)


def train(arguments: Namespace, folder: Path, streams: bool, resume: str | None) -> Any:
    import peft
    import transformers

    from offload.integrations.transformers import OffloadCallback

    model = load(arguments, folder, streams)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (2, 16))]
    steps = {"max_steps": 2, "save_steps": 1, "eval_steps": 2, "eval_strategy": "steps", "disable_tqdm": True}
    settings = transformers.TrainingArguments(
        folder / "run", per_device_train_batch_size=1, use_cpu=arguments.what != "standin", **steps
    )
    settings._n_gpu = min(settings.n_gpu, 1)  # The trainer would use DataParallel on the stand-in's two GPUs.
    callback = OffloadCallback(arguments.directories, recompute="all", min_bytes="16KiB", report=False)
    trainer = transformers.Trainer(model, settings, None, rows, rows, callbacks=[callback] * streams)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume)
    return model


def job(arguments: Namespace, folder: Path, streams: bool) -> Outcome:
    import peft  # noqa: F401
    from transformers import LlamaForCausalLM, MixtralForCausalLM, Trainer  # noqa: F401

    idle, samples, has_ended = anonymous_memory(), [0], threading.Event()

    def sample() -> None:
        while not has_ended.wait(0.005):
            samples[0] = max(samples[0], anonymous_memory())

    threading.Thread(target=sample, daemon=True).start()
    if streams and arguments.what == "standin":
        from tests.harness import standin

        standin.limit_device_memory(
            sum(path.stat().st_size for path in folder.glob("model/*.safetensors")) // 4
        )
    train(arguments, folder, streams, resume=None)
    gc.collect()  # As if the process had ended.
    model = train(arguments, folder, streams, resume=str(folder / "run/checkpoint-1"))
    weight_bytes = sum(each.nbytes for each in all_tensors_in(model) if not each.requires_grad)
    model.save_pretrained(folder / "run/result")
    if arguments.what != "nf4":
        model.merge_and_unload().save_pretrained(folder / "run/result", max_shard_size="200MB")
    has_ended.set()
    digest = hashlib.sha256()
    for path in sorted(folder.glob("run/result/*.safetensors")):
        digest.update(path.read_bytes())
    shutil.rmtree(folder / "run")
    peak = torch.cuda.max_memory_allocated() if arguments.what == "standin" else samples[0]
    return Outcome(weight_bytes, 0 if arguments.what == "standin" else idle, peak, digest.hexdigest())


def build_job(*arguments: Any) -> Callable[[], Outcome]:
    return functools.partial(job, *arguments)


def compare_jobs(arguments: Namespace, folder: Path) -> bool:
    from benchmarks import whole_job  # Workers import this module by its real name.

    outcomes, rows = {}, []
    for name in ("streamed",) if arguments.only_streamed else ("streamed", "plain"):
        build = functools.partial(whole_job.build_job, arguments, folder, name == "streamed")
        with Worker(name, build, {}) as worker:
            worker.wait_until_built()
            weights, idle, peak, _ = outcomes[name] = worker()
        shares = f"{peak / weights:.2f}", f"{(peak - idle) / weights:.2f}"
        rows.append([name, format_size(weights), format_size(peak), *shares])
    print_table(["", "Weights", "Peak", "Over the weights", "Less Python and the libraries"], rows)
    streamed = outcomes["streamed"]
    is_equal = len({each.digest for each in outcomes.values()}) == 1
    if not arguments.only_streamed:
        say(f"The saved weights are {'equal' if is_equal else 'DIFFERENT'}.")
    most = 1e9 if arguments.no_targets else MOST_PEAK.get(arguments.what, 0.25)
    return is_equal and streamed.peak_bytes <= most * streamed.weight_bytes


def compare_loading(arguments: Namespace, folder: Path) -> bool:
    """The checkpoint is read from the drive each time. The drive's speed is that of our own large writes."""
    backend = (
        shared_engine(Config.parse(arguments.directories, {}))
        .scheduler_for(torch.device("cpu"))
        .route.backend
    )
    nbytes = sum(weight.nbytes for weight in load(arguments, folder, False).model.layers.parameters())
    piece = torch.randn(nbytes // 4 // 16).untyped_storage()

    def load_plainly() -> Any:
        model = load(arguments, folder, False)
        for weight in model.parameters():  # A mapped weight hasn't been loaded until its pages are touched.
            weight.detach().flatten()[::1024].sum()
        return model

    def write() -> Any:
        writes = [backend.write(piece, []) for _ in range(16)]
        for transfer, _ in writes:
            transfer.start(0)
        for transfer, _ in writes:
            wait_for(transfer)
        return writes

    calls = {"plain load": load_plainly, "write": write, "load_to_ssd": lambda: load(arguments, folder, True)}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for name in take_turns(list(calls), 1 + arguments.rounds):
        gc.collect()
        drop_from_page_cache(folder)
        began = time.perf_counter()
        result = calls[name]()
        seconds[name].append(time.perf_counter() - began)
        del result
    plain, writing, ours = (each[1:] for each in seconds.values())
    ratio = Estimate.of_ratios(ours, map(sum, zip(plain, writing, strict=True)))
    say(f"{format_size(nbytes)}, load {os.getloadavg()[0]:.1f}: {caption(arguments.rounds)}")
    print_table(
        ["", "Seconds"], [[name, f"{statistics.median(each[1:]):.2f}"] for name, each in seconds.items()]
    )
    say(f"load_to_ssd over the other two together: {ratio.format()}")
    return arguments.no_targets or ratio.median <= MOST_LOADING_TIME


def main() -> int:
    parser = script_parser(__doc__, rounds=7)
    parser.add_argument("what", choices=SHAPES)
    for size in ("layers", "width"):
        parser.add_argument(f"--{size}", type=positive_count, metavar="N")
    parser.add_argument("--no-targets", action="store_true", help="check only that the results are equal")
    parser.add_argument("--only-streamed", action="store_true", help="leave out the plain job")
    arguments = parser.parse_args()
    if arguments.what == "standin" and not torch.cuda.is_available():
        from tests.harness.standin.shell import replace_process

        replace_process([sys.executable, *sys.orig_argv[1:]])
    width, layers, experts = SHAPES[arguments.what]
    directory = Path(resolve_directories(arguments.directories)[0])
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        config = configuration(arguments.width or width, arguments.layers or layers, experts)
        save_checkpoint(
            config, Path(folder, "model"), torch.bfloat16 if arguments.what == "nf4" else torch.float32
        )
        passed = (compare_loading if arguments.what == "load" else compare_jobs)(arguments, Path(folder))
    return 0 if passed else 1


if __name__ == "__main__":
    run_script(main)
