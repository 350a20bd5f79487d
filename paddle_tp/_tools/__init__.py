"""Launching ranks and measuring steps, for the command, the scripts and the tests."""
