"""Makes a kernel's stray or missing access to memory show."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from fusepass._torch.strides import reach
from fusepass.kernels.runtime import interpreter
from fusepass.kernels.runtime.launch_plan import LaunchPlan, planned

_empty = LaunchPlan.empty
_filling = [True]


def _poison(tensor):
    if _filling[-1]:
        tensor.untyped_storage().fill_(255)  # NaN in every floating-point type, and −1 in every integer


def poisoning():
    """Results and workspaces start as NaN, in programs that are built inside."""

    def empty(program, *args):
        program.call(_poison, buffer := _empty(program, *args))
        return buffer

    return mock.patch.object(LaunchPlan, "empty", empty)


@contextmanager
def unpoisoned():
    """For counting launches."""
    _filling.append(False)
    try:
        yield
    finally:
        _filling.pop()


def _apart(program, *kinds):
    return [program.empty([length], dtype) for length, dtype in kinds]


def separate_workspaces():
    """Each gets an allocation of its own, so that no overrun can hide in its neighbour."""
    return mock.patch.object(LaunchPlan, "vectors", _apart)


@contextmanager
def within_bounds():
    """In the interpreter, each load and store must lie between the first and the last element of an argument."""
    interpret, load, store = (
        interpreter.interpret, InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    )  # fmt: skip
    launch = {}

    def noting(kernel, grid, args):
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.numel()]
        spans = sorted((x.data_ptr(), x.data_ptr() + reach(x) * x.element_size()) for x in tensors)
        starts, ends = np.array([(0, 0), *spans], dtype=np.uint64).T
        launch.update(name=kernel.__name__, starts=starts, ends=np.maximum.accumulate(ends))
        interpret(kernel, grid, args)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        inside = addresses < launch["ends"][np.searchsorted(launch["starts"], addresses, "right") - 1]
        assert inside.all(), f"{launch['name']} reaches outside its tensors"

    def checked_load(builder, pointers, mask, *rest):
        check(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    with (
        separate_workspaces(),
        mock.patch.object(interpreter, "interpret", noting),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=checked_load, create_masked_store=checked_store),
    ):
        yield


@triton.jit
def _copy(x, y, reads, writes):
    at = tl.arange(0, 16)
    tl.store(y + at, tl.load(x + at, at < reads), at < writes)


@planned
def faulty_copy(program, buffers, reads, writes, programs=1):
    """Copies so many elements of a vector into one of five, right or wrong."""
    y = program.empty([5], torch.float32)
    program.launch(_copy, [programs], buffers[0], y, reads, writes)
    return y
