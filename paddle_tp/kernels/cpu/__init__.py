"""The CPU back end: a tiled C kernel, on Paddle's own memory. Only backend.py imports Paddle."""
