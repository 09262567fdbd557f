"""Runs the differentiable operators of torch's own OpInfo database with and without offloading.

Every saved storage that may leave memory is pushed out before backward, and outputs, gradients and errors
are compared bit for bit. With `--recompute`, each sample runs inside a recomputed layer instead, for three
steps. Exits with status 1 if any sample differs. Needs `expecttest`.
"""

import argparse
import collections
import itertools
import random
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import offload
from offload.api.step_results import bytes_of
from offload.sizes import format_size

Outcome = list[object]


def private_copy(tensor: torch.Tensor, leaves: list[torch.Tensor]) -> torch.Tensor:
    """An equal tensor, strides included, that is not a leaf and whose storage nothing else holds."""
    if tensor.requires_grad:
        tensor = tensor.detach().requires_grad_()
        leaves.append(tensor)
    return Copy.apply(tensor) if tensor.layout is torch.strided else tensor.clone()  # type: ignore[no-any-return]


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage().clone()
        copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(copy, tensor.is_conj())
        torch._C._set_neg(copy, tensor.is_neg())
        return copy

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def describe(tensor: torch.Tensor | None) -> object:
    if tensor is None:
        return None
    return tensor.dtype, tensor.shape, bytes_of(tensor.detach().to_dense()).numpy().tobytes()


class Layer(torch.nn.Module):
    """Calls one operator. Its results are saved for a product, so that a second run repeats all of it."""

    def __init__(self, operator: Any) -> None:
        super().__init__()
        self.call = lambda *args, **kwargs: operator(
            *args, **kwargs
        )  # A snapshot needn't search the database.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return tree_map_only(torch.Tensor, with_noise, self.call(*args, **kwargs))


def with_noise(result: torch.Tensor) -> torch.Tensor:
    is_dense = result.requires_grad and result.layout is torch.strided
    return result * torch.rand((), device=result.device) if is_dense else result


def forward(operator: Any, sample: Any, leaves: list[torch.Tensor]) -> tuple[Outcome, torch.Tensor | None]:
    """The outputs' bits, and a loss that holds none of the inputs and outputs."""
    arguments = sample.input, sample.args, sample.kwargs
    first, args, kwargs = tree_map_only(torch.Tensor, lambda t: private_copy(t, leaves), arguments)
    results = tree_leaves(sample.output_process_fn_grad(operator(first, *args, **kwargs)))
    outputs = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
    # With no hooks of ours, so that only what the operator saves counts as moved.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.clone, lambda tensor: tensor):
        dense = [output.to_dense() for output in outputs]
        terms = [(values * torch.randn_like(values)).sum().real for values in dense]
    return [describe(output) for output in outputs], torch.stack(terms).sum() if terms else None


def run(operator: Any, sample: Any, ssd: offload.Offloader) -> Outcome:
    """Ends with the error, if there is one. Is empty if there is nothing to differentiate."""
    torch.default_generator.manual_seed(0)
    leaves: list[torch.Tensor] = []
    outcome: Outcome = []
    try:
        with ssd:
            outcome, loss = forward(operator, sample, leaves)
        ssd.flush()
        if loss is not None:
            outcome += map(describe, torch.autograd.grad(loss, leaves, allow_unused=True))
    except Exception as error:
        outcome.append(repr(error))
    return outcome


def judge(operator: Any, sample: Any, ssd: offload.Offloader) -> str:
    no_offloading = offload.to_ssd(enabled=False)
    offloaded, plain = run(operator, sample, ssd), run(operator, sample, no_offloading)
    if offloaded != plain:
        repeats = all(run(operator, sample, no_offloading) == plain for _ in range(10))
        return "MISMATCH" if repeats else "differ from themselves without offloading"
    if not plain:
        return "have no differentiable output"
    return "raise the same error" if isinstance(plain[-1], str) else "match"


