"""A tiny model of each PaddleFormers class."""

import importlib

from support.steps import HIDDEN, LENGTH, VOCAB, randomise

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
    "glm_ocr": ROPE | {"partial_rotary_factor": 1.0},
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


def tiny(folder="llama", name="LlamaForCausalLM", seed=0, **settings):
    cls = getattr(importlib.import_module(f"paddleformers.transformers.{folder}.modeling"), name)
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
