"""A tiny model of each PaddleNLP class that has a language-model loss."""

import inspect

import paddle
import pytest

from support import every_class
from support.steps import HIDDEN, LENGTH, VOCAB, batch, randomise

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
CAUSES = {}


def _each(names, value):
    return dict.fromkeys(names.split(), value)


SMALL = (
    _each("vocab_size padded_vocab_size", VOCAB)
    | _each("hidden_size d_model n_embd embedding_size true_hidden_size", HIDDEN)
    | _each("word_embed_proj_dim intra_bottleneck_size encoder_hidden_size", HIDDEN)
    | _each("intermediate_size ffn_hidden_size d_ff d_inner n_inner feed_forward_size", 48)
    | _each("encoder_ffn_dim decoder_ffn_dim", 48)
    | _each("num_hidden_layers n_layer num_layers num_decoder_layers num_encoder_layers", 1)
    | _each("encoder_layers decoder_layers", 1)
    | _each("num_attention_heads n_head num_heads num_key_value_heads", 4)
    | _each("encoder_attention_heads decoder_attention_heads", 4)
    | _each("head_dim d_kv d_head kv_channels attention_head_size rotary_dim", 8)
    | _each("max_position_embeddings n_positions n_ctx max_sequence_length", 32)
    | _each("pad_token_id", 0)
    | _each("bos_token_id eos_token_id decoder_start_token_id forced_eos_token_id", 2)
    | _each("num_experts num_local_experts n_routed_experts", 4)
    | _each("num_experts_per_tok multi_query_group_num", 2)
    | _each("moe_intermediate_size shared_expert_intermediate_size", 16)
    | _each("kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim", 8)
    | {"seq_length": LENGTH, "use_cache": False}
)
SETTINGS = {}


def small(config_class, **settings):
    known = {key for cls in config_class.__mro__ for key in inspect.signature(cls.__init__).parameters}
    return {key: value for key, value in SMALL.items() if key in known} | settings


def build(name):
    cls = CLASSES[name]
    folder = cls.__module__.split(".")[2]
    config = cls.config_class(**small(cls.config_class, **SETTINGS.get(folder, {})))
    inputs, known = batch(ignore_index=7), inspect.signature(cls.forward).parameters
    inputs["labels"][:, -2] = -1 if folder == "nezha" else -100
    inputs |= _each("next_sentence_label sentence_order_label", paddle.to_tensor([0, 1, 1]))
    inputs["masked_lm_labels"] = inputs["labels"]
    return randomise(cls(config)), {key: x for key, x in inputs.items() if key in known}


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_fused_or_says_why_not(name):
    every_class.assert_as_documented("PaddleNLP", name, lambda: build(name), CAUSES)


def test_the_docs_list_these_classes_and_nine_in_ten_are_fused():
    every_class.assert_docs_list_nothing_else("PaddleNLP", CLASSES)
