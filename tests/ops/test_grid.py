"""The 2D and 3D layouts, on 2 x 2, 3 x 3 and 2 x 2 x 2 ranks, with uneven sizes.

Every case runs on 2 x 2. The larger grids cost several times as much, so the cube gets the cases
in which its collectives differ, and 3 x 3 those that need more than two panels.
"""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed import fleet

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp._tools.workloads import saved_bytes
from paddle_tp.comm import Grid, Layout, traffic
from paddle_tp.ops import grid
from support import reference
from support.cases import TOLERANCE, assert_close, numbers, random_head, tensor
from support.grids import block, cuts_of, grid_layout
from support.twins import affine, check_twin, normal, whole

pytestmark = pytest.mark.on(1, 4)
also_cube, everywhere = pytest.mark.on(1, 4, 8), pytest.mark.on(1, 4, 8, 9)
FROZEN = [{"frozen": (0,)}, {"frozen": (1,)}]
HALVES = [{"dtype": "float16"}, {"dtype": "bfloat16"}]
VARIANTS = [pytest.param({}, marks=also_cube), *FROZEN, *HALVES]
N, K, M = 13, 11, 19


@pytest.fixture
def layout():
    return grid_layout()


def check_linear(layout, tokens=(N,), bias=(M,), **variant):
    layout = layout if bias else layout.output
    *cuts, result = cuts_of(layout, len(tokens) + 1)
    inputs = normal((*tokens, K), (K, M), bias)
    check_twin(partial(grid.linear, layout=layout), affine, inputs, cuts, result, **variant)


@everywhere
@pytest.mark.parametrize(("tokens", "bias"), [((N,), (M,)), ((5, 2), None), ((1,), (M,))], ids=str)
def test_linear(layout, tokens, bias):
    check_linear(layout, tokens, bias)


@also_cube
@pytest.mark.parametrize("variant", [*FROZEN, *HALVES, {"dtype": "float64"}], ids=str)
def test_linear_with_frozen_inputs_and_in_other_dtypes(layout, variant):
    check_linear(layout, **variant)


@pytest.mark.parametrize("variant", [pytest.param({}, marks=everywhere), *FROZEN, *HALVES], ids=str)
def test_transposed_matmuls(layout, variant):
    x, weight, _, y = cuts_of(layout)
    function = partial(grid.matmul, layout=layout, transpose_y=True)
    cuts = x, lambda array: weight(array.T).T
    check_twin(function, lambda a, b: a @ b.T, normal((N, K), (M, K)), cuts, y, **variant)
    function = partial(grid.matmul, layout=layout, transpose_x=True)
    check_twin(function, lambda a, b: a.T @ b, normal((N, K), (N, M)), (x, y), weight, **variant)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_ops_along_the_features(layout, variant):
    x, vector = cuts_of(layout)[0], block(layout, [[layout.features]])
    for function, dense in [
        (grid.add_vector, torch.add),
        (grid.multiply_vector, torch.mul),
        (grid.rms_norm, lambda x, w: torch.rms_norm(x, [K], w, 1e-6)),
        (partial(grid.layer_norm, bias=None), lambda x, w: torch.layer_norm(x, [K], w)),
    ]:
        function = partial(function, layout=layout)
        check_twin(function, dense, normal((N, K), (K,)), (x, vector), x, **variant)
    function, inputs = partial(grid.layer_norm, layout=layout), normal((N, K), (K,), (K,))
    dense = lambda x, w, b: torch.layer_norm(x, [K], w, b)  # noqa: E731
    check_twin(function, dense, inputs, (x, vector, vector), x, **variant)


def test_float16_statistics_do_not_overflow(layout):
    x = layout.shard(tensor(np.full((4, 1024), 8.0), "float16"))
    assert not numbers(grid.layer_norm(x, None, None, layout)).any()
    assert (numbers(grid.rms_norm(x, None, layout)) == 1).all()


