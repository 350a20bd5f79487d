"""The steps that benchmark.py measures. Each runs in a process of its own."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from paddle_tp._tools.launch import Report
from paddle_tp._tools.measure import Problem, Workload, cpu_floor, measure

TEACHER_HIDDEN = 960  # SmolLM2-360M's
RANKS = int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))
RANK = int(os.environ.get("PADDLE_TRAINER_ID", "0"))


def job(settings: dict[str, Any], report: Report) -> None:
    if settings.get("head"):
        with np.load(settings["head"]) as head:
            problem = Problem(head["hidden"], head["weight"], head["labels"])
    else:
        problem = Problem.random(settings["tokens"], settings["hidden"], settings["vocab"])
    if RANKS > 1:
        import paddle_tp as tp

        tp.init(tensor=RANKS)
        problem = replace(problem, weight=np.array_split(problem.weight, RANKS)[RANK])
    step = CONTENDERS[settings["name"]](problem)
    if RANKS > 1:
        import paddle

        paddle.distributed.barrier()
    report(measure(step, settings["repeats"]))


def ours(
    problem: Problem,
    loss: Callable[..., Any] | None = None,
    trained: tuple[bool, bool] = (True, True),
    **options: Any,
) -> Workload:
    import paddle_tp as tp
    from paddle_tp._tools.workloads import training_step

    options = {"transpose_y": True, "backend": "cpu", "group": tp.tensor_parallel_group()} | options
    return training_step(
        partial(loss or tp.linear_cross_entropy, **options), problem, trained=trained
    )


def half_ignored(problem: Problem) -> Workload:
    ignored = np.random.default_rng(1).permutation(len(problem.labels)) % 2 == 1
    return ours(replace(problem, labels=np.where(ignored, -100, problem.labels)))


def no_grad(problem: Problem) -> Workload:
    import paddle

    import paddle_tp as tp

    return replace(ours(problem, paddle.no_grad()(tp.linear_cross_entropy)), gradient_bytes=0)


def all_options(problem: Problem) -> Workload:
    import paddle

    import paddle_tp as tp

    vocab = len(problem.weight)
    bias, class_weight = paddle.randn([vocab]), paddle.rand([vocab]) + 0.5
    bias.stop_gradient = False

    def loss(hidden: Any, weight: Any, labels: Any, **options: Any) -> Any:
        token_weight = paddle.rand(labels.shape) + 0.5
        return tp.linear_cross_entropy(
            hidden, weight, labels, bias, token_weight=token_weight, **options
        )

    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0, "temperature": 0.9}
    return ours(problem, loss, shift=True, class_weight=class_weight, **options)  # type: ignore[arg-type]


def log_probs(problem: Problem, trained_head: bool) -> Workload:
    import paddle_tp as tp

    def loss(*inputs: Any, **options: Any) -> Any:
        result = tp.linear_log_probs(*inputs, entropy=trained_head, **options)
        return (
            result.log_probs if result.entropy is None else result.log_probs + result.entropy
        ).sum()

    return ours(problem, loss, (True, trained_head))


def teacher_of(problem: Problem) -> Problem:
    return Problem.random(len(problem.hidden), TEACHER_HIDDEN, len(problem.weight), seed=1)


def distillation(problem: Problem, divergence: str) -> Workload:
    import paddle_tp as tp
    from paddle_tp._tools.workloads import upload

    teacher = teacher_of(problem)
    states, table = upload(teacher.hidden), upload(teacher.weight)

    def loss(hidden: Any, weight: Any, labels: Any, **options: Any) -> Any:
        return tp.linear_distillation(hidden, weight, states[: len(hidden)], table, **options)

    return ours(problem, loss, divergence=divergence)


def distillation_floor(problem: Problem) -> Workload:
    steps = cpu_floor(problem), cpu_floor(teacher_of(problem), gradients=False)
    return Workload(lambda: [step.run() for step in steps], 0)


def paddle_unfused(problem: Problem) -> Workload:
    from paddle_tp._tools.workloads import training_step, unfused

    return training_step(unfused, problem)


def paddlenlp(problem: Problem) -> Workload:
    import paddle
    from paddlenlp.transformers.tensor_parallel_utils import fused_head_and_loss_fn

    from paddle_tp._tools.workloads import training_step

    # It fails without a bias that is trained.
    bias, vocab = paddle.zeros([len(problem.weight)]), len(problem.weight) * RANKS
    bias.stop_gradient = False

    def loss(hidden: Any, weight: Any, labels: Any) -> Any:
        hidden = hidden.unsqueeze(0)  # and without a batch axis it gives hidden no gradient
        return fused_head_and_loss_fn(
            hidden, weight, bias, labels, None, True, vocab, RANKS, True, False, 1024, False, -100
        )

    return training_step(loss, problem)


def pytorch(problem: Problem, style: str) -> Workload:
    import torch
    import torch.nn.functional as F

    inputs = [torch.tensor(x, requires_grad=True) for x in (problem.hidden, problem.weight)]
    labels = torch.tensor(problem.labels)

    def loss(hidden: Any, weight: Any, labels: Any) -> Any:
        if style == "chunked":
            options = torch.nn.LinearCrossEntropyOptions()
            return F.linear_cross_entropy(hidden, weight, labels, options=options)
        return F.cross_entropy(F.linear(hidden, weight), labels)

    function = torch.compile(loss) if style == "compiled" else loss

    def run(tokens: int | None = None) -> None:
        hidden = inputs[0] if tokens is None else inputs[0][:tokens].detach()
        function(hidden, inputs[1], labels[:tokens]).backward()
        for x in inputs:
            x.grad = None

    run(None if style == "compiled" else 1)
    return Workload(run, problem.hidden.nbytes + problem.weight.nbytes)


CONTENDERS: dict[str, Callable[[Problem], Workload]] = {
    "floor": cpu_floor,
    "paddle_tp": ours,
    "paddle_tp, portable": partial(ours, backend="portable"),
    "Paddle, unfused": paddle_unfused,
    "PaddleNLP, fused": paddlenlp,
    "PyTorch, unfused": partial(pytorch, style="unfused"),
    "PyTorch, compiled": partial(pytorch, style="compiled"),
    "PyTorch, chunked": partial(pytorch, style="chunked"),
    "half the labels ignored": half_ignored,
    "frozen head": partial(ours, trained=(True, False)),
    "no_grad": no_grad,
    "all cross-entropy options": all_options,
    "log-probs, frozen head": partial(log_probs, trained_head=False),
    "log-probs and entropy": partial(log_probs, trained_head=True),
    "distillation floor": distillation_floor,
    "forward KL": partial(distillation, divergence="forward_kl"),
    "reverse KL": partial(distillation, divergence="reverse_kl"),
    "JSD": partial(distillation, divergence="jsd"),
}
