"""`parallelize` on PaddleNLP's stock models."""

import copy

import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel

import paddle_tp as tp
from support.plain_models import assert_same_step, assert_trains_alike, batch
from support.steps import no_logits, randomise
from support.tiny import generated, tiny

HEADS = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
PACKED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
either_way = pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])


def loss_of(model, ids):
    return model(ids, labels=ids.flip(1))[0]


@pytest.mark.on(2, 3, 4)
@either_way
@pytest.mark.parametrize("packed", [False, True], ids=["apart", "packed"])
def test_llama_trains_and_generates_as_the_dense_one(sequence, packed, group):
    settings = HEADS | (PACKED if packed else {})
    model = tiny(tied=packed, num_hidden_layers=2 if group.nranks == 2 else 1, **settings)
    twin = copy.deepcopy(model)
    tp.parallelize(model, sequence_parallel=sequence)
    assert sum(p.size for p in model.parameters()) < 0.6 * sum(p.size for p in twin.parameters())
    with no_logits(model.lm_head):
        assert_trains_alike(model, twin, loss_of)
    model.eval()
    twin.eval()
    assert generated(model, batch(3) + 1) == generated(twin, batch(3) + 1)


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen2", PACKED),
        ("Llama", {"recompute": True, "recompute_granularity": "full", "use_cache": False}),
        ("Llama", {"recompute": True, "recompute_granularity": "full_attn", "use_cache": False}),
    ],
    ids=["qwen2", "recompute", "recompute-attention"],
)
def test_the_example_passes_and_so_does_a_step(family, settings):
    model, twin = (tiny(family, **settings) for _ in range(2))
    for layer in model.sublayers():
        if hasattr(layer, "enable_recompute"):
            layer.enable_recompute = settings.get("recompute", False)
    tp.parallelize(model, sequence_parallel=True, example={"input_ids": batch()})
    assert_same_step(copy.deepcopy(model), twin, loss_of=loss_of)


@pytest.mark.on(2)
def test_paddlenlps_lora():
    config = LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=4, dtype="float32")
    model, twin = (randomise(LoRAModel(tiny(), config)) for _ in range(2))
    for each in (model, twin):
        each.mark_only_lora_as_trainable()
    tp.parallelize(model, sequence_parallel=True)
    assert_same_step(model, twin, loss_of=loss_of)
