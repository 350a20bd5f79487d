"""The GPU benchmark: the package's loop and kernels on torch's memory, beside other fused losses.

Needs torch, Triton and NumPy, and neither Paddle nor an install. Prints Markdown tables. The peers
`liger-kernel`, `cut-cross-entropy` and `quack-kernels` take part if they are installed.
"""

import argparse
import contextlib
import signal
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gpu_contenders
from gpu_contenders import CONTENDERS, FLOOR, INEXACT, OURS, SHAPES, Step, errors, exact, inputs
from torch_device import TorchDevice

from paddle_tp.kernels.cuda.launch import LONG, Tile

TILES = [Tile(1, 4096), Tile(1, 8192, 16), Tile(1, 8192, 32), LONG]
CHUNKS = [1024, 2048, 4096, 8192]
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
    return Result(milliseconds(step, head, runs), peak, gradients, wrong)


def milliseconds(step: Step, head: Sequence[Tensor], runs: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    step(*head)  # so that the first timed run, like the others, finds the GPU busy
    events[0].record()
    for event in events[1:]:
        step(*head)
        event.record()
    torch.cuda.synchronize()
    return [events[i].elapsed_time(events[i + 1]) for i in range(runs)]


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """Raises TimeoutError once `time.monotonic()` passes it. Some peers tune for minutes."""

    def expire(*_: object) -> None:
        raise TimeoutError("raise --seconds")

    if (left := deadline - time.monotonic()) <= 0:
        expire()
    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, left, 1)  # again and again, since tuners catch errors
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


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


def compare(steps: dict[str, Step], head: Sequence[Tensor], runs: int, deadline: float) -> None:
    expected, results = exact(*head), {}
    print(
        "| | ms, median (range) | x floor | Peak GiB | Beyond the gradients | Loss error "
        "| dX error | dW error |\n" + "|---" * 8 + "|"
    )
    for name, step in steps.items():
        torch.cuda.empty_cache()
        own = name in (FLOOR, OURS)
        try:
            with contextlib.nullcontext() if own else until(deadline):
                results[name] = measure(step, head, expected, runs)
        except Exception as error:  # a peer may be missing, out of memory, or fail to compile
            if own:
                raise
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"
            print(f"| {name} | not run ({reason}) |" + " |" * 6)
        else:
            print(row(name, results[name], results[FLOOR]), flush=True)
    if peers := [name for name in results if name not in (FLOOR, OURS, INEXACT)]:
        best = min(peers, key=lambda name: results[name].median)
        ratio = results[OURS].median / results[best].median
        print(f"\n{OURS} takes {ratio:.2f} x the time of the fastest exact peer that ran: {best}.")


def sweep(device: TorchDevice, head: Sequence[Tensor], runs: int) -> None:
    """paddle_tp's time over the floor's, for each tile of the row kernel and each chunk size."""
    floor = statistics.median(milliseconds(gpu_contenders.floor, head, runs))
    print(f"| Tile, warps | {' | '.join(f'Chunk {size}' for size in CHUNKS)} |")
    print("|---" * (1 + len(CHUNKS)) + "|")
    for tile in TILES:
        steps = (gpu_contenders.ours(device, size, tile) for size in CHUNKS)
        ratios = (statistics.median(milliseconds(step, head, runs)) / floor for step in steps)
        cells = " | ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"| {tile.columns}, {tile.warps} | {cells} |", flush=True)


def profile(step: Step, head: Sequence[Tensor]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step(*head)
        torch.cuda.synchronize()
    print(profiler.key_averages().table(sort_by="self_device_time_total", row_limit=12))


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {value}")
    return value


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", nargs=3, type=positive, action="append", metavar=tuple("NHV"), help="repeatable"
    )
    parser.add_argument("--runs", type=positive, default=10, help="timed steps")
    parser.add_argument("--chunk-size", type=positive, help="paddle_tp's; by default its own")
    parser.add_argument("--no-peers", action="store_true", help="only the floor and paddle_tp")
    parser.add_argument("--profile", action="store_true", help="list paddle_tp's kernels by time")
    parser.add_argument("--sweep", action="store_true", help="try tile and chunk sizes instead")
    parser.add_argument("--seconds", type=positive, default=3600, help="stop peers that pass it")
    arguments = parser.parse_args(command_line)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU, and torch sees none")

    device = TorchDevice()
    names = [FLOOR, OURS] if arguments.no_peers else list(CONTENDERS)
    steps = {name: CONTENDERS[name](device) for name in names}
    steps[OURS] = gpu_contenders.ours(device, arguments.chunk_size)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    shapes, start = arguments.shape or SHAPES, time.monotonic()
    for done, shape in enumerate(shapes, 1):
        print("\n**N={}, H={}, V={}, bfloat16**\n".format(*shape))
        head = inputs(shape[0], shape[1], shape[2], device.place)
        if arguments.sweep:
            sweep(device, head, arguments.runs)
        else:
            compare(steps, head, arguments.runs, start + arguments.seconds * done / len(shapes))
        if arguments.profile:
            profile(steps[OURS], head)


if __name__ == "__main__":
    main()
