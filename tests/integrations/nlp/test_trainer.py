"""PaddleNLP's Trainer on patched models, in one process."""

import numpy as np
import pytest
from paddlenlp import trainer as library

from support.steps import (
    LENGTH,
    TRAINED,
    VOCAB,
    assert_same,
    examples,
    make_trainer,
    no_logits,
    patched,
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
