"""PaddleFormers' own provider and Trainer, on the layers that stand in for PaddleFleet's."""

import dataclasses
import importlib
import sys
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddleformers import trainer as library
from paddleformers.utils import import_utils

from paddle_tp._paddle.wrappers import configure_pipeline
from support import fleet_like
from support.steps import (
    TRAINED,
    assert_same,
    batch,
    examples,
    make_trainer,
    patched,
    patched_trainers,
    randomise,
    weights,
)

pytestmark = pytest.mark.on(2)
PROVIDER = "paddleformers.transformers.gpt_provider"
UNCALLED = "models.gpt.gpt_layer_specs transformer.layer utils"
# A provider inherits these from PaddleFleet's config.
CONFIG = fleet_like.SETTINGS | {"pipeline_model_parallel_size": 1, "separate_mtp_headloss": False}


@pytest.fixture
def build(monkeypatch, fleets_strategy):
    """A function that has PaddleFormers' provider build a model, for its Trainer to recognise."""
    fleet_like.install(monkeypatch)
    fields = [(name, type(value), value) for name, value in CONFIG.items()]
    placeholder = type(sys.modules[PROVIDER])  # the class of those that conftest.py makes
    modules = {
        "": placeholder("paddlefleet"),
        **{f".{name}": placeholder(name) for name in UNCALLED.split()},
        ".gpt_builders": SimpleNamespace(
            gpt_builder=lambda config, **unused: fleet_like.GPTModel(config, 1)
        ),
        ".models.gpt.gpt_config": SimpleNamespace(
            GPTConfig=dataclasses.make_dataclass("GPTConfig", fields)
        ),
        ".transformer.enums": SimpleNamespace(ModelType=SimpleNamespace(encoder_or_decoder=1)),
        ".training.global_vars": SimpleNamespace(set_profile_timers=lambda timers: None),
    }
    modules[""].version = SimpleNamespace(commit="")
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"paddlefleet{name}", module)
    monkeypatch.setattr(fleet_like.LanguageLoss, "mtp_loss_tracker", {}, raising=False)
    monkeypatch.delitem(sys.modules, PROVIDER)
    with monkeypatch.context() as briefly:
        briefly.setattr(import_utils, "is_paddlefleet_available", lambda: True)
        provider = importlib.import_module(PROVIDER)
    # Only the Trainer's own module sees PaddleFleet, since the others would start its state.
    stock = import_utils.is_package_available
    monkeypatch.setattr(
        import_utils, "is_package_available", lambda name: name != "paddlefleet" and stock(name)
    )
    known = {"FleetGPTModel": fleet_like.GPTModel, "GPTModel": provider.GPTModel}
    for name, value in (known | {"is_paddlefleet_available": lambda: True}).items():
        monkeypatch.setattr(sys.modules[library.Trainer.__module__], name, value, raising=False)
    configure_pipeline(2, 2, delay_scale=True)  # as TrainingArguments does when it starts fleet
    return lambda **settings: randomise(provider.GPTModelProvider(**CONFIG | settings).provide())


def train_and_evaluate(model, folder):
    """Three steps with an evaluation after each. Returns their results, and the Trainer's log."""
    settings = {"tensor_model_parallel_size": 2, "amp_master_grad": False, "max_grad_norm": 0.0}
    settings |= {"evaluation_strategy": "steps", "eval_steps": 1, "do_eval": True}
    trainer = make_trainer(library, model, examples(12), folder, accumulate=2, **settings)
    trainer.eval_dataset, before = examples(8, seed=1), weights(model)
    recorder, log = library.TrainerCallback(), []
    recorder.on_log = lambda *args, logs, **unused: log.append(dict(logs))
    trainer.add_callback(recorder)
    trainer.train()
    losses = [entry[key] for key in ("loss", "eval_loss") for entry in log if key in entry]
    assert len(losses) == 6
    moved = {name: value - before[name] for name, value in weights(model).items()}
    return {"loss": np.array(losses), **moved}, log


@pytest.mark.parametrize(
    "settings", [{}, {"parallel_output": False, "num_nextn_predict_layers": 1}], ids=str
)
@pytest.mark.parametrize(("eval_logits", "losses"), [(True, 6), (False, 18)])
def test_training_and_evaluation_match(build, eval_logits, losses, settings, tmp_path):
    expected, _ = train_and_evaluate(build(**settings), tmp_path)
    with patched_trainers(eval_logits=eval_logits) as handle:
        assert_same(train_and_evaluate(build(**settings), tmp_path)[0], expected, TRAINED)
    losses *= 1 + settings.get("num_nextn_predict_layers", 0)
    assert str(handle).endswith(f"GPTModel: {losses} of {losses} losses were fused")


def test_evaluations_tokens_do_not_count_as_trainings(build, tmp_path):
    def entropies(eval_logits):
        with patched(model := build(), metrics=True, eval_logits=eval_logits):
            log = train_and_evaluate(model, tmp_path)[1]
        return [
            [x[key] for x in log if key in x] for key in ("token_entropy", "eval_token_entropy")
        ]

    (training, none), (also_training, evaluation) = entropies(True), entropies(False)
    assert len(training) == len(evaluation) == 3 and none == []
    assert training == also_training != evaluation


def test_evaluation_mode_returns_real_logits(build):
    with patched(model := build()):
        model.eval()
        assert model.training  # its `eval` belongs to the model that the provider copied
        assert type(model(batch())) is paddle.Tensor
