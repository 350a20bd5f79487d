"""Keeps PaddleNLP's and PaddleFormers' models lazy when they are built under `LazyGuard`."""

from collections.abc import Callable
from typing import Any

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import around
from paddle_tp._paddle.lazy import under_lazy_guard


def install() -> None:
    row, wrap = table.LAZY_MODELS, around(_init_weights)
    row.change(
        lambda log: row.on_import(lambda m: row.replace(wrap, log=log, module=m.__name__), log)
    )


def _init_weights(stock: Callable[..., Any], model: Any) -> None:
    """`parallelize` makes up for it, one block at a time."""
    if not under_lazy_guard():
        stock(model)
