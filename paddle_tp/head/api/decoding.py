"""Top-k and sampling from a sharded head, without gathering its vocabulary."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import (
    device_type,
    dtype_name,
    entry_point,
    in_static_graph,
    without_amp,
)
from paddle_tp._paddle.tensors import join
from paddle_tp._pending import Pending, ready
from paddle_tp.comm.groups import GroupArgument
from paddle_tp.head import eager
from paddle_tp.head.api import selection
from paddle_tp.head.core import statistics
from paddle_tp.head.inputs.heads import HeadTensors
from paddle_tp.head.inputs.options import (
    Counting,
    Execution,
    Options,
    SampleOptions,
    Scoring,
    Sharding,
    TopKOptions,
)
from paddle_tp.head.inputs.plan import HeadCall, Plan, make_plan
from paddle_tp.head.inputs.targets import Targets
from paddle_tp.head.traced import Slice, TracedHead, refuse_static_graph
from paddle_tp.kernels.interface import Array, Extras, Logits, Statistics
from paddle_tp.kernels.portable import PortableBackend

_BUFFERS = 8  # selection works on Paddle ops, whose temporaries share the chunk's budget


@entry_point
def linear_top_k(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    transpose_y: bool = False,
    softcap: float | None = None,
    temperature: float = 1.0,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The k likeliest ids of each token, as (log_probs, ids), [..., k] each and best first.

    The lower id wins a tie. The log-probabilities are over the whole vocabulary, and have no
    gradient. Every rank gets the same result, for two all-gathers a chunk of O(k) numbers a
    token. The other arguments are those of `linear_cross_entropy`.
    """
    options = Options(
        TopKOptions(k),
        Scoring(transpose_y, softcap, temperature),
        Counting(),
        Sharding(vocab_size, sequence_parallel),
        Execution(chunk_size, backend),
    )
    heads, targets = (
        [HeadTensors(hidden, weight, bias, options.scoring)],
        Targets(needs_labels=False),
    )
    plan = make_plan(HeadCall("linear_top_k", heads, targets, options, _BUFFERS), group)
    k = _check_count("k", plan.options.own.k, plan)
    with paddle.no_grad(), without_amp():
        if in_static_graph():
            return _traced_top_k(plan, k)
        table = _run(plan, _TopK(plan, k)).reshape([2, k, len(plan.tokens.rows)])
        log_probs, ids = (part.t().reshape([*plan.shape, k]) for part in table.unbind())
        return log_probs, ids.astype("int64")


@entry_point
def linear_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    transpose_y: bool = False,
    softcap: float | None = None,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """One id for each token, drawn from the head's softmax: int64, of hidden's leading shape.

    `top_k` keeps the k likeliest ids. `top_p` then keeps the fewest of those whose renormalised
    probability reaches it. Every rank gets the same ids: the randomness is one draw from Paddle's
    generator on the group's first rank, so `paddle.seed` makes it repeatable. The other arguments
    are those of `linear_cross_entropy`.
    """
    refuse_static_graph("linear_sample")
    options = Options(
        SampleOptions(top_k, top_p),
        Scoring(transpose_y, softcap, temperature),
        Counting(),
        Sharding(vocab_size, sequence_parallel),
        Execution(chunk_size, backend),
    )
    heads, targets = (
        [HeadTensors(hidden, weight, bias, options.scoring)],
        Targets(needs_labels=False),
    )
    plan = make_plan(
        HeadCall("linear_sample", heads, targets, options, _BUFFERS, random=True), group
    )
    _check_count("top_k", plan.options.own.top_k or 1, plan)
    with paddle.no_grad(), without_amp():
        return _run(plan, _Sample(plan)).reshape(plan.shape).astype("int64")


class _Decoder:
    """What the two objectives share. The back end gives logits and statistics; Paddle selects."""

    size: int

    def __init__(self, plan: Plan) -> None:
        self.plan, self.backend = plan, plan.backend
        hidden = plan.heads[0].hidden
        self.ops = PortableBackend(dtype_name(hidden), device_type(hidden))

    def normaliser(self, logits: Logits | None, span: slice) -> tuple[Tensor, Tensor]:
        """The largest score and log(sum(exp(s - largest))), over all ranks."""
        backend, shard = self.backend, self.plan.shard
        no_labels = backend.upload(np.full(span.stop - span.start, -1))
        row = self.merged(statistics.measure(backend, shard, logits, no_labels, None, Extras()))
        return backend.to_tensor(row.max), backend.to_tensor(row.sum).log()

    def merged(self, packed: Array) -> Statistics:
        return statistics.start_merge(self.backend.xp, self.plan.shard, packed, Extras()).wait()

    def scores(self, logits: Logits | None) -> Tensor | None:
        """[C, W]. Call this first: a back end that defers its matmul then runs it only once."""
        if logits is None:
            return None
        bias = None if logits.bias is None else self.backend.to_tensor(logits.bias)
        raw = self.backend.to_tensor(logits.raw)
        return self.ops.scores(Logits(raw, bias, logits.transform))[0]

    def best(self, scores: Tensor | None, span: slice, k: int) -> Tensor:
        plan = self.plan
        if scores is None:
            own = self.ops.zeros((2, span.stop - span.start, 0))
        else:
            own = selection.best_of_part(scores, plan.shard.start, k)
        return selection.best_of_ranks(own, plan.group, plan.widths, k)


