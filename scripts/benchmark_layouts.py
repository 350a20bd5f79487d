"""Bytes sent and held per rank by an H -> 4H -> H block, forward and backward, in each layout.

It counts on real ranks, beside the formulas and beside fleet's own layers, and then prints the
formulas for more ranks than one machine can run.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle_tp._tools.launch import Report, launch

HIDDEN, TOKENS = 256, 1024
UNIT = TOKENS * HIDDEN * 4  # bytes in one float32 activation
RUNS = {4: ["1d", "fleet 1d", "sequence", "fleet sequence", "2d"], 8: ["1d", "sequence", "3d"]}


def formulas(layout: str, ranks: int) -> tuple[float, float] | None:
    """(sent, saved) in units of N H, or None if the ranks do not form the layout."""
    ratio = HIDDEN / TOKENS
    if layout in ("1d", "sequence"):
        flat = layout == "1d"
        return (4 if flat else 5) * (ranks - 1) / ranks, 1 + 4 / ranks if flat else 5 / ranks
    axes = int(layout[0])
    if (side := round(ranks ** (1 / axes))) ** axes != ranks:
        return None
    return ((15 if axes == 2 else 25) + 24 * ratio) * (side - 1) / ranks, 5 / ranks


class Meter:
    """Stands before a process group, and counts what a ring would send for each call."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.sent = inner, 0.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        ranks, call = self.inner.size(), getattr(self.inner, name)
        # The share of the largest tensor. A scatter sends from one rank in P.
        share = {"all_reduce": 2, "scatter_tensor": 1 / ranks}.get(name, 1) * (ranks - 1) / ranks

        def counted(*args: Any, **kwargs: Any) -> Any:
            sizes = [x.size * x.element_size() for x in args if hasattr(x, "element_size")]
            self.sent += share * int(max(sizes, default=0))
            return call(*args, **kwargs)

        return counted


def build(name: str) -> tuple[Callable[[Any], Any], Any, list[Any]]:
    """The block, this rank's input, and the groups that it uses."""
    import paddle
    from paddle.distributed import fleet
    from paddle.distributed.fleet.utils import sequence_parallel_utils as theirs

    import paddle_tp as tp
    from paddle_tp._paddle.groups import fleet_strategy

    group, x = tp.tensor_parallel_group(), paddle.randn([TOKENS, 1, HIDDEN])
    up, down = (HIDDEN, 4 * HIDDEN), (4 * HIDDEN, HIDDEN)
    if name in ("2d", "3d"):
        layout = tp.comm.Layout.square() if name == "2d" else tp.comm.Layout.cube()
        first: Any = tp.nn.GridLinear(*up, has_bias=False, layout=layout)
        second: Any = tp.nn.GridLinear(*down, has_bias=False, layout=layout.output)
        groups = [group, *(layout.grid[axis] for axis in layout.grid.sizes)]
        return lambda x: second(first(x)), layout.shard(x), groups
    sequence = name.endswith("sequence")
    options: dict[str, Any] = {"has_bias": False}
    if not name.startswith("fleet"):
        column, row = tp.nn.ColumnParallelLinear, tp.nn.RowParallelLinear
        options["sequence_parallel"] = sequence
    elif sequence:
        settings = fleet_strategy().hybrid_configs["mp_configs"]
        settings.sp_async_reduce_scatter = settings.recompute_allgather = True
        column, row = theirs.ColumnSequenceParallelLinear, theirs.RowSequenceParallelLinear
    else:
        column, row = (
            fleet.meta_parallel.ColumnParallelLinear,
            fleet.meta_parallel.RowParallelLinear,
        )
    first, second = (
        column(*up, gather_output=False, **options),
        row(*down, input_is_parallel=True, **options),
    )
    x = tp.comm.split(x, group) if sequence else x
    sizes = [[len(x)] * (TOKENS // len(x))] if name == "sequence" else []
    return lambda x: second(first(x, *sizes)), x, [group]


def job(settings: dict[str, Any], report: Report) -> None:
    import paddle_tp as tp
    from paddle_tp._tools.workloads import saved_bytes

    tp.init(tensor=settings["ranks"])
    for name in RUNS[settings["ranks"]]:
        block, x, groups = build(name)
        x.stop_gradient = False
        saved = saved_bytes(block, x)
        meters = [Meter(group.process_group) for group in groups]
        for group, meter in zip(groups, meters, strict=True):
            group._pg = meter
        block(x).sum().backward()
        for group, meter in zip(groups, meters, strict=True):
            group._pg = meter.inner
        report({"name": name, "sent": sum(meter.sent for meter in meters), "saved": saved})


def main() -> None:
    print(
        "| Ranks | Layers | KiB sent | Formula | KiB stored | Formula |\n|---|---|---|---|---|---|"
    )
    for ranks in RUNS:
        events: list[dict[str, Any]] = []
        launch(
            "benchmark_layouts:job",
            {"ranks": ranks},
            ranks,
            events.append,
            path=str(Path(__file__).parent),
        )
        for event in (event for event in events if event["rank"] == 0):
            sent, saved = formulas(event["name"].split()[-1], ranks) or (0, 0)
            cells = (event["sent"], sent * UNIT, event["saved"], saved * UNIT)
            print(f"| {ranks} | {event['name']} | {' | '.join(f'{n / 1024:.0f}' for n in cells)} |")
    layouts = ("1d", "sequence", "2d", "3d")
    print(f"\n| Ranks | {' | '.join(layouts)} |\n|---|---|---|---|---|")
    for ranks in (4, 8, 16, 25, 27, 64, 256, 512):
        pairs = (formulas(layout, ranks) for layout in layouts)
        print(f"| {ranks} | {' | '.join(f'{p[0]:.2f} / {p[1]:.2f}' if p else '' for p in pairs)} |")


if __name__ == "__main__":
    main()
