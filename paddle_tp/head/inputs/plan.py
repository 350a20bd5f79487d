"""Checks a call on all ranks together, and settles what the chunk loop needs to know.

One small exchange tells each rank where its shard starts, and proves that all were given the same
labels and options. Every later check reads only what is shared, so it too fails on all or none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_tp._paddle.autograd import needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type, dtype_name, in_static_graph
from paddle_tp._paddle.tensors import to_host
from paddle_tp._pending import Pending
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement, checksum
from paddle_tp.comm.groups import GroupArgument, resolve_group
from paddle_tp.head.core.loop import ChunkLoop, Exchange, Shard, no_exchange
from paddle_tp.head.core.objectives import Sampler
from paddle_tp.head.inputs.operands import Operand, check_same_kind
from paddle_tp.head.inputs.options import Options
from paddle_tp.head.inputs.targets import Targets, matches
from paddle_tp.head.inputs.tokens import Tokens
from paddle_tp.kernels.interface import Array, SamplingBackend
from paddle_tp.kernels.select import PaddleBackend, select_backend

LARGEST_FLOAT_ID = 2**24  # ids travel among float32 statistics


@dataclass(frozen=True)
class Plan:
    options: Options
    operands: Sequence[Operand]
    targets: Targets
    group: Group | None
    backend: PaddleBackend
    shard: Shard
    widths: list[int]  # true vocabulary entries on each rank
    slices: list[int] | None  # under sequence parallelism, each rank's size on axis 0, or -1
    shape: list[int]  # of per-token results
    chunk_size: int
    seed: int  # rank 0's
    host_tokens: Tokens | None  # None in a static graph
    class_weight: np.ndarray | None

    @property
    def tokens(self) -> Tokens:
        assert self.host_tokens is not None
        return self.host_tokens

    def loop(self) -> ChunkLoop:
        return ChunkLoop(self.backend, self.backend.upload(self.tokens.rows), self.chunk_size)

    def sampler(self) -> Sampler | None:
        """None where the gradient is exact. Each shard has its own offsets, whatever the chunks."""
        threshold = self.options.sparse_grad
        if threshold is None or not isinstance(self.backend, SamplingBackend):
            return None
        generator = np.random.default_rng([self.seed, self.shard.start])
        return Sampler(self.backend, threshold, generator.random(len(self.tokens.rows)))

    def require_small_ids(self) -> None:
        if self.shard.vocab > LARGEST_FLOAT_ID:
            raise ValueError(
                f"Predicting ids needs a vocabulary of at most 2**24, got {self.shard.vocab}."
            )


def make_plan(
    operands: Sequence[Operand],
    targets: Targets,
    group: GroupArgument,
    *,
    buffers: int = 1,
    seed: int = 0,
    **keywords: Any,
) -> Plan:
    """`buffers` is the number of arrays of a chunk's size that the caller holds at once."""
    group = resolve_group(group, *operands[0].shard)
    with Agreement(group) as agreement:
        options = Options(**keywords)
        operands = _checked(operands, options)
        targets.check()
        name, activation = operands[0].activation
        shape = list(activation.shape)
        sliced = options.sequence_parallel and group is not None
        if options.sequence_parallel and len(shape) < 2:
            raise ValueError(f"sequence_parallel=True needs a token axis, but {name} is {shape}.")
        backend = select_backend(options.backend, dtype_name(activation), device_type(activation))
        tokens = class_weight = None
        if not in_static_graph():
            class_weight = targets.host_class_weight()
            if (label_shape := targets.shape()) is not None:
                tokens = targets.tokens(label_shape, options)
            if options.sparse_grad is not None:
                # Also under no_grad and on a dense back end: both passes of a recompute, and all
                # ranks, must leave the generator in one state, or later dropout masks differ.
                seed = draw_seed()
                if isinstance(backend, SamplingBackend):
                    backend = backend.repeatable()
        agreement.same(**options.shared())
        agreement.same(**_facts(operands[0], targets, sliced, tokens, class_weight))
        columns = operands[0].columns
        chunk_size = options.chunk_size or max(backend.chunk_tokens(columns or 1) // buffers, 1)
        fingerprint = _fingerprint(operands[0], options) if group else 0
        agreement.tell(chunk_size, shape[0], seed, fingerprint)
        agreement.tell(*(operand.columns for operand in operands))

    chunk_sizes, slices, seeds, fingerprints, *all_columns = zip(*agreement.told, strict=True)
    widths = _true_widths(operands, all_columns, fingerprints, options.vocab_size)
    vocab, rank = sum(widths), group.rank if group else 0
    if sliced:
        shape[0] = sum(slices) if min(slices) >= 0 else -1
    targets.check_against(name, shape, options)
    label_shape = shape[:-1] if (given := targets.shape()) is None else given
    if targets.class_weight is not None and targets.class_weight.shape[0] != vocab:
        raise ValueError(
            f"class_weight has {targets.class_weight.shape[0]} entries; it must cover the whole "
            f"true vocabulary, {vocab}, on every rank."
        )
    if not in_static_graph():
        tokens = tokens or targets.tokens(label_shape, options)
        tokens.check_labels(vocab, options.ignore_index)
    return Plan(
        options=options,
        operands=operands,
        targets=targets,
        group=group,
        backend=backend,
        shard=Shard(sum(widths[:rank]), widths[rank], vocab, _exchange(backend, group)),
        widths=widths,
        slices=list(slices) if sliced else None,
        shape=label_shape,
        chunk_size=min(chunk_sizes),
        seed=seeds[0],
        host_tokens=tokens,
        class_weight=class_weight,
    )


def draw_seed() -> int:
    """62 bits from Paddle's generator."""
    high, low = paddle.randint(0, 2**31 - 1, [2]).tolist()
    return high << 31 | low


def _checked(operands: Sequence[Operand], options: Options) -> list[Operand]:
    operands = [operand.checked(options) for operand in operands]
    name, first = operands[0].activation
    for other_name, other in (operand.activation for operand in operands[1:]):
        check_same_kind((other_name, other), (name, first))
        if not matches(other.shape[:-1], first.shape[:-1]):
            raise ValueError(
                f"{other_name} has shape {list(other.shape)} and {name} {list(first.shape)}; "
                "they must hold the same tokens."
            )
    return operands


def _facts(
    operand: Operand,
    targets: Targets,
    sliced: bool,
    tokens: Tokens | None,
    class_weight: np.ndarray | None,
) -> dict[str, object]:
    name, activation = operand.activation
    last = -1 if operand.activation[0] == operand.shard[0] else None
    return {
        f"{name}'s shape": list(activation.shape)[int(sliced) : last],
        f"{name}'s dtype": dtype_name(activation),
        "Which inputs need a gradient": [needs_gradient(x) for x in operand.tensors],
        "The labels' shape": targets.shape(),
        "labels": tokens and tokens.labels,
        "Which tokens count": tokens and tokens.rows,
        "token_weight": tokens and tokens.weight,
        "class_weight": class_weight,
    }


def _fingerprint(operand: Operand, options: Options) -> int:
    """Of a shard that is wide enough to be the whole vocabulary; otherwise, or if unsure, 0."""
    if in_static_graph() or operand.columns < (options.vocab_size or np.inf):
        return 0
    sample = to_host(operand.sample(), "float32")
    return checksum(sample.tobytes()) if sample.size and sample.min() != sample.max() else 0


def _true_widths(
    operands: Sequence[Operand],
    all_columns: Sequence[Sequence[int]],
    fingerprints: Sequence[int],
    vocab_size: int | None,
) -> list[int]:
    """Each rank's vocabulary entries, without the padding."""
    name = operands[0].shard[0]
    if fingerprints[0] and len(set(fingerprints)) == 1:
        raise ValueError(
            f"Every rank holds the same {name}, with all of vocab_size={vocab_size}: it is whole, "
            "not a shard. Pass group=None (tensor_parallel_degree=1)."
        )
    found = []
    for operand, columns in zip(operands, all_columns, strict=True):
        ends = np.cumsum(columns)
        if ends[-1] < (vocab_size or 1):
            raise ValueError(
                f"{operand.shard[0]} has {ends[-1]} vocabulary entries"
                + (f" over {len(columns)} ranks" if len(columns) > 1 else "")
                + (f", fewer than vocab_size={vocab_size}." if vocab_size else ".")
                + (" If it is a shard, pass its group." if len(columns) == 1 else "")
            )
        found.append(np.diff(np.minimum(ends, vocab_size or ends[-1]), prepend=0).tolist())
        if found[-1] != found[0]:
            raise ValueError(
                f"{operand.shard[0]} has {found[-1]} vocabulary entries by rank, and {name} "
                f"{found[0]}. Shard them alike, and give vocab_size if their padding differs."
            )
    return found[0]


def _exchange(backend: PaddleBackend, group: Group | None) -> Exchange:
    if group is None:
        return no_exchange

    def exchange(array: Array) -> Pending[Array]:
        pending = transport.start_stack(backend.to_tensor(array), group)
        return Pending(lambda: backend.from_tensor(pending.wait()))

    return exchange
