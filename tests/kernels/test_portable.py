"""How often the portable back end goes through an array of a chunk's logits."""

import math
from collections import Counter

import paddle

import paddle_tp as tp

CHUNKS, CHUNK, VOCAB = 2, 24, 640
OPERATORS = ("add", "sub", "mul", "truediv", "rsub", "rmul", "neg", "lt", "le", "gt", "ge")
VIEWS_AND_PICKS = {"reshape", "take_along_axis", "index_put_"}


def test_plain_cross_entropy_takes_at_most_five_such_ops_a_chunk_beside_matmuls(monkeypatch):
    large = Counter()

    def count(owner, name):
        function = getattr(owner, name)

        def counting(*args, **kwargs):
            sizes = [math.prod(x.shape) for x in args if isinstance(x, paddle.Tensor)]
            if CHUNK * VOCAB in sizes and name not in VIEWS_AND_PICKS:
                large[name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)

    for name in dir(paddle._C_ops):
        if not name.startswith("_") and callable(getattr(paddle._C_ops, name)):
            count(paddle._C_ops, name)
    for name in OPERATORS:
        count(paddle.Tensor, f"__{name}__")  # these do not go through `_C_ops`
    hidden, weight = paddle.randn([CHUNKS * CHUNK, 8]), paddle.randn([8, VOCAB])
    hidden.stop_gradient = weight.stop_gradient = False
    labels = paddle.arange(CHUNKS * CHUNK)
    tp.linear_cross_entropy(hidden, weight, labels, chunk_size=CHUNK, backend="portable").backward()
    assert large["exp_"] == CHUNKS
    assert sum(n for name, n in large.items() if name != "matmul") <= 5 * CHUNKS, large
