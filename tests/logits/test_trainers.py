"""Unmodified trainers get their own results from lazy logits, and never make them whole."""

import pytest

import offload
from offload.tiling.logits.head import Head

transformers, datasets = pytest.importorskip("transformers"), pytest.importorskip("datasets")

from offload.integrations.transformers import OffloadCallback  # noqa: E402
from tests.harness.language_model import llama, rows, tokenizer  # noqa: E402

SETTINGS = {"max_steps": 2, "per_device_train_batch_size": 2, "logging_steps": 1, "learning_rate": 1e-2}
SETTINGS |= {"save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}


@pytest.fixture
def lazy_calls(monkeypatch):
    """Gets an entry for each call of a head that returns lazy logits."""
    calls, call = [], Head.call
    monkeypatch.setattr(Head, "call", lambda *args: calls.append(1) or call(*args))
    return calls


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "autocast"])
def test_the_stock_trainer_smooths_labels_and_evaluates_at_any_time(tmp_path, made_whole, lazy_calls, bf16):
    def run(callbacks):
        settings = SETTINGS | {"label_smoothing_factor": 0.1, "eval_strategy": "steps", "bf16": bf16}
        trainer = transformers.Trainer(
            llama(layers=2),
            transformers.TrainingArguments(tmp_path, **settings),
            train_dataset=rows(),
            eval_dataset=rows(),
            callbacks=callbacks,
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
            compute_metrics=lambda seen: {"accuracy": (seen.predictions == seen.label_ids).mean()},
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        trainer.evaluate()
        return trainer, [before, *logged(trainer, "eval_loss"), *logged(trainer, "grad_norm")]

    callback = OffloadCallback(tmp_path, tile=8, report=False)
    (trainer, actual), (stock, expected) = run([callback]), run([])
    assert actual == pytest.approx(expected, rel=2e-2 if bf16 else 1e-4)
    assert logged(trainer, "eval_accuracy") == pytest.approx(logged(stock, "eval_accuracy"), abs=0.02 * bf16)
    assert len(lazy_calls) == 2 + 4  # There are two steps, each with an evaluation, and two more of those.
    assert not made_whole
    callback.remove()
    assert "forward" not in vars(trainer.model.lm_head)


@pytest.mark.filterwarnings("ignore:.*(experimental|deprecated)")
@pytest.mark.parametrize("name", ["smoothed SFT", "KTO", "GKD"])
def test_trls_trainers(tmp_path, made_whole, lazy_calls, name):
    trl = pytest.importorskip("trl")

    def train(callbacks):
        words, teacher = tokenizer(), llama(layers=1)
        words.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        if callbacks and name == "GKD":
            offload.attach(teacher, tmp_path, tile=8, layers=teacher.model.layers)
        question, answer = "two and two make", " four, I think"
        if name == "GKD":
            from trl.experimental.gkd import GKDConfig, GKDTrainer

            row = {
                "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            }
            kind, given = (
                GKDTrainer,
                {"teacher_model": teacher, "args": GKDConfig(tmp_path, lmbda=0, **SETTINGS)},
            )
        elif name == "KTO":
            row = {"prompt": question, "completion": answer, "label": True}
            kind, given = trl.KTOTrainer, {"ref_model": teacher, "args": trl.KTOConfig(tmp_path, **SETTINGS)}
        else:
            row = {"text": question + answer}
            kind, given = (
                trl.SFTTrainer,
                {"args": trl.SFTConfig(tmp_path, label_smoothing_factor=0.1, **SETTINGS)},
            )
        data = datasets.Dataset.from_list([row] * 4)
        trainer = kind(
            llama(layers=2), train_dataset=data, processing_class=words, callbacks=callbacks, **given
        )
        trainer.train()
        return logged(trainer, "grad_norm")

    callback = OffloadCallback(tmp_path, tile=8, recompute="all", report=False)
    actual, expected = train([callback]), train([])
    assert expected[0] > 0
    assert actual == pytest.approx(expected, rel=1e-3)
    assert "LlamaMLP" in callback.report.tiled
    assert len(lazy_calls) == {"smoothed SFT": 2, "KTO": 0, "GKD": 4}[name]  # KTO chunks its own loss.
    assert not made_whole
    assert "tiled_loss" not in str(callback.report)
