"""Builds the CPU kernel. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "paddle_tp.kernels.cpu._kernel",
    sources=["paddle_tp/kernels/cpu/kernel.c"],
    depends=sorted(glob("paddle_tp/kernels/cpu/*.h")),
    libraries=["m"],
    # Two passes over a logit must round it alike, so the compiler may not fuse on its own.
    # The exponential and the tests for NaN need IEEE arithmetic, whatever CFLAGS says.
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-fno-fast-math", "-ffp-contract=off"],
    extra_link_args=["-pthread", "-fno-fast-math"],
    # Without a compiler the install goes on, and the portable back end serves.
    optional=True,
)

setup(ext_modules=[kernel])
