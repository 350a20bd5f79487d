"""PaddleNLP's Trainer on patched models, in one process."""

import numpy as np
import paddle
import pytest
from paddlenlp import trainer as library

from support.plain_model import Plain, masked_mean
from support.steps import (
    LENGTH,
    TRAINED,
    VOCAB,
    assert_same,
    collate,
    examples,
    make_trainer,
    no_logits,
    patched,
    patched_trainers,
    train,
)
from support.tiny import ALWAYS_TIED, SETTINGS, ignored, tiny


@pytest.mark.parametrize("family", SETTINGS)
def test_three_steps_match(family, tmp_path):
    rows = examples(12, ignore_index=ignored(family))
    stock, model = (tiny(family, family in ALWAYS_TIED) for _ in range(2))
    expected = train(make_trainer(library, stock, rows, tmp_path, accumulate=2))
    with patched(model), no_logits(model.lm_head):
        found = train(make_trainer(library, model, rows, tmp_path, accumulate=2))
    assert_same(found, expected, TRAINED)


def test_evaluation_returns_logits_unless_told_not_to(tmp_path):
    model, rows = tiny(), examples(4)
    trainer = make_trainer(library, model, rows, tmp_path)
    trainer.compute_metrics = lambda predictions: {}
    with patched(model):
        stock = trainer.predict(rows)
    trainer.compute_metrics = None
    assert stock.predictions.shape == (4, LENGTH, VOCAB)
    with patched(model, eval_logits=False), no_logits(model.lm_head):
        loss = trainer.evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(stock.metrics["test_loss"], rel=1e-6)


@pytest.mark.parametrize("family", ["Llama", "GPT"])
def test_exact_averaging_equals_the_full_batch(family, tmp_path):
    rows = examples(12, ignore_index=ignored(family))
    rows[5]["labels"][:] = ignored(family)
    whole, averaged, model = (tiny(family, True) for _ in range(3))
    expected = train(make_trainer(library, whole, rows, tmp_path, size=4))
    with patched(averaged):
        means = train(make_trainer(library, averaged, rows, tmp_path, size=1, accumulate=4))
    assert np.abs(means["loss"] - expected["loss"]).max() > 0.05
    trainer = make_trainer(library, model, rows, tmp_path, size=1, accumulate=4)
    with patched(model) as handle:
        handle.average_exactly(trainer)
        assert_same(train(trainer), expected, TRAINED)
    assert "training_step" not in vars(trainer)


def test_exact_averaging_keeps_the_router_losss_weight(tmp_path):
    rows = examples(12)
    for row in rows:
        row["labels"] = row["input_ids"]
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "return_dict": True}
    stock, model = tiny("Mixtral", **settings), tiny("Mixtral", **settings)
    expected = train(make_trainer(library, stock, rows, tmp_path, accumulate=2))
    trainer = make_trainer(library, model, rows, tmp_path, accumulate=2)
    with patched(model) as handle:
        handle.average_exactly(trainer)
        assert_same(train(trainer), expected, TRAINED)


def test_exact_averaging_skips_an_epochs_incomplete_step(tmp_path):
    rows, whole, model = examples(5), tiny(), tiny()
    expected = train(make_trainer(library, whole, rows[:4], tmp_path, size=2))
    trainer = make_trainer(library, model, rows, tmp_path, size=1, accumulate=2)
    with patched(model) as handle:
        handle.average_exactly(trainer)
        assert_same(train(trainer), expected, TRAINED)


def test_exact_averaging_refuses_what_it_cannot_count(tmp_path):
    model, rows = tiny(), examples(4)
    trainer = make_trainer(library, model, rows, tmp_path)
    stock = trainer.compute_loss

    def drops_a_label(model, inputs):
        inputs["labels"] = inputs["labels"].clone()
        inputs["labels"][0, -1] = -100
        return stock(model, inputs)

    trainer.compute_loss = drops_a_label
    with patched(model) as handle:
        with pytest.raises(TypeError, match="trainer must be"):
            handle.average_exactly(model)
        with pytest.raises(ValueError, match="another model"):
            handle.average_exactly(make_trainer(library, tiny(), rows, tmp_path))
        handle.average_exactly(trainer)
        with pytest.raises(
            RuntimeError, match="hold 9 tokens that count, but the fused loss saw 8"
        ):
            trainer.train()
    with pytest.raises(ValueError, match="not been undone"):
        handle.average_exactly(trainer)


def test_exact_averaging_refuses_a_reduction_that_it_does_not_know(tmp_path):
    model = Plain()
    with patched(model) as handle, pytest.raises(TypeError, match="how Plain reduces its loss"):
        handle.average_exactly(make_trainer(library, model, examples(4), tmp_path))


def test_predictions_are_ids_or_an_error_that_names_eval_logits(tmp_path):
    model, rows = tiny(), examples(4)
    trainer = make_trainer(library, model, rows, tmp_path)
    trainer.compute_metrics = lambda predictions: {}
    expected = trainer.predict(rows).predictions.argmax(-1)
    with patched(model, eval_logits="ids"), no_logits(model.lm_head):
        for data in (rows, [{"input_ids": row["input_ids"]} for row in rows]):
            np.testing.assert_array_equal(trainer.predict(data).predictions, expected)
    with patched(model, eval_logits=False):
        for ask in (trainer.predict, trainer.evaluate):
            with pytest.raises(ValueError, match="eval_logits=False"):
                ask(rows)


def test_metrics_are_in_the_trainers_log(tmp_path):
    model, rows, logs = tiny(), examples(4), []
    inputs = collate(rows)
    log_probs = paddle.nn.functional.log_softmax(model(inputs["input_ids"])[0].astype("float64"))
    counts = inputs["labels"] >= 0
    for row, best in zip(rows, log_probs.argmax(-1).numpy(), strict=True):
        row["labels"][-1] = best[-1]
    right = (log_probs.argmax(-1) == collate(rows)["labels"])[counts]
    trainer = make_trainer(library, model, rows, tmp_path, accumulate=2, steps=1)
    trainer.log = lambda entries, **unused: logs.append(entries)
    with patched(model, metrics=True):
        trainer.train()
    entropy = -(log_probs.exp() * log_probs).sum(-1)[counts].mean()
    assert logs[0]["token_accuracy"] == pytest.approx(right.numpy().mean())
    assert logs[0]["token_entropy"] == pytest.approx(float(entropy), rel=1e-5)


def test_patch_trainers_reaches_a_trainers_own_criterion(tmp_path):
    def run(model):
        trainer = make_trainer(library, model, examples(12), tmp_path)
        trainer.criterion = masked_mean
        return train(trainer)

    expected, model, stock = run(Plain()), Plain(), library.Trainer.__init__
    with patched_trainers(), no_logits(model.lm_head):
        assert_same(run(model), expected, TRAINED)
    assert library.Trainer.__init__ is stock and model(**collate(examples(2)))[1] is not None


def test_a_step_that_cannot_be_fused_runs_again_with_the_same_dropout(tmp_path):
    def compute(model, hidden, labels, sine=paddle._C_ops.sin):
        return masked_mean(sine(model.lm_head(paddle.nn.functional.dropout(hidden))), labels)

    def run():
        return train(make_trainer(library, Plain(compute), examples(12), tmp_path))

    paddle.seed(0)
    expected = run()
    paddle.seed(0)
    with patched_trainers(), pytest.warns(UserWarning, match=r"patch is off.*sin") as caught:
        assert_same(run(), expected, tolerance=0)
    assert [str(x.message) for x in caught if "paddle_tp" in str(x.message)][1:] == []
