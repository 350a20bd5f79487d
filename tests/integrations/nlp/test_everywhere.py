"""`patch()` with no model: the shared functions, DPO and KTO."""

import importlib
import inspect
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import paddle
import pytest
from paddlenlp import trainer, transformers, trl
from paddlenlp.transformers import dpo_criterion, kto_criterion, tensor_parallel_utils

import paddle_tp as tp
from support.steps import (
    HIDDEN,
    LENGTH,
    TRAINED,
    VOCAB,
    assert_same,
    batch,
    gradients,
    no_logits,
    patched,
    patched_trainers,
    step,
    train,
)
from support.tiny import VARIANTS, degree, generated, ignored, tiny

FOLDERS = "llama jamba qwen2 gpt gemma qwen qwen2_moe mistral mixtral deepseek_v2 chatglm_v2 bloom"
PLACES = [
    *(f"transformers.{folder}.modeling" for folder in [*FOLDERS.split(), "chatglm", "glm"]),
    *(
        f"transformers.{name}"
        for name in ("tensor_parallel_utils", "dpo_criterion", "kto_criterion")
    ),
    "transformers",
]
DPO = SimpleNamespace(
    beta=0.1, loss_type="sigmoid", label_smoothing=0.0, pref_loss_ratio=1.0, sft_loss_ratio=0.3
)
KTO = SimpleNamespace(beta=0.1, desirable_weight=1.0, undesirable_weight=0.7)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("place", PLACES)
def test_each_parallel_matmul_keeps_its_signature_and_results(place, group):
    module = importlib.import_module(f"paddlenlp.{place}")
    stock = module.parallel_matmul
    names = list(inspect.signature(stock).parameters)[2:]
    layer = paddle.nn.Linear(6, 6)  # square, so that a wrong layout gives wrong numbers
    x = layer.create_parameter([2, 3, 6])
    layer.add_parameter("x", x)
    layer.weight.is_distributed = group is not None
    layer.weight.set_value(layer.weight + paddle.distributed.get_rank())
    needs_fleet = place.split(".")[-2:] in (["chatglm", "modeling"], ["glm", "modeling"])
    calls = [dict.fromkeys(names, True), dict.fromkeys(names, False)]
    if inspect.signature(stock).parameters[names[0]].default is not inspect.Parameter.empty:
        calls.append({})

    def run(function, keywords):
        y = function(x, layer.weight, **keywords)
        return {"y": y.numpy(), **gradients(layer, y.sin().sum())}

    def plain(x, weight, **keywords):
        return x @ weight.T

    with patched():
        assert module.parallel_matmul is not stock
        assert inspect.signature(module.parallel_matmul) == inspect.signature(stock)
        for keywords in calls:
            expected = run(plain if needs_fleet and group is None else stock, keywords)
            assert_same(run(module.parallel_matmul, keywords), expected)
    assert module.parallel_matmul is stock


def test_every_importer_is_reached_and_restored(monkeypatch):
    early, late = ModuleType("early"), ModuleType("late")
    early.fused = stock = tensor_parallel_utils.fused_head_and_loss_fn
    early.layer = layer = tensor_parallel_utils.FusedHeadAndCrossEntropy
    early.ours = tp.FusedHeadAndCrossEntropy
    monkeypatch.setitem(sys.modules, "early", early)
    monkeypatch.setitem(sys.modules, "late", late)
    hidden, weight = paddle.zeros([4, HIDDEN]), paddle.create_parameter([HIDDEN, 8], "float32")
    labels, half = paddle.to_tensor([1, 2, -100, -100]), paddle.full([4], 0.5)
    arguments = (hidden, weight, None, labels, half, False, 8, 1, True, False, 2, False, -100)
    with patched() as handle:
        late.fused = transformers.fused_head_and_loss_fn
        assert early.fused is late.fused is dpo_criterion.fused_head_and_loss_fn is not stock
        assert inspect.signature(early.fused) == inspect.signature(stock)
        for function in (early.fused, early.layer.apply):
            assert float(function(*arguments)) == pytest.approx(np.log(8))
        assert transformers.parallel_linear(hidden, weight, None).shape == [4, 8]
        assert "tensor_parallel_utils.fused_head_and_loss_fn: replaced in" in str(handle)
        with pytest.raises(ValueError, match="patched already"):
            tp.patch()
        assert early.fused is not stock
    assert early.fused is late.fused is stock and early.layer is layer
    assert early.ours is tp.FusedHeadAndCrossEntropy is not layer


def preferences(size, real_zero=True):
    """Each row holds a prompt, then two responses of lengths that differ by row."""
    rng = np.random.default_rng(size)
    ids, labels = rng.integers(1, VOCAB, (2, size, LENGTH))
    if real_zero:
        labels[0, 2] = 0
    spans = np.array([[row, 1 + row % 2, 4 + row % 2, 8 - row % 3, row % 2] for row in range(size)])
    first, second = np.zeros_like(labels), np.zeros_like(labels)
    for row, start, middle, stop, _ in spans:
        first[row, start:middle] = labels[row, start:middle]
        second[row, middle:stop] = labels[row, middle:stop]
    return [paddle.to_tensor(x) for x in (ids, first, second, spans)]


