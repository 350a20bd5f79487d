"""Runs the CUDA back end's launches in Triton's interpreter, on host memory.

TRITON_INTERPRET would have to be set before anything imports Triton, and would hold for the whole
process. This holds for one test. It also stops any access outside a launch's own arrays.
"""

import contextlib
import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from paddle_tp.kernels.cuda import launch
from paddle_tp.kernels.cuda.device import Pointer

Builder = interpreter.InterpreterBuilder


@contextlib.contextmanager
def interpreting():
    extents = []

    def convert(argument):
        if isinstance(argument, tuple):
            items = [convert(item) for item in argument]
            return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)
        if not isinstance(argument, Pointer):
            return argument
        kind = tl.str_to_ty(mangle_type(argument), None)
        last = sum((n - 1) * s for n, s in zip(argument.owner.shape, argument.strides, strict=True))
        size = kind.element_ty.primitive_bitwidth // 8
        extents.append((argument.address, argument.address + last * size))
        address = np.array([argument.address], np.uint64)
        return tl.tensor(interpreter.TensorHandle(address, kind), kind)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(a <= low and high <= b for a, b in extents), "access out of bounds"

    def enqueue(stream, kernel, programs, warps, arguments):
        extents.clear()
        with np.errstate(all="ignore"):
            _interpreted(kernel.fn)[(programs,)](*convert(arguments))

    def load(self, pointers, mask, *rest, stock=Builder.create_masked_load):
        check(pointers, mask)
        return stock(self, pointers, mask, *rest)

    def store(self, pointers, value, mask, *rest, stock=Builder.create_masked_store):
        check(pointers, mask)
        return stock(self, pointers, value, mask, *rest)

    def call(function, *args, **kwargs):
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        # The interpreter would swap Triton's language in again at every call, most of its time.
        for function in (_cast, tl.standard.sum.fn):
            stack.callback(interpreter._patch_lang(function).restore)
        patch.setattr(interpreter, "_patch_lang", lambda _: SimpleNamespace(restore=lambda: None))
        builder = interpreter.interpreter_builder  # it skips the assertions that these sums feed
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        patch.setattr(builder, "options", options)
        patch.setattr(JITFunction, "__call__", call)
        # Triton 3.6 calls int() on an array of one number, which NumPy 2.4 refuses.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", _index))
        patch.setattr(Builder, "create_masked_load", load)
        patch.setattr(Builder, "create_masked_store", store)
        patch.setattr(Builder, "cast_impl", _cast)
        patch.setattr(launch, "enqueue", enqueue)
        yield


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _index(tensor):
    return int(tensor.handle.data.item())


def _cast(self, source, kind, stock=Builder.cast_impl):
    """The interpreter truncates to bfloat16, where a GPU rounds to nearest."""
    pair = source.dtype.scalar, kind.scalar
    if pair == (tl.float32, tl.bfloat16):
        data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
    elif pair == (tl.bfloat16, tl.float32):
        data = (source.data.astype(np.uint32) << 16).view(np.float32)
    else:
        return stock(self, source, kind)
    return interpreter.TensorHandle(data, kind.scalar)
