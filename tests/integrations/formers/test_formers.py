"""PaddleFormers' models on its shared head."""

import importlib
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

import paddle_tp as tp
from paddle_tp.compat.patch.families import FAMILIES, FORMERS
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
)

ROWS = {family.model.split(".")[2]: family for family in FAMILIES if family.library == FORMERS}
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32,
    "max_sequence_length": LENGTH,
    "pad_token_id": 0,
    "fuse_rms_norm": False,
    "use_cache": False,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
GLM_EXPERTS = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
ROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
SETTINGS = {
    "deepseek_v3": GLM_EXPERTS
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "rope_scaling": {"rope_type": "default", "factor": 1.0},
        "num_nextn_predict_layers": 0,
    },
    "ernie4_5_moe": {
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": 16,
        "moe_group": "dummy",
        "moe_layer_start_index": 2,  # its experts have no CPU kernels
        "num_nextn_predict_layers": 0,
    },
    "glm4_moe": GLM_EXPERTS,
    "glm4v_moe": GLM_EXPERTS | ROPE | {"partial_rotary_factor": 1.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "paddleocr_vl": ROPE,
    "qwen2_5_vl": ROPE,
    "qwen2_moe": QWEN_EXPERTS,
    "qwen3_moe": QWEN_EXPERTS,
    "qwen3_next": QWEN_EXPERTS | {"layer_types": ["full_attention"] * 2},
    "qwen3_vl": ROPE,
    "qwen3_vl_moe": QWEN_EXPERTS | ROPE,
}
VISION = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "num_attention_heads": 2,
    "out_hidden_size": HIDDEN,
}


def tiny(folder="llama", name=None, seed=0, **settings):
    module, own_name = ROWS[folder].model.rsplit(".", 1)
    cls = getattr(importlib.import_module(module), name or own_name)
    settings = COMMON | SETTINGS.get(folder, {}) | settings
    parts = getattr(cls.config_class, "sub_configs", {})
    if "text_config" in parts:
        settings = {"text_config": settings}
    if "vision_config" in parts:
        settings["vision_config"] = dict(VISION)
    config = cls.config_class(**settings)
    config.fuse_rms_norm = False
    config.num_nextn_predict_layers = settings.get("num_nextn_predict_layers", 0)
    return randomise(cls(config), seed)


@pytest.mark.parametrize("folder", ROWS)
def test_loss_and_gradients_match(folder):
    assert_patch_matches(tiny(folder), batch(), return_dict=True)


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
    model = tiny("gemma3_text", final_logit_softcapping=0.7)
    assert abs(step(model, batch())["loss"] - step(tiny("gemma3_text"), batch())["loss"]) > 0.05
    assert_patch_matches(model, batch())


def test_a_loss_mask_and_the_summed_loss_are_kept():
    model, inputs = tiny("ernie4_5"), batch()
    inputs["loss_mask"] = paddle.rand([3, LENGTH]) * (inputs["labels"] > 9).astype("float32")
    assert_patch_matches(model, inputs, return_dict=False)
    expected = float(model(**inputs, return_dict=False)[1])
    with patched(model):
        assert float(model(**inputs, return_dict=False)[1]) == pytest.approx(expected, rel=1e-5)


def test_multi_token_prediction_is_kept():
    model = tiny("deepseek_v3", num_nextn_predict_layers=1)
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


def test_a_dpo_model_is_sent_to_the_other_patch():
    model = tiny()
    model.criterion = CriterionLayer(model.config, loss_type="dpo")
    with pytest.raises(ValueError, match=r"'dpo' loss.*with no model"):
        tp.patch(model)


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
@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallel_llama_matches(group, sequence):
    model = tiny(
        tensor_model_parallel_size=2,
        tensor_parallel_rank=group.rank,
        tensor_parallel_output=True,
        sequence_parallel=sequence,
    )
    assert model.lm_head.weight.shape[0] == VOCAB // 2
    assert_patch_matches(model, batch())


@pytest.mark.on("pipeline2")
@pytest.mark.parametrize("folder", ["llama", "phi3"])
def test_three_steps_on_two_stages_match(folder, tmp_path):
    name = ROWS[folder].model.rsplit(".", 1)[1] + "Pipe"
    strategy = paddle.distributed.fleet.fleet._user_defined_strategy
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
    stock, model = (tiny(folder, name, pipeline_model_parallel_size=2) for _ in range(2))
    settings = {"accumulate": 2, "pipeline_model_parallel_size": 2}
    expected = train(trainer_of(stock, tmp_path, **settings))
    last = paddle.distributed.get_rank() == 1
    with patched(model), no_logits(model.run_function[-1]) if last else nullcontext():
        assert_same(train(trainer_of(model, tmp_path, **settings)), expected, TRAINED)
