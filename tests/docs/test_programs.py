"""The docs' Python and YAML run as printed, apart from the directory, and do what they say."""

import re
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import offload
from offload.autograd.hooks import Hooks
from offload.stats import Reason
from offload.tiling.graphs import TileGraphs
from tests.docs.pages import ROOT, blocks, fences_of
from tests.harness.extras import require
from tests.harness.training import Log


def needs_gpu(code):
    return "host=" in code


EXAMPLES = blocks("python", where=lambda code: not needs_gpu(code))


# An example that only sets something up is found by this text, and continued with a step that uses it.
CONTINUATIONS = {
    "class OffloadSFTTrainer": """
from datasets import Dataset

config = OffloadSFTConfig(offload_dir="/mnt/nvme", max_steps=1, use_cpu=True, bf16=False, save_strategy="no")
rows = Dataset.from_list(dataset)
OffloadSFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train()
""",
}

# What a trainer does with a block of YAML, by the block's first key.
PROGRAMS_FOR_YAML = {
    "trainer": """
from examples.lightning_cli import Autoencoder, LightningCLI

with open("run.yaml", "w") as file:
    file.write(text)
flags = ["--trainer.max_steps=1", "--trainer.accelerator=cpu", "--model.depth=4"]
LightningCLI(Autoencoder, args=["fit", "--config=run.yaml", *flags])
""",
    "plugins": """
import pkgutil, yaml
from transformers import Trainer

settings = yaml.safe_load(text)
(plugin,) = [pkgutil.resolve_name(name)() for name in settings.pop("plugins")]
pkgutil.resolve_name(plugin.get_input_args()).model_validate(settings, extra="forbid")
trainer = Trainer(model=model, args=args, train_dataset=dataset)
plugin.post_trainer_create(settings, trainer)
trainer.train()
""",
}

pytestmark = [
    pytest.mark.usefixtures("contained"),
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*LightningCLI"),
]


