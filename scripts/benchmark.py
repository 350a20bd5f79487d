"""The CPU benchmark, beside PaddleNLP and PyTorch. Prints Markdown tables, and draws one plot.

Run it on a quiet machine. Each contender gets a fresh process in each round, and its fastest run
counts, so a slow minute does not decide a ratio.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from real_head import real_head
from tqdm import tqdm

from paddle_tp._tools.launch import launch

HERE = Path(__file__).parent
TORCH = ["PyTorch, unfused", "PyTorch, compiled", "PyTorch, chunked"]
NLP = "PaddleNLP, fused"
SLOW = {NLP, "Paddle, unfused", "paddle_tp, portable", "PyTorch, chunked"}


@dataclass(frozen=True)
class Suite:
    title: str
    names: list[str]  # the first is the floor
    threads: int = 1
    ranks: int = 1
    tokens: int = 2048
    real: bool = False


SUITES = {
    "peers": Suite(
        "One thread", ["floor", "paddle_tp", *TORCH, "Paddle, unfused", "paddle_tp, portable", NLP]
    ),
    "threads": Suite("Two threads", ["floor", "paddle_tp", *TORCH], threads=2),
    "ranks": Suite("Two ranks of one thread", ["floor", "paddle_tp", NLP], ranks=2),
    "real": Suite("SmolLM2's head", ["floor", "paddle_tp", *TORCH[:2]], real=True),
    "tokens": Suite("Ten times the tokens", ["paddle_tp"], tokens=20480),
    "options": Suite(
        "Options",
        [
            "floor",
            "paddle_tp",
            "half the labels ignored",
            "frozen head",
            "no_grad",
            "all cross-entropy options",
            "log-probs, frozen head",
            "log-probs and entropy",
        ],
    ),
    "distillation": Suite(
        "Distillation", ["distillation floor", "forward KL", "reverse KL", "JSD"]
    ),
}
Results = dict[str, dict[str, float]]


def run_suite(suite: Suite, rounds: int, nlp_python: str | None) -> Results:
    settings: dict[str, Any] = {"tokens": suite.tokens, "hidden": 576, "vocab": 49152}
    settings["head"] = str(real_head()) if suite.real else None
    names = [name for name in suite.names if name != NLP or nlp_python]
    long = {name for name in names if name in SLOW or suite.tokens > 2048}
    jobs = [name for turn in range(rounds) for name in names if turn == 0 or name not in long]
    results: Results = {}
    for name in tqdm(jobs, suite.title, leave=False, disable=None):
        events: list[dict[str, Any]] = []
        launch(
            "contenders:job",
            settings | {"name": name, "repeats": 1 if name in long else 2},
            suite.ranks,
            events.append,
            python=nlp_python if name == NLP and nlp_python else sys.executable,
            environment={"OMP_NUM_THREADS": str(suite.threads)},
            path=str(HERE),
        )
        # The slowest rank sets a step's time.
        seconds, memory = (max(e[key] for e in events) for key in ("seconds", "extra_mib"))
        best = results.setdefault(name, {"seconds": seconds, "extra_mib": memory})
        best.update(seconds=min(best["seconds"], seconds), extra_mib=max(best["extra_mib"], memory))
    return results


def table(title: str, results: Results) -> str:
    floor = next((row["seconds"] for name, row in results.items() if "floor" in name), None)
    lines = [f"| {title} | Seconds | × floor | Extra peak MiB |", "|---|---|---|---|"]  # noqa: RUF001
    for name, row in results.items():
        ratio = f"{row['seconds'] / floor:.2f}" if floor else ""
        memory = "" if "floor" in name else f"{row['extra_mib']:.0f}"
        lines.append(f"| {name} | {row['seconds']:.2f} | {ratio} | {memory} |")
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.axhline(results["floor"]["seconds"], color="gray", linestyle="--", linewidth=1)
    right = max(row["extra_mib"] for row in results.values()) * 1.25
    axes.text(
        right, results["floor"]["seconds"], "three bare matmuls ", ha="right", va="top", c="gray"
    )
    for name, row in results.items():
        if name != "floor":
            point, color = (row["extra_mib"], row["seconds"]), "C3" if "paddle_tp" in name else "C0"
            axes.plot(*point, "o", color=color)
            axes.annotate(name, point, (6, 4), textcoords="offset points", color=color)
    axes.set(xlim=(0, right), xlabel="peak memory beyond the gradients (MiB)", ylabel="seconds")
    axes.set_ylim(bottom=0)
    axes.set_title("Head and loss, forward and backward: N=2048, H=576, V=49152, one core", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--nlp-python", help="a Python that has PaddleNLP; else it is left out")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "benchmark.png")
    arguments = parser.parse_args()
    for name in arguments.suites:
        results = run_suite(SUITES[name], arguments.rounds, arguments.nlp_python)
        print(table(SUITES[name].title, results), end="\n\n", flush=True)
        if name == "peers":
            plot(results, arguments.plot)


if __name__ == "__main__":
    main()
