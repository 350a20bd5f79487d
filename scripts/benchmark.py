"""The CPU benchmark, beside PaddleNLP and PyTorch. Prints Markdown tables, and draws one plot.

Run it on a quiet machine. The contenders take turns, and the fastest run of each counts.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmark_turns import HUGE_PAGES, Process, Results, compete

HERE = Path(__file__).parent
LIMIT, OURS, COLUMNS = "multiply-add limit", "paddle_tp", "paddle_tp, weight [H, V]"
TORCH = ["PyTorch, unfused", "PyTorch, compiled", "PyTorch, chunked", "PyTorch, chunks of 512"]
PADDLE = ["Paddle, unfused", "paddle_tp, portable"]
NLP = "PaddleNLP, fused"


@dataclass(frozen=True)
class Suite:
    title: str
    names: list[str]
    shape: tuple[int, int, int] = (2048, 576, 49152)  # N, H, V
    threads: int = 1
    ranks: int = 1
    rounds: int = 2
    # Runs in one turn. A virtual machine may give idle memory back to its host, and a contender
    # that allocates much then waits for it in its first run.
    repeats: int = 2


OPTIONS = [
    "metrics=True",
    "top-64 distillation",
    "all cross-entropy options",
    "half the labels ignored",
    "frozen head",
    "no_grad",
    "log-probs, frozen head",
    "log-probs and entropy",
]
SAMPLERS = ["plain Paddle", "linear_sample", "linear_sample, top_p=0.9"]
SUITES = {
    "peers": Suite(
        "One thread", [LIMIT, "floor", OURS, COLUMNS, "paddle_tp, bfloat16", *TORCH, *PADDLE, NLP]
    ),
    "threads": Suite("Two threads", [LIMIT, "floor", OURS, *TORCH], threads=2),
    "ranks": Suite("Two ranks of one thread", ["floor", OURS, NLP], ranks=2),
    "h2048": Suite("N = 1,024, H = 2,048", ["floor", OURS, COLUMNS], (1024, 2048, 32000), rounds=3),
    "h4096": Suite("N = 512, H = 4,096", ["floor", OURS, COLUMNS], (512, 4096, 32000), rounds=3),
    "tokens": Suite("Ten times the tokens", [OURS], (20480, 576, 49152), repeats=1),
    "options": Suite("Options", ["floor", OURS, *OPTIONS], rounds=4, repeats=1),
    "distillation": Suite(
        "Distillation",
        ["distillation floor", "forward KL", "reverse KL", "JSD"],
        rounds=4,
        repeats=1,
    ),
    "token": Suite(
        "Sampling one token",
        [*SAMPLERS, *(f"{name}, weight [H, V]" for name in SAMPLERS[:2])],
        (1, 576, 49152),
        rounds=4,
        repeats=20,
    ),
    "batch": Suite("Sampling 256 tokens", SAMPLERS, (256, 576, 49152), rounds=4, repeats=1),
}


def run_suite(suite: Suite, rounds: int, peer_rounds: int, nlp_python: str | None) -> Results:
    own = [name for name in suite.names if name not in (*TORCH, *PADDLE, NLP)]
    processes = [Process(dict.fromkeys(own, rounds), ranks=suite.ranks)]
    for family, python in ((TORCH, sys.executable), (PADDLE, sys.executable), ([NLP], nlp_python)):
        if python and (names := [name for name in suite.names if name in family]):
            processes.append(
                Process(dict.fromkeys(names, peer_rounds), python, HUGE_PAGES, suite.ranks)
            )
    settings = {"shape": suite.shape, "repeats": suite.repeats}
    return compete(processes, settings, suite.threads)


def table(title: str, results: Results) -> str:
    floor = next((row["seconds"] for name, row in results.items() if "floor" in name), None)
    rows = [[title, "Seconds", "× floor", "Extra peak MiB"], ["---"] * 4]  # noqa: RUF001
    for name, row in results.items():
        seconds = row["seconds"]
        ratio = f"{seconds / floor:.2f}" if floor else ""
        memory = "" if "floor" in name or name == LIMIT else f"{row['extra_mib']:.0f}"
        rows.append([name, f"{seconds:.{2 if seconds > 0.1 else 4}f}", ratio, memory])
    return "\n".join(f"| {' | '.join(row if floor else row[:2] + row[3:])} |" for row in rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    right = max(row["extra_mib"] for row in results.values()) * 1.8
    for name, label, style in (("floor", "three bare matmuls ", "--"), (LIMIT, f"{LIMIT} ", ":")):
        axes.axhline(results[name]["seconds"], color="gray", linestyle=style, linewidth=1)
        side = "top" if name == LIMIT else "bottom"
        axes.text(right, results[name]["seconds"], label, ha="right", va=side, c="gray")
    for name, row in results.items():
        if name in (OURS, *TORCH, *PADDLE, NLP):
            point, color = (row["extra_mib"], row["seconds"]), "C3" if "paddle_tp" in name else "C0"
            axes.plot(*point, "o", color=color)
            lift = -12 if name in PADDLE else 6
            axes.annotate(
                name, point, (0, lift), textcoords="offset points", color=color, ha="center", size=8
            )
    axes.set_xscale("log")
    axes.set(xlim=(25, right), xlabel="peak memory beyond the gradients (MiB)", ylabel="seconds")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set_title("Head and loss, forward and backward: N=2048, H=576, V=49152, one core", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--rounds", type=int, help="by default each suite's own")
    parser.add_argument("--peer-rounds", type=int, default=2)
    parser.add_argument("--nlp-python", help="a Python that has PaddleNLP; else it is left out")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "benchmark.png")
    arguments = parser.parse_args()
    for name in arguments.suites:
        suite = SUITES[name]
        rounds = arguments.rounds or suite.rounds
        results = run_suite(suite, rounds, arguments.peer_rounds, arguments.nlp_python)
        print(table(suite.title, results), end="\n\n", flush=True)
        if name == "peers":
            plot(results, arguments.plot)


if __name__ == "__main__":
    main()
