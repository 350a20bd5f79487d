"""The time and peak memory of a save and a load, beyond the model and its optimizer, on 2 ranks."""

import functools
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from paddle_tp._tools.launch import Report, launch
from paddle_tp._tools.measure import MIB, Workload, measure

RANKS, ROWS = 2, 2048
SIZES = [(1, 7168), (10, 7168), (1, 71680)]  # layers, and the dense columns of each


def job(settings: dict[str, Any], report: Report) -> None:
    import paddle

    import paddle_tp as tp

    tp.init(tensor=RANKS)
    ones = paddle.nn.initializer.Constant(1.0)
    for layers, columns in SIZES:
        model = paddle.nn.LayerList(
            tp.nn.ColumnParallelLinear(ROWS, columns, ones, has_bias=False) for _ in range(layers)
        )
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        paddle.add_n([p.sum() for p in model.parameters()]).backward()
        optimizer.step()  # so a load has old moments to keep too, in case it fails
        optimizer.clear_grad(set_to_zero=False)
        for call in (tp.nn.save_checkpoint, tp.nn.load_checkpoint):
            step = Workload(functools.partial(call, settings["folder"], model, optimizer), 0)
            report(measure(step, 1) | {"key": [layers, columns, call.__name__[:4]]})


def main() -> None:
    found: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        launch(
            "benchmark_checkpoint:job",
            {"folder": folder},
            RANKS,
            lambda row: found[tuple(row["key"])].append(row),
            path=str(Path(__file__).parent),
        )
    print("| A rank's state, MiB | Its largest tensor | Save | Load | Save, s | Load, s |")
    print("|---|---|---|---|---|---|")
    for layers, columns in SIZES:
        tensor = ROWS * columns * 4 / RANKS / MIB
        worst = [
            f"{max(row[figure] for row in found[layers, columns, call]):.{digits}f}"
            for figure, digits in (("extra_mib", 0), ("seconds", 1))
            for call in ("save", "load")
        ]
        print(f"| {3 * layers * tensor:.0f} | {tensor:.0f} | {' | '.join(worst)} |")


if __name__ == "__main__":
    main()
