"""Checks the head's other functions, which have kernels of their own, against whole logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.functional import log_softmax

import paddle_tp as tp
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.tensors import sum_dtype
from paddle_tp.cli.check.reference import Errors, compare, defaults, host, leaf, rounded

TOKENS, HIDDEN, VOCAB, K = 12, 40, 203, 4


def log_probs_and_distillation(backend: str, dtype: str, group: Group | None) -> Errors:
    rng, own = np.random.default_rng(0), slice(*tp.shard_range(VOCAB, group))
    hidden, teacher_hidden = rounded(rng.normal(size=(2, TOKENS, HIDDEN)), dtype)
    weight, teacher_weight = rounded(rng.normal(0, 0.2, (2, HIDDEN, VOCAB)), dtype)
    log_q = teacher_hidden @ teacher_weight
    log_q -= np.logaddexp.reduce(log_q, 1, keepdims=True)
    best_ids = np.argsort(-log_q)[:, :K].copy()
    best = np.take_along_axis(log_q, best_ids, 1)

    options: dict[str, Any] = {"group": group, "backend": backend}
    teacher = [leaf(x, dtype).detach() for x in (teacher_hidden, teacher_weight[:, own])]
    ids, stored = paddle.to_tensor(best_ids), leaf(best, sum_dtype(dtype)).detach()

    def log_probs(x: Tensor, w: Tensor) -> Tensor:
        result: Any = tp.linear_log_probs(
            x, w, ids[:, 0], ids=ids, entropy=True, float32_logits=True, **options
        )
        return result.log_probs + result.selected.sum(-1) + result.entropy

    def distillation(x: Tensor, w: Tensor) -> Tensor:
        return tp.linear_distillation(x, w, *teacher, divergence="jsd", reduction="sum", **options)

    def top_k_distillation(x: Tensor, w: Tensor) -> Tensor:
        return tp.linear_top_k_distillation(x, w, stored, ids, reduction="sum", **options)

    cases: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
        "linear_log_probs": (log_probs, _log_probs),
        "linear_distillation": (distillation, _jensen_shannon),
        "linear_top_k_distillation": (top_k_distillation, _forward_kl_with_a_tail),
    }
    found, _ = tp.linear_top_k(teacher[0], teacher[1], K, **options)
    errors = compare({"result": found}, {"result": best}, "linear_top_k's ")
    for name, (ours, formula) in cases.items():
        with defaults("float64", "cpu"):
            x, w = leaf(hidden, "float64"), leaf(weight, "float64")
            y = formula(log_softmax(x @ w), paddle.to_tensor(log_q), paddle.to_tensor(best_ids))
            expected = _with_gradients(y, x, w)
        expected["weight gradient"] = expected["weight gradient"][:, own]
        x, w = leaf(hidden, dtype), leaf(weight[:, own], dtype)
        errors |= compare(_with_gradients(ours(x, w), x, w), expected, f"{name}'s ")
    return errors


def _with_gradients(y: Tensor, hidden: Tensor, weight: Tensor) -> dict[str, np.ndarray]:
    y.sum().backward()
    tensors = {"result": y, "hidden gradient": hidden.grad, "weight gradient": weight.grad}
    return {name: host(x) for name, x in tensors.items()}


def _log_probs(log_p: Tensor, log_q: Tensor, ids: Tensor) -> Tensor:
    selected = paddle.take_along_axis(log_p, ids, 1)
    return selected[:, 0] + selected.sum(-1) - (log_p.exp() * log_p).sum(-1)


def _jensen_shannon(log_p: Tensor, log_q: Tensor, ids: Tensor) -> Tensor:
    p, q = log_p.exp(), log_q.exp()
    return (_kl(p, (p + q) / 2) + _kl(q, (p + q) / 2)) / 2


def _forward_kl_with_a_tail(log_p: Tensor, log_q: Tensor, ids: Tensor) -> Tensor:
    p, q = (paddle.take_along_axis(x, ids, 1).exp() for x in (log_p, log_q))
    return _kl(q, p) + _kl(1 - q.sum(-1), 1 - p.sum(-1))


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p * (p / q).log()).sum()