@also_cube
def test_sums(layout):
    x, inputs = cuts_of(layout)[0], normal((N, K))
    for axis, left in enumerate([[layout.features], layout.tokens]):
        function, dense = (
            partial(grid.sum_over, axis=axis, layout=layout),
            partial(torch.sum, dim=axis),
        )
        check_twin(function, dense, inputs, [x], block(layout, [left]))
    check_twin(lambda x: layout.grid.all_reduce(x.sum()), torch.sum, inputs, [x], whole)


@also_cube
def test_sharding_and_gathering(layout):
    cut = cuts_of(layout, 3)[0]
    check_twin(layout.shard, torch.clone, normal((N, 2, K)), [whole], cut)
    check_twin(layout.gather, torch.clone, normal((N, 2, K)), [cut], whole)


LOSSES = [
    pytest.param({}, marks=also_cube),
    pytest.param(
        {"reduction": "none", "shift": True, "transpose_y": True, "bias": None}, marks=also_cube
    ),
    {"reduction": "sum", "token_weight": np.arange(15).reshape(3, 5) % 3 / 2, "softcap": 4.0},
    {"class_weight": np.linspace(0.5, 2, M), "label_smoothing": 0.1, "z_loss": 0.01},
    {"labels": np.where(np.arange(15).reshape(3, 5) == 14, 2, -100)},
    {"trainable": ("hidden",), "reduction": "none"},
    {"dtype": "bfloat16", "transpose_y": True},
]


@pytest.mark.parametrize("options", LOSSES, ids="-".join)
def test_the_losses(layout, options):
    case = random_head((3, 5), K, M, bias_scale=2).but(**options)
    keywords, labels = case.keywords(None), tensor(case.labels)
    del keywords["group"]
    x, weight, bias, logits = cuts_of(layout)
    inputs = [case.hidden.reshape(15, K), case.weight, case.bias]
    frozen = (1, 2) if case.trainable == ("hidden",) else ()

    def dense(*leaves):
        scores = case.scores(leaves).reshape(3, 5, M)
        return reference.cross_entropy(scores, case.labels, **case.options)

    def fused(hidden, weight, bias):
        weight = weight.t() if keywords.get("transpose_y") else weight
        return grid.linear_cross_entropy(hidden, weight, labels, bias, layout, **keywords)

    check_twin(fused, dense, inputs, (x, weight, bias), whole, case.dtype, frozen)
    keywords.pop("transpose_y", None)
    check_twin(
        lambda z: grid.cross_entropy(z, labels, layout.output, **keywords),
        lambda z: dense(z, torch.eye(M, dtype=z.dtype), None),
        normal((15, M)),
        [logits],
        whole,
        case.dtype,
    )


@also_cube
def test_losses_of_fewer_tokens_than_the_grid_has_parts(layout):
    labels, (x, weight, bias, _) = np.array([3]), cuts_of(layout)
    loss = partial(grid.linear_cross_entropy, layout=layout)
    for function in (
        lambda h, w, b: grid.linear_log_probs(h, w, tensor(labels), b, layout).log_probs,
        lambda h, w, b: -loss(h, w, tensor(labels), b, reduction="none"),
        lambda h, w, b: -loss(h, w, tensor(labels), b).unsqueeze(0),
    ):
        check_twin(
            function,
            lambda *leaves: reference.log_probs(affine(*leaves), labels)[0],
            normal((1, K), (K, M), (M,)),
            (x, weight, bias),
            whole,
        )


