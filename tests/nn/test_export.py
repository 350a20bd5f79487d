"""Layers in static graphs, and exported models."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_tp as tp
from paddle_tp._tools.launch import launch
from support import plugin
from support.cases import assert_close, numbers
from support.exported import SHAPES, SPECS, assert_same_outputs, batch, build

on_ranks_too = pytest.mark.on(1, 2)

# It runs where paddle_tp cannot be imported.
SCORE = """
import sys
sys.modules["paddle_tp"] = None
import numpy as np, paddle
from paddle import inference

folder, results = sys.argv[1], {}
inputs = np.load(f"{folder}/inputs.npz")
for name in sys.argv[2:]:
    loaded = paddle.jit.load(f"{folder}/{name}")
    config = inference.Config(f"{folder}/{name}.json", f"{folder}/{name}.pdiparams")
    predictor = inference.create_predictor(config)
    for key in inputs:
        tensors = list(map(paddle.to_tensor, inputs[key]))
        for way, outputs in [("jit", loaded(*tensors)), ("inference", predictor.run(tensors))]:
            results |= {f"{name} {key} {way} {i}": x.numpy() for i, x in enumerate(outputs)}
np.savez(f"{folder}/outputs.npz", **results)
"""


def gradients(model, outputs):
    model.clear_gradients()
    (outputs[0] + outputs[1].square().mean()).backward()
    return [numbers(p.grad) for p in model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sequence", "full_graph"),
    [
        pytest.param(True, True, marks=on_ranks_too),
        pytest.param(False, False, marks=on_ranks_too),
        (False, True),
        (True, False),
    ],
)
def test_one_trace_matches_eager_for_every_length(sequence, full_graph):
    eager, model = build(sequence), build(sequence)
    model = paddle.jit.to_static(model, SPECS if full_graph else None, full_graph=full_graph)
    for shape in SHAPES:
        inputs = list(map(paddle.to_tensor, batch(shape)))
        outputs, expected = model(*inputs), eager(*inputs)
        assert_same_outputs(outputs, expected)
        for got, want in zip(gradients(model, outputs), gradients(eager, expected), strict=True):
            assert_close(got, want)
    assert not full_graph or model.forward.get_traced_count() == 1


@pytest.mark.slow
@pytest.mark.parametrize("sequence", [pytest.param(False, marks=on_ranks_too), True])
def test_enable_static_matches_eager(sequence):
    eager, expected = build(sequence), []
    for shape in SHAPES:
        outputs = eager(*map(paddle.to_tensor, batch(shape)))
        expected.append([*map(np.asarray, outputs), *gradients(eager, outputs)])
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            model = build(sequence)
            outputs = model(*(paddle.static.data(s.name, s.shape, s.dtype) for s in SPECS))
            loss = outputs[0] + outputs[1].square().mean()
            fetches = [*outputs, *paddle.static.gradients(loss, model.parameters())]
        executor = paddle.static.Executor()
        executor.run(startup)
        for shape, want in zip(SHAPES, expected, strict=True):
            feed = dict(zip(("ids", "labels"), batch(shape), strict=True))
            for got, value in zip(executor.run(main, feed, fetches), want, strict=True):
                assert_close(got, value)
    finally:
        paddle.disable_static()


@pytest.mark.slow
def test_exports_run_in_a_fresh_launch_and_without_the_package(tmp_path):
    """One process's export, and two ranks' exports as one dense model and as shards.

    The shards, which CPU ranks wrote, also run on the plug-in.
    """
    model = build(False)
    expected = {shape: model(*map(paddle.to_tensor, batch(shape))) for shape in SHAPES}
    paddle.jit.save(model, str(tmp_path / "alone"), SPECS)
    events, options = [], {"timeout": 300, "path": str(Path(__file__).parents[1])}
    for job in ("support.exported:export_shards", "support.exported:load_shards"):
        launch(job, {"folder": str(tmp_path)}, 2, events.append, **options)
    options["environment"] = plugin.environment(tmp_path)
    launch("support.exported:load_shards", {"folder": str(tmp_path)}, 2, events.append, **options)
    assert len(events) == 2 * 2 * 2 * len(SHAPES)
    for event in events:
        assert_same_outputs(event["outputs"], expected[tuple(event["shape"])])

    with (
        pytest.raises(ValueError, match="this rank is in no such group"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        tp.nn.load_export(tmp_path / "1d-0")

    names = ["alone", "1d-dense", "sequence-dense"]
    np.savez(tmp_path / "inputs.npz", **{str(shape): np.stack(batch(shape)) for shape in SHAPES})
    subprocess.run([sys.executable, "-c", SCORE, tmp_path, *names], check=True, timeout=300)
    results = np.load(tmp_path / "outputs.npz")
    for name in names:
        assert "all_gather" not in (tmp_path / f"{name}.json").read_text()
        for shape in SHAPES:
            for way in ("jit", "inference"):
                outputs = [results[f"{name} {shape} {way} {i}"] for i in range(4)]
                assert_same_outputs(outputs, expected[shape])


@pytest.mark.on(4)
def test_a_second_group_in_a_cpu_graph_is_refused(group):
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][group.rank // 2]

    def total(x, peers):
        def graph(x):
            return tp.comm.all_reduce(x, peers)

        return paddle.jit.to_static(graph, full_graph=True)(x)

    assert total(paddle.ones([1]), group).tolist() == [4]
    with pytest.raises(RuntimeError, match="all static graphs of a process over one group"):
        total(paddle.ones([1]), pair)


@pytest.mark.on(2)
def test_dropout_that_a_graph_would_get_wrong_is_refused():
    layer = paddle.jit.to_static(paddle.nn.Sequential(tp.nn.Dropout(sharded=True)), full_graph=True)
    with pytest.raises(NotImplementedError, match="one random stream"):
        layer(paddle.ones([3]))
