"""`parallelize` with no plan on every PaddleNLP class that `patch` is tested on."""

from functools import partial

import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel

from support import families
from support.steps import randomise
from support.tiny_classes import CLASSES, build

NAMES = families.trainable("PaddleNLP", CLASSES)
PACKED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
FAST = {
    "Llama": ("LlamaForCausalLM", {}),
    "Llama-packed": ("LlamaForCausalLM", PACKED),
    "Qwen2": ("Qwen2ForCausalLM", {}),
    "Mistral": ("MistralForCausalLM", {}),
    "Gemma": ("GemmaForCausalLM", {}),
    "Mixtral": (
        "MixtralForCausalLM",
        {"experts": "num_local_experts", "output_router_logits": True, "router_aux_loss_coef": 0.5},
    ),
    "GPT": ("GPTForCausalLM", {}),
    "GPT-packed": ("GPTForCausalLM", {"fuse_attention_qkv": True}),
    "BERT": ("BertForMaskedLM", {}),
}


@pytest.mark.on(2)
@pytest.mark.parametrize("name", NAMES)
def test_each_class_is_the_dense_one_with_no_plan(name):
    families.assert_right_and_as_documented("PaddleNLP", name, partial(build, name, 2))


def test_the_docs_list_the_exceptions_and_nine_in_ten_are_split():
    families.assert_nine_in_ten_are_split("PaddleNLP", NAMES)


@pytest.mark.on(2)
@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
@pytest.mark.parametrize("family", FAST)
def test_the_fast_step(family, sequence):
    name, settings = FAST[family]
    families.assert_fast_everywhere(partial(build, name, 2), sequence, **settings)


def tied_llama():
    return build("LlamaForCausalLM", tie_word_embeddings=True)


def adapted(model, **options):
    config = LoRAConfig(target_modules=[".*_proj"], r=3, lora_alpha=6, dtype="float32", **options)
    model = LoRAModel(model, config)
    model.mark_only_lora_as_trainable()
    return model


def lora(**options):
    model, inputs = build("LlamaForCausalLM")
    return randomise(adapted(model, **options)), inputs


@pytest.mark.on(2)
@pytest.mark.parametrize("use", families.WORKS | families.TOUCHES_WEIGHTS)
def test_stock_code_never_takes_a_shard_for_the_whole(use):
    code = (families.WORKS | families.TOUCHES_WEIGHTS)[use]
    families.assert_dense_or_refused(tied_llama, code, may_refuse=use not in families.WORKS)


@pytest.mark.on(2)
@pytest.mark.parametrize("use", families.ADAPTERS)
def test_stock_code_on_lora(use):
    families.assert_dense_or_refused(lora, families.ADAPTERS[use])


@pytest.mark.on(2)
@pytest.mark.parametrize("option", ["pissa", "lora_use_mixer", "use_mora", "use_quick_lora"])
def test_variants_of_lora(option):
    """PiSSA's first forward takes an SVD of the weight, rewrites it, and notes that it has."""
    families.assert_dense_or_refused(partial(lora, **{option: True}), lambda model, inputs: None)


@pytest.mark.on(2)
def test_lora_that_is_added_after_the_split():
    def use(model, inputs):
        adapted(model)

    families.assert_dense_or_refused(tied_llama, use)
