"""Layers under PaddleFleet's names that make the calls of its head and loss.

PaddleFleet needs a GPU build of Paddle. As there, the head's matmul is inside a PyLayer, which
also gathers the sequence and sums the input's gradient, and its weight arrives as `weight.T`.
"""

import sys
from types import ModuleType, SimpleNamespace

import paddle
from paddle.distributed import fleet

import paddle_tp as tp
from support.steps import HIDDEN, VOCAB


class Product(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, weight, group, sliced):
        x = tp.comm.gather(x, group) if sliced else x
        ctx.values = x.detach(), weight.detach(), group, sliced
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight, group, sliced = ctx.values
        whole = tp.comm.all_reduce(gradient @ weight.T, group)
        of_weight = x.flatten(0, 1).T @ gradient.flatten(0, 1)
        return tp.comm.split(whole, group) if sliced else whole, of_weight


class ColumnParallelLinear(paddle.nn.Layer):
    def forward(self, input_, weight=None, runtime_gather_output=None):
        logits = Product.apply(input_, weight, self.tp_group, self.sequence_parallel)
        return tp.comm.gather(logits, self.tp_group, -1) if self.gather_output else logits, None


class GPTLMHead(ColumnParallelLinear):
    def __init__(self, config, group):
        super().__init__()
        self.config, self.tp_group, self.world_size = config, group, group.nranks
        self.sequence_parallel = config.sequence_parallel
        self.gather_output, self.skip_bias_add, self.bias = not config.parallel_output, False, None
        self.weight = self.create_parameter([VOCAB // group.nranks, HIDDEN])
        self.weight.is_distributed = True

    def forward(self, dict_args):
        return [self.one(hidden) for hidden in dict_args["hidden_states"]]

    def one(self, hidden):
        order = [1, 0, 2] if self.config.sequence_parallel else [0, 1, 2]
        if self.config.fused_linear_ce_loss_chunk:
            return hidden.transpose(order).contiguous(), self.weight, self.bias
        return super().forward(hidden, self.weight.T)[0].transpose(order).contiguous()


class LanguageLoss(paddle.nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.config, self.enable_parallel_cross_entropy = config, config.parallel_output
        self.loss_func = paddle.nn.CrossEntropyLoss(reduction="none")
        if config.parallel_output:
            self.loss_func = fleet.meta_parallel.ParallelCrossEntropy()

    def forward_impl(self, logits, labels):
        assert not isinstance(logits, tuple), "its own fused loss refuses a sharded vocabulary"
        mask = (labels != -100).cast("float32").reshape([-1])
        return (
            self.loss_func(logits.cast("float32"), labels).reshape([-1]) * mask
        ).sum() / mask.sum()

    def forward(self, logits, labels):
        losses = [self.forward_impl(z, labels.roll(-i, 1)) for i, z in enumerate(logits)]
        return losses[0] + 0.3 * sum(losses[1:])


class Embedding(paddle.nn.Embedding):
    """Gives the hidden states of two prediction depths, time-major under sequence parallelism."""

    group = None

    def forward(self, ids):
        hidden = super().forward(ids)
        if self.group is not None:
            hidden = tp.comm.split(hidden.transpose([1, 0, 2]), self.group)
        return {"hidden_states": [hidden, hidden.sin()]}


def install(monkeypatch):
    for cls, home in [
        (ColumnParallelLinear, "tensor_parallel.layers"),
        (GPTLMHead, "models.gpt.lm_head"),
        (LanguageLoss, "models.common.language_loss.language_loss"),
    ]:
        module = ModuleType(f"paddlefleet.{home}")
        setattr(module, cls.__name__, cls)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(cls, "__module__", module.__name__)


def gpt_model(group, **settings):
    config = SimpleNamespace(vocab_size=VOCAB, defer_embedding_wgrad_compute=False, **settings)
    embedding = Embedding(VOCAB, HIDDEN)
    embedding.group = group if config.sequence_parallel else None
    model = fleet.meta_parallel.PipelineLayer(
        [embedding, GPTLMHead(config, group)],
        topology=fleet.get_hybrid_communicate_group().topology(),
        loss_fn=LanguageLoss(config),
    )
    model.config = config
    return model
