"""A Llama in bfloat16 at long context: storing attention's output, against checkpointing and `save_on_cpu`.

The variants share the GPU, so it must hold them all at once. For a trial with no GPU:

    python benchmarks/long_context_gpu.py --device cpu --length 1024 --layers 4 --width 128
"""

import torch

from offload.benchmark.trainer import Setup
from offload.benchmark.variants import variant_named
from offload.benchmark.workloads import Llama
from offload.cli.arguments import available_device, positive_count, run_script, script_parser
from offload.cli.comparison import Comparison, train
from offload.cli.output import say
from offload.engine.machine import describe_device, require_space
from offload.errors import OffloadError
from offload.options import Config

RIVALS = ("checkpoint", "checkpoint+save-on-cpu", "checkpoint+offload", "recompute=all_but_attention")
HEAD_WIDTH = 128


def main() -> None:
    parser = script_parser(__doc__, rounds=5)
    parser.add_argument(
        "--device", type=available_device, default="cuda", help="cuda (default), cuda:N or cpu"
    )
    parser.add_argument("--length", type=positive_count, default=32768, help="tokens (default: 32768)")
    parser.add_argument("--layers", type=positive_count, default=16, help="default: 16")
    parser.add_argument("--width", type=positive_count, default=2048, help="hidden size (default: 2048)")
    arguments = parser.parse_args()
    device, width = arguments.device, arguments.width
    if width % HEAD_WIDTH:
        parser.error(f"--width {width}: expected a multiple of {HEAD_WIDTH}")

    model = Llama(1, arguments.length, arguments.layers, width, width * 7 // 2, heads=width // HEAD_WIDTH)
    setup = Setup(model, Config.parse(arguments.directories, {}), device, torch.bfloat16)
    # Two variants store each layer's input and the last norm's few tensors, and one attention's output too.
    require_space(setup.config.directories, (3 * model.layers + 12) * model.length * width * 2)
    variants = [name for name in RIVALS if device.type == "cuda" or not variant_named(name).needs_gpu]
    comparison = Comparison(train(setup, variants, arguments.rounds, may_run_out=True))

    say(f"{model} in bfloat16 on {describe_device(device)}")
    comparison.print()
    comparison.check()
    if not any(run.bytes_written_per_step for run in comparison.finished):
        raise OffloadError("nothing was offloaded")


if __name__ == "__main__":
    run_script(main)