class Effects(NamedTuple):
    """What an example was seen to do."""

    bytes_read: int
    bytes_within_keep: int
    bytes_within_host: int
    recomputed: bool
    tiled: bool
    weight_bytes_read: int


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    require("transformers", "trl", "lightning")
    import transformers

    from tests.harness import language_model

    # The model is tiny. These make it offload as a large one does, however slow the drive is.
    monkeypatch.setenv("OFFLOAD_MIN_BYTES", "0")
    monkeypatch.setattr("offload.engine.devices.Device.window", 1)
    monkeypatch.setattr("offload.engine.devices.CudaDevice.window", 1)
    monkeypatch.setattr("offload.tiling.tiler.SMALLEST_TILE", language_model.LENGTH)
    monkeypatch.setattr("offload.tiling.tiler.tile_by_bytes", lambda *_: language_model.LENGTH)
    flags = ["--max_steps", "1", "--use_cpu", "--save_strategy", "no"]
    monkeypatch.setattr(sys, "argv", ["train.py", *flags, "--offload_dir", str(tmp_path)])
    (args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(flags)
    model, dataset = language_model.llama(layers=2), language_model.rows()
    tokens = torch.tensor([row["input_ids"] for row in dataset])

    counters, tiles, attention_in_backward = set(), [], Log()
    initialize = Hooks.__init__

    def initialize_and_track(hooks, *arguments):
        initialize(hooks, *arguments)
        counters.add(hooks.counters)

    # The planner's simulations have counters too, but no hooks.
    monkeypatch.setattr(Hooks, "__init__", initialize_and_track)
    layer = model.model.layers[0]
    compute = TileGraphs.compute

    def compute_and_track(graphs, *arguments):
        output = compute(graphs, *arguments)
        # A probe's samples run in forward only. A hook inside the MLP would keep it from being tiled.
        if in_backward() or output.dim() == 0:
            tiles.append(output.shape)
        return output

    monkeypatch.setattr(TileGraphs, "compute", compute_and_track)
    layer.self_attn.register_forward_pre_hook(lambda *_: attention_in_backward.append(in_backward()))

    def run(code, device="cpu"):
        code += "".join(more for text, more in CONTINUATIONS.items() if text in code)
        variables = {"__name__": __name__, "offload": offload, "model": model.to(device), "args": args}
        variables |= {"tokens": tokens.to(device), "dataset": dataset}
        variables["tokenizer"] = language_model.tokenizer()
        if "/mnt/llama" in code:
            require("peft")
            model.save_pretrained(tmp_path / "llama")
        # The tests can't pin as much RAM as the docs show.
        code = re.sub(r'host="\d+GiB"', 'host="4MiB"', code)
        exec(code.replace("/mnt/", f"{tmp_path}/"), variables)
        if "backward()" in code:
            assert [each for each in variables["model"].parameters() if each.requires_grad][-1].grad.any()
        return Effects(
            bytes_read=sum(each.bytes_read for each in counters),
            bytes_within_keep=sum(each.bytes_kept[Reason.KEEP] for each in counters),
            bytes_within_host=sum(each.bytes_kept[Reason.HOST] for each in counters),
            recomputed=any(attention_in_backward.items),
            tiled=len(tiles) > 1,
            weight_bytes_read=sum(each.weight_bytes_read for each in counters),
        )

    return run


def in_backward():
    return torch._C._current_graph_task_id() != -1


def assert_does_what_it_says(code, effects):
    if "keep=" in code:  # The whole step fits in any `keep` that the docs would show.
        assert effects.bytes_within_keep > 0 == effects.bytes_read, "offloading did nothing"
    elif "host=" in code:
        assert effects.bytes_within_host > 0 == effects.bytes_read, "offloading did nothing"
    else:
        assert effects.bytes_read > 0, "offloading did nothing"
    assert effects.recomputed or not re.search("recompute[=:]", code)
    assert effects.tiled or not re.search("tile=|tiled_loss", code)
    assert effects.weight_bytes_read or "stream_weights=" not in code


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example(code, run_example):
    assert_does_what_it_says(code, run_example(code))


@pytest.mark.parametrize("code", blocks("python", where=needs_gpu))
def test_an_example_for_a_gpu(code, run_example, plain_cuda, only_these_drives, monkeypatch):
    # Efficient attention saves two 8-byte seeds on the CPU, which `host` can't take.
    monkeypatch.setenv("OFFLOAD_MIN_BYTES", "16")
    assert_does_what_it_says(code, run_example(code, plain_cuda))


@pytest.fixture
def axolotl_double(monkeypatch):
    """Axolotl pins other libraries, so only scripts/check_axolotl.py has the real one."""
    require("pydantic")
    monkeypatch.setitem(sys.modules, "axolotl.integrations.base", SimpleNamespace(BasePlugin=object))
    yield
    sys.modules.pop("offload.integrations.axolotl", None)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_configuration(text, run_example, axolotl_double):
    require("jsonargparse")
    program = PROGRAMS_FOR_YAML[text.partition(":")[0]]
    assert_does_what_it_says(text, run_example(f"text = {text!r}{program}"))


def test_the_quickstart_shows_the_lines_of_a_report(run_example, capsys):
    fences = fences_of(ROOT / "docs/quickstart.md")
    run_example(next(code for language, code in fences if language == "python"))
    printed = {line[:16] for line in capsys.readouterr().out.splitlines()}
    assert {line[:16] for line in dict(fences)["text"].splitlines()} <= printed


@pytest.mark.parametrize("how", ["switched off", "pack keeps everything"])
def test_an_example_fails_without_offloading(run_example, monkeypatch, how):
    if how == "switched off":
        monkeypatch.setenv("OFFLOAD_ENABLED", "0")
    else:
        monkeypatch.setattr(Hooks, "pack", lambda hooks, tensor: hooks._keep(tensor, Reason.SMALL))
    (code,) = EXAMPLES[0].values
    effects = run_example(code)
    with pytest.raises(AssertionError, match="offloading did nothing"):
        assert_does_what_it_says(code, effects)
