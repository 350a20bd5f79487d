"""PaddleFormers' classes, from the folders of `transformers` into shards and back."""

import importlib
import json
from functools import partial

import paddle
import pytest
from paddleformers.peft import LoRAConfig, LoRAModel
from safetensors.numpy import load_file

import paddle_tp as tp
from support.hugging_face import assert_round_trip
from support.tiny_formers import tiny
from support.trainers import assert_same_weights
from support.training import from_all


def lazy(family, name, folder):
    cls = getattr(importlib.import_module(f"paddleformers.transformers.{family}.modeling"), name)
    settings = json.loads((folder / "config.json").read_text())
    config = cls.config_class(**settings | {"dtype": "float32", "use_cache": False})
    config.fuse_rms_norm = False
    with paddle.LazyGuard():
        return cls(config)


@pytest.mark.on(3)
def test_tiny_models_go_through_training_and_back(folder):
    def with_lora(path):
        config = LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=4, dtype="float32")
        return LoRAModel(lazy("llama", "LlamaForCausalLM", path), config)

    builders = [
        ("Llama", with_lora),
        ("Qwen2", partial(lazy, "qwen2", "Qwen2ForCausalLMDeprecated")),
        ("Qwen3", partial(lazy, "qwen3", "Qwen3ForCausalLMDeprecated")),
    ]
    assert_round_trip(builders, folder)


@pytest.mark.on(2)
def test_stacked_experts_are_stored_as_the_library_stores_them(folder, monkeypatch):
    monkeypatch.setattr(paddle.Tensor, "cuda", lambda self: self)  # Paddle's gathering calls it
    build = partial(tiny, "qwen3_moe", "Qwen3MoeForCausalLMDeprecated", num_hidden_layers=1)
    build().save_pretrained(str(folder / "theirs"))
    from_all(None)
    model = tp.parallelize(build(seed=1), weights=folder / "theirs")
    tp.nn.save_pretrained(model, folder / "ours")
    theirs, ours = (
        {k: x for path in (folder / name).glob("*.safetensors") for k, x in load_file(path).items()}
        for name in ("theirs", "ours")
    )
    assert sorted(ours) == sorted(theirs) and "model.layers.0.mlp.experts.3.up_proj.weight" in ours
    assert all((ours[name] == x.astype("float32")).all() for name, x in theirs.items())
    (twin := build()).model.layers[0].mlp.gate.weight.set_value(
        ours["model.layers.0.mlp.gate.weight"].T.copy()  # the library rounds it to bfloat16
    )
    assert_same_weights(model, twin)
