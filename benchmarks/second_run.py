"""Measures what it costs to save a recomputed layer's state, put it back, and check the second run.

python -m benchmarks.second_run
"""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import peft
import torch
import transformers

import offload
from offload.benchmark.rounds import Estimate, caption
from offload.cli.arguments import run_script, script_parser
from offload.cli.output import print_table, say
from offload.engine.machine import describe_device
from offload.model import arguments, call_snapshot, checksums, saving
from offload.recompute import check, first_run, inspection, record, saved, second_run, stored_results

LAYERS, WARM_UP_STEPS = 4, 3
CASES = {"64 tokens, hidden size 16": (64, 16), "4,096 tokens, hidden size 256": (4096, 256)}

COUNTED = [
    *((call_snapshot.CallSnapshot, name) for name in ("__init__", "changed_inputs", "changed_state")),
    *((call_snapshot.CallSnapshot, name) for name in ("unversioned_writes", "first_run_ended", "restored")),
    (arguments.Arguments, "call"),
    (first_run.FirstRun, "_pack"),
    (check.RunCheck, "first_run_ended"),
    *((check.RunCheck, name) for name in ("add_saved", "add_output")),
    (stored_results.StoredResults, "_check_arguments"),
    *((saved.Placeholder, name) for name in ("difference_from", "check_version")),
    (saved.VersionWatch, "__init__"),
    (saved.VersionWatch, "tensors_released"),
    (second_run, "expect_same"),
    (checksums, "_compare"),
]
# Inside those, but any checkpoint runs the layer and hands tensors to the outer hooks too.
NOT_COUNTED = [
    (record, "run_layer"),
    (saving.SavedTensors, "__init__"),
    (stored_results.StoredResults, "_store_needed"),
]


class Clock:
    """The training thread's time inside the counted functions."""

    def __init__(self) -> None:
        self.seconds = self._since = 0.0
        self._is_counting = False

    def switch(self, counts: bool) -> bool:
        now, was_counting = time.perf_counter(), self._is_counting
        self.seconds += now - self._since if was_counting else 0
        self._since, self._is_counting = now, counts
        return was_counting

    def around(self, function: Callable[..., Any], counts: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            before = self.switch(counts)
            try:
                result = function(*args, **kwargs)
            finally:
                self.switch(before)
            return _TimedContext(self, result) if function.__name__ == "restored" else result

        return timed

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for places, counts in ((COUNTED, True), (NOT_COUNTED, False)):
                for owner, name in places:
                    undo.enter_context(
                        mock.patch.object(owner, name, self.around(getattr(owner, name), counts))
                    )
            yield


class _TimedContext:
    def __init__(self, clock: Clock, context: Any) -> None:
        self._enter, self._exit = clock.around(context.__enter__, True), clock.around(context.__exit__, True)

    def __enter__(self) -> None:
        self._enter()

    def __exit__(self, *error: object) -> Any:
        return self._exit(*error)


def measure(tokens: int, width: int, directories: list[str] | None, rounds: int) -> list[str]:
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_attention_heads": 4}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=256, num_hidden_layers=LAYERS, **sizes)
    )
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    batch, clock, samples = torch.randint(256, (1, tokens)), Clock(), []
    plain = copy.deepcopy(model)
    with offload.attach(model, directories, recompute="all_but_attention"), clock.installed():
        for _ in range(WARM_UP_STEPS + rounds):
            clock.seconds = 0.0
            step_seconds = seconds_for_step(model, batch)
            samples.append((clock.seconds, step_seconds, seconds_for_step(plain, batch)))
    counted, steps, plain_steps = zip(*samples[WARM_UP_STEPS:], strict=True)
    per_layer = (
        Estimate.of(each / LAYERS * 1000 for each in seconds).format() for seconds in (counted, plain_steps)
    )
    return [*per_layer, Estimate.of_ratios(counted, steps).format(".2%")]


def seconds_for_step(model: torch.nn.Module, batch: torch.Tensor) -> float:
    began = time.perf_counter()
    model(batch, use_cache=False).last_hidden_state.mean().backward()
    return time.perf_counter() - began


def main() -> None:
    options = script_parser(__doc__, rounds=15).parse_args()
    torch.set_num_threads(1)
    rows = [[name, *measure(*sizes, options.directories, options.rounds)] for name, sizes in CASES.items()]
    # A layer whose kernels may add in any order is checked as on a GPU: by operators.
    with mock.patch.object(inspection, "may_round_differently", return_value=True):
        rows.append(["64 tokens, checked as on a GPU", *measure(64, 16, options.directories, options.rounds)])
    say(f"{describe_device(torch.device('cpu'))}: {caption(options.rounds)}")
    print_table(["Llama with LoRA", "ms for a layer", "A plain layer's ms", "Of the step"], rows)


if __name__ == "__main__":
    run_script(main)
