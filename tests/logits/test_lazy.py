"""What lazy logits do beyond arithmetic: late reads, ordinary logits on request, and the report."""

import gc
import inspect
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import offload
from offload.tiling.logits.lazy import LazyLogits
from tests.harness.tiling import Mlp, assert_within_rounding
from tests.logits.small import TILE, VOCABULARY, Gpt, attached, gradients, words


def loss_of(logits):
    return functional.cross_entropy(logits.transpose(1, 2), words())


def replace_the_weights(model, logits):
    model.load_state_dict(Gpt(seed=1).state_dict())
    return logits.logsumexp(-1)


def write_to_a_wide_operand(_, logits):
    other = torch.ones(logits.shape)
    total = logits + other
    other.zero_()
    return total.logsumexp(-1)


def retain_after_a_loss(_, logits):
    loss = loss_of(logits)
    logits.retain_grad()
    loss.backward()
    return logits.grad


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


class WritesItsGradient(torch.autograd.Function):
    """As Liger's cross-entropy does, it turns the logits into their gradient, and then reads them again."""

    @staticmethod
    def forward(ctx, x):
        loss = x.sin().sum()
        x.data.cos_()
        ctx.save_for_backward(x.detach())
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def hook_before_a_custom_function(_, logits):
    seen = []
    logits.register_hook(seen.append)
    loss_of(Reversal.apply(logits)).backward()
    return seen[0]


@pytest.mark.parametrize(
    "use", [replace_the_weights, write_to_a_wide_operand, retain_after_a_loss, hook_before_a_custom_function]
)
def test_what_lazy_logits_refuse_works_with_ordinary_ones(tmp_path, use):
    model = attached(Gpt(), tmp_path)
    with pytest.raises(offload.OffloadError, match=r"with offload.ordinary_logits\(\)"):
        use(model, model(words()))
    plain, model = Gpt(), attached(Gpt(), tmp_path)
    with offload.ordinary_logits():
        logits = model(words())
    assert type(logits) is torch.Tensor
    torch.testing.assert_close(use(model, logits), use(plain, plain(words())))
    assert isinstance(model(words()), LazyLogits)


def retained_before_the_loss(logits):
    logits.retain_grad()
    loss_of(logits).backward()
    return logits.grad


def a_leaf_of_their_own(logits):
    leaf = logits.detach()
    leaf.requires_grad = True
    loss_of(leaf).backward()
    return leaf.grad


def reshaped_in_place(logits):
    logits = logits.detach().clone()
    logits.unsqueeze_(0)
    return torch.tensor(logits.shape)


def written_below_python(logits):
    logits = logits.detach()
    with torch._C.DisableTorchFunctionSubclass():  # As TorchScript and C++ extensions call operators.
        logits[0].zero_()
    return logits.sum(-1)


def a_slice_whose_end_moves_on(logits):
    end = torch.tensor(40)
    some = logits[..., :end] * 2
    end += 5
    return some.sum(-1)


def backward_of(function):
    return lambda logits: function(logits).backward() or torch.zeros(())


USES = {
    "retained": retained_before_the_loss,
    "leaf": a_leaf_of_their_own,
    "reshaped": reshaped_in_place,
    "below Python": written_below_python,
    "moving slice": a_slice_whose_end_moves_on,
    "words of other tokens": lambda x: x[0].index_fill(-1, x[0].argsort(-1)[:, 0], 9.0).sum(-1),
    "weight norm": lambda x: torch._weight_norm(x[0], torch.ones(1, VOCABULARY).double(), 1).sum(-1),
    "no tokens": lambda logits: logits[words() < 0].sum(),
    "reversed gradient": backward_of(lambda logits: loss_of(Reversal.apply(logits))),
    "fused loss": backward_of(lambda logits: WritesItsGradient.apply(logits.view(-1, VOCABULARY))),
    "checkpoint": backward_of(lambda logits: checkpoint(loss_of, logits / 2, use_reentrant=False)),
    "reentrant": backward_of(lambda logits: checkpoint(loss_of, logits / 2, use_reentrant=True)),
    "compiled": backward_of(lambda logits: torch.compile(loss_of, backend="aot_eager")(logits)),
    "tiled_loss": backward_of(lambda logits: offload.tiled_loss(torch.sin, logits, tile=2)),
    "distribution": backward_of(lambda x: torch.distributions.Categorical(logits=x).log_prob(words()).sum()),
    "ties": backward_of(lambda logits: (logits - logits.detach() + (logits > 0.3)).max()),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_other_uses_give_what_real_logits_give(tmp_path, use):
    plain, model = Gpt(), attached(Gpt(), tmp_path)
    torch.testing.assert_close(use(model(words())) + 0, use(plain(words())))
    assert_within_rounding(gradients(model), gradients(plain), 1e-9)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda logits: logits[:, 1:].view(-1, VOCABULARY),
        lambda logits: logits + torch.ones(5, 1),
        lambda logits: logits.gather(-1, torch.full((3, 14, 1), VOCABULARY)),
        lambda logits: functional.cross_entropy(logits.flatten(0, 1), words().flatten(), reduction="most"),
    ],
)
def test_a_wrong_call_raises_torchs_own_error(tmp_path, misuse):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        misuse(Gpt()(words()))
    with pytest.raises(expected.type, match=str(expected.value)[:20]):
        misuse(attached(Gpt(), tmp_path)(words()))