def preference_step(kind, model, reference, data, spans=None, **keywords):
    ids, first, second, own_spans = data
    spans = own_spans if spans is None else spans
    if kind == "dpo":
        criterion = dpo_criterion.DPOCriterion(model.config, DPO, ignore_eos_token=True)
        labels, blanks, position = (first, second, spans[:, :4]), (None,) * 2, -1
    else:
        criterion = kto_criterion.KTOCriterion(model.config, KTO)
        labels, blanks, position = (first, second, spans), (None,) * 3, -2
    with paddle.no_grad():
        known = criterion(reference(ids, **keywords), labels + blanks)
    return gradients(model, criterion(model(ids, **keywords), labels + known)[position])


def assert_fused_matches(kind, model, reference, data, **keywords):
    expected = preference_step(kind, model, reference, data, **keywords)
    model.config.use_fused_head_and_loss_fn = reference.config.use_fused_head_and_loss_fn = True
    with patched(), no_logits(model.lm_head), no_logits(reference.lm_head):
        assert_same(preference_step(kind, model, reference, data, **keywords), expected)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", ["dpo", "kto"])
@pytest.mark.parametrize(("family", "tied"), VARIANTS)
def test_fused_preferences_match_the_unfused(family, tied, kind, size):
    assert_fused_matches(kind, tiny(family, tied), tiny(family, tied, seed=1), preferences(size))


@pytest.mark.on(2)
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_fused_preferences_match_on_ranks(kind, sequence, group):
    settings = degree(group) | {"sequence_parallel": sequence}
    assert_fused_matches(kind, tiny(**settings), tiny(seed=1, **settings), preferences(3))


@pytest.mark.on(2)
def test_fused_dpo_matches_on_a_pipe(group):
    models = [tiny(suffix="ForCausalLMPipe", seed=seed, **degree(group)) for seed in range(2)]
    expected = preference_step("dpo", *models, preferences(3))
    for model in models:
        model.config.use_fused_head_and_loss_fn = True
    with patched(), no_logits(models[0].run_function[-1]):
        assert_same(preference_step("dpo", *models, preferences(3)), expected)


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_an_output_object_and_an_unfused_reference_are_taken(kind):
    model, reference, data = tiny("Qwen2"), tiny("Qwen2", seed=1), preferences(2)
    expected = preference_step(kind, model, reference, data, return_dict=True)
    model.config.use_fused_head_and_loss_fn = True
    with patched(), no_logits(model.lm_head):
        assert_same(preference_step(kind, model, reference, data, return_dict=True), expected)


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_spans_may_count_only_labelled_tokens(kind):
    model, reference, data = tiny(), tiny(seed=1), preferences(3, real_zero=False)
    expected = preference_step(kind, model, reference, data)
    spans = data[3].numpy()
    lengths = spans[:, 3] - spans[:, 1]
    spans[:, 1:4] += (np.cumsum(lengths) - lengths - spans[:, 1])[:, None]
    for config in (model.config, reference.config):
        config.use_fused_head_and_loss_fn = config.use_sparse_head_and_loss_fn = True
    with patched(), no_logits(model.lm_head):
        found = preference_step(kind, model, reference, data, paddle.to_tensor(spans))
    assert_same(found, expected)


def test_the_stock_switch_fails_without_the_patch():
    model = tiny(use_fused_head_and_loss_fn=True)
    with pytest.raises(ValueError, match="not enough values to unpack"):
        preference_step("dpo", model, model, preferences(2))


@pytest.mark.on(2)
def test_three_steps_of_the_dpo_trainer_match(tmp_path, group):
    ids, chosen, rejected, spans = preferences(3)
    inputs = {
        "input_ids": ids,
        "position_ids": paddle.arange(LENGTH).tile([3, 1]),
        "chosen_labels": chosen,
        "rejected_labels": rejected,
        "response_indexs": spans[:, :4],
    }

    def run(**settings):
        model, schedule = tiny(**settings), paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)
        args = trainer.TrainingArguments(
            str(tmp_path),
            device="cpu",
            max_steps=3,
            logging_steps=1,
            report_to=["none"],
            tensor_parallel_degree=2,
        )
        return train(
            trl.DPOTrainer(
                model,
                lambda rows: dict(inputs),
                ref_model=tiny(seed=1, **settings),
                dpo_config=SimpleNamespace(
                    **vars(DPO), reference_free=False, lora=False, ref_model_update_steps=-1
                ),
                args=args,
                train_dataset=[{}] * 8,
                optimizers=(paddle.optimizer.SGD(schedule, model.parameters()), schedule),
            )
        )

    expected = run(**degree(group))
    with patched_trainers() as handle:
        assert_same(run(**degree(group)), expected, TRAINED)
    assert "6 of 6 losses were fused" in str(handle)
    with patched():
        assert_same(run(use_fused_head_and_loss_fn=True, **degree(group)), expected, TRAINED)


@pytest.mark.parametrize(("family", "tied"), VARIANTS)
def test_a_switched_model_still_takes_labels(family, tied):
    model, inputs = tiny(family, tied), batch(ignore_index=ignored(family))
    expected = step(model, inputs)
    with patched():
        assert_same(step(model, inputs), expected)
        model.config.use_fused_head_and_loss_fn = True
        with no_logits(model.lm_head):
            assert_same(step(model, inputs), expected)


def test_a_switched_model_still_generates():
    model, ids = tiny(use_fused_head_and_loss_fn=True), batch()["input_ids"]
    expected = generated(model, ids)
    with patched():
        assert generated(model, ids) == expected
        found = model(ids)[0].argmax(-1)
    assert paddle.equal_all(found, model(ids)[0].argmax(-1))
