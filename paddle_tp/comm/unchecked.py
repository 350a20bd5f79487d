"""The caller's promise that makes the ranks' checks of each other needless."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_tp._paddle.unchecked import carry_into_backward, is_unchecked, set_unchecked

__all__ = ["is_unchecked", "unchecked"]


@contextmanager
def unchecked() -> Iterator[None]:
    """Skip the checks for which the host must wait for the device.

    Many ops begin with a small exchange, so that bad input raises on every rank and uneven token
    slices just work. On a GPU each one drains the queue of kernels. Inside this block no Layer or
    op exchanges or reads anything to check it, and the head reads only its labels, once.
    Shards may still be uneven, so a function that cannot know their sizes keeps its exchange:
    `gather` and `all_gather` without `sizes`, and a product whose weight no Layer made.

    Enter it on every rank. You promise that the ranks' arguments agree, that ids are in range,
    and that token slices are of equal size. A broken promise can hang the job or give wrong
    numbers, so run the first step outside the block.

    Backward, and fleet's `recompute`, keep the setting that their forward pass had, wherever
    `backward()` is called.

    Example:
        ```python
        with paddle_tp.unchecked():
            loss = model(ids, labels)
        loss.backward()
        ```
    """
    carry_into_backward()
    with set_unchecked(True):
        yield
