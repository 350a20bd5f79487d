"""The `paddle-tp` command."""
