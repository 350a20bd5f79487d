"""`paddle-tp check`: the whole package against dense references, on this machine's hardware."""

from paddle_tp.cli.check.command import run

__all__ = ["run"]
