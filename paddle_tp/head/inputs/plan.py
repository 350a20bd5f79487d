"""Settles what the chunk loop needs to know, in three steps: check, find the shard, select tokens.

One small all-gather tells each rank where its shard starts, and proves that all were given the same
labels and options. Every later check reads only what is shared, so it too fails on all or none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np
import paddle

from paddle_tp._paddle.autograd import needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type, dtype_name, in_static_graph
from paddle_tp.comm import guards, transport
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.groups import GroupArgument, resolve_group
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head.core.loop import ChunkLoop, Shard
from paddle_tp.head.core.objectives import Sampler
from paddle_tp.head.inputs.heads import HeadTensors, check_head, check_teacher
from paddle_tp.head.inputs.options import G, Options
from paddle_tp.head.inputs.shard import RankReport, find_shard, fingerprint
from paddle_tp.head.inputs.targets import Targets, read_together
from paddle_tp.head.inputs.tokens import Tokens
from paddle_tp.kernels.interface import SamplingBackend
from paddle_tp.kernels.portable import TEMPORARIES, PortableBackend
from paddle_tp.kernels.select import PaddleBackend, select_backend

LARGEST_FLOAT_ID = 2**24  # ids travel among float32 statistics


@dataclass(frozen=True)
class HeadCall(Generic[G]):
    """The arguments of one call of a public function."""

    name: str
    heads: Sequence[HeadTensors]  # the student's, and perhaps a teacher's
    targets: Targets
    options: Options[G]
    buffers: int = 1  # arrays of a chunk's size that the objective holds for each head
    random: bool = False  # whether the objective needs a seed


@dataclass(frozen=True)
class Plan(Generic[G]):
    heads: Sequence[HeadTensors]
    targets: Targets
    options: Options[G]
    group: Group | None
    backend: PaddleBackend
    shard: Shard
    widths: list[int]  # true vocabulary entries on each rank
    slices: list[int] | None  # under sequence parallelism, each rank's size on axis 0, or -1
    shape: list[int]  # of per-token results
    chunk_size: int
    seed: int  # rank 0's
    host_tokens: Tokens | None  # None in a static graph

    @property
    def tokens(self) -> Tokens:
        assert self.host_tokens is not None
        return self.host_tokens

    def loop(self) -> ChunkLoop:
        return ChunkLoop(self.backend, self.backend.upload(self.tokens.rows), self.chunk_size)

    def sampler(self) -> Sampler | None:
        """None where the gradient is exact. Each shard has its own offsets, whatever the chunks."""
        threshold = self.options.execution.sparse_grad
        if threshold is None or not isinstance(self.backend, SamplingBackend):
            return None
        generator = np.random.default_rng([self.seed, self.shard.start])
        return Sampler(self.backend, threshold, generator.random(len(self.tokens.rows)))

    def require_small_ids(self) -> None:
        if self.shard.vocab > LARGEST_FLOAT_ID:
            raise ValueError(
                f"Predicting ids needs a vocabulary of at most 2**24, got {self.shard.vocab}."
            )


@dataclass(frozen=True)
class _Checked(Generic[G]):
    call: HeadCall[G]
    backend: PaddleBackend
    reports: list[RankReport]
    tokens: Tokens | None  # None if only the hidden states say how many there are


def make_plan(call: HeadCall[G], group: GroupArgument) -> Plan[G]:
    group = resolve_group(group, call.heads[0].shard_name, call.heads[0].shard)
    checked = _check_together(call, group)
    call, backend, reports = checked.call, checked.backend, checked.reports
    sharding = call.options.sharding
    if sharding.sequence_parallel:
        guards.check_token_slices()

    shard, widths = find_shard(call.heads, reports, sharding.vocab_size, group, backend)

    slices = [report.tokens for report in reports] if sharding.sequence_parallel and group else None
    shape, tokens = _select_tokens(call, checked.tokens, slices, shard.vocab)
    return Plan(
        heads=call.heads,
        targets=call.targets,
        options=call.options,
        group=group,
        backend=backend,
        shard=shard,
        widths=widths,
        slices=slices,
        shape=shape,
        chunk_size=min(report.chunk_size for report in reports),
        seed=reports[0].seed_high << 31 | reports[0].seed_low,
        host_tokens=tokens,
    )


def _check_together(call: HeadCall[G], group: Group | None) -> _Checked[G]:
    """Check the call on all ranks, read its targets, and collect the ranks' reports.

    Inside `unchecked()` nothing is compared. The reports, which shards of any size still need,
    then stay on the device until they reach the host together with the labels.
    """
    trusting = is_unchecked() and not in_static_graph()
    with Agreement(None if trusting else group, call.name) as agreement:
        call = _check_alone(call)
        backend = _open_backend(call)
        report = _report(call, backend, compared=group is not None and not trusting)
        gathered = tokens = table = None
        if trusting and group is not None:
            own = paddle.stack([paddle.full([], number, "int64") for number in report])
            gathered = transport.start_stack(own, group).wait()
        if not in_static_graph():
            *arrays, table = read_together([*call.targets.tensors, gathered])
            if (shape := call.targets.shape) is not None:
                tokens = call.targets.select(arrays, shape, call.options.counting)
        agreement.same(**_facts(call), **(tokens.facts() if tokens else {}))
        agreement.tell(*report)
    told = agreement.told if table is None else table.tolist()
    return _Checked(call, backend, [RankReport(*numbers) for numbers in told], tokens)


def _check_alone(call: HeadCall[G]) -> HeadCall[G]:
    options, heads = call.options.checked(), [check_head(head) for head in call.heads]
    for teacher in heads[1:]:
        check_teacher(teacher, heads[0])
    call.targets.check()
    if options.sharding.sequence_parallel and len(shape := list(heads[0].hidden.shape)) < 2:
        raise ValueError(f"sequence_parallel=True needs a token axis, but hidden is {shape}.")
    return replace(call, heads=heads, options=options)


def _open_backend(call: HeadCall) -> PaddleBackend:
    hidden, execution = call.heads[0].hidden, call.options.execution
    backend = select_backend(execution.backend, dtype_name(hidden), device_type(hidden))
    if execution.float32_logits:
        backend = backend.with_float32_logits()
    if execution.sparse_grad is not None and isinstance(backend, SamplingBackend):
        return backend.repeatable()
    return backend


def _report(call: HeadCall, backend: PaddleBackend, compared: bool) -> RankReport:
    head, options, seed = call.heads[0], call.options, [0, 0]
    # `sparse_grad` draws also under no_grad and on a dense back end: both passes of a recompute,
    # and all ranks, must leave the generator in one state, or later dropout masks differ.
    if (call.random or options.execution.sparse_grad is not None) and not in_static_graph():
        seed = paddle.randint(0, 2**31 - 1, [2]).tolist()
    buffers = call.buffers
    if isinstance(backend, PortableBackend) and not _needs_only_softmax(call):
        buffers *= TEMPORARIES
    budget = max(backend.chunk_tokens((head.columns or 1) * len(call.heads)) // buffers, 1)
    return RankReport(
        head.columns,
        call.heads[-1].columns,
        fingerprint(head, options.sharding.vocab_size) if compared else 0,
        head.hidden.shape[0],
        min(options.execution.chunk_size or budget, 2**31),
        *seed,
    )


def _needs_only_softmax(call: HeadCall) -> bool:
    own = call.options.own
    return (
        own.needs_only_softmax and call.options.scoring.softcap is None and call.targets.ids is None
    )


def _facts(call: HeadCall) -> dict[str, object]:
    head, first = call.heads[0], int(call.options.sharding.sequence_parallel)
    shape = list(head.hidden.shape)[first : -1 if head.stored else None]
    teacher = call.targets.teacher_log_probs  # its dtype decides whether a sum above 1 is refused
    return call.options.shared() | {
        **{k: v for each in call.heads[1:] for k, v in each.scoring.shared(each.prefix).items()},
        f"{head.hidden_name}'s shape": shape,
        f"{head.hidden_name}'s dtype": dtype_name(head.hidden),
        "Which inputs need a gradient": [needs_gradient(x) for x in head.tensors],
        "The labels' shape": call.targets.shape,
        "The ids' shape": None if call.targets.ids is None else list(call.targets.ids.shape),
        "The dtype of teacher_log_probs": None if teacher is None else dtype_name(teacher),
    }


def _select_tokens(
    call: HeadCall, tokens: Tokens | None, slices: list[int] | None, vocab: int
) -> tuple[list[int], Tokens | None]:
    """The shape of per-token results, and the tokens that count, held against the whole head."""
    head, targets, counting = call.heads[0], call.targets, call.options.counting
    whole = list(head.hidden.shape)
    if slices is not None:
        whole[0] = sum(slices) if min(slices) >= 0 else -1
    targets.check_against(head.hidden_name, whole, call.options)
    shape = whole[:-1] if targets.shape is None else targets.shape
    if tokens is None and not in_static_graph():
        tokens = targets.select([None] * len(targets.tensors), shape, counting)
    targets.check_vocabulary(tokens, vocab, counting.ignore_index)
    return shape, tokens
