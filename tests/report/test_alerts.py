"""Offloading that does little says so, once, with the remedy."""

import functools
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import offload
from offload.report import alerts
from offload.storage.scratch.mounts import Mount
from tests.harness.parity import CACHE_BYPASSES_HOOKS, KIB, MIB, chain, gradients, leaf

NOTABLE_STALL_SECONDS = alerts._NOTABLE_STALL_SECONDS  # Before conftest.py turns that warning off.


def warnings_of(forward, x, path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            gradients(forward, [x], offload.to_ssd(path, **options), flush=False)
    return [str(warning.message) for warning in caught if warning.category is offload.OffloadWarning]


def test_activations_that_someone_holds(tmp_path):
    x = leaf(8 * MIB)
    cache = []

    def forward():
        cache[:] = [x + 1]
        for _ in range(5):
            cache.append(cache[-1].sin())
        return cache[-1].sum()

    (message,) = warnings_of(forward, x, tmp_path)
    assert "Nothing was offloaded, although 40.0 MiB" in message
    assert "use_cache" in message


def test_activations_below_min_bytes(tmp_path):
    x = leaf(8 * MIB)
    (message,) = warnings_of(lambda: chain(x, 5), x, tmp_path, min_bytes="1GiB")
    assert "below `min_bytes`" in message


@pytest.mark.parametrize(("nbytes", "options"), [(8 * MIB, {"keep": "1GiB"}), (8 * KIB, {})])
def test_a_run_that_fits_or_is_tiny_is_left_in_peace(tmp_path, nbytes, options):
    x = leaf(nbytes)
    assert warnings_of(lambda: chain(x, 5), x, tmp_path, **options) == []


def test_a_whole_model_compile(tmp_path):
    x, weight = leaf(8 * MIB), torch.randn(8, 8, requires_grad=True)

    @torch.compile(backend="aot_eager")
    def model(hidden):
        for _ in range(6):
            hidden = (hidden @ weight).tanh()
        return hidden.sum()

    (message,) = warnings_of(lambda: model(x.view(-1, 8)), x, tmp_path)
    assert "Compile each block" in message


def test_a_step_that_mostly_waits(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.Device.window", 0)
    monkeypatch.setattr(alerts, "_NOTABLE_STALL_SECONDS", NOTABLE_STALL_SECONDS)
    x = leaf(256 * KIB)
    (message,) = warnings_of(lambda: chain(x, 8), x, tmp_path, max_write_rate="2MiB")
    assert "waiting for the drive" in message
    assert "auto=True" in message


def test_a_directory_in_ram():
    with pytest.warns(offload.OffloadWarning, match="/dev/shm is in RAM"):
        offload.to_ssd("/dev/shm", min_bytes=12345)


class KeepsOnCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = {"slope": x.cos()}
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.state["slope"]


def on_cpu(hidden):
    with torch.autograd.graph.save_on_cpu():
        return hidden.sin()


def selectively(hidden):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
    return checkpoint(
        lambda h: h.sin().sin() + 1, hidden, use_reentrant=False, context_fn=contexts, **CACHE_BYPASSES_HOOKS
    )


HIDING_PLACES = {
    "keyword": (
        lambda h: checkpoint(lambda hidden: hidden.sin(), hidden=h, use_reentrant=False),
        "positionally",
    ),
    "nested": (lambda h: checkpoint(lambda parts: parts[0].sin(), [h], use_reentrant=False), "positionally"),
    "partial": (lambda h: checkpoint(functools.partial(torch.sin, h), use_reentrant=False), "positionally"),
    "selective": (selectively, "respect_saved_tensors_hooks=True"),
    "ctx": (KeepsOnCtx.apply, "ctx.save_for_backward"),
    "inner-hooks": (on_cpu, "other saved-tensor hooks"),
}


@pytest.mark.parametrize(("layer", "remedy"), HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_memory_that_the_hooks_never_see(tmp_path, layer, remedy):
    x = leaf(8 * MIB)

    def forward():
        hidden = x + 1
        for _ in range(10):
            hidden = layer(hidden)
        return hidden.sum()

    (message,) = warnings_of(forward, x, tmp_path)
    assert "never offered" in message
    assert remedy in message


@pytest.mark.parametrize("touch", [lambda hidden: hidden, lambda hidden: hidden.detach().numpy().sum()])
def test_a_large_share_that_stays_although_some_is_written(tmp_path, touch):
    x, kept = leaf(8 * MIB), []

    def forward():
        kept.clear()
        hidden = x + 1
        for index in range(12):
            if index > 3:
                kept.append(touch(hidden))
            hidden = hidden.sin()
        offload.to_ssd(tmp_path).flush()
        return hidden.sum()

    (message,) = warnings_of(forward, x, tmp_path)
    assert "Of 96.0 MiB of saved activations, 64.0 MiB stayed" in message
    assert ("use_cache" if torch.is_tensor(kept[0]) else "`.numpy()` on a clone") in message


def test_outer_hooks_that_ours_hide(tmp_path):
    with torch.autograd.graph.save_on_cpu():
        (message,) = warnings_of(lambda: chain(x, 2), x := leaf(KIB), tmp_path)
    assert "hides the saved-tensor hooks that were already in force (save_on_cpu" in message


@pytest.mark.parametrize("checkpointed", [False, True])
def test_healthy_training_of_a_language_model_gets_no_warning(tmp_path, checkpointed):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16000, **sizes)).train()
    if checkpointed:
        with warnings.catch_warnings(action="ignore"):
            model.gradient_checkpointing_enable()
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(16000, (2, 512))
    for _ in range(2):  # Any warning of ours is an error.
        with offload.to_ssd(tmp_path) as ssd:
            output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
    assert ssd.stats.bytes_written > 0


def test_a_directory_on_the_network(tmp_path, monkeypatch):
    nfs = Mount("/", "nfs4", "server:/home", frozenset())
    monkeypatch.setattr("offload.storage.scratch.mounts.mount_of", lambda directory: nfs)
    (message,) = warnings_of(lambda: chain(x, 2), x := leaf(KIB), tmp_path)
    assert "network file system (nfs4)" in message


@pytest.mark.usefixtures("search_only_tests")
def test_a_plan_leaves_the_warnings_to_the_real_run(tmp_path):
    x, cache = leaf(8 * MIB), []

    def forward():
        cache[:] = [x + index for index in range(5)]
        return sum(hidden.sin().sum() for hidden in cache)

    offload.plan(forward, tmp_path, drive_speed="1GB/s")
    (message,) = warnings_of(forward, x, tmp_path)
    assert "Nothing was offloaded" in message


def test_logits_that_a_loss_outside_the_block_will_use_are_not_taken_for_activations(tmp_path):
    x, head = leaf(MIB), torch.randn(16, 1024)
    for _ in range(4):  # Any warning of ours is an error.
        with offload.to_ssd(tmp_path):
            logits = (x + 1).sin().view(-1, 16) @ head
        logits.sum().backward()
        assert logits.nbytes == 64 * MIB
        del logits


def test_tensors_on_ctx_whose_last_graph_is_freed_inside_the_block(tmp_path):
    def train():
        for _ in range(3):
            with offload.to_ssd(tmp_path):
                hidden = leaf(8 * MIB)
                for _ in range(8):
                    hidden = KeepsOnCtx.apply(hidden)
            hidden.sum().backward()

    with pytest.warns(offload.OffloadWarning, match="About 64.0 MiB .* never offered") as given:
        train()
    assert len(given) == 1
