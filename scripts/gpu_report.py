"""Runs the GPU tests, the sweep and the benchmark, and writes their tables into docs/cuda.md.

Needs torch, Triton, NumPy and pytest, and neither Paddle nor an install. Each part is stopped at
its limit, and the limits add up to less than 8 minutes. Exits with 1 if a part failed.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "cuda.md"
BEGIN, END = "<!-- gpu_report.py writes from here -->", "<!-- to here -->"


@dataclass(frozen=True)
class Part:
    title: str
    arguments: str  # Python's
    seconds: float
    last_lines: int = 0  # how many of its output's lines to keep, or 0 for all


PARTS = (
    Part("Tests", "-m pytest tests/cuda --gpu -q --tb=short -p no:cacheprovider", 190, 1),
    Part("Sweep, in multiples of the floor", "scripts/benchmark_cuda.py --sweep --runs 3", 60),
    Part("Benchmark", "scripts/benchmark_cuda.py --seconds 190", 215),
)


def run(part: Part) -> tuple[str, bool]:
    """The part's section of the page, and whether it succeeded."""
    command = [sys.executable, "-u", *part.arguments.split()]
    try:
        result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, timeout=part.seconds)
        output = result.stdout
        failure = f"It failed with exit status {result.returncode}." if result.returncode else ""
    except subprocess.TimeoutExpired as stopped:
        output, failure = stopped.stdout or b"", f"It was stopped after {part.seconds} seconds."
    text = output.decode(errors="replace").strip()
    print(text, failure, sep="\n", flush=True)
    kept = "\n".join(text.splitlines()[-part.last_lines :])
    paragraphs = f"### {part.title}", f"`python {part.arguments}`", kept, failure
    return "\n\n".join(filter(None, paragraphs)), not failure


def report(parts: Sequence[Part], output: Path) -> bool:
    before, rest = PAGE.read_text().split(BEGIN)
    sections, passed = zip(*map(run, parts), strict=True)
    output.write_text("\n\n".join([before + BEGIN, *sections, END + rest.split(END)[1]]))
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=PAGE, help="write the page here instead")
    arguments = parser.parse_args()
    if not arguments.output.parent.is_dir():
        parser.error(f"--output is in {arguments.output.parent}, which is not a folder")
    import torch

    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and torch sees none")
    sys.exit(0 if report(PARTS, arguments.output) else 1)


if __name__ == "__main__":
    main()
