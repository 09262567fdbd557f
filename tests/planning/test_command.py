"""`offload plan`, offline."""

import json
import re
import sys

import pytest
import torch

from offload.api.offloader import to_ssd
from offload.cli import main
from offload.options import Config, Level
from offload.planning.gpus import GPUS, choose_gpu, parse_teraflops
from offload.planning.job import Job
from offload.planning.live import LiveStep
from offload.planning.meta_tracer import MetaTracer
from offload.planning.replay import replay_plain
from offload.planning.trace import Pack
from offload.sizes import format_size

transformers = pytest.importorskip("transformers")
yaml = pytest.importorskip("yaml")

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
    job = Job(name="model", config=config, seq=seq, batch=1, gpu=GPUS["h100"], **options)
    return MetaTracer(job).trace("plain", 1, seq)


def saved_bytes(trace):
    storages = {event.storage for event in trace.forward if isinstance(event, Pack)} - {None}
    return sum(trace.sizes[storage] for storage in storages)


@pytest.mark.slow
def test_llama_8b_at_128k_tokens(planned):
    hardware = ["--ram", 0, "--memory", "64GiB", "--drive-speed", "6GB/s", "--tbw", 1200]
    document = planned("llama-8b", "--seq", "128k", "--lora", 16, *hardware)
    rows = document["estimates"]
    assert document["schema"] == 1
    assert list(rows)[:5] == ["plain", "checkpoint", "offload", "checkpoint+ram", "checkpoint+offload"]
    assert list(rows)[5:] == [f"recompute={level}" for level in (*Level, "auto")]
    assert [row["short_of"] for row in rows.values()] == ["memory", "memory", None, "ram", *[None] * 6]
    assert document["recommendation"]["name"] == "recompute=auto"
    assert rows["recompute=auto"]["slowdown"] < rows["checkpoint+offload"]["slowdown"] - 0.05
    assert sum(rows["recompute=auto"]["mix"].values()) == 32

    # A layer's input is 1 GiB. Of the 32, the last stays, and so do those that `keep` has room for.
    best = rows["checkpoint+offload"]
    assert best["bytes_written"] + best["keep_bytes"] == pytest.approx(32 * GIB, abs=GIB)
    assert best["peak_bytes"] <= document["memory_bytes"]

    # Frozen weights take two products instead of three. Causal attention takes half of 2 + 5.
    tokens, weights = 131072, 7.5e9
    seconds = GPUS["h100"].seconds_for(2 * 2 * weights * tokens, 7 * 32 * 4096 * tokens**2, 0)
    assert rows["plain"]["step_seconds"] == pytest.approx(seconds, rel=0.15)


@pytest.mark.slow
def test_llama_70b_fits_a_small_card_with_no_flags_for_how(capsys):
    assert main(command("llama-70b", "--lora", 16, "--seq", "32k", "--gpu", "rtx4090")) == 0
    answer = " ".join(capsys.readouterr().out.partition("All the ways")[0].split())
    assert "Yes, the step fits with auto=True" in answer
    assert "Exact settings aren't enough" in answer
    assert re.search(r'load_to_ssd\(("[^"]+")\).*attach\(model, \1, auto=True\)', answer)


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
    flags = ["--seq", "64k", "--tbw", 600]  # Long enough to save much more than the window.
    one, four = (planned(folder, "--drives", n, *flags)["estimates"]["offload"] for n in (1, 4))
    assert four["step_seconds"] < one["step_seconds"]
    assert one["drive_life_days"] == pytest.approx(600 / one["terabytes_per_day"])
    assert four["drive_life_days"] == pytest.approx(4 * 600 / four["terabytes_per_day"])


def test_any_card_by_its_memory_and_speed():
    def gpu(*flags):
        return choose_gpu(*(flags + (None,) * 4)[:4])

    slow, fast = (gpu(None, 16 * GIB, parse_teraflops(text)) for text in ("50", "100 TFLOPS"))
    assert slow.memory == 16 * GIB
    assert slow.seconds_for(1e12, 0, 0) == pytest.approx(2 * fast.seconds_for(1e12, 0, 0))
    assert gpu("GeForce RTX 4080").memory == pytest.approx(16 * GIB, rel=0.01)
    assert gpu("h100", None, None, 1e12) == GPUS["h100"]._replace(memory_gb_per_second=1000)


