"""From a public function's arguments to a `Call`: check, find the shard, select the tokens.

One small all-gather tells each rank where its shard starts, and proves that all were given the same
labels and options. Every later check reads only what is shared, so it too fails on all or none.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._checks import choice, flag, integer, number
from paddle_tp._paddle.autograd import needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import amp_dtype, dtype_name, in_static_graph, without_amp
from paddle_tp._paddle.tensors import (
    FLOATS,
    HALVES,
    check_tensor,
    device_name,
    join,
    narrow,
    on_device,
    to_device,
    to_host_together,
)
from paddle_tp._pending import Pending
from paddle_tp.comm import guards, token_slices, transport
from paddle_tp.comm.agreement import Agreement, checksum
from paddle_tp.comm.groups import resolve_group, span
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head.loop import Shard
from paddle_tp.head.targets import Targets, Tokens, check_targets, matches
from paddle_tp.kernels.interface import Array, Transform
from paddle_tp.kernels.portable import TEMPORARIES, PortableBackend
from paddle_tp.kernels.select import NAMES, PaddleBackend, select_backend

Arguments = Mapping[str, Any]  # a public function's, by name


@dataclass(frozen=True)
class Options:
    """The plain keywords of all the head's functions. Each has one name and one meaning in all."""

    transpose_y: bool = False
    softcap: float | None = None
    temperature: float = 1.0
    ignore_index: int = -100
    shift: bool = False
    reduction: str = "none"
    vocab_size: int | None = None
    sequence_parallel: bool = False
    chunk_size: int | None = None
    backend: str | None = None
    sparse_grad: float | None = None
    float32_logits: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    metrics: bool = False
    entropy: bool = False
    divergence: str = "forward_kl"
    beta: float = 0.5
    tail: bool = True
    teacher_transpose_y: bool | None = None
    teacher_softcap: float | None = None
    k: int = 1
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, arguments: Arguments) -> "Options":
        """Checked, and as plain Python values. Other arguments are passed over."""
        given = (name for name in arguments if name in _CHECKS)
        changed = [name for name in given if arguments[name] is not getattr(cls, name)]
        return cls(**{name: _CHECKS[name](name, arguments[name]) for name in changed})

    @classmethod
    def relayed(
        cls, function: Callable[..., Any], keywords: Arguments, settled: Sequence[str], by: str
    ) -> "Options":
        """Of keywords that will be passed on to `function`, once the ranks have gone separate ways.

        Those that are `settled` are set `by` the caller.
        """
        known = inspect.signature(function).parameters
        for name in keywords:
            if name in settled:
                raise TypeError(f"{name} cannot be given {by}.")
            if name not in known or known[name].kind != inspect.Parameter.KEYWORD_ONLY:
                raise TypeError(f"{name} is not an option of this loss.")
        return cls.of(keywords)

    def shared(self) -> dict[str, object]:
        """Those on which the ranks must agree. The others only say how a rank does its work."""
        own = ("transpose_y", "teacher_transpose_y", "chunk_size", "backend")
        return {name: value for name, value in vars(self).items() if name not in own}

    def targets(self, arguments: Arguments, needs_labels: bool = True) -> Targets:
        return check_targets(arguments, self.ignore_index, self.shift, needs_labels)

    def true_vocabulary(self, entries: int) -> int:
        """That of a whole head with so many `entries`, padding included."""
        return _widths("The head", [entries], self.vocab_size, hint=False)[0]

    def vocab_axis(self, teacher: bool = False) -> int:
        own = teacher and self.teacher_transpose_y is not None
        return 0 if (self.teacher_transpose_y if own else self.transpose_y) else 1

    def transform(self, teacher: bool = False) -> Transform:
        return Transform(self.teacher_softcap if teacher else self.softcap, self.temperature)


