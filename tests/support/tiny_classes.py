"""A tiny model of each PaddleNLP class that has a language-model loss."""

import copy
import inspect

import numpy as np
import paddle

from support import every_class
from support.steps import LENGTH, VOCAB, randomise

# Sizes differ wherever a family allows it, so that no axis can pass for another.
HIDDEN, HEADS, INNER = 72, 6, 52
# These take labels, but for another kind of loss, or leave the loss to their caller.
NO_LANGUAGE_LOSS = """
CLIPSegForImageSegmentation DPTForDepthEstimation DPTForSemanticSegmentation ErnieCrossEncoder
ErnieCtmWordtagModel FNetForMaskedLM FNetForNextSentencePrediction FNetForPreTraining
FunnelForPreTraining ProphetNetForConditionalGeneration SpeechT5ForSpeechToSpeech
SpeechT5ForTextToSpeech ConvBertForTotalPretraining ElectraForTotalPretraining
"""
CLASSES = {
    name: cls
    for name, cls in every_class.classes_with_labels("paddlenlp").items()
    if name not in NO_LANGUAGE_LOSS.split()
}


def _each(names, value):
    return dict.fromkeys(names.split(), value)


SMALL = (
    _each("vocab_size padded_vocab_size", VOCAB)
    | _each("hidden_size d_model emb_dim n_embd embedding_size true_hidden_size", HIDDEN)
    | _each("word_embed_proj_dim intra_bottleneck_size encoder_hidden_size", HIDDEN)
    | _each("intermediate_size ffn_hidden_size d_ff d_inner n_inner feed_forward_size", INNER)
    | _each("encoder_ffn_dim decoder_ffn_dim", INNER)
    | _each("num_attention_heads n_head n_heads num_heads", HEADS)
    | _each("encoder_attention_heads decoder_attention_heads", HEADS)
    | _each("head_dim d_head kv_channels attention_head_size", HIDDEN // HEADS)
    | _each("max_position_embeddings n_positions n_ctx max_sequence_length", 32)
    | _each("pad_token_id", 0)
    | _each("bos_token_id eos_token_id decoder_start_token_id forced_eos_token_id", 2)
    | _each("num_experts num_local_experts n_routed_experts", 5)
    | _each("num_experts_per_tok multi_query_group_num num_key_value_heads", 2)
    | {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 28}
    | {"d_kv": 10, "rotary_dim": 4}
    | _each("kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim", 8)
    | {"seq_length": LENGTH, "use_cache": False}
)
DEPTHS = """
num_hidden_layers n_layer num_layers num_decoder_layers num_encoder_layers encoder_layers
decoder_layers n_layers
"""
PART = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 1}
PART |= {"num_attention_heads": HEADS, "encoder_hidden_size": HIDDEN}
VISION = {"vision_config": PART | {"image_size": 8, "patch_size": 4}}
TEXT = PART | {"vocab_size": VOCAB, "bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 0}
QUERIES = VISION | {"qformer_config": PART, "num_query_tokens": 2}
CHATGLM = {"inner_hidden_size": INNER, "gmask_token_id": 3, "mask_token_id": 4}
SETTINGS = {
    "blip": VISION | {"text_config": TEXT},
    "blip_2": QUERIES | {"text_config": TEXT | {"word_embed_proj_dim": HIDDEN}},
    "chatglm": CHATGLM,
    "codegen": {"n_head": 12},
    "gemma": {"head_dim": 10},
    "gpt": {"ignore_index": -100},
    # Its experts fail on this Paddle.
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "num_experts": 1},
    "minigpt4": QUERIES | {"text_config": TEXT},
    "nezha": {"use_relative_position": True},
    "qwen": {"seq_length": LENGTH},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 4},
    "speecht5": {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0},
    "t5": {"bos_token_id": 0},
    "visualglm": QUERIES | {"text_config": TEXT | CHATGLM},
    "yuan": _each(
        "use_loss_mask use_flash_attention reset_attention_mask reset_position_ids", False
    )
    | {
        "num_key_value_heads": HEADS,
        "eod_token": 2,
        "causal_mask": True,
        "sep_token": 3,
        "max_position_embeddings": 32,
        "dropout": 0.0,
    },
}


def config_of(cls, folder, blocks, changes):
    classes = cls.config_class.__mro__
    known = {key for each in classes for key in inspect.signature(each.__init__).parameters}
    settings = {
        key: value for key, value in (SMALL | _each(DEPTHS, blocks)).items() if key in known
    }
    if cls.__name__ == "BlipTextLMHeadModel":
        return cls.config_class(**settings)
    if cls.__name__.endswith("WithImage"):
        folder, settings["max_sequence_length"] = "chatglm", 64
    config = cls.config_class(**copy.deepcopy(settings | SETTINGS.get(folder, {}) | changes))
    if folder == "reformer":
        config.is_decoder = cls.__name__.endswith("LMHead")
    return config


def inputs_of(folder, length):
    """All that any class of this folder may ask for."""
    ids, labels = map(paddle.to_tensor, np.random.default_rng(0).integers(5, VOCAB, (2, 4, length)))
    labels[:, -2] = -1 if folder == "nezha" else -100
    positions = paddle.arange(length).tile([4, 1])
    inputs = _each("input_ids raw_input_ids first_input_ids second_input_ids", ids)
    inputs |= _each("labels masked_lm_labels generator_labels", labels)
    inputs |= _each("next_sentence_label sentence_order_label", paddle.to_tensor([0, 1, 1, 0]))
    inputs |= {"pixel_values": paddle.rand([4, 3, 8, 8]), "input_values": paddle.rand([4, 800])}
    inputs |= {"image_features": paddle.rand([4, 32, HIDDEN]), "pre_image_length": 2}
    if folder in ("chatglm", "glm", "visualglm"):
        inputs["attention_mask"] = paddle.ones([4, 1, length, length]).tril()
        inputs["position_ids"] = paddle.stack([positions, positions * 0], 1)
    if folder == "glm":
        inputs["loss_mask"] = (labels >= 0).astype("float32")
    if folder == "speecht5":
        inputs["decoder_input_ids"] = ids
    if folder in ("gptj", "unified_transformer", "unimo"):
        inputs["attention_mask"] = paddle.zeros([4, 1, length, length])
        inputs |= {"position_ids": positions, "token_type_ids": ids * 0}
    if folder in ("blip", "blip_2", "funnel", "glm", "minigpt4", "visualglm"):
        inputs["return_dict"] = True
    return inputs


def build(name, blocks=1, **settings):
    """The model, and the keywords of a call that gives its loss."""
    cls = CLASSES[name]
    folder, known = cls.__module__.split(".")[2], inspect.signature(cls.forward).parameters
    length = 40 if name.endswith("WithImage") else LENGTH  # its image takes 32 tokens
    inputs = {key: value for key, value in inputs_of(folder, length).items() if key in known}
    return randomise(cls(config_of(cls, folder, blocks, settings))), inputs
