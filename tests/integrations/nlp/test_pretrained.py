"""PaddleNLP's classes, from the folders of `transformers` into shards and back."""

import re
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from tokenizers import Tokenizer

import paddle_tp as tp
from support.hugging_face import ask, assert_round_trip, next_token_loss
from support.tiny import tiny
from support.training import on_first_rank

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "finetune_smollm2.py"))
STEPS, LENGTH = 3, 15


def smollm2():
    folder = Path(on_first_rank(lambda: str(EXAMPLE["download"]())))
    return folder, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(topics["objects"]).ids


@pytest.mark.on(1, 3)
def test_smollm2_loads_with_the_loss_that_transformers_gives():
    folder, ids = smollm2()
    (expected,) = ask(("run", folder, row := [ids[: LENGTH + 1]]))
    with paddle.no_grad():
        loss = next_token_loss(EXAMPLE["load"](folder), paddle.to_tensor(row))
    assert float(loss) == pytest.approx(expected["loss"], abs=2e-5)


@pytest.mark.on(2)
def test_the_example_has_the_dense_runs_losses_and_saves_for_transformers(
    folder, monkeypatch, capsys
):
    (hub, ids), main, models = smollm2(), EXAMPLE["main"], []

    def dense_run():
        folder.mkdir()
        (folder / "text").write_text(topics["objects"], "utf-8")
        options = {"dtype": "float32", "convert_from_torch": True}
        model = transformers.LlamaForCausalLM.from_pretrained(str(hub), **options)
        return list(EXAMPLE["finetune"](model, ids, STEPS, LENGTH))

    def load(path):
        models.append(EXAMPLE["load"](path))
        return models[0]

    expected = on_first_rank(dense_run)
    monkeypatch.setitem(main.__globals__, "load", load)
    flags = [f"--steps={STEPS}", f"--length={LENGTH}", f"--save={folder / 'tuned'}"]
    monkeypatch.setattr(sys, "argv", ["", str(folder / "text"), *flags])
    main()
    losses = [float(loss) for loss in re.findall(r"step \d: loss (\S+)", capsys.readouterr().out)]
    assert losses == pytest.approx(expected, abs=1e-4)
    assert sum(int(x.size) for x in models[0].parameters()) < 0.55 * 135e6
    row = [ids[: LENGTH + 1]]
    before, after = ask(("run", hub, row), ("run", folder / "tuned", row))
    assert losses[0] == pytest.approx(before["loss"], abs=2e-5) and after["loss"] < losses[0] - 0.05
    logits = models[0].eval()(paddle.to_tensor(row))[0][..., :64]
    np.testing.assert_allclose(logits.numpy(), after["logits"], atol=2e-4)


def lazy(family, folder, **settings):
    config = getattr(transformers, f"{family}Config").from_pretrained(str(folder), **settings)
    with paddle.LazyGuard():
        model = getattr(transformers, f"{family}ForCausalLM")(config)
    assert not any(x._is_initialized() for x in model.parameters())
    return model


@pytest.mark.on(3)
def test_tiny_models_go_through_training_and_back(folder):
    def with_lora(path):
        config = LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=4, dtype="float32")
        with paddle.LazyGuard():
            return LoRAModel(lazy("Llama", path, **settings), config)

    settings = {"dtype": "float32", "rope_theta": 10000.0}
    packed = settings | {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
    builders = [
        ("Qwen2", lambda path: lazy("Qwen2", path, **settings)),
        ("Qwen2", lambda path: lazy("Qwen2", path, **packed)),
        ("Llama", with_lora),
    ]
    assert_round_trip(builders, folder)


@pytest.mark.on(2)
def test_a_lazy_model_without_weights_starts_as_the_library_would_start_it():
    config = tiny(hidden_size=64, initializer_range=0.004).config
    twin = transformers.LlamaForCausalLM(config)
    with paddle.LazyGuard():
        model = transformers.LlamaForCausalLM(config)
    for name, x in tp.nn.dense_state_dict(tp.parallelize(model)).items():
        found, expected = x.numpy(), twin.state_dict()[name].numpy()
        assert np.square(found).mean() == pytest.approx(np.square(expected).mean(), rel=0.25), name
