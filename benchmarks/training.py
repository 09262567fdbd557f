"""Compares ways to train, in step time and peak memory. `benchmarks/cases.py` has the table of cases.

    python -m benchmarks.training CASE...

It fails if offloading changes a gradient or moves nothing, and exits with 1 if a case misses its target.
A case's targets hold only for its own sizes and variants.
"""

import ctypes.util
import dataclasses
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks.cases import CASES, IN_RAM, Case
from benchmarks.workloads import Llama, Wan
from offload.benchmark.trainer import Setup
from offload.benchmark.training import VariantResult
from offload.benchmark.variants import variant_named
from offload.cli.arguments import available_device, count_up_to, positive_count, run_script, script_parser
from offload.cli.comparison import Comparison, train
from offload.cli.output import say
from offload.engine.machine import describe_device, require_space
from offload.errors import ConfigError, OffloadError
from offload.options import Config

SIZES = ("batch", "length", "layers", "width")
SCRATCH_BYTES = 4 << 30
LEAST_HOST_BYTES = 16 << 20


def allocator_variables(allocator: str) -> dict[str, str] | None:
    """Returns the workers' environment, or `None` for that of `offload bench train`."""
    if allocator != "tcmalloc":
        variables = {"glibc": {"LD_PRELOAD": ""}, "returning": {"MALLOC_MMAP_THRESHOLD_": "65536"}}
        return variables.get(allocator)
    if library := ctypes.util.find_library("tcmalloc_minimal"):
        return {"LD_PRELOAD": library}
    raise OffloadError("tcmalloc is not installed: apt-get install libtcmalloc-minimal4")


def resize(workload: Any, sizes: dict[str, int]) -> Any:
    for name in sizes.keys() - vars(workload).keys():
        raise ConfigError(f"--{name}: {type(workload).__name__} has no such size")
    if isinstance(workload, Llama) and "width" in sizes:
        workload = workload.with_width(sizes["width"])
    return dataclasses.replace(workload, **sizes)


def hidden_state_bytes(case: Case) -> int:
    llama = case.workload
    return llama.batch * llama.length * llama.width * getattr(torch, case.dtype).itemsize


def with_flags(case: Case, arguments: Namespace) -> Case:
    sizes = {name: size for name in SIZES if (size := getattr(arguments, name))}
    if sizes or arguments.variant:
        workload, variants = resize(case.workload, sizes), arguments.variant or case.variants
        case = case._replace(workload=workload, variants=variants, most_time=None, most_growth=None)
    case = case._replace(rounds=arguments.rounds or case.rounds, dtype=arguments.dtype or case.dtype)
    if isinstance(case.workload, Llama):
        # Each layer stores two hidden states, or one and its streamed weights. The rest is a margin.
        host = max(LEAST_HOST_BYTES, 3 * (case.workload.layers + 2) * hidden_state_bytes(case))
        case = case._replace(
            variants=[each.replace(IN_RAM, f"host={host >> 20}MiB") for each in case.variants]
        )
    return case


def check_traffic(result: VariantResult) -> None:
    variant, traffic = variant_named(result.variant), result.traffic_per_step
    if not variant.uses_offload or variant.has_memory_target:
        return
    if not (traffic.bytes_written or traffic.bytes_read or traffic.bytes_to_ram):
        raise OffloadError(f"{result.variant} offloaded nothing")
    # A transfer may end in one step and be counted in the next, so only the totals must agree.
    unwritten = sum(step.traffic.bytes_written - step.disk_traffic.written for step in result.steps)
    unread = sum(step.traffic.bytes_read - step.disk_traffic.read for step in result.steps)
    # Streamed weights are read between steps too, and GPUDirect bypasses Linux's count.
    is_counted = result.setup.device.type == "cpu" and "stream_weights" not in result.variant
    if is_counted and (unconfirmed := max(unwritten, unread)) > 0:
        raise OffloadError(
            f"{result.variant} counted {unconfirmed:,} bytes that Linux didn't see on the disk"
        )


def missed_targets(case: Case, results: Sequence[VariantResult]) -> Iterator[str]:
    baseline, ours = results[0], results[-1]
    if case.most_time and (ratio := ours.time_over(baseline).median) > case.most_time:
        yield f"the step time's ratio is {ratio:.3f}, and its target {case.most_time}"
    for rival in results[1:-1] if case.most_time else ():
        if ours.time_over(rival).median > 1:
            yield f"{rival.variant} is faster"
    if case.most_growth and (ratio := ours.growth_bytes / baseline.growth_bytes) > case.most_growth:
        yield f"the growth's ratio is {ratio:.3f}, and its target {case.most_growth}"


def run_case(name: str, case: Case, config: Config) -> bool:
    """Prints the case's tables, and returns whether it met its targets."""
    device, environment = available_device(case.device), allocator_variables(case.allocator)
    setup = Setup(case.workload, config, device, getattr(torch, case.dtype), case.threads)
    results = train(setup, case.variants, case.rounds, name, environment, may_run_out=device.type == "cuda")
    comparison = Comparison(results)

    say(f"{name}: {case.workload} in {case.dtype}, on {describe_device(device)}", style="bold")
    comparison.print()
    if isinstance(case.workload, Llama | Wan):
        growths = ", ".join(
            f"{run.growth_bytes / hidden_state_bytes(case):.1f}" for run in comparison.finished
        )
        say(f"Growth in hidden states: {growths}.")
    comparison.check()
    for result in comparison.finished:
        check_traffic(result)
    missed = list(missed_targets(case, results))
    for text in missed:
        say(f"MISSED: {text}.", style="red")
    return not missed


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("names", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    for size in SIZES:
        parser.add_argument(f"--{size}", type=positive_count, metavar="N", help="default: the case's")
    parser.add_argument("--rounds", type=count_up_to(10_000), metavar="N", help="default: the case's")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: the case's")
    parser.add_argument("--variant", action="append", help="as for `offload bench train`; may be repeated")
    arguments = parser.parse_args()

    # Whatever can be refused is refused before the first case has taken its minutes.
    cases = {name: with_flags(CASES[name], arguments) for name in arguments.names}
    config = Config.parse(arguments.directories, {})
    require_space(config.directories, SCRATCH_BYTES)
    for name, case in cases.items():
        if case.device == "cuda" and not torch.cuda.is_available():
            parser.error(f"{name} needs a GPU")
        allocator_variables(case.allocator)
        for variant in case.variants:
            variant_named(variant).model_options(config)
    if config != Config(config.directories):
        say(f"The environment has changed the default settings: {config}", style="yellow")
    met = [run_case(name, case, config) for name, case in cases.items()]
    return 0 if all(met) else 1


if __name__ == "__main__":
    run_script(main)
