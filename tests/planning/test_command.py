"""`offload plan`, offline."""

import json
import sys

import pytest
import torch

from offload.cli import main
from offload.config import Config
from offload.offloader import to_ssd
from offload.planning.gpus import GPUS, MATH_EFFICIENCY
from offload.planning.live import LiveStep
from offload.planning.projection import Job, trace_model
from offload.planning.trace import Pack

transformers = pytest.importorskip("transformers")

GIB = 1 << 30
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}


@pytest.fixture
def folder(tmp_path):
    transformers.LlamaConfig(**SMALL).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def command(model, *flags):
    return [
        "plan",
        "--model",
        str(model),
        "--seq",
        "4k",
        "--gpu",
        "h100",
        "--drive-speed",
        "3GB/s",
        *map(str, flags),
    ]


@pytest.fixture
def planned(capsys):
    def run(model, *flags):
        assert main(command(model, "--json", *flags)) == 0
        return json.loads(capsys.readouterr().out)

    return run


def traced(config, seq, **options):
    return trace_model(Job(name="model", config=config, seq=seq, batch=1, gpu=GPUS["h100"], **options))[0]


def saved_bytes(trace):
    storages = {event.storage for event in trace.forward if isinstance(event, Pack)} - {None}
    return sum(trace.sizes[storage] for storage in storages)


def test_llama_8b_at_128k_tokens(planned):
    document = planned(
        "llama-8b", "--seq", "128k", "--lora", 16, "--ram", 0, "--memory", "64GiB", "--tbw", 1200
    )
    rows = document["estimates"]
    assert document["schema"] == 1
    assert list(rows) == ["plain", "checkpoint", "offload", "checkpoint+ram", "checkpoint+offload"]
    assert [row["short_of"] for row in rows.values()] == ["memory", "memory", None, "ram", None]
    assert document["recommendation"]["name"] == "checkpoint+offload"

    # A layer's input is 1 GiB. Of the 32, the last stays, and so do those that `keep` has room for.
    best = rows["checkpoint+offload"]
    assert best["bytes_written"] + best["keep_bytes"] == pytest.approx(32 * GIB, abs=GIB)
    assert best["peak_bytes"] <= document["memory_bytes"]

    # Frozen weights take two products instead of three. Causal attention takes half of 2 + 5.
    tokens, weights = 131072, 7.5e9
    flops = 2 * 2 * weights * tokens + 7 * 32 * 4096 * tokens**2
    assert rows["plain"]["step_seconds"] == pytest.approx(flops / (989e12 * MATH_EFFICIENCY), rel=0.15)


def test_fake_tensors_save_what_real_ones_do(tmp_path):
    fake = traced(transformers.LlamaConfig(**SMALL), 1024, full_logits=True)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**SMALL), dtype=torch.bfloat16
    )
    tokens = torch.zeros(1, 1024, dtype=torch.int64)
    step = LiveStep(
        lambda: model(tokens, labels=tokens, use_cache=False).loss, to_ssd(tmp_path), Config.min_bytes
    )
    real = step.trace()
    assert saved_bytes(fake) == saved_bytes(real)
    assert fake.trained_bytes == real.trained_bytes == 2 * model.num_parameters()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_no_tensor_grows_with_the_square_of_the_sequence(kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL, max_position_embeddings=65536)
    assert max(traced(config, 65536).sizes) < 65536**2 / 16


def test_a_sliding_window_saves_time():
    windows = [transformers.MistralConfig(**SMALL, sliding_window=window) for window in (None, 1024)]
    full, windowed = (traced(config, 131072).seconds for config in windows)
    assert windowed < full / 2


def test_lora_needs_no_gradients_or_state_for_frozen_weights():
    lora = traced(transformers.LlamaConfig(**SMALL), 64, lora_rank=8)
    widths = 2 * (256 + 256) + 2 * (256 + 128) + 3 * (256 + 512)
    assert lora.trained_bytes == 2 * 8 * widths * SMALL["num_hidden_layers"]


def test_more_drives_are_faster_and_last_longer(planned, folder):
    one, four = (planned(folder, "--drives", n, "--tbw", 600)["estimates"]["offload"] for n in (1, 4))
    assert four["step_seconds"] < one["step_seconds"]
    assert one["drive_life_days"] == pytest.approx(600 / one["terabytes_per_day"])
    assert four["drive_life_days"] == pytest.approx(4 * 600 / four["terabytes_per_day"])


def test_text_and_plot(folder, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(command(folder, "--plot", tmp_path / "plan.png")) == 0
    text = capsys.readouterr().out
    assert text.startswith("Estimates for")
    assert "A projection" in text
    assert "Don't use the disk: the step fits as it is" in text
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "h1000"], "unknown GPU 'h1000'. Did you mean h100?"),
        (["--model", "/no/such/model"], "unknown model '/no/such/model'"),
        (["--model", "/"], "no config.json"),
        (["--dir", "/a", "--dir", "/b", "--drives", 3], "contradicts"),
        (["--plot", "plan.txt"], "--plot"),
    ],
)
def test_bad_input(flags, message, folder, capsys):
    assert main(command(folder, *flags)) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [["--seq", 0], ["--drive-speed", 3000], ["--ram", 64], ["--tbw", "nan"], ["--drives", 10**9]]
)
def test_bad_numbers(flags, folder, capsys):
    with pytest.raises(SystemExit):
        main(command(folder, *flags))
    assert f"{flags[0]}: '{flags[1]}'" in capsys.readouterr().err


def test_a_model_of_another_kind(tmp_path, capsys):
    transformers.T5Config().save_pretrained(tmp_path)
    assert main(command(tmp_path)) == 1
    assert "not a causal language model" in capsys.readouterr().err


def test_without_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(command("llama-8b")) == 1
    assert "offload[transformers]" in capsys.readouterr().err


def test_a_config_with_a_byte_order_mark(planned, folder):
    clean = planned(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert planned(folder)["estimates"]["plain"] == clean["estimates"]["plain"]
