"""The two ways to start fleet, on ranks that `init` has started."""

import pytest

from paddle_tp._paddle import fleet_wrappers

either_start = pytest.mark.parametrize("start", ["paddle_tp.init", "fleet.init"])


def as_after(start, monkeypatch):
    """A strict `init` leaves fleet's defaults alone, so it differs only in its guards."""
    if start == "fleet.init":
        for owner, name in fleet_wrappers._PLACES.values():
            monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
