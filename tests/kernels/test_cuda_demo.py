"""The main job on the path that GPU users take: strict ranks, and the CUDA back end."""

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from paddle_tp.cli import model as gpt
from paddle_tp.cli.corpus import Corpus, read_text
from paddle_tp.comm.groups import is_gloo

VOCAB, SAMPLES, STEPS = 255, 2, 5


def train(layout, backend):
    """Each step's loss and gradient norm. The rarer words of the demo's text share one id."""
    words = Corpus.of(read_text(None)).ids
    corpus, history = Corpus(np.where(words < VOCAB, words, 0), VOCAB), []
    paddle.seed(0)
    model = gpt.pipelined(gpt.Config(VOCAB, layout))
    runner = tp.pipeline.Runner(model, 1, chunk_size=32, backend=backend)
    optimizer = paddle.optimizer.AdamW(2e-3, epsilon=1e-6, parameters=model.parameters())
    for step in range(STEPS):
        ids = corpus.batch(step, SAMPLES, gpt.CONTEXT + 1)
        batch = paddle.to_tensor(ids[:, :-1].flatten()), paddle.to_tensor(ids[:, 1:].copy())
        loss = runner.forward_backward(*batch)
        history.append((loss, float(tp.nn.clip_grad_norm_(model.parameters(), 1.0))))
        optimizer.step()
        optimizer.clear_grad()
    return np.array(history).T


@pytest.mark.slow
@pytest.mark.on(2)
@pytest.mark.backends("cuda")
def test_the_demos_model_trains_on_two_strict_ranks_as_on_the_cpu(backend, group):
    assert not is_gloo(group), "these ranks must be strict"
    losses, norms = train("sequence", backend)
    expected_losses, expected_norms = train("sequence", "cpu")
    assert losses[-1] < losses[0] - 0.3
    np.testing.assert_allclose(losses, expected_losses, rtol=0, atol=1e-4)
    np.testing.assert_allclose(norms, expected_norms, rtol=1e-4)
