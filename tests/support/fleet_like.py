"""Layers under PaddleFleet's names that make the calls of its model, head and loss.

PaddleFleet needs a GPU build of Paddle. These follow `models/gpt/{gpt_model,lm_head}.py`,
`models/common/language_loss/language_loss.py`, `tensor_parallel/layers.py` and
`triton_ops/fused_linear_cross_entropy` in its source. As there, the head's matmul is inside a
PyLayer, which also gathers the sequence and sums the input's gradient, and its weight arrives as
`weight.T`. Under `gpt_model_use_experimental_version` the loss of logits is a mean by sequence,
while that of the head's factors stays a mean over tokens.
"""

import sys
from types import ModuleType, SimpleNamespace

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, ScheduleNode
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp
from paddle.nn import functional as F

import paddle_tp as tp
from support.steps import HIDDEN, VOCAB

SETTINGS = {
    "vocab_size": VOCAB,
    "defer_embedding_wgrad_compute": False,
    "fused_linear_ce_loss_chunk": 0,
    "gpt_model_use_experimental_version": False,
    "num_nextn_predict_layers": 0,
    "parallel_output": True,
    "sequence_parallel": False,
}


class Node(paddle.nn.Layer):
    def build_schedule_node(self):
        return ScheduleNode(self.forward, name=type(self).__name__)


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


class ColumnParallelLinear(Node):
    def forward(self, input_, weight=None, runtime_gather_output=None):
        if self.config.gpt_model_use_experimental_version:
            return F.linear(AllGatherOp.apply(input_) if self.tp_group else input_, weight), None
        logits = Product.apply(input_, weight, self.tp_group, self.sequence_parallel)
        return tp.comm.gather(logits, self.tp_group, -1) if self.gather_output else logits, None


