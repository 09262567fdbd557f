"""Merging and saving take a few weights of memory, give it back, and write the plain model's files."""

import copy
import errno

import pytest
import torch
import torch.distributed.checkpoint as dcp

import offload
from offload.weights.evicted import is_evicted
from tests.harness.checkpoints import language_loss, language_model, load, with_lora
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import (
    bytes_in_memory,
    frozen_bytes,
    frozen_tower,
    layer_bytes,
    stream,
    watching_weights,
)
from tests.harness.training import loss_on, train

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*safetensors*")}


@pytest.mark.parametrize(("kind", "shard"), [("llama", "40KB"), ("mixtral", "100KB"), ("mixtral", "1GB")])
def test_merging_and_save_pretrained(tmp_path, kind, shard):
    language_model(kind, tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    model, twin = load(tmp_path / "model", tmp_path), load(tmp_path / "model")
    with watching_weights() as seen:
        for each, name in ((model, "streamed"), (twin, "plain")):
            with_lora(each).merge_and_unload().save_pretrained(tmp_path / name, max_shard_size=shard)
    assert files_in(tmp_path / "streamed") == files_in(tmp_path / "plain") != files_in(tmp_path / "model")
    assert seen.now() <= layer_bytes(twin) / 6
    assert 0 < seen.peak <= 2 * layer_bytes(twin) / 6


@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit")
def test_merging_into_4_bit_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    language_model(hidden_size=64).save_pretrained(tmp_path / "model")
    settings = {
        "device_map": "cpu",
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True),
    }
    for drive, name in ((None, "plain"), (tmp_path, "streamed")):
        model = with_lora(load(tmp_path / "model", drive, **settings))
        with watching_weights() as seen:
            model.merge_and_unload().save_pretrained(tmp_path / name)
    assert files_in(tmp_path / "streamed") == files_in(tmp_path / "plain")
    assert seen.written > 5 * 2 * 64 * 64 // 2  # The new weights of all layers but the last.


def with_torch_save(model, folder):
    torch.save(model.state_dict(), folder / "model.pt")
    return lambda: torch.load(folder / "model.pt")


def with_save_model(model, folder):
    safetensors.save_model(model, folder / "model.safetensors")
    return lambda: safetensors.load_file(folder / "model.safetensors")


def with_accelerate(model, folder):
    accelerate = pytest.importorskip("accelerate")
    accelerate.utils.save(model.state_dict(), folder / "model.safetensors", safe_serialization=True)
    return lambda: safetensors.load_file(folder / "model.safetensors")


def with_distributed_checkpoint(model, folder, save=dcp.save):
    save(model.state_dict(), checkpoint_id=folder / "checkpoint")
    state = {name: torch.zeros(each.shape) for name, each in model.state_dict().items()}
    return lambda: dcp.load(state, checkpoint_id=folder / "checkpoint") or state


SAVERS = [with_torch_save, with_save_model, with_accelerate, with_distributed_checkpoint]


def assert_has_weights_of(state, twin):
    assert state.keys() == twin.state_dict().keys()
    assert_same_bits([state[name].cpu() for name in twin.state_dict()], list(twin.state_dict().values()))


@pytest.mark.parametrize("save", SAVERS)
def test_other_savers(tmp_path, save):
    model = frozen_tower()
    twin, handle = copy.deepcopy(model), stream(model, tmp_path)
    with watching_weights() as seen:
        read_back = save(model, tmp_path)
    assert 0 < seen.peak <= frozen_bytes(model) / 6
    assert handle.stats.weight_bytes_read == frozen_bytes(model)
    assert_has_weights_of(read_back(), twin)


@pytest.mark.parametrize("save", SAVERS)
def test_from_a_gpu(tmp_path, plain_cuda, save):
    model, twin = frozen_tower().to(plain_cuda), frozen_tower()
    stream(model, tmp_path)
    with watching_weights() as seen:
        read_back = save(model, tmp_path)
    assert seen.now() <= frozen_bytes(model) / 3
    assert_has_weights_of(read_back(), twin)


@pytest.mark.parametrize("edit", [with_torch_save, lambda model, _: model.double()])
def test_the_layers_that_were_read_ahead_make_room(tmp_path, edit):
    model = frozen_tower()
    handle = stream(model, tmp_path)
    train(model, loss_on(2, 16, 32), steps=1)
    assert bytes_in_memory(handle) == frozen_bytes(model) / 2
    edit(model, tmp_path)
    assert bytes_in_memory(handle) <= frozen_bytes(model) / 6


def test_async_save(tmp_path):
    model = frozen_tower()
    twin, handle = copy.deepcopy(model), stream(model, tmp_path)
    read_back = with_distributed_checkpoint(
        model, tmp_path, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()
    )
    assert_has_weights_of(read_back(), twin)
    assert handle.stats.weight_bytes_read > 0


def test_a_copy_that_takes_a_weight_for_a_wrapper_has_its_values(tmp_path):
    """`async_save` copies like this since torch 2.16."""
    model = frozen_tower()
    twin, handle = copy.deepcopy(model), stream(model, tmp_path)
    copies = {name: each.new_empty(each.size()) for name, each in model.state_dict().items()}
    streamed = [name for name, each in model.state_dict().items() if is_evicted(each)]
    assert_same_bits([copies[name] for name in streamed], [twin.state_dict()[name] for name in streamed])
    assert handle.stats.weight_bytes_read > 0


def test_a_failed_save_leaves_the_earlier_file(tmp_path, faults):
    (tmp_path / "drive").mkdir()
    model, drive = frozen_tower(), faults.watch(tmp_path / "drive")
    stream(model, tmp_path / "drive")
    read_back = with_save_model(model, tmp_path)
    drive.reads.fail(errno.EIO, after=5)
    with pytest.raises(offload.OffloadError, match="Can't read"):
        with_save_model(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["drive", "model.safetensors"]
    assert_has_weights_of(read_back(), frozen_tower())


def test_a_state_dict_holds_no_weight_that_bitsandbytes_has_repacked(tmp_path):
    """On some CPUs it repacks each weight and its scales for evaluation, and back again for a state_dict."""
    if not pytest.importorskip("bitsandbytes.functional").has_avx512bf16():
        pytest.skip("bitsandbytes repacks only on a CPU with AVX-512 for bfloat16")
    language_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "model")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model, twin = (
        load(tmp_path / "model", drive, device_map="cpu", quantization_config=nf4)
        for drive in (tmp_path, None)
    )
    pool = offload.attach(model, tmp_path, min_bytes=0)._patch.streamer.pool
    weight_count = len(pool.weights)
    with torch.no_grad():
        assert torch.equal(language_loss(model), language_loss(twin))
    assert all(is_evicted(layer.mlp.up_proj.weight.quant_state.absmax) for layer in model.model.layers)

    state, expected = model.state_dict(), twin.state_dict()
    streamed = [name for name in state if name.endswith(("proj.weight", "absmax"))]
    assert [name for name in streamed if not is_evicted(state[name])] == []
    assert_same_bits([state[name].clone() for name in streamed], [expected[name] for name in streamed])
    assert len(pool.weights) == weight_count
