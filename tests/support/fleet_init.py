"""The two ways to start fleet, on ranks that `init` has started."""

import pytest

from paddle_tp._overrides import rows, table
from paddle_tp.comm import guards

either_start = pytest.mark.parametrize("start", ["paddle_tp.init", "fleet.init"])


def as_after(start, monkeypatch):
    """A strict `init` leaves fleet's defaults alone, so it differs only in its guards."""
    if start == "fleet.init":
        for row in (*guards.GUARDS, table.FLEET_LAYERS):
            monkeypatch.delitem(rows._lasting, row)
            for owner, name in row.sites():
                monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
