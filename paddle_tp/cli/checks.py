"""What each rank of `paddle-tp check` runs. References are plain Paddle, in float64 on the CPU."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import TensorParallel
from paddle.nn import Layer

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp._paddle.groups import Group, fleet_strategy, hybrid_group
from paddle_tp._paddle.modes import device_type, dtype_name, is_tensor
from paddle_tp._paddle.tensors import FLOATS, on_device, sum_dtype, to_host
from paddle_tp._tools.launch import CommandError, Report
from paddle_tp.cli.model import GRID_AXES, Block, Config, NestedBlock, PlainGPT, pipelined
from paddle_tp.comm.agreement import share_objects
from paddle_tp.comm.groups import world_group
from paddle_tp.kernels import select
from paddle_tp.nn.sharded import default_dtype

Errors = dict[str, float]  # relative, in the Frobenius norm, by the name of the quantity
Obstacles = dict[str, dict[str, str | None]]  # by back end and dtype

TOKENS, HIDDEN, VOCAB, TOP_K = 150, 40, 1003, 4
CONTEXT, MICRO_BATCHES, RATE, EPSILON = 4, 2, 0.5, 1e-5
LOSS_SCALE = 64.0  # as a loss scaler would apply, so that float16 gradients do not underflow
_TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


class Check(NamedTuple):
    name: str
    dtype: str
    run: Callable[[], Errors]


def job(settings: dict[str, Any], report: Report) -> None:
    tp.init(**settings["degrees"], strict=True)
    run_checks(settings["folder"], report)


def run_checks(folder: str, report: Report) -> None:
    """An exception ends the run, since the other ranks may be left inside a collective."""
    obstacles = _obstacles()
    checks = [*_head_checks(obstacles), *_layer_checks(), *_model_checks(folder)]
    report({"backends": obstacles, "checks": [(check.name, check.dtype) for check in checks]})
    for check in checks:
        errors = check.run()
        worst = max(errors, key=errors.__getitem__)
        result = {"quantity": worst, "error": errors[worst], "tolerance": tolerance(check.dtype)}
        report({"name": check.name, "dtype": check.dtype} | result)
        # No stage runs ahead, so the first check that some rank has not ended is the one to blame.
        share_objects(None, world_group())


def tolerance(dtype: str) -> float:
    """An accelerator may multiply float32 as TF32, which rounds as float16 does."""
    return _TOLERANCE["float16" if dtype == "float32" and device_type() != "cpu" else dtype]


def _dtypes() -> list[str]:
    if (device := device_type()) == "cpu":
        return list(FLOATS)
    supported = {
        "float64": device == "gpu",
        "float16": paddle.amp.is_float16_supported(),
        "bfloat16": paddle.amp.is_bfloat16_supported(),
    }
    return [dtype for dtype in FLOATS if supported.get(dtype, True)]


def _obstacles() -> Obstacles:
    """Why each back end cannot run, if that is so on any rank's device."""
    own = {
        name: {dtype: select.obstacle(name, dtype, device_type()) for dtype in _dtypes()}
        for name in select.NAMES
    }
    ranks = share_objects(own, world_group())
    return {
        name: {
            dtype: next(filter(None, (rank[name].get(dtype) for rank in ranks)), None)
            for dtype in reasons
        }
        for name, reasons in own.items()
    }


def _head_checks(obstacles: Obstacles) -> Iterator[Check]:
    ranks = tp.tensor_parallel_group()
    rows: list[tuple[str, Callable[..., Errors], Group | None]] = [("whole", cross_entropy, None)]
    rows += [("sharded", cross_entropy, ranks)] * (ranks is not None)
    for backend, reasons in obstacles.items():
        for kind, run, group in (*rows, ("other ops", other_ops, ranks)):
            name = f"head, {backend} back end, {kind}"
            for dtype in (dtype for dtype, reason in reasons.items() if reason is None):
                yield Check(name, dtype, partial(run, backend, dtype, group))


def _layer_checks() -> Iterator[Check]:
    for sequence in (False, True)[: _ranks()]:
        for name, run in (("norms", norms), ("layers", linears_and_embedding)):
            name += ", sequence parallel" * sequence
            yield from (Check(name, dtype, partial(run, dtype, sequence)) for dtype in _dtypes())
    if _ranks() > 1:
        yield Check("fleet's wrapper, per-rank inputs", "float32", wrapped_by_fleet)


