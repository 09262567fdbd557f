"""The examples, at small sizes."""

import re
import runpy
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import offload
from offload.sizes import parse_size
from tests.harness.backend_tools import require

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    # The examples set these for their whole process.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
    # Tensors this small could be wanted back before they reach the disk, so wait for each forward's writes.
    monkeypatch.setattr("offload.engine.devices.Device.window", 1)
    monkeypatch.setattr("offload.engine.devices.CudaDevice.window", 1)

    def run(name, *arguments, on_cuda=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: on_cuda)
        monkeypatch.setattr(sys, "argv", [name, "--dir", str(tmp_path), *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    yield run
    torch.use_deterministic_algorithms(False)


def assert_offloaded_with_identical_losses(output, steps):
    losses = re.findall(r"loss (\S+)", output)
    assert len(set(losses)) == steps
    assert losses[:steps] == losses[steps:]
    assert parse_size(re.search(r"written\s+(.*)", output)[1]) > 0


@pytest.mark.parametrize("backend", ["native", "dali"])
def test_cifar_cnn(run_example, backend):
    require(backend)
    output = run_example("cifar_cnn.py", "--batch", 64, "--steps", 2, "--backend", backend)
    assert_offloaded_with_identical_losses(output, steps=2)


@pytest.mark.parametrize("backend", ["native", "kvikio", "dali"])
def test_cifar_cnn_on_cuda(run_example, plain_cuda, backend):
    require(backend)
    output = run_example("cifar_cnn.py", "--batch", 64, "--steps", 2, "--backend", backend, on_cuda=True)
    assert_offloaded_with_identical_losses(output, steps=2)
    assert re.search(f"backend +{backend}", output)


@pytest.fixture
def model_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {word: index for index, word in enumerate(["?", "the", "a", "is", "of", "in", "to"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=64, intermediate_size=256, num_hidden_layers=3, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_finetuning_a_model_in_a_folder(run_example, model_folder):
    output = run_example("finetune_smollm2.py", "--model", model_folder, "--steps", 2)
    assert_offloaded_with_identical_losses(output, steps=2)


@pytest.mark.slow
def test_finetuning_with_every_option_on_cuda(run_example, model_folder, plain_cuda, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("OFFLOAD_MIN_BYTES", "0")
    # A process's first attention changes torch's priorities. This test must not depend on which test that is.
    torch.nn.functional.scaled_dot_product_attention(
        *torch.zeros(3, 1, 1, 8, 8, device=plain_cuda).bfloat16()
    )
    flags = "--dtype bfloat16 --default-kernels --lora 4 --recompute auto --tile 16 --stream-weights"
    sizes = "--length", 32, "--steps", 2
    output = run_example("finetune_smollm2.py", "--model", model_folder, *flags.split(), *sizes, on_cuda=True)
    assert re.search(r"The losses are (identical|equal up to rounding).* on cuda", output)
    assert re.search(r"weights +[1-9].* written, [1-9].* read", output)
    assert re.search(r"tiled +[1-9]", output)


def test_finetuning_fails_if_an_option_did_nothing(run_example, model_folder):
    with pytest.raises(SystemExit, match="Nothing was tiled"):
        run_example("finetune_smollm2.py", "--model", model_folder, "--steps", 1, "--tile", 4096)


def test_finetuning_to_a_memory_target(run_example, model_folder):
    with pytest.warns(offload.OffloadWarning, match="can't be reached"):
        output = run_example("memory_target.py", "--model", model_folder, "--memory", "8MiB", "--steps", 2)
    assert len(re.findall("^loss", output, re.MULTILINE)) == 2
    assert re.search(r"stored +\d.*\nrecomputed +\d", output)


def test_streaming_weights(model_folder, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("OFFLOAD_MIN_BYTES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    finetune = runpy.run_path(str(EXAMPLES / "stream_weights.py"))["finetune"]
    arguments = Namespace(model=model_folder, dir=tmp_path, length=16, steps=2)
    streamed, resident = finetune(arguments, True), finetune(arguments, False)
    assert streamed.partition("losses")[2] == resident.partition("losses")[2] != ""
    assert re.search(r"of which [1-9]", streamed)


def test_long_context(run_example, model_folder):
    tiled, untiled = run_example("long_context.py", "--model", model_folder).split("tile_layers=False")
    assert "2,048 tokens" in tiled
    assert "whole layer" in tiled
    assert re.search(r"stored +\d.*\n.*\ntiled +\d", tiled)
    assert re.search("tiled +nothing", untiled)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.slow
def test_finetuning_with_checkpointing_on_cuda(run_example, plain_cuda, monkeypatch):
    transformers = pytest.importorskip("transformers")
    configure = transformers.LlamaConfig
    # The stand-in would spend most of its time on the vocabulary.
    monkeypatch.setattr(transformers, "LlamaConfig", lambda **sizes: configure(**sizes | {"vocab_size": 256}))
    arguments = "--random-weights --checkpointing --layers 3 --length 128 --steps 2"
    output = run_example("finetune_smollm2.py", *arguments.split(), on_cuda=True)
    assert_offloaded_with_identical_losses(output, steps=2)
    assert "identical, on cuda" in output


@pytest.mark.slow
def test_video_lora(run_example):
    pytest.importorskip("diffusers")
    output = run_example("video_lora.py", "--frames", 2, "--steps", 2)
    assert len(re.findall("^step", output, re.MULTILINE)) == 2
    assert re.search(r"stored +\d", output)
    assert "recomputed 4 of 4 layers; attention stored in 4; tiled 4 whole layers" in output


@pytest.mark.slow
def test_both_libraries_that_offload_the_optimizer(run_example, model_folder, plain_cuda, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sizes = "--model", model_folder, "--length", 32, "--steps", 3
    outputs = [
        run_example("optimizer_offload.py", each, *sizes, on_cuda=True) for each in ("torchao", "fsdp2")
    ]
    torchao, fsdp2 = ([float(each) for each in re.findall(r"^loss (.*)", text, re.M)] for text in outputs)
    assert len(set(torchao)) == 3
    assert torchao == pytest.approx(fsdp2, abs=1e-3)
    assert all(re.search(r"on cuda.*\n.*optimizer state (0 B|\d\.\d KiB)", text) for text in outputs)
