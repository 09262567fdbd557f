"""`load_to_ssd` gives the plain model, and never holds more than two of its layers."""

import errno
import gc
import os

import pytest
import torch

import offload
from offload.weights.evicted import is_evicted
from tests.harness.checkpoints import TOKENS, language_loss, language_model, load, on_disk, with_lora
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import layer_bytes, watching_weights
from tests.harness.training import train

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.fixture
def checkpoint(tmp_path):
    language_model("mixtral", tie_word_embeddings=True).save_pretrained(
        tmp_path / "model", max_shard_size="100KB"
    )
    return tmp_path / "model"


@pytest.fixture
def llama(tmp_path):
    language_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def assert_trains_like(model, twin, drive, loss_of=language_loss, **options):
    """`attach` takes the weights over with no option, and writes none of them again."""
    handle = offload.attach(model, drive, min_bytes=0, **options)
    assert_same_bits(train(model, loss_of), train(twin, loss_of))
    assert handle.stats.weight_bytes_read > 0
    assert set(handle.report.streamed) == {"drive"}
    return handle


@pytest.mark.parametrize(
    "settings", [{}, {"dtype": torch.float32, "device_map": "auto"}, {"device_map": on_disk("cpu")}]
)
def test_each_weight_is_written_once(tmp_path, checkpoint, settings):
    gc.collect()  # The models of earlier tests map the same checkpoint.
    twin = load(checkpoint, dtype=settings.get("dtype", "auto"))
    with watching_weights() as seen:
        model = load(checkpoint, tmp_path, **settings)
        assert seen.peak <= 2 * layer_bytes(twin) / 6
        assert all(map(is_evicted, model.model.layers.parameters()))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert str(checkpoint) not in open_mappings(but=twin)
        assert_trains_like(with_lora(model), with_lora(twin), tmp_path, recompute="all")
    assert seen.written == layer_bytes(load(checkpoint, dtype=twin.dtype))


def open_mappings(but):
    offload.weights.ownership.unmap_checkpoint(but)
    with open("/proc/self/maps") as file:
        return file.read()


def test_the_model_works_before_attach(tmp_path, checkpoint):
    model, twin = load(checkpoint, tmp_path), load(checkpoint)
    settings = {"input_ids": TOKENS, "max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    with watching_weights() as seen:
        assert torch.equal(model.generate(**settings), twin.generate(**settings))
    assert 0 < seen.peak <= layer_bytes(twin) / 6
    assert_same_bits(train(with_lora(model), language_loss), train(with_lora(twin), language_loss))


@pytest.mark.parametrize("attaches_first", [False, True])
def test_weights_that_train_come_back(tmp_path, llama, attaches_first):
    model, twin = load(llama, tmp_path), load(llama)
    if attaches_first:
        offload.attach(model, tmp_path)
    for each in (model, twin):
        each.model.layers[:5].requires_grad_(False)
    if not attaches_first:
        offload.attach(model, tmp_path)
        assert not any(map(is_evicted, model.model.layers[5].parameters()))
    assert_same_bits(train(model, language_loss), train(twin, language_loss))
    assert [is_evicted(layer.mlp.up_proj.weight) for layer in model.model.layers] == [True] * 5 + [False]


def test_attaching_to_another_drive_moves_the_weights(tmp_path, llama):
    model, twin = load(llama, tmp_path / "first"), load(llama)
    size = layer_bytes(twin)
    assert (
        assert_trains_like(with_lora(model), with_lora(twin), tmp_path / "second").stats.weight_bytes_written
        == size
    )


@pytest.mark.parametrize("backend", ["native", "kvikio"])
def test_loading_to_a_gpu(tmp_path, plain_cuda, backend):
    pytest.importorskip({"native": "torch"}.get(backend, backend))
    language_model(hidden_size=64, intermediate_size=512, num_hidden_layers=12).save_pretrained(
        tmp_path / "model"
    )
    twin = load(tmp_path / "model")
    torch.cuda.reset_peak_memory_stats(plain_cuda)
    before = torch.cuda.memory_allocated(plain_cuda)
    with offload.load_to_ssd(tmp_path, min_bytes="8KiB", backend=backend):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", device_map="auto", use_kernels=False
        )
    assert torch.cuda.max_memory_allocated(plain_cuda) - before <= 2 * layer_bytes(twin) / 12
    assert {weight.device for weight in model.parameters()} == {plain_cuda}
    handle = offload.attach(model, tmp_path, min_bytes="8KiB", backend=backend)
    assert_same_bits([each.cpu() for each in model.parameters()], list(twin.parameters()))
    assert handle.stats.weight_bytes_read > handle.stats.weight_bytes_written == 0


