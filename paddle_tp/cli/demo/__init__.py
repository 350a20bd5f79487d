"""`paddle-tp demo`: a small GPT that trains on every layout."""

from paddle_tp.cli.demo.command import run

__all__ = ["run"]
