"""The forward's online softmax: one consumer's loop over the keys, from the last block to the first.

Its `row_sum` has eight columns. With `SHIFTS` they add up to the row sum. Without, there are no maxima, and a product
with ones gives the row sum of the rounded weights in each. `shared` is the forward's `Shared`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from fusepass.kernels.attention.hopper import dropout, masks, mma
from fusepass.kernels.attention.scores import NO_SCORE, Softmax, finite, shifted_exp
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import rows_layout, zeros


class Queries(NamedTuple):
    """A consumer's 64 queries."""

    q: Any  # an operand
    numbers: Any  # dropout's


@gluon.jit
def _weights(
    s, row_max, first, position, blocks, shape, scales, IS_LAST: gl.constexpr, SHIFTS: gl.constexpr, C: gl.constexpr
):
    """One block's weights, and the new maxima."""
    if C.causal or C.listed or (C.ragged and IS_LAST):
        s = masks.masked(s, NO_SCORE, first, position, blocks, shape, C)
    if SHIFTS:
        row_max = gl.maximum(row_max, gl.max(s, 1))
        weights = shifted_exp(s, finite(row_max)[:, None], scales, C)
    else:
        weights = gl.exp2(s * scales.exponent)
    return weights, row_max


@gluon.jit
def _rescaled(sums, weights, row_max, numbers, shared, stage, scales, SHIFTS: gl.constexpr, C: gl.constexpr):
    """The weights as an operand, and the sums under the new maxima, to which their products are to be added."""
    total, old_row_max, row_sum = sums
    if SHIFTS:
        rescale = gl.exp2((old_row_max - finite(row_max)) * scales.exponent)
        total = total * mma.beside(rescale, total)
        row_sum = gl.fma(row_sum, mma.beside(rescale, row_sum), mma.eight_sums(weights))
    if C.dropout:
        weights = gl.where(dropout.mask(numbers, shared.numbers, stage, scales, C), weights, 0.0)
    return mma.as_left(weights, C), Softmax(total, row_max, row_sum)


@gluon.jit
def _start_values(p, sums, shared, stage, SHIFTS: gl.constexpr, C: gl.constexpr):
    """Starts the product of a block's weights and V."""
    started = (mma.start(p, shared.v, stage, sums.total, False, True),)
    if not SHIFTS:
        started += (mma.start_row_sums(p, shared.ones, sums.row_sum),)
    return started


@gluon.jit
def _finish_values(started, sums, C: gl.constexpr):
    """Waits for what `_start_values` started, and gives the new sums."""
    total, row_max, row_sum = sums
    if len(started) == 2:
        total, row_sum = warpgroup_mma_wait(0, deps=started)
    else:
        total = warpgroup_mma_wait(0, deps=started)
    return Softmax(total, row_max, row_sum)


@gluon.jit
def key_loop(
    own, shared, pipe, state, first, blocks, shape, scales, SHIFTS: gl.constexpr, G: gl.constexpr, C: gl.constexpr
):
    """The `Softmax` of the `Queries` from `first` on over these `Blocks` of keys, and the pipeline's next state.

    An iteration starts the product with a block's values, and the next block's scores. `C.order` says how: "together",
    or "overlapped", where the softmax runs while the values are multiplied.
    """
    q, numbers = own
    sums = Softmax(zeros(C.dim), gl.full((64,), NO_SCORE, gl.float32, rows_layout(C.block)), zeros(8))
    pipeline.wait(pipe, state)
    pipeline.pingpong_wait(G, C)
    first_scores = mma.start_scores(q, shared.k, state.stage, C)
    pipeline.pingpong_arrive(G, C)
    s = warpgroup_mma_wait(0, deps=[first_scores])
    weights, row_max = _weights(s, sums.row_max, first, blocks.count - 1, blocks, shape, scales, True, SHIFTS, C)
    p, sums = _rescaled(sums, weights, row_max, numbers, shared, state.stage, scales, SHIFTS, C)
    for done in range(1, blocks.count):
        before, state, position = state.stage, pipeline.advance(state, C.stages), blocks.count - 1 - done
        pipeline.wait(pipe, state)
        pipeline.pingpong_wait(G, C)
        if C.order == "overlapped":
            next_scores = mma.start_scores(q, shared.k, state.stage, C)
        started = _start_values(p, sums, shared, before, SHIFTS, C)
        if C.order != "overlapped":
            next_scores = mma.start_scores(q, shared.k, state.stage, C)
        pipeline.pingpong_arrive(G, C)
        if C.order == "overlapped":
            s = warpgroup_mma_wait(1 if SHIFTS else 2, deps=[next_scores])
            weights, row_max = _weights(s, sums.row_max, first, position, blocks, shape, scales, False, SHIFTS, C)
            weights = pipeline.pinned(weights, pipe, state)
            sums = _finish_values(started, sums, C)
            pipeline.release(pipe, before)
        else:
            sums = _finish_values(started, sums, C)
            s = warpgroup_mma_wait(0, deps=[next_scores])
            pipeline.release(pipe, before)
            weights, row_max = _weights(s, sums.row_max, first, position, blocks, shape, scales, False, SHIFTS, C)
        p, sums = _rescaled(sums, weights, row_max, numbers, shared, state.stage, scales, SHIFTS, C)
    sums = _finish_values(_start_values(p, sums, shared, state.stage, SHIFTS, C), sums, C)
    pipeline.release(pipe, state.stage)
    return sums, pipeline.advance(state, C.stages)
