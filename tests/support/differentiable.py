"""Every public differentiable op, beside its twin in plain Paddle ops on dense tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle.nn import functional

import paddle_tp as tp
from paddle_tp.ops import grid
from support.grids import block, cuts_of, grid_layout
from support.twins import affine, normal, whole

N, K, V, RANKS = 5, 7, 9, 2
LABELS = np.array([8, 0, 3, 3, 5])
IDS = np.array([[0, 8], [1, 2], [7, 3], [4, 5], [6, 0]])
TEACHER = np.log(np.array([[0.5, 0.2], [0.1, 0.1], [0.3, 0.6], [0.2, 0.4], [0.7, 0.1]]))
TEACHER_HIDDEN, TEACHER_WEIGHT = normal((N, K), (K, V), seed=5)


@dataclass(frozen=True)
class Op:
    """`inputs` are (dense shape, cut), and a cut takes a dense array to this rank's block."""

    name: str
    ours: Callable
    plain: Callable
    inputs: tuple
    result: Callable = whole


def group():
    return tp.tensor_parallel_group()


def along(axis):
    return lambda array: np.array_split(array, RANKS, axis)[group().rank]


def own_row(array):
    """For values that differ between the ranks, which the twin stacks along a first axis."""
    return array[group().rank]


def on_grid(index, order=1):
    """One of X, W, the bias and Y. With `order=-1`, its transpose."""
    if order == 1:
        return lambda array: cuts_of(grid_layout())[index](array)
    return lambda array: cuts_of(grid_layout())[index](array.T).T


def by_features(array):
    return block(grid_layout(), [[grid_layout().features]])(array)


def labels():
    return paddle.to_tensor(LABELS)


def constant(array, like):
    dtype = "float64" if like.dtype == paddle.float64 else "float32"
    return paddle.to_tensor(np.array(array, dtype)).astype(like.dtype)


def marked(weight):
    weight.is_distributed = True
    return weight


def holding(layer, weight):
    """The layer's forward pass, with `weight` in place of its own."""
    layer._parameters["weight"] = weight
    return layer(labels())


def for_each_rank(x):
    return paddle.stack([x] * RANKS)


def log_softmax(*head):
    return functional.log_softmax(affine(*head))


def picked(scores, ids=LABELS[:, None]):
    return paddle.take_along_axis(functional.log_softmax(scores), paddle.to_tensor(ids), 1)


def losses(*head):
    return -picked(affine(*head)).flatten()


def entropy(*head):
    return -(log_softmax(*head).exp() * log_softmax(*head)).sum(-1)


def distilled(*head):
    teacher = functional.log_softmax(constant(TEACHER_HIDDEN @ TEACHER_WEIGHT, head[0]))
    return (teacher.exp() * (teacher - log_softmax(*head))).sum(-1).mean()


def distilled_from_top_k(*head):
    def with_tail(log_probs):
        return paddle.concat([log_probs, (1 - log_probs.exp().sum(-1, keepdim=True)).log()], -1)

    teacher, student = with_tail(constant(TEACHER, head[0])), with_tail(picked(affine(*head), IDS))
    return (teacher.exp() * (teacher - student)).sum(-1).mean()


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias


def collective(name, plain, shape, cut, result):
    return Op(name, lambda x: getattr(tp.comm, name)(x, group()), plain, ((shape, cut),), result)


def head(function, pick=whole, **options):
    return lambda x, w, b: pick(function(x, w, labels(), b, group=group(), **options))


def paddlenlps(function):
    settings = None, False, V, RANKS, True, False, 4, False, -100
    return lambda x, w, b: function(x, marked(w), b, labels(), *settings)


def distillation(x, w, b):
    teacher = constant(TEACHER_HIDDEN, x), constant(along(1)(TEACHER_WEIGHT), w)
    return tp.linear_distillation(x, w, *teacher, bias=b, group=group())


def top_k_distillation(x, w, b):
    teacher = paddle.to_tensor(TEACHER, "float32"), paddle.to_tensor(IDS)
    return tp.linear_top_k_distillation(x, w, *teacher, b, group=group())


def selected(x, w, b):
    return tp.linear_log_probs(x, w, labels(), b, group=group(), ids=paddle.to_tensor(IDS)).selected


def over_group(function, **options):
    return lambda *inputs: function(*inputs, group(), **options)


def over_grid(function, *arguments, **options):
    return lambda *inputs: function(*inputs, *arguments, grid_layout(), **options)


def grid_head(function, pick=whole):
    return lambda x, w, b: pick(function(x, w, labels(), b, grid_layout()))


def mean_loss(*head):
    return losses(*head).mean()


def log_probs_of(result):
    return result.log_probs


def loss_of_logits(z):
    return -picked(z).mean()


COLUMNS = ((N, K), whole), ((K, V), along(1)), ((V,), along(0))
SLICE_AND_COLUMNS = ((N, K), along(0)), *COLUMNS[1:]
ROWS = ((N, K), along(1)), ((K, V), along(0)), ((V,), whole)
NORM = ((N, K), along(0)), ((K,), whole), ((K,), whole)
LOGITS = (((N, V), along(1)),)
column, row = tp.ops.column_parallel_linear, tp.ops.row_parallel_linear
first_axis = partial(paddle.sum, axis=0)

