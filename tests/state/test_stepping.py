"""Paddle's own optimizer code gives the dense model's result on shards, or an error."""

import copy
import math
import re

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import optimizer as optim
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc
from paddle.nn import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue, utils

import paddle_tp as tp
from paddle_tp import nn, pipeline
from paddle_tp.comm.traffic import recording
from paddle_tp.state import drift
from support.cases import assert_close, numbers, tensor
from support.training import distributed, from_all

pytestmark = pytest.mark.on(2)
X = np.random.default_rng(0).normal(size=(6, 4))


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.mlp = paddle.nn.Linear(4, 4), MLP()
        self.norm = paddle.nn.LayerNorm(4)

    def forward(self, x):
        return (self.norm(self.mlp(self.first(x))) * x).square().mean()


class MLP(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = paddle.nn.Linear(4, 7), paddle.nn.Linear(4, 7)
        self.down_proj = paddle.nn.Linear(7, 4)

    def forward(self, x):
        return self.down_proj(paddle.tanh(self.gate_proj(x)) * self.up_proj(x))


def split(model, way="parallelize"):
    if way != "layers":  # the plan leaves `first` replicated
        plan = None if way == "no plan" else {"mlp": tp.plan.MLP()}
        return tp.parallelize(model, plan, example=(tensor(X),))
    for name in ("gate_proj", "up_proj"):
        dense = getattr(model.mlp, name)
        setattr(model.mlp, name, nn.ColumnParallelLinear.from_dense(dense, gather_output=False))
    dense = model.mlp.down_proj
    model.mlp.down_proj = nn.RowParallelLinear.from_dense(dense, input_is_parallel=True)
    return model


def twins(way="parallelize"):
    dense = Net()
    return dense, split(copy.deepcopy(dense), way)


def train(model, optimizer, steps=3, before_step=lambda model: None):
    for _ in range(steps):
        model(tensor(X)).backward()
        with paddle.no_grad():
            before_step(model)
        optimizer.step()
        optimizer.clear_grad()


def assert_twins(dense, model):
    for name, x in nn.dense_state_dict(model).items():
        assert_close(x, numbers(dense.state_dict()[name]), 1e-4, name)


class Momentum(optim.Momentum):
    """Someone's own optimizer under a known name, whose update takes a singular value."""

    def _append_optimize_op(self, block, pair):
        p, gradient = pair
        velocity = self._get_accumulator("velocity", p)
        velocity.set_value(velocity / 2 + gradient)
        p.set_value(p - 0.1 * velocity / paddle.linalg.svd(paddle.atleast_2d(velocity))[1][0])


def in_groups(p):
    return [{"params": p[:3], "grad_clip": ClipGradByGlobalNorm(0.02)}, {"params": p[3:]}]


OPTIMIZERS = {
    "global norm": lambda p: optim.AdamW(0.1, epsilon=0.01, parameters=p, grad_clip=GLOBAL),
    "own norm": lambda p: optim.SGD(1.0, p, grad_clip=ClipGradByNorm(0.05)),
    "value": lambda p: optim.SGD(1.0, p, grad_clip=ClipGradByValue(0.05)),
    "groups": lambda p: optim.SGD(1.0, in_groups(p), grad_clip=GLOBAL),
    "Lamb": lambda p: optim.Lamb(0.1, parameters=p, epsilon=0.01, grad_clip=GLOBAL),
    "Lamb in groups": lambda p: optim.Lamb(0.1, parameters=in_groups(p), epsilon=0.01),
    "Lars": lambda p: paddle.incubate.optimizer.LarsMomentumOptimizer(1.0, 0.9, 0.05, 0.01, p),
    "unknown": lambda p: Momentum(parameters=p),
    "LookAhead": lambda p: paddle.incubate.LookAhead(optim.SGD(1.0, p, grad_clip=GLOBAL), k=2),
}
GLOBAL = ClipGradByGlobalNorm(0.1)


@pytest.mark.parametrize("way", ["no plan", "layers"])
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.on(2, 3, "device2")] * (kind == "global norm"))
        for kind in OPTIMIZERS
    ],
)
def test_a_bare_optimizer_trains_to_the_dense_weights(kind, way):
    for model in (models := twins(way)):
        train(model, OPTIMIZERS[kind](model.parameters()))
    assert_twins(*models)


