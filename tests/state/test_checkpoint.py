"""A resumed run equals the unbroken one, on the same layout or another."""

import json
import random
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, get_rng_state_tracker
from paddle.optimizer import lr

from paddle_tp import nn, pipeline
from paddle_tp._paddle.optimizers import slots_of
from paddle_tp.comm.placement import placement_of
from paddle_tp.state import shards
from support.cases import assert_close, numbers
from support.plugin import counting
from support.training import build, distributed, from_all, snapshot, step, varied

DATA = Path(__file__).parents[1] / "data"
SCHEDULES = {
    "CosineAnnealingDecay": lambda: lr.CosineAnnealingDecay(0.1, 4),
    "CosineAnnealingWarmRestarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 3, 2),
    "CyclicLR": lambda: lr.CyclicLR(0.1, 0.5, 3, mode="triangular2"),
    "ExponentialDecay": lambda: lr.ExponentialDecay(0.1, 0.9),
    "InverseTimeDecay": lambda: lr.InverseTimeDecay(0.1, 0.5),
    "LambdaDecay": lambda: lr.LambdaDecay(0.1, lambda n: 0.9**n),
    "LinearLR": lambda: lr.LinearLR(0.1, 9),
    "LinearWarmup": lambda: lr.LinearWarmup(lr.CosineAnnealingWarmRestarts(0.1, 2, 2), 2, 0, 0.1),
    "MultiStepDecay": lambda: lr.MultiStepDecay(0.1, [3, 7]),
    "MultiplicativeDecay": lambda: lr.MultiplicativeDecay(0.1, lambda n: 0.9),
    "NaturalExpDecay": lambda: lr.NaturalExpDecay(0.1, 0.1),
    "NoamDecay": lambda: lr.NoamDecay(16, 3),
    "OneCycleLR": lambda: lr.OneCycleLR(0.1, 20),
    "PiecewiseDecay": lambda: lr.PiecewiseDecay([3, 7], [0.1, 0.05, 0.01]),
    "PolynomialDecay": lambda: lr.PolynomialDecay(0.1, 4, cycle=True),
    "ReduceOnPlateau": lambda: lr.ReduceOnPlateau(0.1, patience=2, cooldown=1),
    "StepDecay": lambda: lr.StepDecay(0.1, 2),
}


def rates(schedule, count):
    found = []
    for _ in range(count):
        schedule.step(*[np.float32(1)] * isinstance(schedule, lr.ReduceOnPlateau))
        found.append(schedule())
    return found


def assert_same(model, other):
    expected = nn.dense_state_dict(other)
    for name, value in nn.dense_state_dict(model).items():
        assert_close(value, numbers(expected[name]), 0, name)


@pytest.mark.parametrize(
    "kind",
    [
        *[pytest.param(kind, marks=pytest.mark.on(1, 2)) for kind in ("AdamW", "ASGD", "NAdam")],
        *["Adadelta", "Adagrad", "Adamax", "Lamb", "Momentum", "RAdam", "RMSProp", "SGD"],
    ],
)
def test_training_goes_on_as_if_unbroken(folder, kind):
    # Three outputs leave the second rank a bias of one entry, as large as Adam's powers of beta.
    options = {"outputs": 3, "optimizer": getattr(paddle.optimizer, kind)}
    options |= {"batch_num": 2} if kind == "ASGD" else {}
    model, optimizer = build(**options)
    for count in (1, 2):
        step(model, optimizer)
        nn.save_checkpoint(folder, model, optimizer, {"step": count})
    assert len(list(folder.glob("state-*"))) == 1
    again, its_optimizer = build(**options)
    assert nn.load_checkpoint(folder, again, its_optimizer) == {"step": 2}
    step(model, optimizer)
    step(again, its_optimizer)
    assert snapshot(again, its_optimizer) == snapshot(model, optimizer)


@pytest.mark.filterwarnings("ignore:There are some unused values")  # LinearWarmup's own state
@pytest.mark.parametrize("kind", sorted(set(lr.__all__) - {"LRScheduler"}))
def test_every_schedule_goes_on_as_if_unbroken(folder, kind):
    unbroken, resumed = SCHEDULES[kind](), SCHEDULES[kind]()
    rates(unbroken, 5)
    nn.save_checkpoint(folder, *build(rate=unbroken))
    nn.load_checkpoint(folder, *build(rate=resumed))
    assert [resumed(), *rates(resumed, 8)] == [unbroken(), *rates(unbroken, 8)]


