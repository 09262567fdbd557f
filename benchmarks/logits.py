"""Measures the growth of the peak with lazy logits, on the CPU, on a Llama with a large vocabulary.

python -m benchmarks.logits losses      # evaluation, other losses, DPO and distillation, written by hand
python -m benchmarks.logits trainers    # the stock Trainer and TRL's, against their own defaults
"""

import contextlib
import functools
import io
import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn import functional
from transformers.trainer_pt_utils import LabelSmoother

import offload
from offload.benchmark.measurements import reset_peak_memory
from offload.cli.arguments import positive_count, run_script, script_parser
from offload.cli.output import print_table, say
from offload.engine.devices import open_device
from offload.engine.machine import describe_device
from offload.integrations.transformers import OffloadCallback

CPU = torch.device("cpu")
OPTIONS: dict[str, Any] = {"recompute": "all_but_attention", "tile": True}
WIDTH, LAYERS, ROWS, WARM_UP_LENGTH = 128, 4, 8, 24


class Setup(NamedTuple):
    tokens: int
    vocabulary: int
    directories: list[str] | None


class Result(NamedTuple):
    growth: int
    loss: float
    advice: str


def llama(setup: Setup, seed: int = 0) -> Any:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 448, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=setup.vocabulary, **sizes, **heads, pad_token_id=0
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def growth_of(work: Callable[[], Any]) -> tuple[int, Any]:
    reset_peak_memory(CPU)
    before = open_device(CPU).usage().now
    result = work()
    return open_device(CPU).usage().peak - before, result


# Losses that are written by hand. Each takes the model, a second model and the tokens.


def cross_entropy(model: Any, _: Any, tokens: Tensor) -> Any:
    return model(tokens, labels=tokens).loss


def smoothing(model: Any, _: Any, tokens: Tensor) -> Any:
    return LabelSmoother(epsilon=0.1)(model(tokens), tokens, shift_labels=True)


def z_loss(model: Any, _: Any, tokens: Tensor) -> Any:
    output = model(tokens, labels=tokens)
    return output.loss + 1e-2 * output.logits.logsumexp(-1).square().mean()


def accuracy(model: Any, _: Any, tokens: Tensor) -> Any:
    output = model(tokens, labels=tokens)
    return output.loss + (output.logits[:, :-1].argmax(-1) == tokens[:, 1:]).float().mean()


