"""A tiny model of each PaddleNLP family."""

import paddle
from paddlenlp import transformers

from support.steps import HIDDEN, LENGTH, VOCAB, randomise

GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SETTINGS = {
    "Llama": GROUPED,
    "Qwen2": GROUPED,
    "Qwen2Moe": GROUPED
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "Mistral": GROUPED,
    "Mixtral": GROUPED | {"num_local_experts": 4},
    "Gemma": GROUPED | {"head_dim": 8},
    "QWen": {"intermediate_size": 48, "kv_channels": 8},
    "GPT": {"intermediate_size": 48} | NO_DROPOUT,
    "Bloom": {"n_layer": 2, "n_head": 4, "hidden_dropout": 0.0, "attention_dropout": 0.0},
}
CAN_TIE = ("Llama", "Qwen2", "Gemma")
ALWAYS_TIED = ("GPT", "Bloom")
VARIANTS = [(name, name in ALWAYS_TIED) for name in SETTINGS] + [(name, True) for name in CAN_TIE]


def tiny(family="Llama", tied=False, suffix="ForCausalLM", seed=0, **settings):
    common = {
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 32,
        "seq_length": LENGTH,
        "tie_word_embeddings": tied,
    }
    config = getattr(transformers, f"{family}Config")(**(common | SETTINGS[family] | settings))
    return randomise(getattr(transformers, family + suffix)(config), seed)


def generated(model, ids):
    settings = {"max_new_tokens": 4, "pad_token_id": 0, "use_cache": True}
    return model.generate(ids, attention_mask=paddle.ones_like(ids), **settings)[0].tolist()


def degree(group):
    if group is None:
        return {}
    return {"tensor_parallel_degree": group.nranks, "tensor_parallel_rank": group.rank}


def ignored(family):
    return 0 if family == "GPT" else -100