def test_warm_restarts_resume_in_their_second_period(folder):
    saved, resumed, old = (SCHEDULES["CosineAnnealingWarmRestarts"]() for _ in range(3))
    rates(saved, 5)
    nn.save_checkpoint(folder, *build(rate=saved))
    nn.load_checkpoint(folder, *build(rate=resumed))
    assert rates(resumed, 3) == pytest.approx([0.05, 0.025, 0.0067], abs=1e-5)
    nn.load_checkpoint(DATA / "checkpoint-format-1", *build(rate=old))  # it stores only step 2
    assert rates(old, 2) == pytest.approx([0.1, 0.0933], abs=1e-4)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_and_master_weights_survive(folder, dtype):
    (model, optimizer), (again, its_optimizer) = (
        build(dtype=dtype, multi_precision=True) for _ in range(2)
    )
    masters = [optimizer._create_master_weight(p) for p in model.parameters()]
    for master in masters:
        master.set_value(master.detach() * 1.0001 + 1e-5)  # what half precision cannot hold
    nn.save_checkpoint(folder, model, optimizer)
    nn.load_checkpoint(folder, again, its_optimizer)
    assert snapshot(again) == snapshot(model)
    for p, master in zip(again.parameters(), masters, strict=True):
        assert_close(its_optimizer._master_weights[p.name], numbers(master), 0)
    nn.load_checkpoint(folder, wide := build()[0])
    assert_same(wide, model)


def test_a_save_or_a_refused_load_leaves_a_new_optimizer_untouched(folder):
    model, optimizer = build(dtype="bfloat16", multi_precision=True)
    nn.save_checkpoint(folder / "whole", model, optimizer)
    nn.save_checkpoint(folder, build(dtype="bfloat16")[0])
    with pytest.raises(ValueError, match=r"lacks 20 tensors, such as .*optimizer/"):
        nn.load_checkpoint(folder, model, optimizer)
    nn.load_checkpoint(folder, model)
    assert list(optimizer.state_dict()) == ["LR_Scheduler"]
    optimizer._create_accumulators(  # as the first step does, which has no CPU kernel
        paddle.static.default_main_program().global_block(), model.parameters()
    )
    for p in model.parameters():
        assert_close(optimizer._master_weights[p.name], numbers(p), 0)
        assert f"{p.name}_fp32_master_0_moment1_0" in optimizer.state_dict()


@pytest.mark.on(1, 2, "data2")
def test_random_states_and_dropout_masks_go_on_as_if_unbroken(folder):
    tracker = get_rng_state_tracker()
    if "a user's" not in tracker.states_:
        tracker.add("a user's", 987654)

    def make(seed):
        paddle.seed(seed), np.random.seed(seed), random.seed(seed)
        ours = [nn.Dropout(sharded=sharded) for sharded in (True, False)]
        return paddle.nn.Sequential(*ours, paddle.nn.Dropout())

    def draw(model):
        with tracker.rng_state("a user's"):
            tracked = paddle.rand([2]).tolist()
        masks = [layer(paddle.ones([64])).tolist() for layer in model]
        return [*masks, tracked, np.random.randn(), random.random()]

    model = make(dist.get_rank())
    first = draw(model)
    nn.save_checkpoint(folder, model)
    expected = draw(model)
    nn.load_checkpoint(folder, again := make(77))
    assert draw(again) == expected
    assert all(a != b for a, b in zip(first, expected, strict=True))


@pytest.mark.on(1, 2, "sharding2")
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_from_three_ranks_opens(version):
    model, optimizer = build()
    optimizer = fleet.distributed_optimizer(optimizer) if dist.get_world_size() > 1 else optimizer
    state = np.random.get_state()[1].tolist()
    stored = DATA / f"checkpoint-format-{version}"
    assert nn.load_checkpoint(stored, model, optimizer) == {"step": 2}
    assert np.random.get_state()[1].tolist() == state  # another layout's random states stay out
    step(model, optimizer)
    expected = json.loads((DATA / "checkpoint-format-1.json").read_text())
    for name, value in nn.dense_state_dict(model).items():
        assert_close(value, np.array(expected[name]), what=name)