def _scale(name: str, value: Any) -> float:
    """A softcap or temperature. The row kernels need it and its inverse in float32."""
    return number(name, number(name, value, 0, exclusive=True), 1e-15, 1e15)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["transpose_y", "teacher_transpose_y", "shift", "sequence_parallel"], flag),
    **dict.fromkeys(["float32_logits", "metrics", "entropy", "tail"], flag),
    **dict.fromkeys(["softcap", "teacher_softcap", "temperature"], _scale),
    **dict.fromkeys(["vocab_size", "chunk_size", "k", "top_k"], partial(integer, minimum=1)),
    **dict.fromkeys(["sparse_grad", "beta"], partial(number, low=0, high=1, exclusive=True)),
    "ignore_index": integer,
    "reduction": partial(choice, choices=("mean", "sum", "none")),
    "divergence": partial(choice, choices=("forward_kl", "reverse_kl", "jsd")),
    "backend": partial(choice, choices=NAMES),
    "label_smoothing": partial(number, low=0, high=1),
    "z_loss": partial(number, low=0),
    "top_p": lambda name, value: number(name, number(name, value, 0, exclusive=True), 0, 1),
}


@dataclass(frozen=True)
class Call:
    """All that the chunk loop needs to know of one call."""

    # [logits], or [hidden, weight, bias], which a teacher's three may follow.
    inputs: list[Any]
    targets: Targets
    tokens: Tokens  # those that count; none in a static graph, which knows no values
    options: Options
    group: Group | None
    device: str
    backend: PaddleBackend
    shard: Shard
    widths: list[int]  # true vocabulary entries on each rank
    slices: list[int] | None  # under sequence parallelism, each rank's size on axis 0, or -1
    shape: list[int]  # of per-token results
    chunk_size: int
    seed: int  # rank 0's

    def upload(self, values: np.ndarray) -> Tensor:
        """Through the back end, whose uploads do not wait for the device."""
        return self.backend.to_tensor(self.backend.upload(values))

    def require_small_ids(self) -> None:
        if self.shard.vocab > 2**24:  # ids travel among float32 statistics
            raise ValueError(
                f"Predicting ids needs a vocabulary of at most 2**24, got {self.shard.vocab}."
            )


