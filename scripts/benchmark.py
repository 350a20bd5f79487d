"""The CPU benchmark of the head, beside PaddleNLP and PyTorch. Prints Markdown tables.

Run it on a quiet machine. The contenders take turns, and the fastest run of each counts. By default
it runs the suites whose tables are in the manual; `peers` also draws the README's plot.
"""

import argparse
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmark_turns import HUGE_PAGES, Process, Results, compete, markdown
from real_head import real_head

HERE = Path(__file__).parent
OURS, TIED = "paddle_tp", "paddle_tp, weight [V, H]"
TORCH = ["PyTorch, unfused", "PyTorch, compiled", "PyTorch, chunks of 512"]
PADDLE = ["Paddle, unfused", "paddle_tp, portable"]
NLP = "PaddleNLP, fused"


@dataclass(frozen=True)
class Suite:
    title: str
    names: list[str]  # a floor comes first
    shape: tuple[int, int, int] = (2048, 576, 49152)  # N, H, V
    pretrained: bool = False  # SmolLM2's head, which has that shape, in place of random numbers
    threads: int = 1
    ranks: int = 1
    rounds: int = 2
    # Runs in one turn. A virtual machine may give idle memory back to its host, and a contender
    # that allocates much then waits for it in its first run.
    repeats: int = 2


BFLOAT16 = [
    "paddle_tp, bfloat16",
    "paddle_tp, bfloat16, weight [V, H]",
    "PyTorch, unfused, bfloat16",
]
SAMPLED = ["sampled", "sampled, weight [V, H]", "sampled, bfloat16"]
SAMPLERS = ["plain Paddle", "linear_sample", "linear_sample, top_p=0.9"]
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
LAYOUTS = ["floor", OURS, TIED]
DOCUMENTED = {
    "peers": Suite("One thread", [*LAYOUTS, "paddle_tp, bfloat16 inputs", *TORCH, *PADDLE, NLP]),
    "bfloat16": Suite("bfloat16", ["bfloat16 floor", *BFLOAT16], pretrained=True, rounds=5),
    "ranks": Suite("Two ranks of one thread", ["floor", OURS, NLP], ranks=2),
    "hidden": Suite("N = 700, H = 3,072, V = 16,384", LAYOUTS, (700, 3072, 16384), rounds=3),
    "vocab": Suite("N = 1,024, H = 896, V = 151,936", LAYOUTS, (1024, 896, 151936)),
    "sampled": Suite("SmolLM2's head", ["floor", *SAMPLED], pretrained=True),
    "token": Suite(
        "Sampling one token",
        [*SAMPLERS, *(f"{name}, weight [V, H]" for name in SAMPLERS[:2])],
        (1, 576, 49152),
        rounds=4,
        repeats=20,
    ),
}
SUITES = DOCUMENTED | {
    "threads": Suite("Two threads", ["floor", OURS, *TORCH], threads=2),
    "tokens": Suite("Ten times the tokens", [OURS], (20480, 576, 49152), repeats=1),
    "options": Suite("Options", ["floor", OURS, *OPTIONS], rounds=4, repeats=1),
    "distillation": Suite(
        "Distillation",
        ["distillation floor", "forward KL", "reverse KL", "JSD"],
        rounds=4,
        repeats=1,
    ),
    "batch": Suite("Sampling 256 tokens", SAMPLERS, (256, 576, 49152), rounds=4, repeats=1),
}


def run_suite(suite: Suite, arguments: argparse.Namespace) -> Results:
    rounds = arguments.rounds or suite.rounds
    families = [  # each has a process of its own, with huge pages
        ([*TORCH, "bfloat16 floor", BFLOAT16[-1]], sys.executable),
        (PADDLE, sys.executable),
        ([NLP], arguments.nlp_python),
    ]
    own = [name for name in suite.names if not any(name in family[0] for family in families)]
    processes = [Process(dict.fromkeys(own, rounds), ranks=suite.ranks)]
    for family, python in families:
        if python and (names := [name for name in suite.names if name in family]):
            processes.append(Process(dict.fromkeys(names, rounds), python, HUGE_PAGES, suite.ranks))
    head = str(real_head()) if suite.pretrained and not arguments.shape else None
    settings = {"shape": arguments.shape or suite.shape, "head": head, "repeats": suite.repeats}
    results = compete(processes, settings, suite.threads)
    return {name: results[name] for name in suite.names if name in results}


def table(title: str, results: Results) -> str:
    floor = next((row["seconds"] for name, row in results.items() if "floor" in name), None)
    rows = [[title, "Seconds", "× floor", "Extra peak MiB", "Gradient error"]]  # noqa: RUF001
    for name, row in results.items():
        seconds = row["seconds"]
        rows.append([name, f"{seconds:.{2 if seconds > 0.1 else 4}f}"])
        rows[-1].append(f"{seconds / floor:.2f}" if floor else "")
        rows[-1].append("" if "floor" in name else f"{row['extra_mib']:.0f}")
        rows[-1].append(f"{row['error']:.2%}" if "error" in row else "")
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return markdown(zip(*columns, strict=True))


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    right = max(row["extra_mib"] for row in results.values()) * 1.8
    floor = results["floor"]["seconds"]
    axes.axhline(floor, color="gray", linestyle="--", linewidth=1)
    axes.text(right, floor * 0.98, "three bare matmuls ", ha="right", va="top", c="gray")
    shown = [name for name in results if name in (OURS, *TORCH, *PADDLE, NLP)]
    points = sorted(((results[n]["extra_mib"], results[n]["seconds"]), n) for n in shown)
    for (point, name), lift in zip(points, itertools.cycle((6, -13))):  # so that no names overlap
        color = "C3" if "paddle_tp" in name else "C0"
        axes.plot(*point, "o", color=color)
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
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(DOCUMENTED))
    parser.add_argument(
        "--shape", type=int, nargs=3, metavar=("N", "H", "V"), help="for all suites"
    )
    parser.add_argument("--rounds", type=int, help="by default each suite's own")
    parser.add_argument("--nlp-python", help="a Python that has PaddleNLP; else it is left out")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "benchmark.png")
    arguments = parser.parse_args()
    for name in arguments.suites:
        suite = SUITES[name]
        results = run_suite(suite, arguments)
        print(table(suite.title, results), end="\n\n", flush=True)
        if name == "peers" and not arguments.shape:
            plot(results, arguments.plot)


if __name__ == "__main__":
    main()