class GPTLMHead(ColumnParallelLinear):
    def __init__(self, config, group):
        super().__init__()
        self.config, self.tp_group, self.world_size = config, group, group.nranks if group else 1
        self.sequence_parallel = config.sequence_parallel
        self.gather_output, self.skip_bias_add, self.bias = not config.parallel_output, False, None
        self.weight = self.create_parameter([VOCAB // self.world_size, HIDDEN])
        self.weight.is_distributed = group is not None

    def forward(self, dict_args):
        hidden = dict_args["hidden_states"]
        if self.config.num_nextn_predict_layers:
            return [self.one(hidden), self.one(hidden.sin())]
        return self.one(hidden)

    def one(self, hidden):
        order = [1, 0, 2] if self.config.sequence_parallel else [0, 1, 2]
        if self.config.fused_linear_ce_loss_chunk:
            return hidden.transpose(order).contiguous(), self.weight, self.bias
        logits = super().forward(hidden, self.weight.T)[0]
        if self.config.gpt_model_use_experimental_version:
            return logits
        return logits.transpose(order).contiguous()


class LigerFusedLinearCrossEntropyFunction(paddle.autograd.PyLayer):
    """Each token's loss. Backward scales all tokens by the largest of their gradients."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, bias, ignore_index, reduction, chunks, aligned):
        assert reduction == "none" and bias is None and not weight.is_distributed
        log_probs = F.log_softmax(hidden @ weight.T)
        counts = (labels != ignore_index).astype("float32")[:, None]
        hot = F.one_hot(labels.clip(0), VOCAB) * counts
        slope = log_probs.exp() * counts - hot
        ctx.gradients = slope @ weight, slope.T @ hidden
        return -(log_probs * hot).sum(-1)

    @staticmethod
    def backward(ctx, gradient):
        return *(x * gradient.max() for x in ctx.gradients), None


class LanguageLoss(Node):
    def __init__(self, config, group):
        super().__init__()
        self.config = config
        self.enable_parallel_cross_entropy = config.parallel_output and group is not None
        self.loss_func = paddle.nn.CrossEntropyLoss(reduction="none")
        if self.enable_parallel_cross_entropy:
            self.loss_func = fleet.meta_parallel.ParallelCrossEntropy()

    def forward_impl(self, logits, labels):
        mask = (labels != -100).cast("float32")
        if isinstance(logits, tuple):
            assert not self.enable_parallel_cross_entropy
            hidden, weight, bias = logits
            each = LigerFusedLinearCrossEntropyFunction.apply(
                hidden.flatten(0, 1), weight, labels.flatten(), bias, -100, "none", 4, False
            )
            return (each * mask.flatten()).sum() / mask.sum()
        each = self.loss_func(logits.cast("float32"), labels).reshape(mask.shape) * mask
        if self.config.gpt_model_use_experimental_version:
            return (each.sum(-1) / mask.sum(-1)).mean()
        return each.sum() / mask.sum()

    def forward(self, logits, labels):
        if not isinstance(logits, list):
            return self.forward_impl(logits, labels)
        losses = [self.forward_impl(z, labels.roll(-i, 1)) for i, z in enumerate(logits)]
        return losses[0] + 0.3 * sum(losses[1:])


class GPTEmbedding(Node):
    """Under sequence parallelism, it slices the axis that the head will gather."""

    def __init__(self, config, group):
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCAB, HIDDEN)
        self.group = group if config.sequence_parallel else None
        self.order = [0, 1, 2] if config.gpt_model_use_experimental_version else [1, 0, 2]

    def forward(self, dict_args):
        hidden = self.embedding(dict_args["input_ids"])
        if self.group is not None:
            hidden = tp.comm.split(hidden.transpose(self.order), self.group)
        return {"hidden_states": hidden}


class Block(Node):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(HIDDEN, HIDDEN)

    def forward(self, dict_args):
        return {"hidden_states": (x := dict_args["hidden_states"]) + self.linear(x).tanh()}


class GPTModel(fleet.meta_parallel.PipelineLayer):
    def __init__(self, config, blocks=0, **keywords):
        group, hybrid = tp.tensor_parallel_group(), fleet.get_hybrid_communicate_group()
        layers = [LayerDesc(GPTEmbedding, config, group), *[LayerDesc(Block)] * blocks]
        super().__init__(
            [*layers, LayerDesc(GPTLMHead, config, group)],
            topology=hybrid.topology(),
            loss_fn=LanguageLoss(config, group),
            **keywords,
        )
        self.config = config

    def overlapped_forward_backward(
        self, chunk, inputs, loss_node, earlier, earlier_loss, gradients, scaler, p2p_async_handle
    ):
        """It builds new chunks of the nodes, so whatever is set on a chunk is lost."""
        gradients = gradients if earlier_loss is None else earlier_loss.backward()
        if p2p_async_handle is not None:
            p2p_async_handle.forward_handle_wait()
            p2p_async_handle.backward_handle_wait()
        outputs = fleet.meta_parallel.ScheduleChunk(list(chunk.nodes)).forward(inputs)
        gradients = fleet.meta_parallel.ScheduleChunk(list(earlier.nodes)).backward(gradients)
        if p2p_async_handle is not None:
            outputs = fleet.meta_parallel.dict_to_tuple_helper(outputs)
            p2p_async_handle.forward_async_comm(outputs)
            p2p_async_handle.backward_async_comm(gradients)
        return outputs, None if loss_node is None else loss_node.forward(outputs), gradients


def install(monkeypatch, module_class=ModuleType):
    for cls, home in [
        (ColumnParallelLinear, "tensor_parallel.layers"),
        (GPTLMHead, "models.gpt.lm_head"),
        (GPTModel, "models.gpt"),
        (LanguageLoss, "models.common.language_loss.language_loss"),
        (LigerFusedLinearCrossEntropyFunction, "triton_ops.fused_linear_cross_entropy"),
    ]:
        module = module_class(f"paddlefleet.{home}")
        setattr(module, cls.__name__, cls)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(cls, "__module__", module.__name__)


def config(**settings):
    return SimpleNamespace(**SETTINGS | settings)
