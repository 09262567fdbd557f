"""Every Python example in the docs runs as it is printed, apart from the directory, and does what it says."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import offload
from offload.autograd.hooks import Hooks
from offload.stats import Reason
from offload.tiling.graphs import TileGraphs
from tests.integrations.conftest import contained  # noqa: F401
from tests.integrations.extras import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


# An example that only sets something up is found by this text, and continued with a step that uses it.
CONTINUATIONS = {
    'offload.to_ssd(["': """
with offload.to_ssd(["/mnt/nvme0", "/mnt/nvme1"]):
    model(tokens, labels=tokens).loss.backward()
""",
    "class OffloadSFTTrainer": """
from datasets import Dataset

config = OffloadSFTConfig(offload_dir="/mnt/nvme", max_steps=1, use_cpu=True, bf16=False, save_strategy="no")
rows = Dataset.from_list(dataset)
OffloadSFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train()
""",
    "from lightning": """
import torch
from lightning.pytorch import LightningModule

class Module(LightningModule):
    def training_step(self, batch):
        return model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(model.parameters())

trainer.fit_loop.max_epochs = 1
module = Module()
module.model = model
trainer.fit(module, torch.utils.data.DataLoader(tokens, batch_size=len(tokens)))
""",
}

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Effects(NamedTuple):
    """What an example was seen to do."""

    bytes_read: int
    bytes_within_keep: int
    recomputed: bool
    tiled: bool
    weight_bytes_read: int


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    require("transformers", "trl", "lightning")
    import transformers

    from tests.integrations import language_model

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

    counters, tiles, attention_in_backward = set(), [], []
    initialize = Hooks.__init__

    def initialize_and_track(hooks, *arguments):
        initialize(hooks, *arguments)
        counters.add(hooks.counters)

    # The planner's simulations have counters too, but no hooks.
    monkeypatch.setattr(Hooks, "__init__", initialize_and_track)
    layer = model.model.layers[0]
    build = TileGraphs.build

    def build_and_track(graphs, *arguments):
        graph = build(graphs, *arguments)
        # A probe's samples are built in forward only. A hook inside the MLP would keep it from being tiled.
        if in_backward() or graph.output.dim() == 0:
            tiles.append(graph.output.shape)
        return graph

    monkeypatch.setattr(TileGraphs, "build", build_and_track)
    layer.self_attn.register_forward_pre_hook(lambda *_: attention_in_backward.append(in_backward()))

    def run(code):
        code += "".join(more for text, more in CONTINUATIONS.items() if text in code)
        variables = {"__name__": __name__, "offload": offload, "model": model, "args": args}
        variables |= {"tokens": tokens, "dataset": dataset, "tokenizer": language_model.tokenizer()}
        if "/mnt/llama" in code:
            require("peft")
            model.save_pretrained(tmp_path / "llama")
        exec(code.replace("/mnt/", f"{tmp_path}/"), variables)
        if "backward()" in code:
            assert [each for each in variables["model"].parameters() if each.requires_grad][-1].grad.any()
        return Effects(
            bytes_read=sum(each.bytes_read for each in counters),
            bytes_within_keep=sum(each.bytes_kept[Reason.KEEP] for each in counters),
            recomputed=any(attention_in_backward),
            tiled=len(tiles) > 1,
            weight_bytes_read=sum(each.weight_bytes_read for each in counters),
        )

    return run


def in_backward():
    return torch._C._current_graph_task_id() != -1


def assert_does_what_it_says(code, effects):
    if "keep=" in code:  # The whole step fits in any `keep` that the docs would show.
        assert effects.bytes_within_keep > 0 == effects.bytes_read, "offloading did nothing"
    else:
        assert effects.bytes_read > 0, "offloading did nothing"
    assert effects.recomputed or "recompute=" not in code
    assert effects.tiled or not re.search("tile=|tiled_loss", code)
    assert effects.weight_bytes_read or "stream_weights=" not in code


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example(code, run_example):
    assert_does_what_it_says(code, run_example(code))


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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
