"""The CPU back end draws in NumPy, by blocks. It must pick the ids that Paddle's ops pick."""

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from support.cases import random_head


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("top_p", [None, 0.6])
def test_one_seed_draws_the_same_ids_on_both_back_ends(group, tokens, top_p):
    case, drawn = random_head((tokens,), vocab=1300, bias_scale=1.0, softcap=30.0), []
    case.bias[:300] = case.bias[-5:] = -np.inf
    for backend in ("cpu", "portable"):
        paddle.seed(7)
        keywords = case.keywords(group) | {"backend": backend, "top_p": top_p}
        drawn.append(tp.linear_sample(*case.tensors(group), **keywords).numpy())
    np.testing.assert_array_equal(*drawn)
    assert np.isfinite(case.bias[drawn[0]]).all()