@pytest.mark.on(1, 3, "device2")
def test_format_2_opens_with_every_kind_of_tensor_and_is_written_again(folder):
    """Two ranks saved it. Each tensor counts up, from the length of its kind or else from 1."""

    def check(x, start, placement=None):
        shape = placement.dense_shape if placement and x.shape == placement.shape else x.shape
        dense = paddle.to_tensor((np.arange(np.prod(shape)) + start).reshape(shape) % 101.0)
        expected = placement.take(dense) if placement and x.shape == placement.shape else dense
        np.testing.assert_array_equal(numbers(x), expected.numpy())

    for source in (DATA / "checkpoint-format-2-varied", folder):
        model, optimizer = varied()
        model.frozen.weight.stop_gradient = True
        nn.load_checkpoint(source, model, optimizer)
        for x in model.state_dict().values():
            check(x, 1, placement_of(x))
        slots = [(p, *slot) for p in model.parameters() for slot in slots_of(optimizer, p).items()]
        assert len(slots) == 9
        for p, kind, x in slots:
            check(x, len(kind), placement_of(p))
        nn.save_checkpoint(folder, model, optimizer)


@pytest.mark.on(1, 2)
def test_format_2_opens_with_the_slices_of_split_param():
    """Two sharding ranks saved it after the first of these steps."""
    (model, optimizer), (resumed, its) = build(45), build(45)
    shapes = {name: x.shape for name, x in nn.dense_state_dict(model).items()}
    start = {name: np.cos(np.arange(np.prod(s))).reshape(s) for name, s in shapes.items()}
    nn.load_dense_state_dict(model, start)
    for _ in range(2):
        step(model, optimizer)
    nn.load_checkpoint(DATA / "checkpoint-format-2-sliced", resumed, its)
    step(resumed, its)
    for p, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_close(p, numbers(expected), 1e-4)


@pytest.mark.on(1, 2, "sharding2")
@pytest.mark.parametrize("thawed", ["before the load", "after the load"])
def test_frozen_parameters_keep_their_state_or_their_lack_of_it(folder, thawed):
    def make():
        model, optimizer = build()
        return model, distributed(optimizer) if dist.get_world_size() > 1 else optimizer

    def freeze(model, *frozen):
        for index, p in enumerate(model.parameters()):
            p.stop_gradient = index in frozen

    (model, optimizer), (resumed, its) = make(), make()
    freeze(model, 2)  # this one never gets any state
    step(model, optimizer)
    freeze(model, 0, 2)
    nn.save_checkpoint(folder, model, optimizer)
    step(resumed, its)
    freeze(resumed, *((0, 2) if thawed == "after the load" else ()))
    nn.load_checkpoint(folder, resumed, its)
    for each in ((model, optimizer), (resumed, its)):
        freeze(each[0])
        step(*each)
    assert_same(resumed, model)


@pytest.mark.on(1, 2, "device2")
@pytest.mark.parametrize("loader", ["checkpoint", "dense", "dense, then a save"])
def test_master_weights_follow_a_load(folder, loader):
    class Plain(paddle.optimizer.SGD):
        supports_shards = True

        def _append_optimize_op(self, block, pair):  # as the GPU's kernel, which a CPU lacks
            master = self._master_weights[pair[0].name]
            master.set_value(master - pair[1].astype("float32"))
            pair[0].set_value(master.astype("bfloat16"))

    def train(size):
        for p in model.parameters():
            p.grad = paddle.full(p.shape, size).astype("bfloat16")
        optimizer.step()

    model, optimizer = build(dtype="bfloat16", optimizer=Plain, multi_precision=True)
    other, before = build(dtype="bfloat16")[0], snapshot(model)
    train(2**-12)
    masters = [x.clone() for x in optimizer._master_weights.values()]
    nn.load_dense_state_dict(model, nn.dense_state_dict(model))
    train(0)
    for x, expected in zip(optimizer._master_weights.values(), masters, strict=True):
        assert_close(x, numbers(expected), 0)  # the same weights again cost them no digits
    if loader == "checkpoint":
        nn.save_checkpoint(folder, other)
        nn.load_checkpoint(folder, model)
    else:
        nn.load_dense_state_dict(model, nn.dense_state_dict(other))
    if loader.endswith("save"):
        nn.save_checkpoint(folder, model, optimizer)
        nn.load_checkpoint(folder, model, optimizer)
    train(0)
    assert snapshot(model) == snapshot(other) != before