def test_weights_that_were_computed_get_their_gradient(tmp_path, made_whole):
    def train(model):
        doubled = {name: 2 * weight for name, weight in model.head.named_parameters("head")}
        loss_of(torch.func.functional_call(model, doubled, words())).backward()
        return gradients(model)

    assert_within_rounding(train(attached(Gpt(), tmp_path)), train(Gpt()), 1e-9)
    assert not made_whole


def test_the_head_runs_once_for_each_tile_of_a_result(tmp_path, monkeypatch):
    logits, rows = attached(Gpt(), tmp_path)(words()), []
    linear = functional.linear
    monkeypatch.setattr(functional, "linear", lambda x, *rest: rows.append(x.shape[-2]) or linear(x, *rest))
    scores = logits.detach().log_softmax(-1)
    (scores.exp() * scores).sum(-1)
    assert rows == [1, TILE, TILE, words().numel() - 2 * TILE]  # One token shows that it hasn't changed.


@pytest.mark.parametrize(("result", "tokens"), [(loss_of, TILE), (lambda x: x.logsumexp(-1), TILE // 2)])
def test_only_cross_entropy_takes_gradients_in_tiles_of_full_size(tmp_path, monkeypatch, result, tokens):
    logits, rows = attached(Gpt(), tmp_path)(words()), []
    linear = functional.linear
    monkeypatch.setattr(functional, "linear", lambda x, *rest: rows.append(x.shape[-2]) or linear(x, *rest))
    result(logits)
    assert max(rows) == tokens


def test_the_report_names_the_line_that_made_them_whole(tmp_path):
    model = Gpt()
    handle = offload.attach(model, tmp_path, tile=TILE, layers=[Mlp])
    logits = model(words())
    torch.multinomial(logits.detach()[:, -1].softmax(-1), 1)  # These few tokens are no reason for a note.
    logits.softmax(1).square().sum().backward()
    line = inspect.currentframe().f_lineno - 1
    assert [note for note in handle.report.notes if "whole logits" in note] == [
        f"Linear is not tiled, because {__file__}:{line} reads its whole logits."
    ]


@pytest.mark.parametrize("keeps_logits", [True, False])
def test_the_report_counts_the_copy_of_the_head_for_logits_that_outlive_a_step(tmp_path, keeps_logits):
    model = Gpt()
    handle = offload.attach(model, tmp_path, tile=TILE, layers=[Mlp])
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=1), [model(words()), model(words())]
    expected, loss = kept[0].logsumexp(-1), loss_of(kept[0])
    loss.backward()
    if not keeps_logits:
        kept.clear()
    optimizer.step()
    own, head = (sum(each.nbytes for each in module.parameters()) for module in (model, model.head))
    assert handle.report.peak_parts["weights"] == own + keeps_logits * head  # Both share one copy.
    assert any("a copy of the output layer" in note for note in handle.report.notes) == keeps_logits
    for logits in kept:
        torch.testing.assert_close(logits.logsumexp(-1), expected)


def test_the_copy_goes_with_the_logits_though_their_loss_is_kept(tmp_path):
    model = Gpt()
    handle = offload.attach(model, tmp_path, tile=TILE, layers=[Mlp])
    logits = model(words())
    loss = loss_of(logits)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    copy = weakref.ref(next(handle._offloader._run.inventory.weight_copies.values()))
    gc.disable()
    try:
        del logits
        assert copy() is None
    finally:
        gc.enable()


def test_logits_from_before_a_step_can_be_the_target_of_the_next(tmp_path, made_whole):
    def two_steps(model):
        with torch.no_grad():
            old = model(words())
        loss_of(model(words())).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        functional.kl_div(model(words()).log_softmax(-1), old.softmax(-1), reduction="sum").backward()
        return gradients(model)

    assert_within_rounding(two_steps(attached(Gpt(), tmp_path)), two_steps(Gpt()), 1e-9)
    assert not made_whole


def test_a_model_that_was_made_in_inference_mode_runs_whole(tmp_path):
    with torch.inference_mode():
        model = Gpt()
        expected = model(words())
        assert torch.equal(attached(model, tmp_path)(words()), expected)


def test_a_side_effect_that_only_evaluation_has_happens_once(tmp_path):
    def count(mlp, hidden):
        if not torch.is_grad_enabled():
            mlp.tokens.append(hidden.shape[:-1].numel())
        return hidden

    model = Gpt()
    model.blocks[0].middle, model.blocks[0].tokens = count, []
    with torch.no_grad():
        attached(model, tmp_path)(words())
    assert model.blocks[0].tokens == [words().numel()]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
def test_a_trace_records_no_tiles(tmp_path):
    with torch.no_grad():
        traced = torch.jit.trace(attached(Gpt(), tmp_path), words(), check_trace=False)
        torch.testing.assert_close(traced(words(2, 50)), Gpt()(words(2, 50)))


def test_a_compiled_model_still_evaluates(tmp_path):
    model = torch.compile(attached(Gpt(), tmp_path), backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(model(words()), Gpt()(words()))