def judge_recomputed(operator: Any, sample: Any, directory: str, level: str) -> str:
    """A layer's first call is inspected and rehearsed, its second read in full, and its third sampled."""
    no_offloading, layer = offload.to_ssd(enabled=False), Layer(operator)
    plain = run(layer, sample, no_offloading)
    with (
        offload.attach(layer, directory, recompute=level, layers=[layer]) as handle,
        warnings.catch_warnings(action="ignore", category=offload.OffloadWarning),
    ):
        outcomes = [run(layer, sample, no_offloading) for _ in range(3)]
    if outcomes != [plain] * 3:
        repeats = all(run(layer, sample, no_offloading) == plain for _ in range(10))
        return "MISMATCH" if repeats else "differ from themselves without offloading"
    if not plain or isinstance(plain[-1], str):
        return "raise the same error" if plain else "have no differentiable output"
    is_recomputed = handle.report and handle.report.coverage.startswith("recomputed 1 of 1")
    return "match" if is_recomputed else "match, and are not recomputed"


def samples_of(operator: Any, options: argparse.Namespace) -> Iterator[Any]:
    for dtype in (getattr(torch, name) for name in options.dtypes):
        if dtype in operator.supported_backward_dtypes(torch.device(options.device).type):
            samples = operator.sample_inputs(options.device, dtype, requires_grad=True)
            yield from itertools.islice(samples, options.samples)


def why_nothing_moved(stats: offload.Stats) -> str:
    if stats.bytes_written:
        return "backward did not ask for what was written"
    return "kept as " + ", ".join(sorted(stats.bytes_kept)) if stats.bytes_kept else "saves no tensor"


def compare_all(directory: str, options: argparse.Namespace) -> bool:
    verdicts: dict[str, list[str]] = collections.defaultdict(list)
    unmoved: dict[str, list[str]] = collections.defaultdict(list)
    operators = operators_moved = samples_moved = bytes_moved = 0
    chosen = [each for each in op_db if each.supports_autograd and options.only in each.full_name]
    for operator in random.Random(0).sample(chosen, options.operators) if options.operators else chosen:
        ssd, count = offload.to_ssd(directory, min_bytes=0), 0
        for sample in samples_of(operator, options):
            before = ssd.stats.bytes_read
            if options.recompute:
                verdict = judge_recomputed(operator, sample, directory, options.recompute)
            else:
                verdict = judge(operator, sample, ssd)
            verdicts[verdict].append(operator.full_name)
            samples_moved += ssd.stats.bytes_read > before
            count += 1
        operators += count > 0
        operators_moved += ssd.stats.bytes_read > 0
        bytes_moved += ssd.stats.bytes_read
        if count and not ssd.stats.bytes_read:
            unmoved[why_nothing_moved(ssd.stats)].append(operator.full_name)

    print(f"torch {torch.__version__}, {options.device}, {', '.join(options.dtypes)}")
    print(f"{operators} operators, {sum(map(len, verdicts.values()))} samples")
    for verdict, names in sorted(verdicts.items(), key=lambda item: -len(item[1])):
        print(f"  {len(names)} samples {verdict}{listed(names)}")
    if options.recompute:
        return "match" in verdicts and "MISMATCH" not in verdicts
    print(f"{operators_moved} operators and {samples_moved} samples moved {format_size(bytes_moved)}")
    for reason, names in unmoved.items():
        print(f"  {len(names)} operators moved none: {reason}{listed(names)}")
    return operators_moved > 0 and "MISMATCH" not in verdicts


def listed(names: list[str]) -> str:
    distinct = sorted(set(names))
    return f" ({', '.join(distinct)})" if len(distinct) <= 30 else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="where scratch goes (default: the temporary directory)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "complex64"])
    parser.add_argument("--samples", type=int, help="at most this many for each operator and dtype")
    parser.add_argument("--only", default="", help="only operators whose name contains this")
    parser.add_argument("--operators", type=int, help="only this many, chosen at random with a fixed seed")
    parser.add_argument("--recompute", choices=["all", "all_but_attention", "cheap"])
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", offload.OffloadWarning)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.dir) as directory:
        return 0 if compare_all(directory, options) else 1


if __name__ == "__main__":
    sys.exit(main())
