"""The steps that benchmark.py measures. A weight is [H, V] unless a name says otherwise."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from benchmark_turns import RANK, RANKS

from paddle_tp._tools.measure import Problem, Workload, cpu_floor

TEACHER_HIDDEN = 960  # SmolLM2-360M's
_ERROR_TOKENS = 128


def problem_of(settings: dict[str, Any]) -> Problem:
    """This rank's shard of it."""
    if settings.get("head"):
        with np.load(settings["head"]) as head:
            problem = Problem(head["hidden"], head["weight"], head["labels"])
    else:
        problem = Problem.random(*settings["shape"])
    if RANKS == 1:
        return problem
    import paddle_tp as tp

    tp.init(tensor=RANKS)
    return replace(problem, weight=np.array_split(problem.weight, RANKS)[RANK])


def workloads(names: list[str], settings: dict[str, Any]) -> dict[str, Workload]:
    problem = problem_of(settings)
    return {name: CONTENDERS[name](problem) for name in names}


def bfloat16_floor(problem: Problem) -> Workload:
    """Through PyTorch's oneDNN, since NumPy has no bfloat16."""
    import torch

    x, weight = (torch.tensor(a).bfloat16() for a in (problem.hidden, problem.weight))
    logits, of_x, of_weight = x.new_ones(len(x), len(weight)), x.clone(), weight.clone()

    def run() -> None:
        torch.mm(x, weight.T, out=logits)
        torch.mm(logits, weight, out=of_x)
        torch.mm(logits.T, x, out=of_weight)

    return Workload(run, 0)


def gradient_error(problem: Problem, gradients: Callable[[Problem], list[np.ndarray]]) -> float:
    """The larger relative error of dX and dW, against float64 on the same bfloat16 inputs."""
    import torch

    few = slice(_ERROR_TOKENS)
    inputs = [torch.tensor(a).bfloat16() for a in (problem.hidden[few], problem.weight)]
    x, weight = (a.float().numpy() for a in inputs)
    actual = gradients(Problem(x, weight, problem.labels[few]))
    exact = [a.double().requires_grad_() for a in inputs]
    labels = torch.tensor(problem.labels[few])
    torch.nn.functional.cross_entropy(exact[0] @ exact[1].T, labels).backward()
    pairs = zip(actual, exact, strict=True)
    return max(float((torch.tensor(a) - e.grad).norm() / e.grad.norm()) for a, e in pairs)


def ours(
    problem: Problem,
    loss: Callable[..., Any] | None = None,
    trained: tuple[bool, bool] = (True, True),
    dtype: str = "float32",
    **options: Any,
) -> Workload:
    import paddle_tp as tp
    from paddle_tp._tools.workloads import training_step

    group = tp.tensor_parallel_group() if RANKS > 1 else None
    options = {"transpose_y": False, "backend": "cpu", "group": group} | options
    if not options["transpose_y"]:
        problem = replace(problem, weight=problem.weight.T.copy())
    function: Callable[..., Any] = loss or tp.linear_cross_entropy
    step = training_step(partial(function, **options), problem, dtype, trained)
    # A half-precision weight's gradient is summed in float32, and that sum is what counts.
    widening = problem.weight.nbytes // 2 if dtype != "float32" else 0
    return replace(step, gradient_bytes=step.gradient_bytes + widening)


def ours_in_bfloat16(problem: Problem, transpose_y: bool = False) -> Workload:
    import paddle_tp as tp
    from paddle_tp._tools.workloads import upload

    def gradients(part: Problem) -> list[np.ndarray]:
        hidden, weight = inputs = [upload(x, "bfloat16") for x in (part.hidden, part.weight)]
        hidden.stop_gradient = weight.stop_gradient = False
        labels = upload(part.labels, "int64")
        tp.linear_cross_entropy(hidden, weight, labels, transpose_y=True).backward()
        return [x.grad.astype("float32").numpy() for x in inputs]

    step = ours(problem, dtype="bfloat16", transpose_y=transpose_y)
    return replace(step, figures={"error": gradient_error(problem, gradients)})


def with_metrics(problem: Problem) -> Workload:
    import paddle_tp as tp

    return ours(
        problem, lambda *inputs, **kw: tp.linear_cross_entropy(*inputs, **kw)[0], metrics=True
    )


