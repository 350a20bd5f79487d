"""`parallelize` with no plan on every PaddleFormers class that `patch` is tested on."""

from functools import partial

import pytest
from paddleformers.peft import LoRAConfig, LoRAModel

from support import every_class, families
from support.steps import batch, randomise
from support.tiny_formers import tiny

CLASSES = every_class.classes_with_labels("paddleformers")
NAMES = families.trainable("PaddleFormers", CLASSES)
# Sizes differ wherever a family allows it, so that no axis can pass for another.
SIZES = {
    "hidden_size": 72,
    "num_attention_heads": 6,
    "head_dim": 16,
    "intermediate_size": 52,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
SETTINGS = {
    "deepseek_v3": {
        "num_key_value_heads": 6,
        "q_lora_rank": 14,
        "kv_lora_rank": 18,
        "head_dim": 4,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 12,
        "v_head_dim": 10,
        "first_k_dense_replace": 1,
    },
    "glm4_moe": {"first_k_dense_replace": 1, "use_qk_norm": True},
    "gpt_oss": {"moe_intermediate_size": 52},
    "llama": {"head_dim": 12},
    "qwen2_5_vl": {
        "head_dim": 12,
        "rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 2]},
    },
} | {
    folder: {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    for folder in ("glm4v_moe", "glm_ocr", "paddleocr_vl", "qwen3_vl", "qwen3_vl_moe")
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
FAST = {
    "Llama": ("LlamaForCausalLM", {}),
    "Qwen2": ("Qwen2ForCausalLMDeprecated", {}),
    "Qwen3": ("Qwen3ForCausalLMDeprecated", {}),
    "Gemma3": ("Gemma3ForCausalLM", {}),
    "Phi3": ("Phi3ForCausalLM", {}),
    "Ernie4_5": ("Ernie4_5ForCausalLM", {}),
    "Qwen3Moe": ("Qwen3MoeForCausalLMDeprecated", {"experts": "num_experts"} | BALANCED),
    "Qwen3Moe-stacked": (
        "Qwen3MoeForCausalLMDeprecated",
        {"experts": "num_experts", "fd_fallback": True},
    ),
    "Glm4Moe": ("Glm4MoeForCausalLMDeprecated", {"experts": "n_routed_experts"}),
    "DeepseekV3": ("DeepseekV3ForCausalLM", {"experts": "n_routed_experts"}),
    "GptOss": ("GptOssForCausalLM", {"experts": "num_local_experts"}),
}


def build(name, **settings):
    folder = CLASSES[name].__module__.split(".")[2]
    model = tiny(folder, name, **SIZES | SETTINGS.get(folder, {}) | settings)
    return model, batch() | {"return_dict": True}


@pytest.mark.on(2)
@pytest.mark.parametrize("name", NAMES)
def test_each_class_is_the_dense_one_with_no_plan(name):
    families.assert_right_and_as_documented("PaddleFormers", name, partial(build, name))


def test_the_docs_list_the_exceptions_and_nine_in_ten_are_split():
    families.assert_nine_in_ten_are_split("PaddleFormers", NAMES)


@pytest.mark.on(2)
@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize("family", FAST)
def test_the_fast_step(family, sequence):
    name, settings = FAST[family]
    families.assert_fast_everywhere(partial(build, name), sequence, **settings)


def llama(tied=True):
    return build("LlamaForCausalLM", num_hidden_layers=1, tie_word_embeddings=tied)


def lora():
    model, inputs = llama(tied=False)
    config = LoRAConfig(target_modules=[".*_proj"], r=3, lora_alpha=6, dtype="float32")
    model = randomise(LoRAModel(model, config))
    model.mark_only_lora_as_trainable()
    return model, inputs


@pytest.mark.on(2)
@pytest.mark.parametrize("use", families.WORKS | families.TOUCHES_WEIGHTS)
def test_stock_code_never_takes_a_shard_for_the_whole(use):
    code = (families.WORKS | families.TOUCHES_WEIGHTS)[use]
    families.assert_dense_or_refused(llama, code, may_refuse=use not in families.WORKS)


@pytest.mark.on(2)
def test_weights_that_are_tied_after_the_split():
    def tie(model, inputs):
        model.config.tie_word_embeddings = True
        model.tie_weights()

    families.assert_dense_or_refused(partial(llama, tied=False), tie)


@pytest.mark.on(2)
@pytest.mark.parametrize("use", families.ADAPTERS)
def test_stock_code_on_lora(use):
    families.assert_dense_or_refused(lora, families.ADAPTERS[use])
