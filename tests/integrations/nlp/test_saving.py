"""PaddleNLP's ways to save and load, on split models."""

import numpy as np
import paddle
import pytest
from paddlenlp import peft
from paddlenlp import trainer as library
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import LlamaForCausalLM

import paddle_tp as tp
from paddle_tp.comm import roll_call
from support.steps import VOCAB, randomise
from support.tiny import tiny
from support.trainers import assert_resumes, assert_same_weights, dense_arrays, trainer_of
from support.training import from_all, on_first_rank

pytestmark = pytest.mark.on(2)
SETTINGS = {"num_hidden_layers": 1, "fuse_attention_qkv": True, "fuse_attention_ffn": True}
SPLIT = {"tensor_parallel_degree": 2}


def dense(lora=False):
    model = tiny(**SETTINGS)
    if lora:
        config = LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=4, dtype="float32")
        model = LoRAModel(model, config)
    return model


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("unified", [False, True], ids=["default", "unified"])
def test_the_trainer_resumes_exactly_and_then_saves_the_dense_model(unified, lora, folder):
    trainer = assert_resumes(
        library, lambda: tp.parallelize(dense(lora)), folder, unified_checkpoint=unified, **SPLIT
    )
    for merge in (True, False):
        trainer.save_model(path := str(folder / f"saved-{merge}"), merge_tensor_parallel=merge)
        from_all(None)
        if lora:
            loaded = LoRAModel.from_pretrained(dense(), path)
        else:
            loaded = LlamaForCausalLM.from_pretrained(path)
        assert_same_weights(loaded, trainer.model)


def test_the_trainer_resumes_and_saves_a_model_of_no_library(folder):
    class Plain(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = tp.nn.VocabParallelEmbedding(VOCAB, 4)
            self.head = tp.nn.ColumnParallelLinear(4, VOCAB, has_bias=True, gather_output=True)

        def forward(self, input_ids, labels):
            return paddle.nn.functional.cross_entropy(self.head(self.table(input_ids)), labels)

    trainer = assert_resumes(library, Plain, folder, **SPLIT)
    trainer.save_model(str(folder / "saved"))
    saved = paddle.load(str(folder / "saved" / "model_state.pdparams"), return_numpy=True)
    np.testing.assert_equal(dict(saved), dense_arrays(trainer.model))


@pytest.mark.parametrize("kind", ["LoKr", "VeRA"])
def test_other_adapters_are_saved_dense(kind, folder):
    on_first_rank(lambda: dense().config.save_pretrained(str(folder)))
    lokr = {"lokr_dim": 2, "base_model_name_or_path": str(folder)}
    options = {"r": 2} if kind == "VeRA" else lokr
    config = getattr(peft, f"{kind}Config")(target_modules=[".*_proj"], dtype="float32", **options)
    model = randomise(getattr(peft, f"{kind}Model")(dense(), config))
    expected = {name: x.numpy() for name, x in model.get_trainable_state_dict().items()}
    tp.parallelize(model).save_pretrained(str(folder))
    (path,) = folder.glob("*.pdparams")
    np.testing.assert_equal(dict(paddle.load(str(path), return_numpy=True)), expected)


def test_an_option_that_would_lose_shards_is_refused_before_training(folder):
    model = tp.parallelize(dense())
    options = {"save_sharded_model": True, "save_on_each_node": True, "ordered_save_group_size": 1}
    for name, value in options.items():
        trainer = trainer_of(library, model, folder, **SPLIT, **{name: value})
        with pytest.raises(ValueError, match=f"With {name}={value}"):
            trainer.train()


def test_save_pretrained_gives_the_dense_model_or_raises(folder, group, monkeypatch):
    model = tp.parallelize(dense())
    with monkeypatch.context() as patch:
        patch.setattr(roll_call, "SECONDS", 0.2)
        if group.rank == 0:
            with pytest.raises(RuntimeError, match="must call save_pretrained"):
                model.save_pretrained(str(folder))
    assert from_all(folder.exists()) == [False, False]
    for safe in (False, True):
        model.save_pretrained(path := str(folder / str(safe)), safe_serialization=safe)
        assert_same_weights(LlamaForCausalLM.from_pretrained(path), dense())
    tp.nn.load_pretrained(other := tp.parallelize(tiny(seed=1, **SETTINGS)), path)
    assert_same_weights(other, model)


def test_a_packed_model_loads_paddlenlps_own_file_of_an_unpacked_one(folder):
    plain, ids = tiny(num_hidden_layers=1, seed=1), paddle.to_tensor([[1, 2, 3, 4]])
    tp.parallelize(plain).save_pretrained(str(folder), safe_serialization=True)
    tp.nn.load_pretrained(model := tp.parallelize(dense()), folder)
    assert float(model(ids, labels=ids)[0]) == pytest.approx(float(plain(ids, labels=ids)[0]))