QUANTIZATIONS = {
    "nf4": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(
        pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
    ),
    "fp8": lambda: transformers.TorchAoConfig(
        pytest.importorskip("torchao.quantization").Float8WeightOnlyConfig()
    ),
}


@pytest.mark.parametrize("is_saved_quantized", [False, True])
@pytest.mark.parametrize("method", QUANTIZATIONS)
def test_quantized_models(tmp_path, llama, method, is_saved_quantized):
    pytest.importorskip("bitsandbytes")
    settings = {"device_map": "cpu", "quantization_config": QUANTIZATIONS[method]()}
    if is_saved_quantized:
        load(llama, **settings).save_pretrained(tmp_path / "quantized")
        llama, settings = tmp_path / "quantized", {"device_map": "cpu"}
    with watching_weights() as seen:
        model = load(llama, tmp_path, **settings)
    assert seen.now() == 0
    assert seen.peak <= 2 * seen.written / 6
    twin = load(llama, **settings)
    handle = assert_trains_like(with_lora(model), with_lora(twin), tmp_path, recompute="all")
    assert handle.stats.weight_bytes_written == 0
    assert set(handle.report.not_streamed) == {"outside the layers", "trainable"}


@pytest.fixture
def fp8_checkpoint(tmp_path):
    """Writes the format of DeepSeek's and Qwen's fp8 releases, with a scale for each block of a matrix."""
    from safetensors.torch import save_file

    model, block = language_model(), 16
    model.config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(block, block))
    model.config.save_pretrained(tmp_path / "fp8")
    state = model.state_dict()
    for name in [name for name in state if name.endswith("proj.weight")]:
        state[f"{name}_scale_inv"] = torch.rand([size // block for size in state[name].shape]) / 100
        state[name] = (100 * state[name]).to(torch.float8_e4m3fn)
    save_file(state, tmp_path / "fp8/model.safetensors")
    return tmp_path / "fp8"


def test_an_fp8_checkpoint_that_transformers_dequantizes_for_a_cpu(tmp_path, fp8_checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    twin = load(fp8_checkpoint)
    with watching_weights() as seen:
        model = load(fp8_checkpoint, tmp_path)
    assert seen.written == layer_bytes(twin)
    assert seen.peak <= 2 * seen.written / 6
    assert_trains_like(with_lora(model), with_lora(twin), tmp_path, recompute="all")


@pytest.mark.standin
def test_an_fp8_checkpoint_stays_in_fp8_on_a_gpu(tmp_path, fp8_checkpoint, plain_cuda):
    """Its forward needs Triton's kernels, which the stand-in can't run."""
    twin = load(fp8_checkpoint, device_map="cuda", use_kernels=False)
    with watching_weights() as seen:
        model = load(fp8_checkpoint, tmp_path, device_map="cuda", use_kernels=False)
    assert seen.written == layer_bytes(twin)
    assert seen.peak <= 2 * seen.written / 6
    assert all(map(is_evicted, model.model.layers.parameters()))
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    assert_same_bits(*([each.detach().cpu().float() for each in it.parameters()] for it in (model, twin)))


def quantize_experts(model, name):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    owner, _, name = name.rpartition(".")
    if ".experts" in owner:
        replace_parameter_4bit(model.get_submodule(owner), name)


@pytest.mark.parametrize("when", ["while loading", "afterwards"])
def test_experts_with_a_4_bit_parametrization(tmp_path, checkpoint, monkeypatch, when):
    pytest.importorskip("bitsandbytes")
    set_parameter = transformers.core_model_loading.set_param_for_module

    def set_and_quantize(model, name, *arguments):  # As Axolotl does it.
        set_parameter(model, name, *arguments)
        quantize_experts(model, name)

    if when == "while loading":
        monkeypatch.setattr(transformers.core_model_loading, "set_param_for_module", set_and_quantize)
    model, twin = load(checkpoint, tmp_path), load(checkpoint)
    for each in (model, twin) if when == "afterwards" else ():
        for name in list(dict(each.named_parameters())):
            quantize_experts(each, name)
    experts = model.model.layers[4].mlp.experts.parametrizations.down_proj
    assert is_evicted(experts.original)
    assert is_evicted(experts[0].quant_state.absmax)
    assert_trains_like(with_lora(model), with_lora(twin), tmp_path, recompute="all")


@pytest.mark.parametrize(
    "settings", [{}, {"device_map": "auto", "torch_dtype": torch.float64}, {"quantized": True}]
)
def test_diffusers(tmp_path, capsys, settings):
    diffusers = pytest.importorskip("diffusers")
    kind, settings = diffusers.FluxTransformer2DModel, dict(settings)
    if settings.pop("quantized", False):
        settings["quantization_config"] = diffusers.TorchAoConfig(QUANTIZATIONS["torchao"]().quant_type)
    torch.manual_seed(0)
    kind(1, 4, None, 3, 3, 16, 2, 8, 8, False, (4, 4, 8)).save_pretrained(tmp_path / "flux")
    with watching_weights() as seen, offload.load_to_ssd(tmp_path, min_bytes=0):
        model = kind.from_pretrained(tmp_path / "flux", **settings)
    assert seen.now() == 0 < seen.peak <= seen.written / 3
    assert "writing weights" in capsys.readouterr().err
    image, text = torch.randn(1, 6, 4, dtype=model.dtype), torch.randn(1, 3, 8, dtype=model.dtype)

    def loss_of(model):
        output = model(image, text, text[:, 0], torch.ones(1), torch.zeros(6, 3), torch.zeros(3, 3))
        return output.sample.square().mean()

    model, twin = (
        with_lora(each, ["to_q"]) for each in (model, kind.from_pretrained(tmp_path / "flux", **settings))
    )
    assert assert_trains_like(model, twin, tmp_path, loss_of, recompute="all").stats.weight_bytes_written == 0


def patchable_state():
    loader = transformers.modeling_utils
    hooks = torch.nn.modules.module._global_module_registration_hooks
    return dict(vars(loader)), dict(vars(loader.PreTrainedModel)), dict(hooks), dict(os.environ)


@pytest.mark.parametrize("fault", ["full drive", "bad checkpoint", "Ctrl-C"])
def test_a_failure_leaves_nothing_behind(tmp_path, llama, faults, monkeypatch, fault):
    drive = tmp_path / "drive"
    drive.mkdir()
    if fault == "full drive":
        faults.watch(drive).writes.fail(errno.ENOSPC, after=20)
        expectation = pytest.raises(offload.OffloadError, match=r"can't write model\.layers.*No space left")
    elif fault == "bad checkpoint":
        os.truncate(llama / "model.safetensors", 100_000)
        expectation = pytest.raises(Exception, match="file not fully covered")
    else:
        get_device = transformers.core_model_loading.get_device

        def interrupt(device_map, name, **settings):
            if ".3." in name and not settings:
                raise KeyboardInterrupt
            return get_device(device_map, name, **settings)

        monkeypatch.setattr(transformers.core_model_loading, "get_device", interrupt)
        expectation = pytest.raises(KeyboardInterrupt)
    before = patchable_state()
    with expectation:
        load(llama, drive)
    assert patchable_state() == before
    assert not any(drive.iterdir())


def test_a_block_that_loads_nothing_warns(tmp_path):
    with pytest.warns(offload.OffloadWarning, match="wrote no weights"), offload.load_to_ssd(tmp_path):
        torch.nn.Sequential(torch.nn.Linear(2, 2))


def test_an_option_of_attach_alone_is_refused(tmp_path):
    for option in ({"recompute": "all"}, {"memory": "1GiB"}):
        with pytest.raises(offload.ConfigError, match="attach"):
            offload.load_to_ssd(tmp_path, **option)
