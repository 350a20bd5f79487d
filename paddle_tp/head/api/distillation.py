"""Divergences between a student's and a teacher's head."""

from typing import Literal

from paddle import Tensor

from paddle_tp._paddle.modes import entry_point, is_tensor
from paddle_tp.comm.groups import GroupArgument
from paddle_tp.head import eager
from paddle_tp.head.api.cross_entropy import Reduction
from paddle_tp.head.core.objectives import Distillation
from paddle_tp.head.inputs.operands import Head
from paddle_tp.head.inputs.plan import make_plan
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
    teacher: tuple[Tensor, ...] = (teacher_hidden, teacher_weight, teacher_bias)
    fixed_hidden, fixed_weight, fixed_bias = (x.detach() if is_tensor(x) else x for x in teacher)
    plan = make_plan(
        [Head(hidden, weight, bias), Head(fixed_hidden, fixed_weight, fixed_bias, "teacher_")],
        Targets(labels, token_weight, needs_labels=False),
        group,
        buffers=2,
        divergence=divergence,
        beta=beta,
        teacher_transpose_y=teacher_transpose_y,
        teacher_softcap=teacher_softcap,
        transpose_y=transpose_y,
        reduction=reduction,
        ignore_index=ignore_index,
        shift=shift,
        softcap=softcap,
        temperature=temperature,
        vocab_size=vocab_size,
        sequence_parallel=sequence_parallel,
        chunk_size=chunk_size,
        backend=backend,
    )
    kind = Divergence({"forward_kl": 1.0, "reverse_kl": 0.0, "jsd": plan.options.beta}[divergence])
    labels = plan.backend.upload(plan.tokens.labels)
    return eager.loss(plan, Distillation(plan.backend, plan.shard, labels, kind))