@contextmanager
def prepare(
    name: str,
    arguments: Arguments,
    *,
    needs_labels: bool = True,
    buffers: int = 1,
    random: bool = False,
) -> Iterator[Call]:
    """The call of the public function `name`. Inside, its device is current and `auto_cast` is off.

    `buffers` is how many arrays of a chunk's size the objective holds for each head, and `random`
    whether it needs a seed.
    """
    sharded = "logits" if "logits" in arguments else "weight"
    group = resolve_group(arguments["group"], sharded, arguments[sharded])
    static = in_static_graph()
    compared = group if static or not is_unchecked() else None

    # 1. Check the arguments, and tell the other ranks about this one.
    with Agreement(compared, name) as agreement:
        options = Options.of(arguments)
        inputs = _check_inputs(arguments, options)
        targets = options.targets(arguments, needs_labels)
        hidden, shards, device = inputs[0], _shards(inputs, options), paddle.get_device()
        if group is None and not static and 0 not in arguments[sharded].shape:
            device = device_name(arguments[sharded])  # ranks communicate on the current one
        with on_device(device), without_amp():
            backend = _select_backend(options, dtype_name(hidden), device)
            columns = [x.shape[axis] for x, axis in shards]
            chunk_size = _chunk_size(options, targets, backend, columns, buffers)
            report = [columns[0], columns[-1], hidden.shape[0], chunk_size]
            # `sparse_grad` draws also under no_grad and on a dense back end: both passes of a
            # recompute, and all ranks, must leave the generator in one state.
            draws = (random or options.sparse_grad is not None) and not static
            seed = paddle.randint(0, 2**31 - 1, [2]) if draws else None
            sample = table = None
            if compared and not static and columns[0] >= (options.vocab_size or np.inf):
                sample = narrow(*shards[0], 0, min(columns[0], 4))  # it could be the whole head
            if group and not compared:  # shards of any size still need the reports
                own = backend.to_tensor(backend.upload(np.array([*report, 0, 0, 0])))
                own = own if seed is None else paddle.concat([own[:-2], seed])
                table = transport.start_stack(own, group).wait()
            tensors = [*(() if static else targets.tensors), seed, sample, table]
            *values, seed, sample, table = to_host_together(tensors)  # the call's one read
        tokens = None if static or targets.shape is None else targets.select(values, targets.shape)
        if compared:
            agreement.same(**_facts(inputs, options, targets), **tokens.facts() if tokens else {})
        agreement.tell(*report, _fingerprint(sample), *(0, 0) if seed is None else map(int, seed))

    # 2. Find this rank's shard.
    reports = zip(*agreement.told if table is None else table.tolist(), strict=True)
    all_columns, teacher_columns, sizes, chunk_sizes, fingerprints, *seeds = reports
    if fingerprints[0] and len(set(fingerprints)) == 1:
        raise ValueError(
            f"Every rank holds the same {sharded}, with all of vocab_size={options.vocab_size}: it "
            "is whole, not a shard. Pass group=None (tensor_parallel_degree=1)."
        )
    widths = _widths(sharded, all_columns, options.vocab_size)
    shard = _own_shard(widths, group, backend)

    # 3. Hold the tokens against the whole head.
    whole, slices = list(hidden.shape), None
    if options.sequence_parallel:
        guards.check_token_slices()
        if group:
            slices = list(sizes)
            token_slices.check_slice(group, hidden.shape, 0, slices)
            whole[0] = sum(slices) if min(slices) >= 0 else -1
    targets.check_against(_name_of(inputs), whole, options.sequence_parallel)
    shape = whole[:-1] if targets.shape is None else targets.shape
    if tokens is None and (static or not options.shift):
        tokens = Tokens.all(0 if static else math.prod(shape))
    tokens = tokens or targets.select([None] * len(targets.tensors), shape)
    targets.check_vocabulary(tokens, shard.vocab)

    with on_device(device), without_amp():
        if len(shards) > 1:
            held = _widths("teacher_weight", teacher_columns, options.vocab_size)
            inputs[4:] = _shard_like_student(
                inputs[4], inputs[5], shards[1][1], held, widths, group
            )
        yield Call(
            inputs=inputs,
            targets=targets,
            tokens=tokens,
            options=options,
            group=group,
            device=device,
            backend=backend,
            shard=shard,
            widths=widths,
            slices=slices,
            shape=shape,
            chunk_size=min(chunk_sizes),
            seed=seeds[0][0] << 31 | seeds[1][0],
        )


def _fingerprint(sample: np.ndarray | None) -> int:
    """0 unless these entries could tell a shard from a copy of the whole head."""
    varies = sample is not None and sample.size and sample.min() != sample.max()
    return checksum(sample.tobytes()) if sample is not None and varies else 0


def _name_of(inputs: Sequence[Tensor]) -> str:
    return "logits" if len(inputs) == 1 else "hidden"


def _shards(inputs: Sequence[Tensor], options: Options) -> list[tuple[Tensor, int]]:
    """For the student and any teacher, the tensor that has the vocabulary's axis, and that axis."""
    if len(inputs) == 1:
        return [(inputs[0], len(inputs[0].shape) - 1)]
    return [(weight, options.vocab_axis(i > 0)) for i, weight in enumerate(inputs[1::3])]


def _check_inputs(arguments: Arguments, options: Options) -> list[Any]:
    if "logits" in arguments:
        return [_check_activation("logits", arguments["logits"])]
    inputs = _check_head(arguments, "", options.vocab_axis())
    hidden = inputs[0]
    if options.sequence_parallel and len(hidden.shape) < 2:
        raise ValueError(
            f"sequence_parallel=True needs a token axis, but hidden is {list(hidden.shape)}."
        )
    if "teacher_hidden" not in arguments:
        return inputs
    teacher = _check_head(arguments, "teacher_", options.vocab_axis(teacher=True))
    _check_alike("teacher_hidden", teacher[0], "hidden", hidden)
    if not matches(teacher[0].shape[:-1], hidden.shape[:-1]):
        raise ValueError(
            f"teacher_hidden has shape {list(teacher[0].shape)} and hidden {list(hidden.shape)}; "
            "they must hold the same tokens."
        )
    return inputs + [x if x is None else x.detach() for x in teacher]