def test_text_and_plot(folder, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(command(folder, "--plot", tmp_path / "plan.png")) == 0
    text = capsys.readouterr().out
    assert text.startswith("Estimates for")
    assert "A projection" in text
    assert text.splitlines()[2].startswith("Yes, the step fits as it is")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "h1000"], "unknown GPU 'h1000'. Did you mean h100?"),
        (["--model", "/no/such/model"], "unknown model '/no/such/model'"),
        (["--model", "/"], "no config.json"),
        (["--dir", "/a", "--dir", "/b", "--drives", 3], "contradicts"),
        (["--seq", "65536k", "--tile", 2], "67,108,864 tokens make over 65,536 tiles"),
        (["--seq", "max", "--batch", 1 << 20, "--tile"], "tokens make over 65,536 tiles"),
        (["--seq", "65536k", "--batch", 1 << 20, "--lora", 1 << 16], "too many to trace"),
        (["--lora", 8, "--quantize", "int8", "--gpus", 2], "can't shard weights in int8"),
        (["--lora", 8, "--stream-weights", "--gpus", 2], "can't be used with --gpus"),
        (["--tile-layers", "--tile", "false"], "tile_layers needs tiles"),
        (["--tile-layers", "maybe"], "expected true or false"),
        (["--plot", "plan.txt"], "--plot"),
        (["--lora-targets", "q_proj"], "--lora-targets needs --lora RANK"),
        (["--lora", 8, "--lora-targets", ","], "expected names of modules"),
        (["--lora", 8, "--lora-targets", "q_proj", "vproj"], "no module named 'vproj'. Its linear layers"),
    ],
)
def test_bad_input(flags, message, folder, capsys):
    assert main(command(folder, *flags)) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--seq", 0],
        ["--drive-speed", 3000],
        ["--ram", 64],
        ["--tbw", "nan"],
        ["--tbw", "1e308"],
        ["--drives", 10**9],
    ],
)
def test_bad_numbers(flags, folder, capsys):
    with pytest.raises(SystemExit):
        main(command(folder, *flags))
    assert f"{flags[0]}: '{flags[1]}'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag", ["seq", "batch", "lora", "accumulate", "gpus", "memory", "ram", "drive-speed", "drives", "tbw"]
)
def test_a_number_of_thousands_of_digits(flag, folder, capsys):
    with pytest.raises(SystemExit):
        main(command(folder, f"--{flag}", "9" * 5000))
    assert re.search(
        rf"--{flag}: '[9.]{{,30}}': (the limit|the largest|expected the) .*$", capsys.readouterr().err
    )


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


def test_quantized_weights_are_smaller_and_read_from_the_configuration(planned, folder, capsys):
    linear_weights = SMALL["num_hidden_layers"] * (2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 512)
    config = transformers.LlamaConfig(**SMALL)
    whole, int8, nf4 = (
        traced(config, 64, lora_rank=8, quantize=how).weight_bytes for how in (None, "int8", "nf4")
    )
    scales = SMALL["num_hidden_layers"] * 4 * (3 * 256 + 2 * 128 + 2 * 512)  # A float for each output.
    assert whole - int8 == linear_weights - scales
    assert whole - nf4 == pytest.approx(1.48 * linear_weights, rel=0.01)

    by_flag = planned(folder, "--lora", 8, "--quantize", "nf4")["estimates"]["plain"]
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config.save_pretrained(folder)
    assert planned(folder, "--lora", 8)["estimates"]["plain"] == by_flag
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained(folder)
    assert main(command(folder, "--lora", 8)) == 1
    assert "quantized with gptq" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "bytes_per_weight"),
    [
        ({}, 4),
        ({"optimizer": "adamw-8bit"}, 2),
        ({"optimizer": "sgd"}, 0),
        ({"master_weights": True}, 12),
        ({"lora_rank": 8, "float32_adapters": True}, 8),
    ],
)
def test_optimizer_state(options, bytes_per_weight):
    trace = traced(transformers.LlamaConfig(**SMALL), 64, **options)
    weights = trace.trained_bytes // (4 if options.get("float32_adapters") else 2)
    assert trace.optimizer_bytes == bytes_per_weight * weights