class _TopK(_Decoder):
    def __init__(self, plan: Plan, k: int) -> None:
        super().__init__(plan)
        self.size = 2 * k

    def score(self, logits: Logits | None, span: slice) -> Pending[Array]:
        best = self.best(self.scores(logits), span, self.size // 2)
        top, log_sum = self.normaliser(logits, span)
        table = paddle.concat([_log_probs(best[0], top, log_sum), best[1]], 1)
        return ready(self.backend.from_tensor(table.t().contiguous()))


class _Sample(_Decoder):
    size = 1

    def largest(self, logits: Logits | None, scores: Array, span: slice) -> np.ndarray:
        """Each token's largest score over all ranks; not finite if its softmax is undefined."""
        if isinstance(scores, np.ndarray):  # a draw needs no sum, and NumPy's maximum shows NaN
            top = scores.max(1)
            own = Statistics(top, np.ones_like(top), np.zeros_like(top))
            row = self.merged(statistics.pack(np, own))
            return row.max + 0 * row.sum
        top, log_sum = self.normaliser(logits, span)
        return (top + 0 * log_sum).numpy()

    def score(self, logits: Logits | None, span: slice) -> Pending[Array]:
        plan, options = self.plan, self.plan.options.own
        scores = self.scores(logits)
        on_host = scores is not None and self.backend.xp is np
        rows: Array = self.backend.from_tensor(scores) if on_host else scores
        top = self.largest(logits, rows, span)
        if (broken := np.flatnonzero(~np.isfinite(top))).size:
            raise ValueError(
                f"Token {span.start + broken[0]} has no distribution to sample from: its logits "
                "hold NaN or +inf, or are all -inf."
            )

        def uniforms(attempt: int) -> np.ndarray:
            """A token's numbers depend on its position alone, not on the chunks or the layout."""
            bits = np.random.PCG64([plan.seed, attempt])
            return np.random.Generator(bits.advance(span.start)).random(span.stop - span.start)

        if options.top_k is None:
            ids = selection.draw(rows, top, plan.shard.start, plan.group, options.top_p, uniforms)
        else:
            best = self.best(scores, span, options.top_k)
            places = selection.draw(best[0], top, 0, None, options.top_p, uniforms)
            ids = best[1].numpy()[np.arange(len(places)), places.astype(np.int64)]
        return ready(self.backend.upload(ids[None]))


def _check_count(name: str, k: int, plan: Plan) -> int:
    plan.require_small_ids()
    if k > plan.shard.vocab:
        raise ValueError(f"{name} is {k}, but the vocabulary has only {plan.shard.vocab} entries.")
    return k


def _run(plan: Plan, objective: _TopK | _Sample) -> Tensor:
    source = eager.open_source(plan, plan.heads[0].tensors, [False] * 3)
    return plan.backend.to_tensor(plan.loop().evaluate(source, objective))


def _log_probs(scores: Tensor, top: Tensor, log_sum: Tensor) -> Tensor:
    return scores - top.unsqueeze(1) - log_sum.unsqueeze(1)


def _traced_top_k(plan: Plan, k: int) -> tuple[Tensor, Tensor]:
    traced = TracedHead(plan)
    head, backend, x = traced.head, traced.backend, traced.hidden_matrix()
    no_labels = paddle.full_like(x[:, 0], -1, "int64")

    def reduce(part: Slice) -> list[Tensor]:
        packed = statistics.measure(backend, part.shard, part.logits, no_labels, None, Extras())
        return [packed, selection.best_of_part(backend.scores(part.logits)[0], part.shard.start, k)]

    parts, candidates = traced.over_slices(x, head.weight, head.bias, reduce)
    row = traced.merged(parts, Extras())
    own = selection.best_of_candidates(join(candidates, 2), k)
    best = selection.best_of_ranks(own, plan.group, plan.widths, k)
    log_probs = traced.by_token(_log_probs(best[0], row.max, row.sum.log()))
    return log_probs.detach(), traced.by_token(best[1].astype("int64"))
