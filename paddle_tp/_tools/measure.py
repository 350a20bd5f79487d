"""Times one step and finds its peak memory. Imports no framework, so that peers can use it."""

import ctypes
import gc
import math
import resource
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

MIB = 2**20


@dataclass(frozen=True)
class Problem:
    """A head's inputs, in float32."""

    hidden: np.ndarray  # [N, H]
    weight: np.ndarray  # [V, H], as a tied embedding has it
    labels: np.ndarray

    @classmethod
    def random(cls, tokens: int, hidden: int, vocab: int, seed: int = 0) -> "Problem":
        """Logits have a deviation of 1."""
        rng = np.random.default_rng(seed)
        weight = rng.standard_normal((vocab, hidden), np.float32)
        weight /= math.sqrt(hidden)
        states = rng.standard_normal((tokens, hidden), np.float32)
        return cls(states, weight, rng.integers(0, vocab, tokens))


@dataclass(frozen=True)
class Workload:
    run: Callable[[], Any]  # it frees its gradients before it returns
    gradient_bytes: int
    figures: Mapping[str, float] = field(default_factory=dict)  # known before it is timed


class Memory(Protocol):
    def start(self) -> int:
        """Reset the peak, and return the bytes in use now."""

    def peak(self) -> int: ...


class HostMemory:
    """The process's resident memory."""

    def start(self) -> int:
        gc.collect()
        if sys.platform != "linux":  # the peak cannot be reset, so earlier peaks may hide this one
            return self.peak()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return self._status("VmRSS")

    def peak(self) -> int:
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return self._status("VmHWM")

    def _status(self, name: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024


def measure(step: Workload, repeats: int, memory: Memory | None = None) -> dict[str, float]:
    """The fastest of `repeats` runs, and their peak memory beyond inputs and gradients."""
    memory = memory or HostMemory()
    before, seconds = memory.start(), []
    for _ in range(repeats):
        start = time.perf_counter()
        step.run()
        seconds.append(time.perf_counter() - start)
    extra = max(memory.peak() - before - step.gradient_bytes, 0)
    return {"seconds": min(seconds), "extra_mib": extra / MIB, **step.figures}


def keep_best(best: dict[str, float], turn: Mapping[str, float]) -> None:
    """Add a contender's turn to its result: the least time counts, and the most of all else."""
    for key, value in turn.items():
        best[key] = (min if key == "seconds" else max)(best.get(key, value), value)


def cpu_floor(problem: Problem, dtype: str = "float32", gradients: bool = True) -> Workload:
    """The bare matmuls through NumPy's BLAS, into arrays that exist and have been touched."""
    wide = np.float64 if dtype == "float64" else np.float32  # NumPy has no half-precision BLAS
    x, weight = np.asarray(problem.hidden, wide), np.asarray(problem.weight, wide)
    logits = np.ones((len(x), len(weight)), wide)
    of_x, of_weight = np.ones_like(x), np.ones_like(weight)

    def run() -> None:
        np.matmul(x, weight.T, out=logits)
        if gradients:
            np.matmul(logits, weight, out=of_x)
            np.matmul(logits.T, x, out=of_weight)

    return Workload(run, 0)
