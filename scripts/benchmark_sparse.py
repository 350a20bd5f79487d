"""The error of `sparse_grad` on real heads, against float64, as a Markdown table.

It does not depend on the machine's load. For the time, run benchmark.py's `sampled` suite.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contenders import problem_of
from real_head import SMOLLM2, real_head

from paddle_tp._tools.launch import Report, launch
from paddle_tp._tools.measure import Problem

HEADS = {"SmolLM2-135M": SMOLLM2, "distilgpt2": "distilbert/distilgpt2"}
RECOMMENDED = 12
EXPONENTS = (8, 10, RECOMMENDED, 14)
CALLS = (1, 16)
HEADER = ["Head", "τ", "Calls averaged", "Entries kept", "dX error", "dW error"]


def float64_gradients(problem: Problem) -> tuple[list[np.ndarray], dict[int, float]]:
    """Those of the summed loss, and for each exponent the share of entries kept on average."""
    x, weight = problem.hidden.astype(np.float64), problem.weight.astype(np.float64)
    of_x, of_weight, kept = np.empty_like(x), np.zeros_like(weight), dict.fromkeys(EXPONENTS, 0.0)
    for rows in np.array_split(np.arange(len(x)), 8):
        p = x[rows] @ weight.T
        p = np.exp(p - p.max(1, keepdims=True))
        p /= p.sum(1, keepdims=True)
        label = range(len(rows)), problem.labels[rows]
        for exponent in kept:
            chance = np.minimum(p * 2**exponent, 1)
            chance[label] = 1
            kept[exponent] += chance.sum() / (len(x) * len(weight))
        p[label] -= 1
        of_x[rows] = p @ weight
        of_weight += p.T @ x[rows]
    return [of_x, of_weight], kept


def error_job(settings: dict[str, Any], report: Report) -> None:
    import paddle

    import paddle_tp as tp

    paddle.seed(0)
    problem = problem_of(settings)
    exact, kept = float64_gradients(problem)
    inputs = [paddle.to_tensor(x, stop_gradient=False) for x in (problem.hidden, problem.weight)]
    labels = paddle.to_tensor(problem.labels)
    loss = partial(tp.linear_cross_entropy, transpose_y=True, reduction="sum", backend="cpu")
    for exponent in EXPONENTS:
        for calls in range(1, 1 + (CALLS[-1] if exponent == RECOMMENDED else 1)):
            loss(inputs[0], inputs[1], labels, sparse_grad=2.0**-exponent).backward()
            if calls in CALLS:
                errors = [
                    f"{np.linalg.norm(x.grad.numpy() / calls - e) / np.linalg.norm(e):.3%}"
                    for x, e in zip(inputs, exact, strict=True)
                ]
                report({"cells": [f"`2**-{exponent}`", calls, f"{kept[exponent]:.2%}", *errors]})
        for x in inputs:
            x.clear_gradient(False)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print_row(*HEADER)
    print("|---" * len(HEADER) + "|", flush=True)
    for name, model in HEADS.items():
        launch(
            "benchmark_sparse:error_job",
            {"head": str(real_head(model))},
            1,
            partial(lambda name, event: print_row(name, *event["cells"]), name),
            environment={"OMP_NUM_THREADS": str(arguments.threads)},
            path=str(Path(__file__).parent),
        )


if __name__ == "__main__":
    main()
