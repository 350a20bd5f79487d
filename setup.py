"""Builds the CPU row kernel. Everything else is declared in pyproject.toml."""

from setuptools import Extension, setup

row_kernel = Extension(
    "paddle_tp.kernels.cpu._rows",
    sources=["paddle_tp/kernels/cpu/rows.c"],
    depends=[
        f"paddle_tp/kernels/cpu/{name}.h"
        for name in ("columns", "passes", "products", "sampling", "vector")
    ],
    libraries=["m"],
    # Two passes over a row must round each logit alike, so the compiler may not fuse on its own.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off"],
    # Without a compiler the install goes on, and the portable back end serves.
    optional=True,
)

setup(ext_modules=[row_kernel])
