"""A compiled Llama, in a plain loop, in Hugging Face's trainer and under `offload run`."""

import pytest
import torch

from tests.harness.extras import require

# ruff: noqa: E402
require("transformers", "accelerate", "peft", "trl")

import offload
from offload.integrations._any_script import ModelFinder
from offload.integrations.transformers import OffloadCallback
from offload.options import TileScope, Tiling
from tests.harness.language_model import llama
from tests.harness.tiling import assert_within_rounding
from tests.harness.training import train
from tests.integrations.test_transformers import FLAG, OFFLOAD, STOCK, make_trainer, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("contained")]

TOKENS = torch.randint(2, 100, (2, 96), generator=torch.Generator().manual_seed(0))


def loss_of(model, tokens=TOKENS):
    return model(tokens, labels=tokens, use_cache=False).loss


@pytest.mark.parametrize("options", [{"tile": 32}, {"tile": 32, "tile_layers": True}])
def test_training_and_evaluation_in_tiles(tmp_path, backend, options):
    model, twin = llama(), llama()
    handle = offload.attach(model, tmp_path, recompute="all_but_attention", **options)
    model = torch.compile(model, backend=backend)
    assert_within_rounding(train(model, loss_of, steps=3), train(twin, loss_of, steps=3))
    assert backend.graphs_with("silu") == 1
    assert {"Linear", "LlamaDecoderLayer" if len(options) > 1 else "LlamaMLP"} <= set(handle.report.tiled)
    backend.forget_runs()
    with torch.no_grad():
        torch.testing.assert_close(loss_of(model), loss_of(twin))
    assert backend.graphs_with("silu") == 2
    assert backend.runs >= 4 * 6  # Layers and tiles.


def test_generation_stays_one_graph(tmp_path, backend):
    model = llama(layers=2).eval()
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    expected = model.generate(TOKENS[:, :8], **settings)
    offload.attach(model, tmp_path, auto=True)
    model.compile(backend=backend, fullgraph=True)
    assert torch.equal(model.generate(TOKENS[:, :8], **settings), expected)
    assert len(backend.graphs) == backend.runs == 2


def test_auto_turns_tiles_on_in_layers_that_have_run_without(tmp_path, backend, monkeypatch):
    model, twin = llama(), llama()
    handle = offload.attach(model, tmp_path, auto=True)
    model = torch.compile(model, backend=backend)
    loss_of(model).backward()
    model.zero_grad()
    runs = backend.runs
    backend.forget_runs()
    monkeypatch.setattr(handle._patch.tiling_rule, "in_training", Tiling(TileScope.MODULES, 32))
    assert_within_rounding(train(model, loss_of, steps=1), train(twin, loss_of, steps=1))
    assert backend.runs >= runs + 4 * 6 * 2


@pytest.mark.parametrize("way", ["callback", "mixin"])
@pytest.mark.parametrize("options", [{"auto": True}, {"recompute": "all", "tile": 16}])
def test_the_trainers_flag(backend, way, options, monkeypatch):
    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "eager", backend)
    expected = make_trainer(STOCK, optim="sgd")
    expected.train()
    settings = {"optim": "sgd", "torch_compile": True, "torch_compile_backend": "eager"}
    if way == "mixin":
        flags = {f"offload_{name}": value for name, value in options.items()}
        trainer = make_trainer(OFFLOAD, **settings, **FLAG, **flags)
    else:
        trainer = make_trainer(STOCK, **settings)
        trainer.add_callback(OffloadCallback("scratch", min_bytes=0, **options))
    trainer.train()
    assert_within_rounding(weights(trainer), weights(expected))
    assert backend.graphs_with("silu") == 1
    (callback,) = (each for each in trainer.callback_handler.callbacks if isinstance(each, OffloadCallback))
    assert "auto" in options or (callback.report.recomputed and "LlamaMLP" in callback.report.tiled)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.evaluate()["eval_loss"], rel=1e-5)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("in_place", [False, True])
def test_offload_run(tmp_path, backend, in_place):
    expected, model = train(llama(), loss_of, steps=6), llama()
    finder = ModelFinder(tmp_path, {"recompute": "all", "min_bytes": 0}, report=False)
    try:
        if in_place:
            model.compile(backend=backend)
        results = train(model if in_place else torch.compile(model, backend=backend), loss_of, steps=6)
    finally:
        assert not finder.finish()
    assert_within_rounding(results, expected)
    # Each graph is a whole layer. It is compiled again when the finder's hooks have gone.
    assert 1 <= backend.graphs_with("silu") <= 2
    assert all("scaled_dot_product" in each.code for each in backend.graphs if "silu" in each.code)
    assert finder._session.offloader.report.recomputed
