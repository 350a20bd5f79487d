"""examples/tensor_parallel_llama.py."""

import runpy
from pathlib import Path

import pytest

import paddle_tp as tp

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel_llama.py"


@pytest.mark.on(2)
def test_the_example_learns_with_the_dense_models_losses(monkeypatch):
    train = runpy.run_path(str(EXAMPLE))["train"]
    losses = train(3)
    monkeypatch.setattr(tp, "parallelize", lambda model, **options: model)
    assert losses == pytest.approx(train(3), abs=1e-4)
    assert losses[-1] < losses[0]