def top_k_distillation(problem: Problem, k: int = 64) -> Workload:
    import paddle

    import paddle_tp as tp

    rng, (tokens, vocab) = np.random.default_rng(1), (len(problem.hidden), len(problem.weight))
    ids = paddle.to_tensor(np.stack([rng.choice(vocab, k, replace=False) for _ in range(tokens)]))
    log_probs = paddle.nn.functional.log_softmax(paddle.randn([tokens, k + 1]))[:, :k].contiguous()

    def loss(hidden: Any, weight: Any, labels: Any, **options: Any) -> Any:
        teacher = log_probs[: len(hidden)], ids[: len(hidden)]
        return tp.linear_top_k_distillation(hidden, weight, *teacher, **options)

    return ours(problem, loss)


def sampling(
    problem: Problem, fused: bool, transpose_y: bool = False, top_p: float | None = None
) -> Workload:
    import paddle

    import paddle_tp as tp

    hidden = paddle.to_tensor(problem.hidden)
    weight = paddle.to_tensor(problem.weight if transpose_y else problem.weight.T.copy())

    def run(x: Any = hidden) -> Any:
        if fused:
            return tp.linear_sample(x, weight, transpose_y=transpose_y, top_p=top_p, group=None)
        logits = paddle.matmul(x, weight, transpose_y=transpose_y)
        return paddle.multinomial(paddle.nn.functional.softmax(logits))

    run(hidden[:1])
    return Workload(run, 0)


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
    states, table = upload(teacher.hidden), upload(teacher.weight.T.copy())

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


def pytorch(problem: Problem, style: str, dtype: str = "float32") -> Workload:
    import torch
    import torch.nn.functional as F

    def leaves(part: Problem) -> list[Any]:
        arrays = part.hidden, part.weight
        return [torch.tensor(x, dtype=getattr(torch, dtype), requires_grad=True) for x in arrays]

    inputs, labels = leaves(problem), torch.tensor(problem.labels)

    def loss(hidden: Any, weight: Any, labels: Any) -> Any:
        if style == "chunked":
            options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=512, chunking_method=None)
            return F.linear_cross_entropy(hidden, weight, labels, options=options)
        return F.cross_entropy(F.linear(hidden, weight), labels)

    function = torch.compile(loss) if style == "compiled" else loss

    def run(tokens: int | None = None) -> None:
        hidden = inputs[0] if tokens is None else inputs[0][:tokens].detach()
        function(hidden, inputs[1], labels[:tokens]).backward()
        for x in inputs:
            x.grad = None

    run(None if style == "compiled" else 1)

    def gradients(part: Problem) -> list[np.ndarray]:
        hidden, weight = leaves(part)
        loss(hidden, weight, torch.tensor(part.labels)).backward()
        return [x.grad.float().numpy() for x in (hidden, weight)]

    figures = {} if dtype == "float32" else {"error": gradient_error(problem, gradients)}
    return Workload(run, sum(x.nbytes for x in inputs), figures)


CONTENDERS: dict[str, Callable[[Problem], Workload]] = {
    "floor": cpu_floor,
    "bfloat16 floor": bfloat16_floor,
    "paddle_tp": ours,
    "paddle_tp, weight [V, H]": partial(ours, transpose_y=True),
    "paddle_tp, bfloat16 inputs": partial(ours, dtype="bfloat16"),
    "paddle_tp, bfloat16": ours_in_bfloat16,
    "paddle_tp, bfloat16, weight [V, H]": partial(ours_in_bfloat16, transpose_y=True),
    "paddle_tp, portable": partial(ours, backend="portable"),
    "Paddle, unfused": paddle_unfused,
    "PaddleNLP, fused": paddlenlp,
    "PyTorch, unfused": partial(pytorch, style="unfused"),
    "PyTorch, compiled": partial(pytorch, style="compiled"),
    "PyTorch, unfused, bfloat16": partial(pytorch, style="unfused", dtype="bfloat16"),
    "PyTorch, chunks of 512": partial(pytorch, style="chunked"),
    "sampled": partial(ours, sparse_grad=2**-12),
    "sampled, weight [V, H]": partial(ours, sparse_grad=2**-12, transpose_y=True),
    "sampled, bfloat16": partial(ours, dtype="bfloat16", sparse_grad=2**-12),
    "metrics=True": with_metrics,
    "top-64 distillation": top_k_distillation,
    "plain Paddle": partial(sampling, fused=False),
    "linear_sample": partial(sampling, fused=True),
    "linear_sample, top_p=0.9": partial(sampling, fused=True, top_p=0.9),
    "plain Paddle, weight [V, H]": partial(sampling, fused=False, transpose_y=True),
    "linear_sample, weight [V, H]": partial(sampling, fused=True, transpose_y=True),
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