def test_apply_gradients_takes_whole_parameters_too():
    for model in (models := twins("layers")):
        model(tensor(X)).backward()
        with paddle.no_grad():
            pairs = [(p, p.grad) for p in model.parameters()]
            OPTIMIZERS["Lamb"](model.parameters()).apply_gradients(pairs)
    assert_twins(*models)


@pytest.mark.on(2, "sharding2-tensor2")
def test_fleets_optimizer_counts_nothing_twice():
    dense, model = twins()
    train(dense, OPTIMIZERS["global norm"](dense.parameters()))
    train(model, distributed(OPTIMIZERS["global norm"](model.parameters())))
    assert_twins(dense, model)


@pytest.mark.on("sharding2")
def test_split_param_leaves_out_a_copy_that_is_counted_elsewhere():
    counted, copied = (paddle.create_parameter([300], "float32") for _ in range(2))
    copied.is_firstly_shared, before = False, numbers(counted)
    optimizer = distributed(optim.SGD(1.0, [counted, copied], grad_clip=GLOBAL), True)
    (counted.sum() + copied.sum()).backward()
    optimizer.step()
    assert_close(counted, before - 0.1 / math.sqrt(300))


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_paddles_clipping_function_finds_the_dense_norm(order):
    norms = []
    for model in (models := twins()):
        clip = lambda m: norms.append(utils.clip_grad_norm_(m.parameters(), 0.1, order))  # noqa: E731
        train(model, optim.SGD(1.0, model.parameters()), 2, clip)
    assert_close(paddle.stack(norms[2:]), numbers(paddle.stack(norms[:2])), 1e-4)
    assert_twins(*models)
    model(tensor(X)).backward()
    if dist.get_rank():
        model.mlp.up_proj.weight.grad.detach().fill_(math.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        utils.clip_grad_norm_(model.parameters(), 0.1, order, error_if_nonfinite=True)


@pytest.mark.parametrize("kind", ["Momentum", "AdamW", "ASGD", "AdamW from its state dict"])
def test_state_from_before_the_split_is_cut_to_the_shards(folder, kind):
    def make():
        options = {"ASGD": {"batch_num": 2}, "Momentum": {}}.get(kind, {"epsilon": 0.01})
        return getattr(optim, kind.split()[0])(0.1, parameters=model.parameters(), **options)

    for model in (models := (dense := Net(), copy.deepcopy(dense))):
        with paddle.utils.unique_name.guard():
            train(model, optimizer := make(), 2)
        if kind.endswith("dict"):
            state, optimizer = optimizer.state_dict(), make()
            optimizer.set_state_dict(state)
        if model is not dense:
            split(model)
        if model is not dense and kind == "AdamW":
            nn.save_checkpoint(folder, model, optimizer)
            nn.load_checkpoint(folder, model, optimizer := make())
        with paddle.utils.unique_name.guard():
            train(model, optimizer, 2)
    assert_twins(*models)


def test_code_that_would_take_a_shard_for_the_whole_is_refused():
    class Own(optim.SGD):
        def step(self):
            super().step()

    class Clip(ClipGradByGlobalNorm):
        def _dygraph_clip(self, pairs):
            return super()._dygraph_clip(pairs)

    dense, model = twins()
    parameters, shard = model.parameters(), r"mlp\.gate_proj\.weight"
    for function, arguments in (
        (optim.LBFGS(parameters=parameters).step, [lambda: None]),
        (utils.parameters_to_vector, [parameters]),
        (utils.vector_to_parameters, [paddle.zeros([999]), parameters]),
        (utils.weight_norm, [model.mlp.gate_proj]),
        (utils.spectral_norm, [model.mlp.gate_proj]),
    ):
        with pytest.raises(ValueError, match=shard):
            function(*arguments)
    optimizer = Own(1.0, parameters, grad_clip=(clip := Clip(0.1)))
    for culprit, reason in ((optimizer, "a step of its own"), (clip, "Clip may take a shard")):
        with pytest.raises(ValueError, match=f"{reason}.*supports_shards = True"):
            optimizer.step()
        culprit.supports_shards = True
    train(model, optimizer)
    train(dense, Own(1.0, dense.parameters(), grad_clip=Clip(0.1)))
    assert_twins(dense, model)
    assert utils.parameters_to_vector(utils.weight_norm(dense.first).parameters()).size == 24


@pytest.mark.on("sharding2-tensor2")
@pytest.mark.parametrize("kind", ["own norm", "Lamb"])
def test_what_reduces_over_one_shard_is_refused_under_sharding(kind):
    model = twins()[1]
    with pytest.raises(ValueError, match="sharding"):
        train(model, distributed(OPTIMIZERS[kind](model.parameters())))


def test_a_norm_in_a_static_graph_is_refused():
    with pytest.raises(NotImplementedError, match="eagerly"):
        GLOBAL._pir_clip([])


@pytest.mark.on("device2")
def test_all_ranks_skip_a_step_in_which_one_shard_overflows():
    model = twins("layers")[1]
    scaler = paddle.amp.GradScaler(init_loss_scaling=8.0, decr_every_n_nan_or_inf=2)
    optimizer, before = optim.SGD(1.0, model.parameters()), numbers(model.first.weight)
    for overflow in (True, False):
        loss = model(tensor(X))
        with paddle.amp.auto_cast(dtype="float16"):  # for any other dtype the scaler turns off
            loss = scaler.scale(loss)
        loss.backward()
        if overflow and dist.get_rank():
            model.mlp.up_proj.weight.grad = paddle.full_like(model.mlp.up_proj.weight, math.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        assert np.array_equal(numbers(model.first.weight), before) == overflow


def staged():
    layers = [LayerDesc(paddle.nn.Linear, 4, 4)] * 2
    model = pipeline.PipelineLM(LayerDesc(nn.VocabParallelEmbedding, 5, 4), layers)
    runner, ids = pipeline.Runner(model, 2), paddle.arange(8).reshape([2, 4]) % 5
    return model, lambda: runner.forward_backward(ids, ids)


@pytest.mark.on("pipeline2", "tensor2-pipeline2")
@pytest.mark.parametrize("way", ["optimizer", "function"])
def test_the_norm_covers_all_stages_and_a_tied_weight_once(way):
    model, backward = staged()
    before, clip = nn.dense_state_dict(model), GLOBAL if way == "optimizer" else None
    backward()
    if way == "function":
        utils.clip_grad_norm_(model.parameters(), 0.1)
    optim.SGD(1.0, model.parameters(), grad_clip=clip).step()
    moves = [numbers(x - before[name]).ravel() for name, x in nn.dense_state_dict(model).items()]
    assert np.linalg.norm(np.concatenate(moves)) == pytest.approx(0.1, 1e-4)
    side = paddle.nn.Linear(4, 1)  # a model of one stage's own
    if pipeline.is_last_stage():
        side(tensor(X)).sum().backward()
        optim.SGD(1.0, side.parameters(), grad_clip=GLOBAL).step()


def clip_by_hand(model):
    norm = math.sqrt(sum(float(p.grad.square().sum()) for p in model.parameters()))
    for p in model.parameters():
        p.grad.scale_(0.01 / norm)


def on_second_rank(change):
    return lambda model: change(model) if dist.get_rank() == 1 else None


FAULTS = {
    "a norm by hand": (clip_by_hand, r"\w+\.\S+"),
    "a partial gradient": (on_second_rank(lambda m: m.norm.weight.grad.scale_(0.7)), "norm.weight"),
    "no gradient": (on_second_rank(lambda m: m.first.bias.clear_gradient(False)), "first.bias"),
    "other values": (on_second_rank(lambda m: m.first.weight.scale_(1.2)), "first.weight"),
}


@pytest.mark.parametrize("way", ["parallelize", "layers"])
@pytest.mark.parametrize("fault", FAULTS)
def test_replicas_that_drift_are_named_on_every_rank(fault, way):
    model, (change, name) = twins(way)[1], FAULTS[fault]
    if way == "layers":  # they do not know their model, so the name is Paddle's
        name = "|".join(p.name for key, p in model.named_parameters() if re.fullmatch(name, key))
    with pytest.raises(ValueError, match=f"a copy of ({name}), and the copies drift apart"):
        train(model, optim.AdamW(1e-6, parameters=model.parameters()), 2, change)


def test_drift_is_found_in_an_optimizer_without_shards_and_in_a_small_gradient():
    model = twins()[1]
    optimizer = optim.SGD(0.01 * (1 + dist.get_rank()), model.first.parameters())
    with pytest.raises(ValueError, match=r"first\.weight.*equal gradients have changed it"):
        train(model, optimizer, 2)
    model = twins()[1]
    shrink = lambda m: m.first.bias.grad.scale_(0.001 * (1 + dist.get_rank()))  # noqa: E731
    with pytest.raises(ValueError, match=r"first\.bias.*gradients differ by 50"):
        train(model, optim.AdamW(parameters=model.parameters()), 2, shrink)
    with tp.unchecked():
        train(model, optim.AdamW(parameters=model.parameters()), 2, shrink)


@pytest.mark.parametrize(
    ("dtype", "noise"), [("float32", 1e-6), ("float32", 2**-8), ("bfloat16", 0.03)]
)
def test_rounding_is_no_drift_and_later_steps_send_nothing(dtype, noise):
    class Sign(optim.Momentum):
        """As Adam's first step, for which a CPU has no bfloat16 kernel."""

        supports_shards = True

        def _append_optimize_op(self, block, pair):
            p, gradient = (x.astype("float32") for x in pair)
            pair[0].set_value((p - 0.01 * gradient.sign()).astype(dtype))

    model = twins("layers")[1].to(dtype=dtype)
    alike, own = np.random.default_rng(0), np.random.default_rng(dist.get_rank() + 1)
    for _ in range(2):  # the second optimizer starts from what the noise has left
        optimizer = Sign(parameters=model.parameters(), multi_precision=False)
        for count in range(drift.STEPS + 1):
            for p in model.parameters():
                exact, error = (
                    alike.normal(size=[2, 7, 7]).ravel()[: int(p.size)],
                    own.normal(size=int(p.size)),
                )
                if p is model.first.bias:  # its gradient is zero but for rounding
                    exact = 0 * exact
                    error *= min(1, 2**-9 / noise)
                p.grad = tensor((exact + noise * error).reshape(p.shape), dtype)
            with recording() as traffic:
                optimizer.step()
            assert bool(traffic) == (count < drift.STEPS)
    first, second = from_all(numbers(model.first.bias).tolist())
    assert first != second


@pytest.mark.on("tensor2-pipeline2", "sharding2-tensor2")
@pytest.mark.parametrize(
    "wrap", [pytest.param(False, marks=pytest.mark.on("tensor2-pipeline2")), True]
)
def test_drift_in_one_tensor_group_is_raised_on_all_ranks(running_on, wrap):
    if "pipeline" in running_on:
        model, backward = staged()
    else:
        model = twins()[1]
        backward = lambda: model(tensor(X)).backward()  # noqa: E731
    optimizer = optim.SGD(0.01, model.parameters())
    optimizer = fleet.distributed_optimizer(optimizer) if wrap else optimizer
    with pytest.raises(ValueError, match="drift apart"):
        for _ in range(3):
            backward()
            for p in model.parameters() if dist.get_rank() == 3 else ():
                p.grad.detach().scale_(1 if p.is_distributed else 3)
            optimizer.step()
            optimizer.clear_grad()
