"""The sizes that the command refuses. This imports no Paddle, so a refusal comes at once."""

import os
from argparse import Namespace
from pathlib import Path

from paddle_tp._tools.launch import CommandError

MIB, GIB = 2**20, 2**30
LARGEST_TEXT = 256 * MIB
LARGEST_BENCH_SIZE = 2**31 - 1
LARGEST_CHECK_DEGREE = 64
BYTES_A_RANK = 400 * MIB  # Python, Paddle and a small model
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def refuse_oversized(arguments: Namespace) -> None:
    if arguments.command == "demo" and arguments.text and os.path.isfile(arguments.text):
        check_text_size(arguments.text, os.path.getsize(arguments.text))
    elif arguments.command == "check":
        _check_each(arguments, ("tensor", "pipeline"), LARGEST_CHECK_DEGREE)
    elif arguments.command == "bench":
        _check_each(arguments, ("tokens", "hidden", "vocab"), LARGEST_BENCH_SIZE)
        sizes = "--tokens {tokens}, --hidden {hidden} and --vocab {vocab}".format(**vars(arguments))
        check_memory(f"A head with {sizes}", bench_bytes(arguments, logits=0))


def check_text_size(path: str, size: int) -> None:
    if size > LARGEST_TEXT:
        raise CommandError(
            f"{path} is larger than the demo's limit of {LARGEST_TEXT // MIB} MiB. "
            "Give it a part of the text."
        )


def check_ranks(ranks: int, devices: int | None) -> int:
    """Each rank needs an accelerator of its own. `devices` is None on CPUs, which ranks share."""
    if ranks > (devices or ranks):
        raise CommandError(f"This needs {ranks} ranks, but there are {devices} devices.")
    check_memory(f"Running {ranks:,} ranks", ranks * BYTES_A_RANK)
    return ranks


def bench_bytes(arguments: Namespace, logits: int) -> int:
    """The host memory of a contender that holds so many [tokens, vocab] arrays there."""
    width = 8 if arguments.dtype == "float64" else 4  # a CPU computes half precision in float32
    # Each input exists as drawn in float32, as the contender's own copy, and as a gradient.
    inputs = (arguments.tokens + arguments.vocab) * arguments.hidden * (4 + 2 * width)
    per_token = 64  # labels, losses and row statistics
    return inputs + arguments.tokens * (per_token + logits * arguments.vocab * width)


def check_memory(what: str, size: int) -> None:
    if size > (limit := machine_memory()):
        raise CommandError(
            f"{what} needs about {size / GIB:,.1f} GiB of memory, and this machine's limit is "
            f"{limit / GIB:,.1f} GiB."
        )


def machine_memory() -> int:
    """Physical memory, or the container's share of it."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal():
            sizes.append(int(text))
    return min(sizes)


def _check_each(arguments: Namespace, names: tuple[str, ...], limit: int) -> None:
    for name in names:
        if (value := getattr(arguments, name) or 0) > limit:
            raise CommandError(f"--{name} {value} is above the limit of {limit:,}.")
