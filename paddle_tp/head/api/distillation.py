"""Divergences between a student's and a teacher, which is a head or its stored top-k."""

from typing import Literal

import numpy as np
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, entry_point, is_tensor
from paddle_tp.comm.groups import GroupArgument
from paddle_tp.head import eager
from paddle_tp.head.api.cross_entropy import Reduction
from paddle_tp.head.api.log_probs import picked_ids
from paddle_tp.head.core.objectives import Distillation
from paddle_tp.head.core.picked import TopKDistillation
from paddle_tp.head.inputs.heads import HeadTensors
from paddle_tp.head.inputs.options import (
    Counting,
    DistillationOptions,
    Execution,
    Options,
    Scoring,
    Sharding,
)
from paddle_tp.head.inputs.picks import REVERSE_KL_TAIL, Picks, TeacherClasses
from paddle_tp.head.inputs.plan import HeadCall, make_plan
from paddle_tp.head.inputs.targets import Targets
from paddle_tp.head.traced import refuse_static_graph
from paddle_tp.kernels.interface import Divergence


@entry_point
def linear_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl",
    beta: float = 0.5,
    labels: Tensor | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    teacher_transpose_y: bool | None = None,
    teacher_softcap: float | None = None,
    transpose_y: bool = False,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    token_weight: Tensor | None = None,
    shift: bool = False,
    softcap: float | None = None,
    temperature: float = 1.0,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
    float32_logits: bool = False,
) -> Tensor:
    """The divergence between two heads' softmaxes, without holding either's logits.

    The heads may differ in hidden size, and must be sharded alike. The teacher gets no gradient.
    Each chunk takes two small all-gathers: the normalisers, then the divergence's sums.

    Args:
        divergence: "forward_kl" is KL(teacher || student), "reverse_kl" is KL(student ||
            teacher), and "jsd" is `beta * KL(teacher || m) + (1 - beta) * KL(student || m)`.
        beta: the teacher's share of the mixture m, in (0, 1).
        labels: only select the tokens that count. Without them, all do.
        teacher_transpose_y: None follows `transpose_y`.
        teacher_softcap: the teacher's own; `softcap` is the student's alone.
        temperature: applies to both heads. The result is not multiplied by its square.

    The other arguments are those of `linear_cross_entropy`.
    """
    refuse_static_graph("linear_distillation")
    options = Options(
        DistillationOptions(divergence, beta),
        Scoring(transpose_y, softcap, temperature),
        Counting(ignore_index, shift, reduction),
        Sharding(vocab_size, sequence_parallel),
        Execution(chunk_size, backend, None, float32_logits),
    )
    given: tuple[Tensor, ...] = (teacher_hidden, teacher_weight, teacher_bias)
    fixed_hidden, fixed_weight, fixed_bias = (x.detach() if is_tensor(x) else x for x in given)
    teacher_transpose_y = transpose_y if teacher_transpose_y is None else teacher_transpose_y
    scoring = Scoring(teacher_transpose_y, teacher_softcap, temperature)
    heads = [
        HeadTensors(hidden, weight, bias, options.scoring),
        HeadTensors(fixed_hidden, fixed_weight, fixed_bias, scoring, "teacher_"),
    ]
    targets = Targets(labels, token_weight, needs_labels=False)
    plan = make_plan(HeadCall("linear_distillation", heads, targets, options), group)
    kind, labels = (
        Divergence(plan.options.own.teacher_share),
        plan.backend.upload(plan.tokens.labels),
    )
    return eager.loss(plan, Distillation(plan.backend, plan.shard, labels, kind))[0]


@entry_point
def linear_top_k_distillation(
    hidden: Tensor,
    weight: Tensor,
    teacher_log_probs: Tensor,
    teacher_ids: Tensor,
    bias: Tensor | None = None,
    *,
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl",
    beta: float = 0.5,
    tail: bool = True,
    labels: Tensor | None = None,
    transpose_y: bool = False,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    token_weight: Tensor | None = None,
    shift: bool = False,
    softcap: float | None = None,
    temperature: float = 1.0,
    group: GroupArgument = "auto",
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
    float32_logits: bool = False,
) -> Tensor:
    """The divergence of a head's softmax from a teacher's stored top-k, or from sparse soft labels.

    It costs the matmuls of a cross entropy, and one all-gather of K + 3 numbers a token for each
    chunk. The teacher gets no gradient.

    Args:
        teacher_log_probs: [..., K], over the teacher's whole vocabulary, as `linear_top_k` returns
            them. They align with `hidden`, never shift, and are whole under `sequence_parallel`.
        teacher_ids: [..., K]. A slot that holds `ignore_index` is empty, and repeated ids add
            their probabilities. A token with only empty slots does not count.
        divergence: as in `linear_distillation`, like `beta`.
        tail: if true, all other ids together are one more class on both sides. Under reverse KL
            the teacher gives it at least 1e-7. If false, both sides are renormalised over the K.
        labels: only select the tokens that count. Without them, all do.
        temperature: applies to the student alone, like `softcap`.

    The other arguments are those of `linear_cross_entropy`.
    """
    refuse_static_graph("linear_top_k_distillation")
    options = Options(
        DistillationOptions(divergence, beta, tail),
        Scoring(transpose_y, softcap, temperature),
        Counting(ignore_index, shift, reduction),
        Sharding(vocab_size, sequence_parallel),
        Execution(chunk_size, backend, None, float32_logits),
    )
    head = HeadTensors(hidden, weight, bias, options.scoring)
    targets = Targets(
        labels,
        token_weight,
        ids=teacher_ids,
        teacher_log_probs=teacher_log_probs,
        needs_labels=False,
        needs_teacher=True,
    )
    plan = make_plan(HeadCall("linear_top_k_distillation", [head], targets, options), group)
    own, ids, log_probs = plan.options.own, plan.tokens.ids, plan.tokens.teacher_log_probs
    assert ids is not None and log_probs is not None
    picks = Picks.of(ids, ids == plan.options.counting.ignore_index)
    least_tail = REVERSE_KL_TAIL * (own.divergence == "reverse_kl") if own.tail else None
    teacher = TeacherClasses.of(picks, log_probs, dtype_name(teacher_log_probs), least_tail)
    objective = TopKDistillation(
        picked_ids(plan, picks),
        plan.backend.upload(teacher.log_probs.T),
        plan.backend.upload(teacher.tail_is_rounding.astype(np.float64)),
        Divergence(own.teacher_share),
        tail=own.tail,
    )
    return eager.loss(plan, objective)[0]
