"""Dropout in the Gluon kernels. Its random numbers travel beside the rows to which they belong.

A consumer keeps those of its own 64 rows in registers, and reads those of the loop's block from shared memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.hopper import smem
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.scores import survives
from fusepass.kernels.hopper.layouts import columns_layout, rows_layout


class Numbers(NamedTuple):
    """The random numbers: as descriptors, or as their vectors in shared memory."""

    own: Any
    loop: Any


def descriptors(launch: Launch, over_keys: bool = True) -> Numbers:
    """The kernel's two arguments, which are None without dropout."""
    if not launch.config.dropout:
        return Numbers(None, None)
    own, loop = launch.call.random_numbers[:: 1 if over_keys else -1]
    return Numbers(launch.descriptor(own, 1, 64), launch.descriptor(loop, 1, launch.config.block))


@gluon.jit
def new_numbers(stand_in, C: gl.constexpr):
    """Shared memory for each stage of both pipelines."""
    own, loop = stand_in, stand_in
    if C.dropout:
        own = smem.new_vectors(gl.int32, C.own_stages * C.consumers, 64)
        loop = smem.new_vectors(gl.int32, C.stages, C.block)
    return Numbers(own, loop)


@gluon.jit
def own_numbers(shared, slot, C: gl.constexpr):
    """Those of a consumer's rows, as a column."""
    return shared.own.index(slot).load(rows_layout(C.block))[:, None] if C.dropout else 0


@gluon.jit
def mask(own, shared, stage, scales, C: gl.constexpr):
    """Which weights survive in the block at this stage."""
    return survives(own, shared.loop.index(stage).load(columns_layout(C.block))[None, :], scales)
