"""A language model of no library, whose head and loss each test writes for itself."""

import paddle
from paddle.nn import functional as F

from support.steps import HIDDEN, VOCAB, randomise


def token_losses(logits, labels, **keywords):
    return F.cross_entropy(logits, labels, reduction="none", **keywords)


def masked_mean(logits, labels):
    mask = (labels != -100).astype("float32")
    return (token_losses(logits, labels).reshape(mask.shape) * mask).sum() / mask.sum()


class Plain(paddle.nn.Layer):
    """`compute(model, hidden, labels)` gives what `forward` returns."""

    def __init__(self, compute=None, inner=HIDDEN + 5):
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCAB, HIDDEN)
        self.up, self.down = paddle.nn.Linear(HIDDEN, inner), paddle.nn.Linear(inner, HIDDEN)
        self.gain, self.offset = self.create_parameter([1]), self.create_parameter([VOCAB])
        self.lm_head = paddle.nn.Linear(HIDDEN, VOCAB)
        self.compute = compute or loss_and_logits
        randomise(self)

    def forward(self, input_ids, labels=None):
        hidden = self.embedding(input_ids)
        return self.compute(self, hidden + self.down(F.silu(self.up(hidden))), labels)


def loss_and_logits(model, hidden, labels):
    logits = model.lm_head(hidden)
    return logits if labels is None else (masked_mean(logits, labels), logits)


def through(change, loss=masked_mean):
    """A model whose logits pass through `change(model, logits)` on their way to the loss."""
    return Plain(lambda model, hidden, labels: loss(change(model, model.lm_head(hidden)), labels))
