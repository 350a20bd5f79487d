"""PaddleNLP's two mixtures of experts were written for an older Paddle, and fail on 3.3.

They fail in their routers, far from the head. The old behaviour is restored for those modules only.
"""

import paddle
import pytest
from paddlenlp.transformers import moe_gate
from paddlenlp.transformers.mixtral import modeling as mixtral


class OlderPaddle:
    def __getattr__(self, name):
        return getattr(paddle, name)

    def cumsum(self, x, **keywords):
        return paddle.cumsum(x, **keywords).astype(x.dtype)

    def where(self, condition, *values):
        found = paddle.where(condition, *values)
        return found if values else tuple(index.reshape([-1, 1]) for index in found)


@pytest.fixture(autouse=True)
def routers_that_run(monkeypatch):
    for module in (moe_gate, mixtral):
        monkeypatch.setattr(module, "paddle", OlderPaddle())
