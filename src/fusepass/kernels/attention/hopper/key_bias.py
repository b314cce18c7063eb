"""Prepares the key bias for the triangle's forward: pads each row to whole blocks, and summarises it."""

import math

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.scores import NO_SCORE
from fusepass.kernels.runtime.launcher import Descriptor, unspecialized

SUMMARIES = gl.constexpr(32)  # numbers in those of a tile, most of them unused: TMA's targets are 128 bytes apart
_CHUNK = gl.constexpr(1024)  # keys in one iteration


def prepare_key_bias(launch: Launch) -> tuple[Descriptor, Descriptor]:
    """Adds the kernel to the plan. It reads any layout, and takes zeros if there is no key bias.

    It gives the rows, with −inf for the keys past the end, and their summaries. A summary is the row's maximum and, if
    that is 0, the number of blocks of zeros with which the row starts.
    """
    call, config, bias = launch.call, launch.config, launch.key_bias
    slow, middle, fast = launch.shape.outer
    strides = launch.outer_strides(bias) if bias else (0, 0, 0)
    sizes = slow if strides[0] else 1, middle if strides[1] else 1, fast
    length = triton.cdiv(call.keys, config.block) * config.block
    padded = call.plan.empty((*sizes, 1, length), bias.dtype if bias else call.dtype)
    summary = call.plan.empty((*sizes, 1, SUMMARIES.value // config.matrices), torch.float32)
    source = bias and (bias.buffer, *unspecialized((*strides, bias.strides[-1])))
    args = source, padded, summary, *unspecialized((*sizes[1:], call.keys)), config.block, summary.shape[-1]
    call.plan.launch(fusepass_attention_key_bias, (math.prod(sizes),), *args, num_warps=4)
    return (
        Descriptor(padded, padded.shape, padded.strides, [1, 1, config.matrices, 1, config.block]),
        Descriptor(summary, summary.shape, summary.strides, [1, 1, config.matrices, 1, summary.shape[-1]]),
    )


@gluon.jit
def fusepass_attention_key_bias(
    source, padded, summary, middle, fast, keys, BLOCK: gl.constexpr, SUMMARY: gl.constexpr
):
    """Pads and summarises one row of a key bias."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    row, length = gl.program_id(0).to(gl.int64), gl.cdiv(keys, BLOCK) * BLOCK
    if source is not None:
        base, slow_stride, middle_stride, fast_stride, key_stride = source
        base += row // fast // middle * slow_stride + row // fast % middle * middle_stride + row % fast * fast_stride
    highest, zeros = gl.to_tensor(NO_SCORE), length
    for first in range(0, length, _CHUNK):
        j = first + gl.arange(0, _CHUNK, LAYOUT)
        bias = 0.0 if source is None else gl.load(base + j.to(gl.int64) * key_stride, j < keys).to(gl.float32)
        bias = gl.where(j < keys, bias, NO_SCORE)
        gl.store(padded + row * length + j, bias, j < length)
        highest = gl.maximum(highest, gl.max(bias, 0))
        zeros = gl.minimum(zeros, gl.min(gl.where(bias == 0, length, j), 0))
    n = gl.arange(0, SUMMARY, LAYOUT)
    gl.store(summary + row * SUMMARY + n, gl.where(n == 0, highest, gl.where(highest == 0, zeros // BLOCK, 0)))