def scores_of(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean((1, 2))


def log_probabilities(model: Any, _: Any, tokens: Tensor) -> Any:
    return -scores_of(model(tokens).logits, tokens).mean()


def dpo(model: Any, reference: Any, tokens: Tensor) -> Any:
    scores = scores_of(model(tokens).logits, tokens)
    with torch.no_grad():
        reference_scores = scores_of(reference(tokens).logits, tokens)
    chosen, rejected = (scores - reference_scores).chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean()


def distillation(model: Any, teacher: Any, tokens: Tensor) -> Any:
    with torch.no_grad():
        wanted = (teacher(tokens).logits / 2).softmax(-1)
    return functional.kl_div((model(tokens).logits / 2).log_softmax(-1), wanted, reduction="batchmean")


@torch.no_grad()
def evaluation(model: Any, _: Any, tokens: Tensor) -> Any:
    return model.eval()(tokens, labels=tokens).loss


LOSSES = [cross_entropy, evaluation, smoothing, z_loss, accuracy, log_probabilities, dpo, distillation]
TARGETS = {"evaluation": 1, "smoothing": 1.25, "z_loss": 1.25, "accuracy": 1.25, "log_probabilities": 1.25}
"""Over plain cross-entropy with tiles."""
TARGETS_OVER_CHECKPOINTING = {"dpo": 0.4, "distillation": 0.4}


def measure_loss(setup: Setup, loss_of: Callable[..., Tensor], has_tiles: bool) -> Result:
    """Measures the first step at full length, with its probes."""
    model, second = llama(setup).train(), llama(setup, seed=1).eval().requires_grad_(False)
    tokens = torch.randint(setup.vocabulary, (ROWS, setup.tokens // ROWS))

    def step(tokens: Tensor) -> float:
        loss = loss_of(model, second, tokens)
        if loss.requires_grad:
            loss.backward()
        return loss.item()

    if has_tiles:
        # This loads the code that tiles use, which is no growth of a step.
        for each in (model, second):
            offload.attach(each, setup.directories, **OPTIONS | {"tile": WARM_UP_LENGTH})
    else:
        model.activation_checkpointing_enable()
    step(tokens[:, :WARM_UP_LENGTH])
    model.zero_grad()
    for each in (model, second) if has_tiles else ():
        offload.attach(each, setup.directories, **OPTIONS)
    return Result(*growth_of(lambda: step(tokens)), advice="")


# Trainers, with their own defaults but for the sizes

TRAINERS = ["Trainer", "SFT", "SFT, smoothing", "DPO", "KTO", "GRPO", "Distillation", "GKD"]


def tokenizer(setup: Setup) -> Any:
    words = Tokenizer(models.WordLevel({f"w{n}.": n for n in range(setup.vocabulary)}, unk_token="w0."))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0.", bos_token="w1.", eos_token="w2.", chat_template=template
    )


def trainer_of(setup: Setup, name: str, length: int, folder: str) -> Any:
    import datasets
    import trl
    from trl.experimental import gkd

    def text(words: int = length // 2) -> str:
        return "".join(f" w{n}." for n in torch.randint(3, setup.vocabulary, (words,)).tolist())

    def make(kind: Any, config: Any, row: Callable[[int], Any], given: Any = (), **settings: Any) -> Any:
        settings = {"per_device_train_batch_size": ROWS, "max_steps": 1, "bf16": False} | settings
        arguments = config(folder, use_cpu=True, report_to=[], save_strategy="no", **settings)
        rows = datasets.Dataset.from_list([row(number) for number in range(ROWS)])
        return kind(model, args=arguments, train_dataset=rows, processing_class=words, **dict(given))

    def ids(_: int) -> Any:
        return dict.fromkeys(["input_ids", "labels"], words(text(length))["input_ids"])

    def chat(_: int) -> Any:
        return {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")]}

    datasets.disable_progress_bars()
    second, model, words = llama(setup, seed=1), llama(setup), tokenizer(setup)
    reference, teacher = {"ref_model": second}, {"teacher_model": second}
    smoothed = {"label_smoothing_factor": 0.1}
    # Prompts are long and completions short, since generating on a CPU takes time.
    prompt, short = (lambda _: {"prompt": text(length - 8)}), {"max_completion_length": 8}
    match name:
        case "Trainer":
            own = {"eval_dataset": [ids(0)] * ROWS}
            settings = {"eval_strategy": "steps", "eval_steps": 1, "gradient_checkpointing": True}
            return make(
                transformers.Trainer, transformers.TrainingArguments, ids, own, **smoothed, **settings
            )
        case "SFT" | "SFT, smoothing":
            return make(
                trl.SFTTrainer, trl.SFTConfig, ids, max_length=None, **smoothed if "," in name else {}
            )
        case "DPO":
            pair = lambda _: {key: text() for key in ("prompt", "chosen", "rejected")}  # noqa: E731
            settings = {"max_length": None, "per_device_train_batch_size": ROWS // 2}
            return make(trl.DPOTrainer, trl.DPOConfig, pair, reference, **settings)
        case "KTO":
            labelled = lambda n: {"prompt": text(), "completion": text(), "label": n % 2 == 0}  # noqa: E731
            return make(trl.KTOTrainer, trl.KTOConfig, labelled, reference, max_length=None)
        case "GRPO":
            reward = {"reward_funcs": lambda completions, **_: [float(len(each)) for each in completions]}
            return make(trl.GRPOTrainer, trl.GRPOConfig, prompt, reward, **short)
        case "Distillation":
            return make(trl.DistillationTrainer, trl.DistillationConfig, prompt, teacher, **short)
    return make(gkd.GKDTrainer, gkd.GKDConfig, chat, teacher, max_length=2 * length, lmbda=0.0)


def measure_trainer(setup: Setup, name: str, has_tiles: bool) -> Result:
    for length, tile in ((WARM_UP_LENGTH, WARM_UP_LENGTH), (setup.tokens // ROWS, True)):
        callback = OffloadCallback(setup.directories, report=False, **OPTIONS | {"tile": tile})
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            trainer = trainer_of(setup, name, length, folder)
            if has_tiles:
                trainer.add_callback(callback)
                if second := getattr(trainer, "teacher_model", None) or getattr(trainer, "ref_model", None):
                    offload.attach(second, setup.directories, tile=tile)
            growth, output = growth_of(trainer.train)
    report = callback.report
    return Result(growth, output.training_loss, f"{report.peak_phase}: {report.advice}" if report else "")


def in_new_process(function: Callable[..., Result], *args: Any) -> Result:
    """In a shared heap, one variant would inherit another's buffers."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(function, args)


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("what", choices=["losses", "trainers"])
    parser.add_argument("--tokens", type=positive_count, default=4096, help="default: 4096")
    parser.add_argument("--vocabulary", type=positive_count, default=4096, help="default: 4096")
    parser.add_argument("--only", action="append", choices=TRAINERS, help="a trainer; by default all")
    arguments = parser.parse_args()
    setup = Setup(arguments.tokens, arguments.vocabulary, arguments.directories)
    # With this, glibc hands large blocks back at once.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "TQDM_DISABLE": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    preloaded = ["trl.experimental.gkd", "trl.trainer.grpo_trainer"] if arguments.what == "trainers" else []
    multiprocessing.set_forkserver_preload(
        ["offload.integrations.transformers", "transformers.models.llama.modeling_llama", *preloaded]
    )
    if arguments.what == "losses":
        cases = {
            each.__name__: functools.partial(in_new_process, measure_loss, setup, each) for each in LOSSES
        }
    else:
        names = arguments.only or TRAINERS
        cases = {name: functools.partial(in_new_process, measure_trainer, setup, name) for name in names}

    results = {name: (run(True), run(False)) for name, run in cases.items()}
    say(
        f"{setup.tokens:,} tokens, {setup.vocabulary:,} words, hidden size {WIDTH}, on {describe_device(CPU)}"
    )
    table, failures = [], []
    for name, (ours, theirs) in results.items():
        ratio = ours.growth / theirs.growth
        table.append([name, f"{theirs.growth / 2**20:.0f}", f"{ours.growth / 2**20:.0f}", f"{ratio:.2f}"])
        over_plain = ours.growth / results.get("cross_entropy", (ours,))[0].growth
        table[-1].append(ours.advice or f"{over_plain:.2f}")
        if not math.isclose(ours.loss, theirs.loss, rel_tol=1e-3, abs_tol=1e-5):
            failures.append(f"{name} has the loss {ours.loss} with tiles, and {theirs.loss} without")
        if over_plain > TARGETS.get(name, math.inf) or ratio > TARGETS_OVER_CHECKPOINTING.get(name, math.inf):
            failures.append(f"{name} misses its target")
    last = "Over cross_entropy" if arguments.what == "losses" else "Our peak, and the advice"
    print_table(["", "Checkpointing MiB", "Tiles MiB", "Ratio", last], table)
    for failure in failures:
        say(failure)
    return bool(failures)


if __name__ == "__main__":
    run_script(main)