@pytest.mark.on("device1")
def test_a_save_and_a_load_need_no_device_memory_and_read_each_byte_once(folder):
    model, optimizer = build(2048)
    step(model, optimizer)
    size = sum(map(len, snapshot(model, optimizer)[0]))
    for function in (nn.save_checkpoint, nn.load_checkpoint):
        with counting() as costs:
            function(folder, model, optimizer)
        assert costs.peak_bytes < 2048 and 0.99 * size < costs.read_bytes <= size


@pytest.mark.on(1, 2, "sharding2")
def test_format_1_opens_with_nadams_uneven_powers_and_two_wrappers():
    """Two ranks saved it after these two steps, inside MixPrecisionLayer and fleet's wrapper."""
    (model, optimizer), (resumed, its) = (build(optimizer=paddle.optimizer.NAdam) for _ in range(2))
    shapes = {name: x.shape for name, x in nn.dense_state_dict(model).items()}
    start = {name: np.cos(np.arange(np.prod(s))).reshape(s) for name, s in shapes.items()}
    nn.load_dense_state_dict(model, start)
    for _ in range(3):
        step(model, optimizer)
    its = fleet.distributed_optimizer(its) if dist.get_world_size() > 1 else its
    nn.load_checkpoint(DATA / "checkpoint-format-1-nadam", resumed, its)
    step(resumed, its)
    for p, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_close(p, numbers(expected))


@pytest.mark.on("pipeline2")
@pytest.mark.parametrize("wrapped", [False, True])
def test_format_1_opens_with_the_names_that_a_wrapper_gave_a_pipeline(wrapped):
    """Two stages saved it after the first of these steps, inside `fleet.distributed_model`."""
    ids = paddle.arange(8).reshape([2, 4]) % 5

    def make():
        layers = [LayerDesc(paddle.nn.Linear, 3, 3)] * 2
        model = pipeline.PipelineLM(LayerDesc(nn.VocabParallelEmbedding, 5, 3), layers)
        return model, paddle.optimizer.AdamW(0.1, parameters=model.parameters())

    def train(model, optimizer):
        pipeline.Runner(model, 2).forward_backward(ids, ids)
        optimizer.step()
        optimizer.clear_grad()

    (model, optimizer), (resumed, its) = make(), make()
    for p in model.parameters():
        p.set_value(np.cos(np.arange(np.prod(p.shape), dtype=np.float32)).reshape(p.shape))
    train(model, optimizer)
    given = fleet.distributed_model(resumed) if wrapped else resumed
    nn.load_checkpoint(DATA / "checkpoint-format-1-pipeline", given, its)
    train(model, optimizer)
    train(resumed, its)
    for p, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_close(p, numbers(expected))


@pytest.mark.parametrize("dtype", ["bool", "int16", "float64", "complex64", "float8_e4m3fn"])
def test_a_buffer_of_any_dtype_keeps_its_bytes(folder, dtype):
    saved, resumed, copied = models = [paddle.nn.Layer() for _ in range(3)]
    for model, factor in zip(models, (1, 0, 0), strict=True):
        model.register_buffer("row", (paddle.to_tensor([0, 1.5, 40]) * factor).astype(dtype))
        model.register_buffer("number", paddle.full([], 3.0 * factor).astype(dtype))
    nn.save_checkpoint(folder, saved)
    nn.load_checkpoint(folder, resumed)
    nn.load_dense_state_dict(copied, state := nn.dense_state_dict(saved))
    assert snapshot(resumed) == snapshot(copied) == snapshot(saved)
    assert state["row"].dtype == saved.row.dtype


