"""The CUDA back end: a framework's cuBLAS matmuls, and Triton kernels on its memory and stream.

Only `paddle_backend` and `probe` import Paddle. The rest runs on any `Device`.
"""
