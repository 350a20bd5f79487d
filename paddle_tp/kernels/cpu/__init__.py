"""The CPU back end: SciPy's BLAS and a C row kernel, on Paddle's own memory."""
