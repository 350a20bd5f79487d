"""The head's public functions."""
