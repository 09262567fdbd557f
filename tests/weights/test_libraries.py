"""Real architectures, with PEFT, device maps and quantized weights."""

import copy
import hashlib

import pytest
import torch

import offload
from offload.weights.evicted import is_evicted
from tests.harness.checkpoints import TOKENS, language_loss, language_model, on_disk, with_lora
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import assert_streams_alike, bytes_in_memory, evicted_count, frozen_tower, stream
from tests.harness.training import loss_on, train

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.mark.parametrize(
    ("kind", "options", "lora"),
    [
        ("llama", {"recompute": "all", "tile": 8}, {}),
        ("llama", {}, {"use_dora": True}),
        ("lfm2", {"recompute": "all_but_attention"}, {}),
        ("mixtral", {}, {}),
        ("mixtral", {"recompute": "all"}, {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_language_models_with_lora(tmp_path, kind, options, lora):
    assert_streams_alike(with_lora(language_model(kind), **lora), language_loss, tmp_path, **options)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_diffusion_transformer(tmp_path, fp8):
    diffusers = pytest.importorskip("diffusers")

    def build():
        torch.manual_seed(0)
        model = diffusers.FluxTransformer2DModel(1, 4, None, 3, 3, 16, 2, 8, 8, False, (4, 4, 8)).bfloat16()
        if fp8:
            model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
        model = with_lora(model, ["to_q", "to_v"])
        for weight in model.parameters():
            weight.data = weight.data.float() if weight.requires_grad else weight.data
        return model

    image, text = torch.randn(1, 6, 4).bfloat16(), torch.randn(1, 3, 8).bfloat16()

    def loss_of(model):
        output = model(image, text, text[:, 0], torch.ones(1), torch.zeros(6, 3), torch.zeros(3, 3))
        return output.sample.float().square().mean()

    assert_streams_alike(build(), loss_of, tmp_path, build(), recompute="all")


def digest_of(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in folder.iterdir()}


@pytest.fixture
def load(tmp_path):
    """Saves a mixture of experts, and returns a function that loads it."""
    language_model("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path / "checkpoint")
    before = digest_of(tmp_path / "checkpoint")
    yield lambda device_map=None: transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "checkpoint", device_map=device_map, offload_folder=tmp_path / "offloaded"
    )
    assert digest_of(tmp_path / "checkpoint") == before


@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_it_takes_over_a_device_map(tmp_path, load, rest):
    model = load(on_disk(rest))
    model.model.layers[0].input_layernorm.requires_grad_(False)  # Some models come with a few frozen.
    handle = stream(model, tmp_path, recompute="all")
    assert bytes_in_memory(handle) == 0
    assert all(map(is_evicted, model.model.layers.parameters()))
    assert not any(hasattr(module, "_hf_hook") for module in model.modules())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(train(with_lora(model), language_loss), train(with_lora(load()), language_loss))
    assert handle.stats.weight_bytes_read > handle.stats.weight_bytes_written > 0


def test_weights_keep_the_alignment_of_a_plain_load(tmp_path, load):
    """A product with one row, as for an expert that gets one token, rounds differently by address."""
    model = load(on_disk("cpu"))
    handle = stream(model, tmp_path)
    expected = [weight.data_ptr() % 64 for weight in load().parameters()]
    assert [weight.data_ptr() % 64 for weight in model.parameters()] == expected
    handle.remove()
    assert [weight.data_ptr() % 64 for weight in model.parameters()] == expected
    assert any(expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "init_lora_weights": "gaussian", "modules_to_save": ["model.norm"]},
    ],
)
def test_a_new_lora_from_before_attach_is_initialized_with_a_warning(tmp_path, load, settings):
    model, twin = (
        peft.get_peft_model(load(places), peft.LoraConfig(r=8, **settings))
        for places in (on_disk("disk"), None)
    )
    trained_weights = [weight for weight in model.parameters() if weight.requires_grad]
    with pytest.warns(offload.OffloadWarning, match="initialized again"):
        handle = stream(model, tmp_path, recompute="all")
    expected = [weight for weight in twin.parameters() if weight.requires_grad]
    for weight, like in zip(trained_weights, expected, strict=True):
        assert (type(weight), weight.dtype) == (type(like), like.dtype)
        assert weight.std().item() == pytest.approx(like.std().item(), rel=0.25)
        like.data.copy_(weight)
    assert_same_bits(train(model, language_loss), train(twin, language_loss))
    assert handle.stats.weight_bytes_read > handle.stats.weight_bytes_written > 0


def test_adapters_whose_values_peft_has_dropped_are_refused(tmp_path, load):
    loaded = with_lora(load(on_disk("cpu")))
    with pytest.warns(UserWarning, match="no-op"):
        peft.set_peft_model_state_dict(loaded, peft.get_peft_model_state_dict(with_lora(load())))
    for model in (loaded, with_lora(load(on_disk("cpu")), use_dora=True)):
        with pytest.raises(offload.ConfigError, match="load the adapters afterwards"):
            stream(model, tmp_path)
        assert all(weight.is_meta for weight in model.base_model.model.model.layers.parameters())


def test_saved_adapters_load_after_attach(tmp_path, load):
    twin = with_lora(load())
    twin.save_pretrained(tmp_path / "adapters")
    model = load(on_disk("cpu"))
    handle = stream(model, tmp_path)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapters", is_trainable=True).train()
    assert_same_bits(train(model, language_loss), train(twin, language_loss))
    assert handle.stats.weight_bytes_read > 0


def test_generating_saving_and_merging(tmp_path, load):
    model, twin = load(on_disk("cpu")), with_lora(load()).eval()
    handle = stream(model, tmp_path)
    model = with_lora(model).eval()
    model.save_pretrained(tmp_path / "adapters")
    assert handle.stats.weight_bytes_read == 0

    settings = {"input_ids": TOKENS, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(**settings), twin.generate(**settings))

    merged = model.merge_and_unload()
    assert bytes_in_memory(handle) < 0.6 * handle.stats.weight_bytes_written
    merged.save_pretrained(tmp_path / "merged")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_bits(list(saved.parameters()), list(twin.merge_and_unload().parameters()))


def trained(tmp_path, name, callbacks=(), resume=None):
    arguments = transformers.TrainingArguments(
        tmp_path / name, max_steps=2, save_steps=1, per_device_train_batch_size=1, use_cpu=True, report_to=[]
    )
    model, data = with_lora(language_model()), [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks)).train(resume)
    return list(model.parameters())


def test_a_trainer_streams_saves_and_resumes(tmp_path):
    from offload.integrations.transformers import OffloadCallback

    callback = OffloadCallback(tmp_path, stream_weights=True, min_bytes=0, report=False)
    expected = trained(tmp_path, "plain")
    for name, resume in (("streamed", None), ("resumed", str(tmp_path / "streamed/checkpoint-1"))):
        weights = trained(tmp_path, name, [callback], resume)
        assert callback.stats.weight_bytes_read > 0
        assert any(map(is_evicted, weights))
        callback.remove()
        assert not any(map(is_evicted, weights))
        assert_same_bits(weights, expected)


def with_bitsandbytes(bits):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = frozen_tower()
    for layer in model[1:]:
        for parent, name in ((layer, "qkv"), (layer.mlp, "0")):
            linear = getattr(parent, name)
            shape = linear.in_features, linear.out_features
            if bits == 4:
                quantized = bitsandbytes.nn.Linear4bit(*shape, quant_type="nf4", compute_dtype=torch.float32)
            else:
                quantized = bitsandbytes.nn.Linear8bitLt(*shape, has_fp16_weights=False)
            quantized.load_state_dict(linear.state_dict())
            setattr(parent, name, quantized.to("cpu"))
    return model


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(tmp_path, bits, recompute):
    model, twin = with_bitsandbytes(bits), with_bitsandbytes(bits)
    handle = assert_streams_alike(model, loss_on(2, 8, 32), tmp_path, twin, recompute=recompute)
    assert is_evicted(model[1].qkv.weight)
    assert set(handle.report.streamed) == {"drive"}
    model.to("cpu")
    assert_same_bits(list(model.state_dict().values()), list(twin.state_dict().values()))


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_torchao(tmp_path, recompute):
    quantization = pytest.importorskip("torchao.quantization")
    model = frozen_tower()
    quantization.quantize_(model[1:], quantization.Int8WeightOnlyConfig())
    twin = copy.deepcopy(model)
    handle = assert_streams_alike(model, loss_on(2, 8, 32), tmp_path, twin, recompute=recompute)
    assert set(handle.report.streamed) == {"drive"}
    assert handle.stats.weight_bytes_written > 6 * 12 * 32 * 32 > evicted_count(model)
    assert_same_bits(*([each.state_dict()["2.qkv.weight"].dequantize()] for each in (model, twin)))


def test_a_patch_on_top_of_a_device_maps_hook_stays(tmp_path, load):
    model, calls = load(on_disk("disk")), []
    for module in (model, model.model.layers[2].self_attn.q_proj):
        module.forward = lambda *args, inner=module.forward, **kwargs: (
            calls.append(1) or inner(*args, **kwargs)
        )
    handle = stream(model, tmp_path)
    with torch.no_grad():
        assert torch.equal(language_loss(model), language_loss(load()))
    assert len(calls) == 2
    assert handle.stats.weight_bytes_read > 0


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_layers_that_are_replicated_after_attach(tmp_path, recompute):
    model, twin, replication = language_model(), language_model(), [[0, 4], [2, 6]]
    handle = stream(model, tmp_path, recompute=recompute)
    written = handle.stats.weight_bytes_written
    model, twin = (with_lora(each, layer_replication=replication) for each in (model, twin))
    assert_same_bits(train(model, language_loss), train(twin, language_loss))
    assert handle.report.streamed == {"drive": written} == {"drive": handle.stats.weight_bytes_written}
    assert bytes_in_memory(handle) <= written / 2


@pytest.mark.parametrize("how", ["recompute", "checkpointing"])
def test_dora_on_4_bit_weights(tmp_path, how):
    pytest.importorskip("bitsandbytes")
    language_model(hidden_size=64).float().save_pretrained(tmp_path / "model")
    settings = {
        "device_map": "cpu",
        "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True),
    }
    model, twin = (
        with_lora(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **settings), use_dora=True
        )
        for _ in range(2)
    )
    if how == "checkpointing":
        model.gradient_checkpointing_enable()
    options = {"recompute": "all"} if how == "recompute" else {}
    handle = assert_streams_alike(model, language_loss, tmp_path, twin, **options)
    assert set(handle.report.streamed) == {"drive"}