def _model_checks(folder: str) -> Iterator[Check]:
    ranks = _ranks()
    grids = [
        name for name, axes in GRID_AXES.items() if round(ranks ** (1 / axes)) ** axes == ranks
    ]
    for layout in ["1d", "sequence", *grids] if ranks > 1 else ["1d"]:
        yield Check(f"training, tied head, {layout}", "float32", partial(training, layout))
    yield Check("patch", "float32", patched)
    for sequence in (False, True)[:ranks]:
        name = "parallelize" + ", sequence parallel" * sequence
        yield Check(name, "float32", partial(parallelized, sequence))
    yield Check("checkpoint round trip", "float32", partial(round_trip, folder))


# The head


def cross_entropy(backend: str, dtype: str, group: Group | None) -> Errors:
    """A plain mean with an [H, V] weight, and per-token losses with [V, H] and every option."""
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(TOKENS) < 0.2, -100, rng.integers(VOCAB, size=TOKENS))
    chosen = (labels[:, None] == np.arange(VOCAB)).astype(float)
    common: dict[str, Any] = {"labels": paddle.to_tensor(labels), "group": group}
    loss = partial(tp.linear_cross_entropy, **common, chunk_size=50, backend=backend)

    def mean(logits: Tensor) -> Tensor:
        return -(F.log_softmax(logits) * paddle.to_tensor(chosen)).sum() / chosen.sum()

    def capped(logits: Tensor) -> Tensor:
        scores, counts = 8 * (logits / 8).tanh() / 0.8, chosen.sum(1, keepdims=True)
        target = paddle.to_tensor(0.9 * chosen + 0.1 * counts / VOCAB)
        lse = scores.logsumexp(1, keepdim=True)
        return (target * (lse - scores + 0.01 * lse**2)).sum(1)

    options = {"softcap": 8.0, "temperature": 0.8, "label_smoothing": 0.1, "z_loss": 0.01}
    per_token = partial(loss, **options, reduction="none", transpose_y=True)
    errors = _head("the plain loss", loss, mean, dtype, group)
    errors |= _head("the soft-capped loss", per_token, capped, dtype, group, transposed=True)
    if group is not None:
        sliced = partial(loss, sequence_parallel=True)
        errors |= _head("the sequence-parallel loss", sliced, mean, dtype, group, sliced=True)
    return errors