@pytest.mark.parametrize("mode", [nullcontext, tp.unchecked], ids=["checked", "unchecked"])
def test_metrics_and_selected_ids(layout, mode):
    case = random_head((4, 3), 6, M)
    ids = np.random.default_rng(0).integers(0, M, (4, 3, 2))
    dense = case.hidden.reshape(12, 6), case.weight, case.bias
    hidden, weight, bias = (tensor(cut(x)) for cut, x in zip(cuts_of(layout), dense, strict=False))
    head = hidden, weight, tensor(case.labels), bias, layout
    with mode():
        loss, metrics = grid.linear_cross_entropy(*head, shift=True, metrics=True)
        selected = grid.linear_log_probs(*head, shift=True, ids=tensor(ids)).selected

    scores = torch.tensor(affine(*dense)).reshape(4, 3, M)
    log_probs, labels = scores.log_softmax(-1).numpy()[:, :-1], case.labels[:, 1:]
    counts = labels != -100
    assert_close(loss, reference.cross_entropy(scores, case.labels, shift=True))
    assert int(metrics.tokens) == counts.sum()
    assert_close(metrics.entropy, -(np.exp(log_probs) * log_probs).sum(-1)[counts].mean())
    assert_close(metrics.accuracy, (log_probs.argmax(-1) == labels)[counts].mean())
    assert (
        metrics.prediction.numpy()[:, :-1] == np.where(counts, log_probs.argmax(-1), -100)
    ).all()
    expected = np.take_along_axis(log_probs, ids[:, 1:], -1) * counts[..., None]
    assert_close(selected, np.pad(expected, [(0, 0), (0, 1), (0, 0)]))


def dense_model():
    layers = paddle.nn
    dense = layers.Sequential(
        layers.Embedding(M, K), layers.LayerNorm(K), layers.Linear(K, 23), layers.Linear(23, K)
    )
    for parameter in dense.parameters():
        parameter.set_value(paddle.randn(parameter.shape) / 2)
    return dense


def grid_model(dense, layout):
    return paddle.nn.Sequential(
        nn.GridEmbedding.from_dense(dense[0], layout=layout),
        nn.GridLayerNorm.from_dense(dense[1], layout=layout),
        nn.GridLinear.from_dense(dense[2], layout=layout),
        nn.GridLinear.from_dense(dense[3], layout=layout.output),
    )


@everywhere
def test_a_tied_model_matches_dense(layout, group):
    dense = dense_model()
    model, ids = grid_model(dense, layout), np.arange(15).reshape(5, 3)
    head = model[0].tied_head()
    table, scale, shift, *rest = leaves = [reference.leaf(p.numpy()) for p in dense.parameters()]
    x = affine(affine(torch.layer_norm(table[ids], [K], scale, shift), *rest[:2]), *rest[2:])
    expected = reference.cross_entropy(x @ table.T, ids, shift=True)
    expected.backward()

    hidden = model(tensor(ids))
    assert_close(layout.output.gather(head(hidden)), x @ table.T)
    scored = head.log_probs(hidden, tensor(ids), entropy=True)
    assert_close(scored.entropy, reference.log_probs(x @ table.T, ids)[2], floor=1)
    assert (scored.prediction.numpy() == (x @ table.T).argmax(-1).numpy()).all()
    loss = head(hidden, tensor(ids), shift=True)
    loss.backward()
    assert_close(loss, expected)
    norm = np.sqrt(sum(leaf.grad.square().sum().item() for leaf in leaves))
    assert_close(nn.clip_grad_norm_(model.parameters(), None), np.array(norm))

    # Fleet's own clipping must count each repeated vector once too.
    clip = paddle.nn.ClipGradByGlobalNorm(norm / 2)
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)
    (fleet.distributed_optimizer(optimizer) if group else optimizer).step()
    for after, leaf in zip(nn.dense_state_dict(model).values(), leaves, strict=True):
        assert_close(after, leaf - leaf.grad / 2)


