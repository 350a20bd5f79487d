"""The GPU benchmark: the package's loop and kernels on torch's memory, beside other fused losses.

Needs torch, Triton and NumPy, and neither Paddle nor an install. Prints Markdown tables. Liger
(`liger-kernel`) and Cut Cross-Entropy (`cut-cross-entropy`) take part if they are installed.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpu_contenders import CONTENDERS, FLOOR, INEXACT, OURS, Step, errors, exact, inputs
from torch_device import TorchDevice, mean_cross_entropy

SHAPES = [(8192, 4096, 128256), (8192, 2304, 256000), (8192, 896, 151936), (32768, 4096, 128256)]
GIB = 2**30


@dataclass(frozen=True)
class Result:
    milliseconds: list[float]
    peak: int  # bytes beyond the inputs
    gradients: int  # bytes, of that peak
    errors: list[float]  # of the loss, dX and dW

    @property
    def median(self) -> float:
        return statistics.median(self.milliseconds)


def measure(step: Step, head: Sequence[Tensor], expected: Sequence[Tensor], runs: int) -> Result:
    for _ in range(2):  # compiles, and fills the allocator's cache
        step(*head)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = step(*head)
    peak = torch.cuda.max_memory_allocated() - before
    gradients, wrong = sum(x.nbytes for x in result[1:]), errors(result, expected)
    del result
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    step(*head)  # so that the first timed run, like the others, finds the GPU busy
    events[0].record()
    for event in events[1:]:
        step(*head)
        event.record()
    torch.cuda.synchronize()
    times = [events[i].elapsed_time(events[i + 1]) for i in range(runs)]
    return Result(times, peak, gradients, wrong)


def row(name: str, result: Result, floor: Result) -> str:
    times = result.milliseconds
    cells = [
        name,
        f"{result.median:.1f} ({min(times):.1f} to {max(times):.1f})",
        f"{result.median / floor.median:.2f}",
        f"{result.peak / GIB:.2f}",
        f"{(result.peak - result.gradients) / GIB:.2f}",
        *("" if name == FLOOR else f"{error:.1e}" for error in result.errors),
    ]
    return f"| {' | '.join(cells)} |"


def compare(steps: dict[str, Step], head: Sequence[Tensor], runs: int) -> None:
    expected, results = exact(*head), {}
    print(
        "| | ms, median (range) | x floor | Peak GiB | Beyond the gradients | Loss error "
        "| dX error | dW error |\n" + "|---" * 8 + "|"
    )
    for name, step in steps.items():
        torch.cuda.empty_cache()
        try:
            results[name] = measure(step, head, expected, runs)
        except Exception as error:  # a peer may be missing, out of memory, or fail to compile
            if name in (FLOOR, OURS):
                raise
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"
            print(f"| {name} | not run ({reason}) |" + " |" * 6)
        else:
            print(row(name, results[name], results[FLOOR]), flush=True)
    if peers := [name for name in results if name not in (FLOOR, OURS, INEXACT)]:
        best = min(peers, key=lambda name: results[name].median)
        ratio = results[OURS].median / results[best].median
        print(f"\n{OURS} takes {ratio:.2f} x the time of the fastest exact peer that ran: {best}.")


def profile(step: Step, head: Sequence[Tensor]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step(*head)
        torch.cuda.synchronize()
    print(profiler.key_averages().table(sort_by="self_device_time_total", row_limit=12))


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {value}")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=3, type=positive, action="append", metavar=tuple("NHV"))
    parser.add_argument("--runs", type=positive, default=10)
    parser.add_argument("--chunk-size", type=positive, help="paddle_tp's; by default its own")
    parser.add_argument("--no-peers", action="store_true", help="only the floor and paddle_tp")
    parser.add_argument("--profile", action="store_true", help="list paddle_tp's kernels by time")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU, and torch sees none")

    device = TorchDevice()
    names = [FLOOR, OURS] if arguments.no_peers else list(CONTENDERS)
    steps = {name: CONTENDERS[name](device) for name in names}
    steps[OURS] = partial(mean_cross_entropy, device, chunk_size=arguments.chunk_size)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    for shape in arguments.shape or SHAPES:
        print("\n## N={}, H={}, V={}, bfloat16\n".format(*shape))
        head = inputs(shape[0], shape[1], shape[2], device.place)
        compare(steps, head, arguments.runs)
        if arguments.profile:
            profile(steps[OURS], head)


if __name__ == "__main__":
    main()
