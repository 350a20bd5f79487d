"""The overrides table as `paddle-tp check` and the manual show it."""

import sys
from dataclasses import replace
from pathlib import Path

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import Row
from paddle_tp._paddle.names import MissingNameError


def missing_names() -> list[MissingNameError]:
    """The targets that the imported libraries lack. No other library is imported to find out."""
    errors = []
    for row in table.ROWS:
        for target in row.targets:
            if sys.modules.get(target.partition(":")[0].partition(".")[0]) is not None:
                try:
                    replace(row, targets=(target,)).sites()
                except MissingNameError as error:
                    errors.append(error)
    return errors


def summary() -> list[str]:
    """Lines that say which features the installed Paddle cannot give."""
    errors = missing_names()
    title = f"{len(table.ROWS)} changes to other libraries, each made only when a feature needs it"
    return [f"{title}; {len(errors) or 'none'} of their targets missing", *map(str, errors)]


def manual(page: str) -> str:
    """docs/overrides.md, with all that follows its comment written anew."""
    lines = ["| For | What changes | When | Why |", "|---|---|---|---|"]
    for row in table.ROWS:
        when = row.trigger if row.undo == Row.undo else f"{row.trigger} {row.undo}"
        feature = row.feature[0].upper() + row.feature[1:]
        lines.append(f"| {feature} | {row.changes or _names(row)} | {when} | {row.reason} |")
    return "\n".join([page.partition("-->")[0] + "-->", "", *lines, ""])


def _names(row: Row) -> str:
    """Each target's name within its module, or where it has none, the end of the module's."""
    names = []
    for target in row.targets:
        module, _, path = target.rstrip("?").partition(":")
        names.append(f"`{module.rpartition('.')[2]}.*`" if path == "*" else f"`{path}`")
    return ", ".join(dict.fromkeys(names))


if __name__ == "__main__":
    _page = Path("docs/overrides.md")
    _page.write_text(manual(_page.read_text()))