@pytest.mark.parametrize("names", [["q_proj", "v_proj"], ["q_proj,v_proj"], ['["q_proj", "v_proj"]']])
def test_adapters_for_some_modules(planned, folder, names):
    plan = planned(folder, "--lora", 8, "--lora-targets", *names)
    assert 'target_modules=["q_proj", "v_proj"]' in plan["recommendation"]["code"]
    nbytes = SMALL["num_hidden_layers"] * 8 * ((256 + 256) + (256 + 128)) * 2
    assert any(f"gradients ({format_size(nbytes)}," in sentence for sentence in plan["assumptions"])


def test_float32_adapters_save_more_and_accumulation_keeps_gradients():
    config = transformers.LlamaConfig(**SMALL)
    narrow, wide = (traced(config, 4096, lora_rank=8, float32_adapters=choice) for choice in (False, True))
    assert saved_bytes(wide) > 1.3 * saved_bytes(narrow)
    once, often = (traced(config, 4096, accumulate=steps) for steps in (1, 4))
    assert replay_plain(often).peak_bytes >= replay_plain(once).peak_bytes + 0.9 * once.trained_bytes


def test_ranks_shard_the_weights_and_share_the_drive(planned, tmp_path):
    transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 12}).save_pretrained(tmp_path)
    one, eight = (planned(tmp_path, "--seq", 512, "--gpus", count, "--ram", 0) for count in (1, 8))
    assert eight["estimates"]["checkpoint"]["peak_bytes"] < 0.6 * one["estimates"]["checkpoint"]["peak_bytes"]
    assert eight["estimates"]["offload"]["step_seconds"] >= one["estimates"]["offload"]["step_seconds"]
    assert any("Communication" in sentence for sentence in eight["assumptions"])


@pytest.mark.parametrize(("what", "more"), [("seq", ["--tile", "--lora", 8]), ("batch", [])])
@pytest.mark.slow
def test_the_largest_that_fits(planned, folder, what, more):
    flags = ["--memory", "1GiB", "--ram", 0, *more]
    document = planned(folder, f"--{what}", "max", *flags)
    rows = document["estimates"]
    assert document[what] == rows[document["recommendation"]["name"]][what]
    largest = rows["checkpoint"][what]
    assert rows["plain"][what] < largest <= document[what]
    for size, fits in ((largest, True), (int(1.05 * largest) + 1, False)):
        assert planned(folder, f"--{what}", size, *flags)["estimates"]["checkpoint"]["fits"] is fits


@pytest.mark.filterwarnings(
    "ignore:.*deprecated", "ignore:memory=.* can't be reached", "ignore:The step wouldn't fit"
)
@pytest.mark.parametrize(
    "flags",
    [
        ["--memory", "1GiB"],
        ["--memory", "14MiB", "--master-weights", "--accumulate", 2, "--lora", 4, "--auto", "false"],
        ["--memory", "10MiB", "--lora", 4, "--tile", 64, "--full-logits", "--optimizer", "sgd"],
    ],
    ids=["plain", "checkpoint", "tiles"],
)
@pytest.mark.slow
def test_the_printed_code_runs(planned, tmp_path, flags, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder, drive = tmp_path / 'a "model"', tmp_path / "it's a \\drive"
    sizes = SMALL | {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.save_pretrained(folder)
    advice = planned(folder, "--seq", 2048, "--ram", 0, "--dir", drive, *flags)["recommendation"]

    variables = {}
    exec(advice["code"], variables)
    assert variables["loss"].isfinite()
    before = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    trained = [
        (name, weight) for name, weight in variables["model"].named_parameters() if weight.requires_grad
    ]
    assert any(
        weight.any() if "lora_B" in name else name in before and not torch.equal(weight, before[name])
        for name, weight in trained
    )
    assert drive.exists() == ("offload_dir" in yaml.safe_load(advice["yaml"])) == ("--tile" in flags)
