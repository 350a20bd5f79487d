"""The report of `paddle-tp check`, as one screen of text."""

import textwrap
from typing import Any

from paddle_tp._overrides.mkl import VARIABLE

_WIDTH, _NAME_WIDTH, _CELL_WIDTH = 100, 36, 11
_PROBLEMS_SHOWN = 3


def render(summary: dict[str, Any]) -> str:
    return "\n".join([*_heading(summary), *_rows(summary["checks"]), *_verdict(summary)])


def _heading(summary: dict[str, Any]) -> list[str]:
    versions = ", ".join(f"{name} {at or 'absent'}" for name, at in summary["versions"].items())
    setting = summary["mkl_debug_cpu_type"]
    strict = " (strict ranks)" if summary["device"] == "cpu" else ""
    lines = [
        versions,
        f"{summary['platform']}; {VARIABLE}"
        + (" is not set" if setting is None else f"={setting}"),
        "tensor {tensor} x pipeline {pipeline} on {device_name}".format(**summary) + strict,
    ]
    for name, reasons in summary["backends"].items():
        if all(reasons.values()):
            lines.append(_short(f"{name}: not available: {reasons['float32']}."))
    return lines


def _rows(checks: list[dict[str, Any]]) -> list[str]:
    dtypes = list(dict.fromkeys(check["dtype"] for check in checks))
    rows = {"relative error": {dtype: dtype for dtype in dtypes}} if checks else {}
    for check in checks:
        rows.setdefault(check["name"], {})[check["dtype"]] = _cell(check)
    return [
        name.ljust(_NAME_WIDTH)
        + "".join(cells.get(dtype, "").rjust(_CELL_WIDTH) for dtype in dtypes).rstrip()
        for name, cells in rows.items()
    ]


def _cell(check: dict[str, Any]) -> str:
    if check["status"] == "ok":
        return f"{check['error']:.1e}"
    return check["status"] if check["status"] == "not run" else check["status"].upper()


def _verdict(summary: dict[str, Any]) -> list[str]:
    if not summary["passed"]:
        problems = summary["problems"]
        count = f"{len(problems)} problem{'s' * (len(problems) != 1)}"
        more = " --json lists them all." if len(problems) > _PROBLEMS_SHOWN else ""
        return [*map(_short, problems[:_PROBLEMS_SHOWN]), f"The check failed, with {count}.{more}"]
    if min(summary["tensor"], summary["pipeline"]) > 1:
        return ["All checks passed."]
    return [
        "Not checked: tensor parallelism inside a pipeline, which takes --tensor 2 --pipeline 2.",
        "All checks passed.",
    ]


def _short(text: str) -> str:
    return textwrap.shorten(text, 3 * _WIDTH, placeholder=" ...")
