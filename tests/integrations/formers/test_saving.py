"""PaddleFormers' ways to save and load, on split models."""

from types import SimpleNamespace

import paddle
import pytest
from paddleformers import trainer as library
from paddleformers.peft import LoRAConfig, LoRAModel

import paddle_tp as tp
from paddle_tp._undo import swapped
from paddle_tp.comm import roll_call
from support.tiny_formers import tiny
from support.trainers import assert_resumes, assert_same_weights, trainer_of
from support.training import from_all

pytestmark = pytest.mark.on(2)
SPLIT = {"tensor_model_parallel_size": 2, "amp_master_grad": False}
LLAMA, PACKED = ("llama", "LlamaForCausalLM"), ("phi3", "Phi3ForCausalLM")


@pytest.fixture(autouse=True)
def trainer_on_cpus(monkeypatch):
    """It moves inputs and loaded shards to a GPU, and expects `amp_master_grad`'s wrapper."""
    monkeypatch.setattr(paddle.Tensor, "cuda", lambda self, *args, **kwargs: self)
    stock = library.Trainer._wrap_distributed_optimizer

    def wrap(trainer, *args, **kwargs):
        with swapped(trainer, optimizer=SimpleNamespace(_inner_opt=trainer.optimizer)):
            return stock(trainer, *args, **kwargs)

    monkeypatch.setattr(library.Trainer, "_wrap_distributed_optimizer", wrap)


def dense(family=LLAMA, lora=False, **settings):
    model = tiny(*family, num_hidden_layers=1, **settings)
    if lora:
        config = LoRAConfig(target_modules=[".*_proj"], r=2, lora_alpha=4, dtype="float32")
        model = LoRAModel(model, config)
    return model


def split(model):
    return tp.parallelize(model, example=(paddle.to_tensor([[1, 2, 3, 4]]),))


def opened(family, path):
    return type(model := dense(family)).from_pretrained(path, config=model.config, dtype="float32")


@pytest.mark.parametrize(
    ("family", "lora"),
    [(LLAMA, False), (PACKED, False), (PACKED, True)],
    ids=["apart", "packed", "lora"],
)
def test_the_trainer_resumes_exactly_and_then_saves_the_dense_model(family, lora, folder):
    trainer = assert_resumes(library, lambda: split(dense(family, lora)), folder, **SPLIT)
    trainer.save_model(path := str(folder / "saved"), merge_tensor_parallel=True)
    from_all(None)
    loaded = LoRAModel.from_pretrained(dense(family), path) if lora else opened(family, path)
    assert_same_weights(loaded, trainer.model)


@pytest.mark.parametrize(
    "option", [{"save_checkpoint_format": "unified_checkpoint"}, {"load_from_hf": True}], ids=str
)
def test_an_option_that_would_misplace_shards_is_refused_before_training(option, folder):
    trainer = trainer_of(library, split(dense()), folder, **SPLIT, **option)
    with pytest.raises(ValueError, match=f"With {next(iter(option))}="):
        trainer.train()


def test_save_pretrained_gives_the_dense_model_or_raises(folder, group, monkeypatch):
    model = split(dense(PACKED))
    with monkeypatch.context() as patch:
        patch.setattr(roll_call, "SECONDS", 0.2)
        if group.rank == 0:
            with pytest.raises(RuntimeError, match="must call save_pretrained"):
                model.save_pretrained(str(folder))
    assert from_all(folder.exists()) == [False, False]
    model.save_pretrained(str(folder))
    from_all(None)
    assert_same_weights(opened(PACKED, str(folder)), dense(PACKED))
    tp.nn.load_pretrained(other := split(dense(PACKED, seed=1)), folder)
    assert_same_weights(other, model)
    split(dense()).save_pretrained(str(folder / "old"), save_checkpoint_format="")
    tp.nn.load_pretrained(other := dense(seed=1), folder / "old")
    assert_same_weights(other, dense())
