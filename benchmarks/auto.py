"""Checks `auto=True` on four kinds of model, each at five targets for `memory`. Exits with 1 on a miss.

    python -m benchmarks.auto [MODEL...]               # peaks, and times over the best setting by hand
    python -m benchmarks.auto --rounds 1 --only-fit    # peaks alone
    python -m benchmarks.auto --only-fit --standin     # peaks on the CUDA stand-in, with smaller models

The targets run from more than plain training needs to less than the weights' size. The first two steps each
end with an evaluation, and all of that has to fit.
"""

import dataclasses
import sys
from collections.abc import Sequence

import torch

from benchmarks.cases import ATTENTION_STORED, TILED, WHOLE_LAYERS
from benchmarks.workloads import Llama, Mixtral, Qwen35, Wan
from offload.benchmark.rounds import caption
from offload.benchmark.trainer import Setup
from offload.benchmark.training import VariantResult
from offload.benchmark.workloads import Workload
from offload.cli.arguments import run_script, script_parser
from offload.cli.comparison import train
from offload.cli.output import print_table, say
from offload.options import Config
from offload.sizes import format_size

MOST_OVER_BEST = 1.05
BY_HAND = (
    "checkpoint",
    "recompute=cheap",
    ATTENTION_STORED,
    *(f"{each},stream_weights=true" for each in (ATTENTION_STORED, TILED, WHOLE_LAYERS)),
)


def workloads(width: int, batch: int) -> dict[str, Workload]:
    """Each is deep enough that streaming frees more than a step in tiles needs."""
    sizes = {"batch": batch, "length": 256, "layers": 16, "width": width, "lora_rank": 8}
    language = {"heads": 8, "key_value_heads": 2, "vocabulary": 4 * width, **sizes}
    return {
        "dense": Llama(intermediate=width * 7 // 2, **language),
        "experts": Mixtral(batch=batch, length=256, layers=8, width=width * 3 // 4),
        "hybrid": Qwen35(intermediate=width * 3, **language),
        "video": Wan(**sizes | {"layers": 12}),
    }


def targets_for(plain: VariantResult) -> list[int]:
    with torch.device("meta"):
        weights = sum(each.nbytes for each in plain.setup.workload.build().model.parameters())
    growth = max(step.growth_bytes for step in plain.steps)
    before = highest_peak(plain) - growth
    rooms = (1.3 * growth, 0.5 * growth, 0.2 * growth, 0, -0.25 * weights)
    return [before + int(room) for room in rooms]


def highest_peak(run: VariantResult) -> int:
    return max(step.peak_bytes for step in run.steps)


def best_by_hand(run: VariantResult, target: int, rivals: Sequence[VariantResult]) -> VariantResult | None:
    """Returns the fastest rival that fits, and that is exact if the run is. The first is plain training."""
    is_exact = run.has_gradients_of(rivals[0])
    fitting = [each for each in rivals if highest_peak(each) <= target]
    eligible = [each for each in fitting if each.has_gradients_of(rivals[0]) or not is_exact]
    return max(eligible, key=lambda each: run.time_over(each).median, default=None)


def check(name: str, setup: Setup, rounds: int, is_timed: bool) -> bool:
    (plain,) = train(setup, ["plain"], 1)
    targets = targets_for(plain)
    variants = [f"auto=true,memory={target}" for target in targets]
    runs = train(setup, [*variants, *(("plain", *BY_HAND) if is_timed else ())], rounds)
    rivals, rows, passed = runs[len(targets) :], [], True
    for run, target in zip(runs, targets, strict=False):
        is_exact = run.steps[0].gradient_digest == plain.steps[0].gradient_digest
        spare = target - highest_peak(run)
        row = [
            name,
            "identical" if is_exact else "in tiles",
            format_size(target),
            format_size(spare) if spare >= 0 else f"OVER by {format_size(-spare)}",
        ]
        passed &= spare >= 0
        if is_timed and (best := best_by_hand(run, target, rivals)):
            row += [best.variant, run.time_over(best).format()]
            passed &= run.time_over(best).median <= MOST_OVER_BEST
        rows.append([*row, "nothing fits" * is_timed, ""][:6])
    headers = ["", "Gradients", "memory", "Spare at the peak", "Best by hand", "Step time over it"]
    print_table(headers, rows, labels=2)
    return passed


def main() -> int:
    parser = script_parser(__doc__, rounds=7)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(workloads(8, 1)))
    parser.add_argument("--only-fit", action="store_true", help="leave out the settings by hand")
    parser.add_argument("--standin", action="store_true")
    arguments = parser.parse_args()
    if arguments.standin and not torch.cuda.is_available():
        from tests.harness.standin.shell import replace_process

        replace_process([sys.executable, *sys.orig_argv[1:]])
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    chosen = workloads(256, batch=2) if arguments.standin else workloads(512, batch=4)
    if unknown := set(arguments.models) - set(chosen):
        parser.error(f"no such model: {', '.join(unknown)}")
    config = Config.parse(arguments.directories, {"min_bytes": "16KiB" if arguments.standin else None})
    say(f"On {device}: {caption(arguments.rounds)}")
    passed = True
    for name in arguments.models or chosen:
        setup = Setup(chosen[name], config, device, untimed_steps=2, evaluates=True)
        setup = dataclasses.replace(setup, frozen=name == "experts")  # The others have LoRA.
        passed &= check(name, setup, arguments.rounds, is_timed=not arguments.only_fit)
    return 0 if passed else 1


if __name__ == "__main__":
    run_script(main)
