"""Measures `tile` on the CPU, on a Llama with the 8B model's proportions. Sizes are in hidden states.

python -m benchmarks.tiles peak         # one step, in which glibc hands large blocks back at once
python -m benchmarks.tiles time         # with tiles and without
python -m benchmarks.tiles deepspeed    # against DeepSpeed's tiled MLP with checkpointing, with no head
"""

import dataclasses
import functools
import importlib
import statistics
from typing import Any

import torch

from offload.benchmark.rounds import caption
from offload.benchmark.trainer import Setup
from offload.benchmark.workloads import Llama, Task
from offload.cli.arguments import positive_count, run_script, script_parser
from offload.cli.comparison import train
from offload.cli.output import print_table, say
from offload.engine.machine import describe_device
from offload.options import Config

CPU = torch.device("cpu")
ROW, TILE = 256, 2048
UNTILED = "recompute=all_but_attention"
TILED = f"{UNTILED},tile=true"
VARIANTS = {"peak": [TILED, UNTILED], "time": [UNTILED, TILED], "deepspeed": ["checkpoint", TILED]}


@dataclasses.dataclass(frozen=True)
class WithDeepSpeed(Llama):
    """The checkpointed variant gets DeepSpeed's tiles, of the same size as ours."""

    def build(self, checkpointed: bool) -> Task:
        task = super().build(checkpointed)
        if checkpointed:
            tiled_mlp = importlib.import_module("deepspeed.runtime.sequence_parallel.ulysses_sp").TiledMLP

            def forward(mlp: Any, hidden: torch.Tensor) -> Any:
                tiles = self.batch * self.length // TILE
                return tiled_mlp.apply(type(mlp).forward, mlp, hidden, tiles, list(mlp.parameters()))

            for layer in task.model.layers:
                layer.mlp.forward = functools.partial(forward, layer.mlp)
        return task


def main() -> None:
    parser = script_parser(__doc__, rounds=9)
    parser.add_argument("what", choices=VARIANTS)
    parser.add_argument("--tokens", type=positive_count, default=65536, help="default: 65536")
    parser.add_argument("--layers", type=positive_count, default=32, help="default: 32")
    parser.add_argument("--variant", action="append", help="as for `offload bench train`")
    arguments = parser.parse_args()
    rows = max(1, arguments.tokens // ROW)
    model = Llama(rows, ROW, arguments.layers, 128, 448, heads=4, key_value_heads=1, vocabulary=4000)
    if arguments.what == "deepspeed":
        # By its real name, so that the workers can load it.
        peer = importlib.import_module("benchmarks.tiles").WithDeepSpeed
        model = peer(**dataclasses.asdict(model) | {"vocabulary": None})
    setup = Setup(model, Config.parse(arguments.directories, {}), CPU)
    variants = arguments.variant or VARIANTS[arguments.what]
    is_timed = arguments.what != "peak"
    rounds, environment = (arguments.rounds, None) if is_timed else (0, {"MALLOC_MMAP_THRESHOLD_": "65536"})
    runs = train(setup, variants, rounds, environment=environment)

    hidden_bytes = rows * ROW * model.width * 4
    say(f"{model} on {describe_device(CPU)}" + f": {caption(rounds)}" * is_timed)
    table = []
    for run in runs:
        sizes = run.growth_bytes, run.steps[-1].moved.bytes_written
        table.append([run.variant, *(f"{nbytes / hidden_bytes:.1f}" for nbytes in sizes)])
        if is_timed:
            table[-1] += [f"{statistics.median(run.seconds):.2f}", run.time_over(runs[0]).format()]
    print_table(["", "Growth of the peak", "Written", *["Step s", "Time over the first"] * is_timed], table)


if __name__ == "__main__":
    run_script(main)