def _check_activation(name: str, x: Tensor) -> Tensor:
    check_tensor(name, x, FLOATS)
    if not len(x.shape):
        raise ValueError(f"{name} must have at least one axis, got a scalar.")
    return x


def _check_head(arguments: Arguments, prefix: str, axis: int) -> list[Any]:
    """[hidden, weight, bias], with the hidden states in `auto_cast`'s dtype."""
    names = [prefix + name for name in ("hidden", "weight", "bias")]
    given: list[Any] = [arguments.get(name) for name in names]
    hidden, weight, bias = given
    dtype = dtype_name(_check_activation(names[0], hidden))
    for name, x, ndim in [(names[1], weight, 2), (names[2], bias, 1)][: 1 + (bias is not None)]:
        check_tensor(name, x, FLOATS, ndim)
        _check_alike(name, x, names[0], hidden)
        if {dtype_name(x), dtype} == set(HALVES):
            raise TypeError(
                f"{name} is {dtype_name(x)} and {names[0]} is {dtype}. "
                "Use one half-precision dtype, or float32 for either."
            )
    shape = list(weight.shape)
    if min(shape) < 0:
        raise ValueError(f"A static graph must know {names[1]}'s shape: {shape}.")
    if hidden.shape[-1] not in (shape[1 - axis], -1) or shape[1 - axis] == 0:
        raise ValueError(
            f"{names[0]} has shape {list(hidden.shape)} and {names[1]} {shape}. With "
            f"{prefix}transpose_y={axis == 0} the weight must be "
            f"{'[hidden, vocabulary]' if axis else '[vocabulary, hidden]'}, and the "
            "hidden size above 0."
        )
    if bias is not None and bias.shape[0] != shape[axis]:
        raise ValueError(
            f"{names[2]} has {bias.shape[0]} entries, but {names[1]} has {shape[axis]} for the "
            "vocabulary. The two must be sharded alike."
        )
    amp = amp_dtype()
    return [hidden.astype(amp) if amp and dtype == "float32" else hidden, weight, bias]


