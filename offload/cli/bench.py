"""Measures what offloading costs and saves on this machine."""

import argparse

from offload.cli import bench_io, bench_train
from offload.cli.help import add_command
from offload.cli.plots import add_plot, check_plot

_BENCHMARKS = {
    "io": (bench_io, "throughput and latency of the drives"),
    "train": (bench_train, "memory and step time, against other ways to save memory"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for name, (module, summary) in _BENCHMARKS.items():
        subparser = add_command(benchmarks, name, summary, module.__doc__)
        subparser.set_defaults(benchmark=module.run)
        module.configure(subparser)
        output = subparser.add_argument_group("output")
        output.add_argument("--json", action="store_true", help="print JSON instead of a table")
        add_plot(output)


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot is not None:
        check_plot(arguments.plot)
    status: int = arguments.benchmark(arguments)
    return status