class TwinRMSNorm(paddle.nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.epsilon = self.create_parameter([K]), 0.1
        self.weight.set_value(tensor(weight))


def test_the_rms_norm_layer_and_its_deep_copy_match_dense(layout):
    x, weight = normal((N, K), (K,))
    leaf = reference.leaf(weight)
    expected = torch.rms_norm(torch.tensor(x), [K], leaf, 0.1)
    expected.sum().backward()
    original = nn.GridRMSNorm.from_dense(TwinRMSNorm(weight), layout=layout)
    layer = copy.deepcopy(original)
    y = layout.gather(layer(layout.shard(tensor(x))))
    y.sum().backward()
    assert_close(y, expected)
    assert original.weight.grad is None and layer.layout == layout
    assert_close(layer.weight.grad, block(layout, [[layout.features]])(leaf.grad.numpy()))
    assert_close(nn.clip_grad_norm_(layer.parameters(), None), leaf.grad.norm())


@also_cube
def test_an_untied_head_with_a_bias(layout):
    twin, hidden = paddle.nn.Linear(K, M), paddle.randn([N, K])
    twin.bias.set_value(paddle.randn([M]))
    head = nn.GridLMHead.from_dense(twin, layout=layout)
    assert_close(layout.output.gather(head(layout.shard(hidden))), numbers(twin(hidden)))
    expected = reference.cross_entropy(torch.tensor(numbers(twin(hidden))).double(), np.arange(N))
    assert_close(head(layout.shard(hidden), paddle.arange(N)), expected, TOLERANCE["float32"])


@pytest.mark.on(4, 8, 9)
def test_bytes_sent_follow_the_formula_and_what_is_held_falls_as_one_over_p(layout, group):
    ranks, hidden, tokens = group.nranks, 72, 288
    first = nn.GridLinear(hidden, 4 * hidden, has_bias=False, layout=layout)
    second = nn.GridLinear(4 * hidden, hidden, has_bias=False, layout=layout.output)
    x = layout.shard(paddle.ones([tokens, hidden])).detach()
    x.stop_gradient = False
    assert first.weight.size == second.weight.size == 4 * hidden**2 // ranks
    assert saved_bytes(lambda: second(first(x))) == 4 * 5 * tokens * hidden // ranks
    with traffic.recording() as messages:
        second(first(x)).sum().backward()
    expected = {4: 5.25, 8: 3.875, 9: 21 * 2 / 9}[ranks] * tokens * hidden * 4
    assert sum(message.bytes_sent for message in messages) == pytest.approx(expected, rel=0.02)


@pytest.mark.on(4)
def test_bad_input_on_one_rank_fails_on_the_whole_grid(layout, group):
    odd = group.rank == group.nranks - 1
    x, weight = (
        tensor(cut(a)) for cut, a in zip(cuts_of(layout), normal((N, K), (K, M)), strict=False)
    )
    with pytest.raises(ValueError, match=r"x is not split over .* another layout"):
        grid.matmul(paddle.ones([x.shape[0] + 2 * odd, x.shape[1]]), weight, layout)
    with pytest.raises(ValueError, match=r"x has shape \[13, 12\] and y \[11, 19\]"):
        grid.matmul(layout.shard(paddle.ones([N, 12])), weight, layout)
    with pytest.raises(TypeError, match="x is int64"):
        grid.matmul(x.astype("int64") if odd else x, weight, layout)
    with pytest.raises(ValueError, match=r"labels holds 19, outside the vocabulary"):
        grid.linear_cross_entropy(x, weight, paddle.to_tensor([0] * 12 + [M]), None, layout)
    with pytest.raises(ValueError, match=r"called grid.layer_norm where rank 3 called grid.rms"):
        grid.rms_norm(x, None, layout) if odd else grid.layer_norm(x, None, None, layout)
    with pytest.raises(ValueError, match="ids holds 19"):
        nn.GridEmbedding(M, K, layout=layout)(paddle.to_tensor([0, M if odd else 1]))


@pytest.mark.on(3)
def test_a_rank_count_that_forms_no_grid_names_those_that_do():
    with pytest.raises(ValueError, match=r"2D grid needs 1, 4, 9, 16, .* but there are 3"):
        Layout.square()
    with pytest.raises(ValueError, match=r"3D grid needs 1, 8, 27, 64, .* but there are 3"):
        Layout.cube()
    with pytest.raises(ValueError, match="needs 4 tensor-parallel ranks, but fleet has 3"):
        Grid(r=2, c=2)


@pytest.mark.on(3)
def test_a_3d_grid_need_not_be_a_cube():
    layout = Layout(Grid(i=3, w=1, o=1), ("w", "i"), "o")
    for each in (layout, layout.output):
        check_linear(each)
        test_the_losses(each, {})