def _check_alike(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """The two are on one device, and both are float64 or neither is."""
    if (dtype_name(x) == "float64") != (dtype_name(other) == "float64"):
        raise TypeError(
            f"{name} is {dtype_name(x)} and {other_name} is {dtype_name(other)}. "
            "float64 does not mix with other dtypes: cast one of them."
        )
    placed = not in_static_graph() and 0 not in (*x.shape, *other.shape)
    if placed and device_name(x) != device_name(other):
        raise ValueError(f"{name} is on {x.place} and {other_name} on {other.place}.")


def _select_backend(options: Options, dtype: str, device: str) -> PaddleBackend:
    backend: Any = select_backend(options.backend, dtype, device.partition(":")[0])
    if options.float32_logits:
        backend = backend.with_float32_logits()
    samples = options.sparse_grad is not None and hasattr(backend, "repeatable")
    return backend.repeatable() if samples else backend


def _chunk_size(
    options: Options, targets: Targets, backend: PaddleBackend, columns: list[int], buffers: int
) -> int:
    if options.chunk_size:
        return min(options.chunk_size, 2**31)
    needs_scores = options.label_smoothing or options.metrics or options.entropy or options.softcap
    in_place = not needs_scores and targets.ids is None and buffers == len(columns) == 1
    if isinstance(backend, PortableBackend) and not in_place:
        buffers *= TEMPORARIES
    return max(backend.chunk_tokens((columns[0] or 1) * len(columns)) // buffers, 1)


def _facts(inputs: Sequence[Any], options: Options, targets: Targets) -> dict[str, object]:
    """What the ranks must agree on, by the name that an error gives it."""
    hidden, name, stored = inputs[0], _name_of(inputs), targets.teacher_log_probs
    shape = list(hidden.shape)[int(options.sequence_parallel) : -1 if len(inputs) == 1 else None]
    return options.shared() | {
        f"{name}'s shape": shape,
        f"{name}'s dtype": dtype_name(hidden),
        "Which inputs need a gradient": [needs_gradient(x) for x in inputs],
        "The teacher's hidden size": [x.shape[-1] for x in inputs[3:4]],
        "The teacher's dtypes": [None if x is None else dtype_name(x) for x in inputs[3:]],
        "The labels' shape": targets.shape,
        "The ids' shape": None if targets.ids is None else list(targets.ids.shape),
        # It decides whether a sum above 1 is refused.
        "The dtype of teacher_log_probs": None if stored is None else dtype_name(stored),
    }


def _widths(name: str, columns: Sequence[int], vocab: int | None, hint: bool = True) -> list[int]:
    """Each rank's vocabulary entries without the padding."""
    if sum(columns) < (vocab or 1):
        raise ValueError(
            f"{name} has {sum(columns)} vocabulary entries"
            + (f" over {len(columns)} ranks" if len(columns) > 1 else "")
            + (f", fewer than vocab_size={vocab}." if vocab else ".")
            + (" If it is a shard, pass its group." if len(columns) == 1 and hint else "")
        )
    ends = [min(end, vocab or end) for end in itertools.accumulate(columns, initial=0)]
    return [stop - start for start, stop in itertools.pairwise(ends)]


def _own_shard(widths: list[int], group: Group | None, backend: PaddleBackend) -> Shard:
    if group is None:
        return Shard(0, widths[0], widths[0])

    def all_gather(array: Array) -> Pending[Array]:
        return transport.start_stack(backend.to_tensor(array), group).then(backend.from_tensor)

    return Shard(sum(widths[: group.rank]), widths[group.rank], sum(widths), all_gather)


def _shard_like_student(
    weight: Tensor,
    bias: Tensor | None,
    axis: int,
    held: list[int],
    widths: list[int],
    group: Group | None,
) -> list[Tensor | None]:
    """A teacher's weight and bias, of which the ranks hold `held` entries, in shards of `widths`.

    Two vocabularies that are padded differently are cut at different ids. Only the entries between
    the cuts travel, in one all-gather for each tensor.
    """
    if sum(held) != sum(widths):
        raise ValueError(
            f"teacher_weight has {sum(held)} vocabulary entries, and weight {sum(widths)}. The "
            "two must have one vocabulary: give vocab_size if their padding differs."
        )
    if held == widths or group is None:
        return [weight, bias]
    ranks = np.arange(group.nranks)
    holder, taker = np.repeat(ranks, held), np.repeat(ranks, widths)  # of each id
    moves = holder != taker
    sizes = np.bincount(holder[moves], minlength=group.nranks).tolist()
    (first, last), (start, stop) = span(held, group.rank), span(widths, group.rank)
    # Ids `low` to `high` stay here. The ids that move keep their order in the gathered tensor.
    low = min(max(start, first), last)
    high = max(min(stop, last), low)
    before, after = int(moves[:start].sum()), int(moves[:stop].sum())
    middle = before + min(max(low - start, 0), after - before)

    def reshard(x: Tensor, axis: int) -> Tensor:
        x = to_device(x, paddle.get_device())
        leaving = [narrow(x, axis, 0, low - first), narrow(x, axis, high - first, last - first)]
        moved = _transposed(join(leaving, axis), axis)  # ranks may differ in their layout
        moved = _transposed(transport.start_all_gather(moved, group, 0, sizes).wait(), axis)
        kept = narrow(x, axis, low - first, high - first)
        parts = narrow(moved, axis, before, middle), kept, narrow(moved, axis, middle, after)
        return join(parts, axis)

    return [reshard(weight, axis), None if bias is None else reshard(bias, 0)]


def _transposed(x: Tensor, axis: int) -> Tensor:
    if axis == 0:
        return x
    return paddle.zeros(x.shape[::-1], x.dtype) if 0 in x.shape else x.t().contiguous()