def other_ops(backend: str, dtype: str, group: Group | None) -> Errors:
    """The head's other functions, which have kernels of their own."""
    tokens, (hidden, weight, _) = 12, _head_inputs(dtype, 12, seed=1)
    log_q = hidden @ weight
    log_q -= np.logaddexp.reduce(log_q, 1, keepdims=True)
    best_ids = np.argsort(-log_q)[:, :TOP_K].copy()
    best = np.take_along_axis(log_q, best_ids, 1)
    options: dict[str, Any] = {"group": group, "backend": backend}
    own = slice(*tp.shard_range(VOCAB, group))
    teacher = [_leaf(x, dtype).detach() for x in (hidden, weight[:, own])]
    ids, stored = paddle.to_tensor(best_ids), _leaf(best, sum_dtype(dtype)).detach()

    def log_probs(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        result: Any = tp.linear_log_probs(
            x, w, ids[:, 0], bias=bias, ids=ids, entropy=True, float32_logits=True, **options
        )
        return result.log_probs + result.selected.sum(-1) + result.entropy

    def jsd(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return tp.linear_distillation(x, w, *teacher, bias=bias, divergence="jsd", **options)

    def top_k_kl(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return tp.linear_top_k_distillation(x, w, stored, ids, bias=bias, **options)

    def picked(x: Tensor) -> Tensor:
        return paddle.take_along_axis(x, paddle.to_tensor(best_ids), 1)

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p * (p / q).log()).sum() / tokens

    def dense_log_probs(logits: Tensor) -> Tensor:
        log_p = F.log_softmax(logits)
        return picked(log_p)[:, 0] + picked(log_p).sum(-1) - (log_p.exp() * log_p).sum(-1)

    def dense_jsd(logits: Tensor) -> Tensor:
        p, q = F.softmax(logits), paddle.to_tensor(log_q).exp()
        return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2

    def dense_top_k_kl(logits: Tensor) -> Tensor:
        p, q = picked(F.softmax(logits)), paddle.to_tensor(best).exp()
        return kl(q, p) + kl(1 - q.sum(-1), 1 - p.sum(-1))

    found, _ = tp.linear_top_k(teacher[0], teacher[1], TOP_K, **options)
    errors = _compare("linear_top_k", {"result": found}, {"result": best})
    for name, ours, formula in (
        ("linear_log_probs", log_probs, dense_log_probs),
        ("linear_distillation", jsd, dense_jsd),
        ("linear_top_k_distillation", top_k_kl, dense_top_k_kl),
    ):
        errors |= _head(name, ours, formula, dtype, group, tokens)
    return errors


def _head(
    name: str,
    ours: Callable[..., Any],
    formula: Callable[[Tensor], Tensor],
    dtype: str,
    group: Group | None,
    tokens: int | None = None,
    transposed: bool = False,
    sliced: bool = False,
) -> Errors:
    """`ours(hidden, weight, bias=bias)`, on this rank's shards, against `formula(logits)`."""
    arrays = _head_inputs(dtype, tokens or TOKENS)
    rows = slice(*tp.shard_range(len(arrays[0]), group if sliced else None))
    own = slice(*tp.shard_range(VOCAB, group))

    def shards(hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        return [hidden[rows], weight[:, own].T if transposed else weight[:, own], bias[own]]

    def backward(result: Tensor) -> Tensor:
        upstream = np.linspace(0.5, 2, int(result.size)).reshape(result.shape) * LOSS_SCALE
        (result * _leaf(upstream, dtype_name(result)).detach()).sum().backward()
        return result

    with _reference():
        x, w, b = (_leaf(array, "float64") for array in arrays)
        expected = [backward(formula(x @ w + b)), *shards(*(_host(t.grad) for t in (x, w, b)))]
    x, w, b = (_leaf(array, dtype) for array in shards(*arrays))
    got = [backward(ours(x, w, bias=b)), x.grad, w.grad, b.grad]
    names = "result", "hidden gradient", "weight gradient", "bias gradient"
    return _compare(name, *(dict(zip(names, each, strict=True)) for each in (got, expected)))


def _head_inputs(dtype: str, tokens: int, seed: int = 0) -> list[np.ndarray]:
    rng, shapes = np.random.default_rng(seed), [(tokens, HIDDEN), (HIDDEN, VOCAB), (VOCAB,)]
    return [_rounded(rng.normal(0, 0.2 if at is shapes[1] else 1, at), dtype) for at in shapes]


# Layers


def norms(dtype: str, sequence: bool) -> Errors:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * weight

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return rms_norm(x - x.mean(-1, keepdim=True), weight) + bias

    errors: Errors = {}
    for kind, formula in ((nn.LayerNorm, layer_norm), (nn.RMSNorm, rms_norm)):
        for frozen in (False, True):
            with default_dtype(dtype):
                layer: Layer = kind(HIDDEN, EPSILON, sequence_parallel=sequence)
            layer.weight.stop_gradient = frozen
            name = "the " + "frozen " * frozen + kind.__name__
            errors |= _layer(name, layer, formula, dtype, sequence, _activations(1))
    return errors


def linears_and_embedding(dtype: str, sequence: bool) -> Errors:
    """Even and uneven shards take different collectives, so both are run."""
    errors = _mlp("the MLP", dtype, sequence) | _mlp("the uneven MLP", dtype, sequence, extra=1)
    if not sequence:
        errors |= _mlp("the gathering MLP", dtype, sequence, gather=True)
    with default_dtype(dtype):
        table = nn.VocabParallelEmbedding(VOCAB, HIDDEN, sequence_parallel=sequence)
    ids = np.random.default_rng(0).integers(VOCAB, size=4 * _ranks() + 1)
    return errors | _layer("the embedding", table, F.embedding, dtype, sequence, ids)


def wrapped_by_fleet() -> Errors:
    """By its own default, fleet's wrapper gives every rank the first rank's slice of the tokens."""
    hybrid, wrap = hybrid_group(), fleet.distributed_model
    if hybrid.get_pipe_parallel_world_size() > 1:  # where `distributed_model` takes only pipelines
        wrap = partial(TensorParallel, hcg=hybrid, strategy=fleet_strategy())
    return _mlp("the MLP", "float32", True, wrap=wrap)


def _mlp(
    name: str, dtype: str, sequence: bool, extra: int = 0, gather: bool = False, wrap: Any = None
) -> Errors:
    def formula(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        return (x @ w1 + b1) @ w2 + b2

    width = 8 * _ranks() + extra
    options: dict[str, Any] = {"has_bias": True, "sequence_parallel": sequence}
    with default_dtype(dtype):
        layer = paddle.nn.Sequential(
            ("column", nn.ColumnParallelLinear(HIDDEN, width, gather_output=gather, **options)),
            ("row", nn.RowParallelLinear(width, HIDDEN, input_is_parallel=not gather, **options)),
        )
    return _layer(name, layer, formula, dtype, sequence, _activations(extra), wrap and wrap(layer))


def _layer(
    name: str,
    layer: Layer,
    formula: Callable[..., Tensor],
    dtype: str,
    sequence: bool,
    inputs: np.ndarray,
    wrapper: Layer | None = None,
) -> Errors:
    """`formula` takes the input, and the dense parameters in the order of the layer's own."""
    rng, are_ids = np.random.default_rng(1), inputs.dtype.kind == "i"
    state = nn.dense_state_dict(layer)
    weights = {key: _rounded(rng.normal(0, 0.5, x.shape), dtype) for key, x in state.items()}
    inputs = inputs if are_ids else _rounded(inputs, dtype)
    upstream = _rounded(rng.normal(size=(len(inputs), HIDDEN)), dtype)
    rows = slice(*tp.shard_range(len(inputs), tp.tensor_parallel_group() if sequence else None))

    with _reference():
        dense = {key: _leaf(values, "float64") for key, values in weights.items()}
        x = paddle.to_tensor(inputs, stop_gradient=are_ids)
        y = formula(x, *dense.values())
        y.backward(paddle.to_tensor(upstream))
    trained = [key for key, p in layer.named_parameters() if not p.stop_gradient]
    expected: dict[str, Any] = {f"{key} gradient": dense[key].grad for key in trained}
    expected["output"] = _host(y)[rows]
    if not are_ids:
        expected["input gradient"] = _host(x.grad)[rows]

    nn.load_dense_state_dict(layer, {key: _leaf(values, dtype) for key, values in weights.items()})
    x = paddle.to_tensor(inputs) if are_ids else _leaf(inputs[rows], dtype)
    y = (layer if wrapper is None else wrapper)(x)
    y.backward(_leaf(upstream[rows], dtype).detach())
    got = _dense_gradients(layer) | {"output": y, "input gradient": x.grad}
    return _compare(name, got, expected)


def _activations(extra: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(4 * _ranks() + extra, HIDDEN))


# Whole models


class TransposingBlock(Block):
    """Its output and its input's gradient are transposed views, which NCCL will not send."""

    def forward(self, x: Tensor) -> Tensor:
        x = 2 * (x.T / 2).contiguous().T  # only an op makes a gradient in the transposed order
        return super().forward(x).T.contiguous().T


class Trainee:
    """This rank's part of the pipelined model, with its optimizer."""

    def __init__(self, layout: str) -> None:
        self.model = pipelined(_config(layout), block=TransposingBlock)
        self.runner = tp.pipeline.Runner(self.model, MICRO_BATCHES)
        self.optimizer = paddle.optimizer.Momentum(RATE, parameters=self.model.parameters())

    def step(self) -> dict[str, Any]:
        ids, labels = _batch(0)
        loss = self.runner.forward_backward(ids.flatten(), labels)
        norm = nn.clip_grad_norm_(self.model.parameters(), None)
        return _finish_step(self.model, loss, norm, self.optimizer)


def training(layout: str) -> Errors:
    ours, (ids, labels) = Trainee(layout), _batch(1)
    before, got = _weights(ours.model), ours.step()
    got["loss after a step"] = ours.runner.evaluate(ids.flatten(), labels).loss
    return _against_plain(Block, before, got)


def patched() -> Errors:
    model = _plain_model(NestedBlock)
    handle = tp.patch(model, metrics=True)
    errors = _train_plain(model, _weights(model))
    if handle.metrics is None:
        raise CommandError(f"patch did not fuse the loss.\n{handle}")
    return errors


def parallelized(sequence: bool) -> Errors:
    before = _weights(model := _plain_model(NestedBlock))
    tp.parallelize(model, sequence_parallel=sequence, example=_batch(2))
    return _train_plain(model, before)


def round_trip(folder: str) -> Errors:
    """A resumed run takes the unbroken run's next step, and the shards load as whole weights."""
    unbroken, resumed, plain = Trainee("1d"), Trainee("1d"), _plain_model(Block)
    unbroken.step()
    nn.save_checkpoint(folder, unbroken.model, unbroken.optimizer)
    nn.load_checkpoint(folder, resumed.model, resumed.optimizer)
    nn.load_checkpoint(folder, plain)
    errors = _compare("the resharded model", plain.state_dict(), _weights(unbroken.model))
    got, expected = (run.step() | _weights(run.model) for run in (resumed, unbroken))
    return errors | _compare("the resumed model", got, expected)


def _train_plain(model: PlainGPT, before: dict[str, np.ndarray]) -> Errors:
    (loss := model(*_batch(0))).backward()
    norm = paddle.nn.utils.clip_grad_norm_(model.parameters(), 1e9)  # which clips nothing
    got = _finish_step(model, loss, norm, paddle.optimizer.SGD(RATE, model.parameters()))
    return _against_plain(NestedBlock, before, got | {"loss after a step": model(*_batch(1))})


def _finish_step(model: Layer, loss: Any, norm: Tensor, optimizer: Any) -> dict[str, Any]:
    results = {"loss": loss, "gradient norm": norm} | _dense_gradients(model)
    optimizer.step()
    optimizer.clear_grad()
    return results


def _against_plain(
    block: type[Layer], weights: dict[str, np.ndarray], got: dict[str, Any]
) -> Errors:
    """The loss after a step shows whether every copy of a tied or replicated weight took it."""
    with _reference():
        plain = PlainGPT(_config("plain"), block)
        plain.set_state_dict(weights)
        (loss := plain(*_batch(0))).backward()
        expected = {f"{name} gradient": _host(p.grad) for name, p in plain.named_parameters()}
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in expected.values()))
        paddle.optimizer.SGD(RATE, plain.parameters()).step()
        expected |= {"loss": loss, "gradient norm": norm, "loss after a step": plain(*_batch(1))}
    return _compare("the model", got, expected)


def _config(layout: str) -> Config:
    blocks = max(hybrid_group().get_pipe_parallel_world_size(), 2)
    return Config.of(VOCAB, layout, blocks=blocks, heads=max(_ranks(), 2), context=CONTEXT)


def _plain_model(block: type[Layer]) -> PlainGPT:
    paddle.seed(0)  # so that all ranks build the same
    return PlainGPT(_config("plain"), block)


def _batch(seed: int) -> tuple[Tensor, Tensor]:
    """Ids, and labels of which the micro-batches ignore different numbers."""
    shape = 2, MICRO_BATCHES * _ranks(), CONTEXT
    ids, labels = np.random.default_rng(seed).integers(VOCAB, size=shape)
    labels[0, ::2] = -100
    return paddle.to_tensor(ids), paddle.to_tensor(labels)


# Comparing


def _compare(owner: str, got: Mapping[str, Any], expected: Mapping[str, Any]) -> Errors:
    """Of each expected tensor, array or number. A wrong shape or a NaN is an infinite error."""
    errors = {}
    for name, value in expected.items():
        ours, right, error = _host(got[name]), _host(value), math.inf
        if ours.shape == right.shape and np.isfinite(ours).all():
            error = float(np.linalg.norm(ours - right) / (np.linalg.norm(right) or 1))
        errors[f"{owner}'s {name}"] = error if math.isfinite(error) else math.inf
    return errors


def _weights(model: Layer) -> dict[str, np.ndarray]:
    return {name: _host(x) for name, x in nn.dense_state_dict(model).items()}


def _dense_gradients(model: Layer) -> dict[str, np.ndarray]:
    """`dense_state_dict` gathers them while they stand in the place of the weights."""
    weights = [(p, p.detach().clone()) for p in model.parameters() if not p.stop_gradient]
    for parameter, _ in weights:
        parameter.set_value(parameter.grad)
    gradients = {f"{name} gradient": x for name, x in _weights(model).items()}
    for parameter, weight in weights:
        parameter.set_value(weight)
    return gradients


def _ranks() -> int:
    return group.nranks if (group := tp.tensor_parallel_group()) else 1


def _host(value: Any) -> np.ndarray:
    return to_host(value, "float64") if is_tensor(value) else np.asarray(value, "float64")


def _leaf(values: np.ndarray, dtype: str) -> Tensor:
    """A tensor on the current device that needs a gradient."""
    x = paddle.to_tensor(np.array(values, sum_dtype(dtype), order="C")).astype(dtype)
    x.stop_gradient = False
    return x


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """So that the reference starts from the very numbers that `dtype` holds."""
    return _host(_leaf(values, dtype))


@contextmanager
def _reference() -> Iterator[None]:
    with default_dtype("float64"), on_device("cpu"):
        yield
