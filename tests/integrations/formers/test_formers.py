"""PaddleFormers' models on its shared head."""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddleformers import trainer as library
from paddleformers.nn.criterion import loss_utils
from paddleformers.nn.criterion.interface import CriterionLayer
from paddleformers.peft import LoRAConfig, LoRAModel
from paddleformers.peft.lora.lora_layers import LoRALinear

from paddle_tp._overrides.rows import around
from paddle_tp.fuse.site import cpu
from support.steps import (
    HIDDEN,
    LENGTH,
    TRAINED,
    VOCAB,
    assert_patch_matches,
    assert_same,
    batch,
    examples,
    gradients,
    make_trainer,
    no_logits,
    patched,
    randomise,
    step,
    train,
    wholly_fused,
)
from support.tiny_formers import tiny


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"lm_head_bias": True},
        {"use_fused_head_and_loss_fn": True},
        {"use_fused_head_and_loss_fn": True, "use_filtered_label_loss": True},
        {"loss_subbatch_sequence_length": 4},
    ],
    ids="+".join,
)
def test_the_shared_heads_settings_match(settings):
    assert_patch_matches(tiny(**settings), batch(), return_dict=False)


def test_gemmas_softcap_is_kept():
    model = tiny("gemma3_text", "Gemma3ForCausalLM", final_logit_softcapping=0.7)
    assert (
        abs(
            step(model, batch())["loss"]
            - step(tiny("gemma3_text", "Gemma3ForCausalLM"), batch())["loss"]
        )
        > 0.05
    )
    assert_patch_matches(model, batch())


def test_a_loss_mask_and_the_summed_loss_are_kept():
    model, inputs = tiny("ernie4_5", "Ernie4_5ForCausalLM"), batch()
    inputs["loss_mask"] = paddle.rand([3, LENGTH]) * (inputs["labels"] > 9).astype("float32")
    assert_patch_matches(model, inputs, return_dict=False)
    expected = float(model(**inputs, return_dict=False)[1])
    with patched(model):
        assert float(model(**inputs, return_dict=False)[1]) == pytest.approx(expected, rel=1e-5)


def test_multi_token_prediction_is_kept():
    model = tiny("deepseek_v3", "DeepseekV3ForCausalLM", num_nextn_predict_layers=1)
    inputs = batch()
    assert model.criterion.loss_type == "mtp_sft"
    assert_patch_matches(model, inputs, return_dict=False)


def test_lora_matches():
    config = LoRAConfig(target_modules=[".*o_proj.*"], r=2, dtype="float32")
    assert_patch_matches(randomise(LoRAModel(tiny(), config)), batch())


def trainer_of(model, folder, **keywords):
    return make_trainer(
        library, model, examples(12), folder, amp_master_grad=False, max_grad_norm=0.0, **keywords
    )


def test_three_trainer_steps_match(tmp_path):
    expected, model = train(trainer_of(tiny(), tmp_path, accumulate=2)), tiny()
    with patched(model), no_logits(model.lm_head):
        assert_same(train(trainer_of(model, tmp_path, accumulate=2)), expected, TRAINED)


def test_exact_averaging_equals_the_full_batch(tmp_path):
    expected, model = train(trainer_of(tiny(), tmp_path, size=4)), tiny()
    trainer = trainer_of(model, tmp_path, size=1, accumulate=4)
    with patched(model) as handle:
        handle.average_exactly(trainer)
        assert_same(train(trainer), expected, TRAINED)


DPO = SimpleNamespace(
    beta=0.1,
    loss_type="sigmoid",
    label_smoothing=0.0,
    pref_loss_ratio=1.0,
    sft_loss_ratio=0.3,
    offset_alpha=0.0,
    ignore_eos_token=False,
    normalize_logps=False,
)


def dpo_step(size, packed=False, **settings):
    model, reference = tiny(**settings), tiny(seed=1, **settings)
    ids, labels = np.random.default_rng(0).integers(0, VOCAB, (2, size, LENGTH))
    spans, before = np.array([[row, 1 + row, 5, LENGTH] for row in range(size)]), 0
    for span in spans:
        labels[span[0], : span[1]] = -100
        if packed:
            span[1:] += before - span[1]
            before = span[3]
    ids, labels, spans = map(paddle.to_tensor, (ids, labels, spans))
    criterion = CriterionLayer(model.config, loss_type="dpo")
    criterion.dpo_config = DPO
    with paddle.no_grad():
        known = criterion(reference(ids)[0], (labels, spans, None, None))
    return gradients(model, criterion(model(ids)[0], (labels, spans, *known))[-1])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_fused_dpo_matches_the_unfused(size, packed):
    expected = dpo_step(size)
    settings = {"use_fused_head_and_loss_fn": True, "use_filtered_label_loss": packed}
    with patched():
        assert_same(dpo_step(size, packed, loss_subbatch_sequence_length=4, **settings), expected)