@pytest.mark.on("sharding2", "data2", "sharding2-tensor2")
@pytest.mark.parametrize("split", [False, pytest.param(True, marks=pytest.mark.on("sharding2"))])
def test_fleets_wrapped_model_and_optimizer_resume(folder, split):
    hybrid = fleet.get_hybrid_communicate_group()
    replica = hybrid.get_sharding_parallel_rank() + hybrid.get_data_parallel_rank()
    x = paddle.eye(4) * (1 + replica)

    def wrapped():
        model, optimizer = build(45)  # with `split`, the weight is cut in the middle of a row
        optimizer = distributed(optimizer, split)
        if split:  # on a CPU, Paddle's own unties plain gradients from the buffer that it reduces
            optimizer.clear_grad = lambda: [p.grad.detach().zero_() for p in model.parameters()]
        return fleet.distributed_model(model), optimizer

    (model, optimizer), (again, its_optimizer), (bare, plain) = wrapped(), wrapped(), build(45)
    step(model, optimizer, x)
    nn.save_checkpoint(folder, model, optimizer)
    nn.load_checkpoint(folder, again, its_optimizer)
    nn.load_checkpoint(folder, bare, plain)
    for each in ((model, optimizer), (again, its_optimizer)):
        step(*each, x)
    assert_same(again, model)
    # An optimizer without sharding gets the moments of all ranks.
    ((bare(paddle.eye(4) * 2) ** 3).sum() / 2 + (bare(paddle.eye(4)) ** 3).sum() / 2).backward()
    plain.step()
    for p, expected in zip(bare.parameters(), model.parameters(), strict=True):
        assert_close(p, numbers(expected))


@pytest.mark.on("pipeline2")
def test_a_pipeline_with_a_tied_head_and_dropout_resumes(folder):
    ids = paddle.arange(8).reshape([2, 4]) % 5

    def make():
        block = [LayerDesc(paddle.nn.Linear, 3, 3), LayerDesc(nn.Dropout, 0.3, sharded=False)]
        model = pipeline.PipelineLM(LayerDesc(nn.VocabParallelEmbedding, 5, 3), block * 2)
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
        return model, optimizer, pipeline.Runner(model, 2)

    def train(model, optimizer, runner):
        loss = runner.forward_backward(ids, ids)
        norm = float(nn.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.clear_grad()
        return loss, norm, snapshot(model, optimizer)

    unbroken, resumed = make(), make()
    train(*unbroken)
    nn.save_checkpoint(folder, *unbroken[:2])
    expected = train(*unbroken)
    nn.load_checkpoint(folder, *resumed[:2])
    assert train(*resumed) == expected


@pytest.mark.on("sharding2")
def test_an_optimizer_with_fused_state_is_refused(folder, monkeypatch):
    model, optimizer = build()
    optimizer = fleet.distributed_optimizer(optimizer)
    monkeypatch.setitem(optimizer._inner_opt._rank2fused, 0, [])  # fusing needs a GPU
    with pytest.raises(ValueError, match="tensor_fusion"):
        nn.save_checkpoint(folder, model, optimizer)
    assert not folder.exists()


@pytest.mark.on(1, "data2")
def test_each_block_is_written_once_into_files_of_bounded_size(folder, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 120)
    model, optimizer = build()
    nn.save_checkpoint(folder, model, optimizer)
    files = [paddle.load(str(path), return_numpy=True) for path in folder.glob("*/*.distcp")]
    sizes = [sum(x.nbytes for x in file.values()) for file in files]
    assert max(sizes) <= 120 and sum(sizes) == 4 * (3 * 49 + 8)
    nn.load_checkpoint(folder, again := build()[0])
    assert from_all(repr(snapshot(again))) == from_all(repr(snapshot(model)))


def test_paddles_own_loader_reads_the_files(folder):
    nn.save_checkpoint(folder, model := build()[0])
    subfolder = next(folder.glob("state-*"))
    state = {name: paddle.zeros_like(x) for name, x in model.state_dict().items()}
    with pytest.MonkeyPatch.context() as patch:
        if not paddle.is_compiled_with_cuda():  # it moves whatever it reshards to a GPU
            patch.setattr(paddle.Tensor, "cuda", lambda self, *args, **kwargs: self)
        dist.load_state_dict(state, str(subfolder))
    for name, x in model.state_dict().items():
        assert_close(state[name], numbers(x), 0)
