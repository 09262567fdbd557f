"""The docs' Python and YAML run as printed, apart from the directory, and do what they say."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import offload
from offload.autograd.hooks import Hooks
from offload.recompute.call import RecomputedCall
from offload.stats import Reason
from offload.tiling.graphs import TileGraphs
from tests.docs.pages import ROOT, blocks, fences_of
from tests.harness.extras import require


def needs_gpu(code):
    return "host=" in code


def is_recipe(code):
    """The quickstart's whole programs load a model of their own, and save its adapters."""
    return "from_pretrained(name" in code


EXAMPLES = blocks("python", where=lambda code: not needs_gpu(code) and not is_recipe(code))
RECIPES = [
    pytest.param(*each.values, id=each.id, marks=[pytest.mark.slow] if "diffusers" in each.values[0] else [])
    for each in blocks("python", where=is_recipe)
]

# The tests can't pin as much RAM as the docs show, or train their models. Each pattern has a smaller value.
LENGTH, CLIP = r"(?m)^length = \d+", r"(?m)^frames, height, width = .*"
SMALLER = {
    r'host="\d+GiB"': 'host="4MiB"',
    r'(?m)^name = ".*"': 'name = "/mnt/pretrained"',
    LENGTH: "length = 128",
    CLIP: "frames, height, width = 2, 16, 16",
}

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
    "offload_auto": """
from transformers import HfArgumentParser

from offload.integrations.transformers import OffloadTrainer, OffloadTrainingArguments

with open("run.yaml", "w") as file:
    file.write(text + "max_steps: 1\\nuse_cpu: true\\nsave_strategy: 'no'")
(args,) = HfArgumentParser(OffloadTrainingArguments).parse_yaml_file("run.yaml")
OffloadTrainer(model=model, args=args, train_dataset=dataset).train()
""",
    "trainer": """
from examples.lightning_cli import Autoencoder, LightningCLI

with open("run.yaml", "w") as file:
    file.write(text)
flags = ["--trainer.max_steps=1", "--trainer.accelerator=cpu", "--model.depth=4"]
LightningCLI(Autoencoder, args=["fit", "--config=run.yaml", *flags])
""",
    "plugins": """
import pkgutil, yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer

settings = yaml.safe_load(text)
(plugin,) = [pkgutil.resolve_name(name)() for name in settings.pop("plugins")]
pkgutil.resolve_name(plugin.get_input_args()).model_validate(settings, extra="forbid")
plugin.pre_model_load(settings)
model = AutoModelForCausalLM.from_pretrained("/mnt/pretrained")
plugin.post_model_build(settings, model)
trainer = Trainer(model=get_peft_model(model, LoraConfig()), args=args, train_dataset=dataset)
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

    counters, tiles, second_runs = set(), [], []
    initialize, run_again = Hooks.__init__, RecomputedCall._run_again

    def initialize_and_track(hooks, *arguments):
        initialize(hooks, *arguments)
        counters.add(hooks.counters)

    # The planner's simulations have counters too, but no hooks.
    monkeypatch.setattr(Hooks, "__init__", initialize_and_track)
    compute = TileGraphs.compute

    def compute_and_track(graphs, *arguments):
        output = compute(graphs, *arguments)
        # A probe's samples run in forward only. A hook inside the MLP would keep it from being tiled.
        if in_backward() or output.dim() == 0:
            tiles.append(output.shape)
        return output

    monkeypatch.setattr(TileGraphs, "compute", compute_and_track)

    def run_again_and_track(call, *arguments):
        second_runs.append(in_backward())  # A rehearsal runs in forward.
        return run_again(call, *arguments)

    monkeypatch.setattr(RecomputedCall, "_run_again", run_again_and_track)

    def run(code, device="cpu"):
        code += "".join(more for text, more in CONTINUATIONS.items() if text in code)
        variables = {"__name__": __name__, "offload": offload, "model": model.to(device), "args": args}
        variables |= {"tokens": tokens.to(device), "dataset": dataset}
        variables["tokenizer"] = language_model.tokenizer()
        for pattern, smaller in SMALLER.items():
            code = re.sub(pattern, smaller, code)
        if "/mnt/pretrained" in code:
            require("peft")
            save = save_video_model if "diffusers" in code else model.save_pretrained
            save(tmp_path / "pretrained")
        exec(code.replace("/mnt/", f"{tmp_path}/"), variables)
        if "backward()" in code and not is_recipe(code):
            assert [each for each in variables["model"].parameters() if each.requires_grad][-1].grad.any()
        return Effects(
            bytes_read=sum(each.bytes_read for each in counters),
            bytes_within_keep=sum(each.bytes_kept[Reason.KEEP] for each in counters),
            bytes_within_host=sum(each.bytes_kept[Reason.HOST] for each in counters),
            recomputed=any(second_runs),
            tiled=len(tiles) > 1,
            weight_bytes_read=sum(each.weight_bytes_read for each in counters),
        )

    return run


def save_video_model(folder):
    require("diffusers")
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 64, "text_dim": 16}
    WanTransformer3DModel(num_layers=2, **sizes).save_pretrained(folder / "transformer")


def in_backward():
    return torch._C._current_graph_task_id() != -1


def assert_does_what_it_says(code, effects):
    if "keep=" in code:  # The whole step fits in any `keep` that the docs would show.
        assert effects.bytes_within_keep > 0 == effects.bytes_read, "offloading did nothing"
    elif "host=" in code:
        assert effects.bytes_within_host > 0 == effects.bytes_read, "offloading did nothing"
    else:
        assert effects.bytes_read > 0, "offloading did nothing"
    assert effects.recomputed or not re.search("recompute[=:]|auto(=True|: true)", code)
    assert effects.tiled or not re.search("tile(_layers)?=|tiled_loss", code)
    assert effects.weight_bytes_read or not re.search("stream_weights[=:]|load_to_ssd", code)


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example(code, run_example):
    assert_does_what_it_says(code, run_example(code))


def assert_saved_trained_adapters():
    from safetensors.torch import load_file

    (file,) = Path("adapters").glob("*.safetensors")
    zero_at_first = [tensor for name, tensor in load_file(file).items() if "lora_B" in name]
    assert zero_at_first
    assert all(tensor.any() for tensor in zero_at_first)


@pytest.mark.parametrize("code", RECIPES)
def test_a_recipe(code, run_example, capsys):
    assert_does_what_it_says(code, run_example(code))
    assert_saved_trained_adapters()
    assert Path("merged/model.safetensors").exists() == ("merge_and_unload" in code)
    printed = {line[:16] for line in capsys.readouterr().out.splitlines()}
    shown = dict(fences_of(ROOT / "docs/quickstart.md"))["text"]
    assert {line[:16] for line in shown.splitlines()} <= printed


@pytest.mark.slow
@pytest.mark.parametrize("code", RECIPES)
def test_a_recipe_gets_tiles_when_memory_is_short(code, run_example, monkeypatch):
    monkeypatch.setenv("OFFLOAD_MEMORY", "1MiB")
    monkeypatch.setitem(SMALLER, LENGTH, "length = 512")
    monkeypatch.setitem(SMALLER, CLIP, "frames, height, width = 2, 32, 32")
    with pytest.warns(offload.OffloadWarning) as warnings:
        effects = run_example(code)
    assert any("in tiles from now on" in str(each.message) for each in warnings)
    assert effects.tiled
    assert_saved_trained_adapters()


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