# fmt: off
ON_A_GROUP = [
    collective("copy", for_each_rank, (N, K), whole, own_row),
    collective("all_reduce", first_axis, (RANKS, N, K), own_row, whole),
    collective("split", paddle.clone, (N, K), whole, along(0)),
    collective("gather", paddle.clone, (N, K), along(0), whole),
    collective("all_gather", for_each_rank, (N, K), along(0), own_row),
    collective("reduce_scatter", first_axis, (RANKS, N, K), own_row, along(0)),
    Op("column_parallel_linear", over_group(column), affine, COLUMNS, along(1)),
    Op("column_parallel_linear:sequence", over_group(column, sequence_parallel=True), affine,
       SLICE_AND_COLUMNS, along(1)),
    Op("row_parallel_linear", over_group(row), affine, ROWS),
    Op("row_parallel_linear:sequence", over_group(row, sequence_parallel=True), affine, ROWS,
       along(0)),
    Op("layer_norm", over_group(tp.ops.layer_norm), layer_norm, NORM, along(0)),
    Op("rms_norm", over_group(tp.ops.rms_norm), rms_norm, NORM[:2], along(0)),
    Op("VocabParallelEmbedding", lambda w: holding(tp.nn.VocabParallelEmbedding(V, K), w),
       lambda w: functional.embedding(labels(), w), (((V, K), along(0)),)),
    Op("linear_cross_entropy", head(tp.linear_cross_entropy), mean_loss, COLUMNS),
    Op("linear_cross_entropy:none", head(tp.linear_cross_entropy, reduction="none"), losses,
       COLUMNS),
    Op("linear_cross_entropy:sequence", head(tp.linear_cross_entropy, sequence_parallel=True),
       mean_loss, SLICE_AND_COLUMNS),
    Op("linear_cross_entropy:metrics", head(tp.linear_cross_entropy, lambda r: r[0], metrics=True),
       mean_loss, COLUMNS),
    Op("linear_log_probs", head(tp.linear_log_probs, log_probs_of), lambda *h: -losses(*h),
       COLUMNS),
    Op("linear_log_probs:entropy", head(tp.linear_log_probs, lambda r: r.entropy, entropy=True),
       entropy, COLUMNS),
    Op("linear_log_probs:selected", selected, lambda *h: picked(affine(*h), IDS), COLUMNS),
    Op("linear_distillation", distillation, distilled, COLUMNS),
    Op("linear_top_k_distillation", top_k_distillation, distilled_from_top_k, COLUMNS),
    Op("vocab_parallel_cross_entropy",
       lambda z: tp.vocab_parallel_cross_entropy(z, labels(), group=group(), reduction="mean"),
       loss_of_logits, LOGITS),
    Op("ParallelCrossEntropy", lambda z: tp.nn.ParallelCrossEntropy()(z, labels()),
       lambda z: -picked(z), LOGITS),
    Op("fused_head_and_loss_fn", paddlenlps(tp.fused_head_and_loss_fn), mean_loss, COLUMNS),
    Op("FusedHeadAndCrossEntropy", paddlenlps(tp.FusedHeadAndCrossEntropy.apply), mean_loss,
       COLUMNS),
    Op("parallel_linear", lambda x, w, b: tp.parallel_linear(x, marked(w), b), affine, COLUMNS,
       along(1)),
    Op("parallel_matmul", lambda x, w: tp.parallel_matmul(x, marked(w), False),
       lambda x, w: x @ w.T, (((N, K), whole), ((V, K), along(0)))),
]

X, Y = ((N, K), on_grid(0)), ((N, V), on_grid(3))
BLOCKS = X, ((K, V), on_grid(1)), ((V,), on_grid(2))
VECTORS = X, ((K,), by_features), ((K,), by_features)

ON_A_GRID = [
    Op("grid.linear", over_grid(grid.linear), affine, BLOCKS, on_grid(3)),
    Op("grid.matmul", over_grid(grid.matmul, transpose_x=True), lambda x, y: x.T @ y, (X, Y),
       on_grid(1)),
    Op("grid.add_vector", over_grid(grid.add_vector), paddle.add, VECTORS[:2], on_grid(0)),
    Op("grid.multiply_vector", over_grid(grid.multiply_vector), paddle.multiply, VECTORS[:2],
       on_grid(0)),
    Op("grid.sum_over", over_grid(grid.sum_over, 0), first_axis, (X,), by_features),
    Op("grid.layer_norm", over_grid(grid.layer_norm), layer_norm, VECTORS, on_grid(0)),
    Op("grid.rms_norm", over_grid(grid.rms_norm), rms_norm, VECTORS[:2], on_grid(0)),
    Op("GridEmbedding", lambda w: holding(tp.nn.GridEmbedding(V, K, layout=grid_layout()), w),
       lambda w: functional.embedding(labels(), w), (((V, K), on_grid(1, -1)),), on_grid(0)),
    Op("grid.cross_entropy", lambda z: grid.cross_entropy(z, labels(), grid_layout()),
       loss_of_logits, (Y,)),
    Op("grid.linear_cross_entropy", grid_head(grid.linear_cross_entropy), mean_loss, BLOCKS),
    Op("grid.linear_log_probs", grid_head(grid.linear_log_probs, log_probs_of),
       lambda *h: -losses(*h), BLOCKS),
]
# fmt: on