def test_the_fused_switch_with_sub_batches_takes_an_unset_degree_for_one_rank():
    expected = step(tiny(), batch())
    model = tiny(use_fused_head_and_loss_fn=True, loss_subbatch_sequence_length=4)
    model.config.tensor_model_parallel_size = -1
    with patched():
        assert_same(step(model, batch()), expected)


@pytest.mark.parametrize("settings", [{}, {"recompute_granularity": "selective"}], ids=str)
def test_class_weights_on_the_criterion_count(settings):
    model = tiny(loss_subbatch_sequence_length=4)
    model.config.update(settings)
    weight = paddle.linspace(0.5, 3, VOCAB)
    model.criterion.loss_func = paddle.nn.CrossEntropyLoss(weight, reduction="none")
    assert_patch_matches(model, batch())


def test_a_lora_adapter_on_the_head_is_fused():
    model = tiny()
    model.lm_head = LoRALinear(HIDDEN, VOCAB, r=2, lora_alpha=4)
    model.lm_head.weight.stop_gradient = True
    assert_patch_matches(randomise(model), batch())


@pytest.mark.on(1, 2)
def test_parallel_matmul_keeps_its_signature_and_adds_a_sharded_bias(group):
    stock, layer = loss_utils.parallel_matmul, paddle.nn.Linear(6, 6)
    layer.weight.is_distributed = group is not None
    x, bias = paddle.rand([3, 6]), paddle.rand([6])
    with patched():
        assert inspect.signature(loss_utils.parallel_matmul) == inspect.signature(stock)
        found = loss_utils.parallel_matmul(x, layer.weight, bias, transpose_y=True)
    np.testing.assert_allclose(found, x @ layer.weight.T + bias, atol=1e-6)
    assert loss_utils.parallel_matmul is stock


@pytest.mark.on(2)
@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallel_llama_matches(group, sequence, switch):
    """The reference has the switch off: with it, the stock sequence-parallel loss fails."""
    settings = {
        "tensor_model_parallel_size": 2,
        "tensor_parallel_rank": group.rank,
        "tensor_parallel_output": True,
        "sequence_parallel": sequence,
    }
    expected = step(tiny(**settings), batch())
    model = tiny(use_fused_head_and_loss_fn=switch, **settings)
    assert model.lm_head.weight.shape[0] == VOCAB // 2
    with wholly_fused(model):
        assert_same(step(model, batch()), expected)


@pytest.fixture
def as_under_run(monkeypatch, fleets_strategy):
    stock = library.TrainingArguments.__post_init__
    monkeypatch.setattr(library.TrainingArguments, "__post_init__", around(cpu._start_fleet)(stock))


@pytest.mark.on("pipeline2")
@pytest.mark.parametrize("family", ["Llama", "Phi3"])
def test_three_steps_on_two_stages_match(family, tmp_path, as_under_run):
    folder, name = family.lower(), f"{family}ForCausalLMPipe"
    stock, model = (tiny(folder, name, pipeline_model_parallel_size=2) for _ in range(2))
    settings = {"accumulate": 2, "pipeline_model_parallel_size": 2}
    expected = train(trainer_of(stock, tmp_path, **settings))
    last = paddle.distributed.get_rank() == 1
    with patched(model), no_logits(model.run_function[-1]) if last else nullcontext():
        assert_same(train(trainer_of(model, tmp_path, **settings)), expected, TRAINED)


@pytest.mark.on("pipeline2")
def test_exact_averaging_on_two_stages_equals_the_full_batch(tmp_path, as_under_run):
    def trainer(size, accumulate):
        model = tiny(name="LlamaForCausalLMPipe", pipeline_model_parallel_size=2)
        settings = {"size": size, "accumulate": accumulate, "pipeline_model_parallel_size": 2}
        return trainer_of(model, tmp_path, **settings)

    expected, exact = train(trainer(4, 1)), trainer(1, 4)
    with patched(exact.model) as handle:
        handle.average_exactly(exact)
        assert_same(train(exact), expected, TRAINED)
