"""The styles that the plans of `paddle_tp.parallelize` are made of, and its report."""

from paddle_tp._requirements import require_paddle

require_paddle()

from paddle_tp.plan.reports import report  # noqa: E402
from paddle_tp.plan.styles import MLP, Attention, Columns, Rows, Vocabulary  # noqa: E402

__all__ = ["MLP", "Attention", "Columns", "Rows", "Vocabulary", "report"]
