"""One warpgroup's loop over the keys, from the last block to the first.

Its state is (the weighted sums of V, the maxima, the row sums). Without `SHIFTS` there are no maxima, and a product
with ones gives the row sum of the rounded weights in each of eight columns. Otherwise the eight add up to the row sum.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fusepass.kernels.attention.attend import finite, weights_of
from fusepass.kernels.attention.hopper.fragments import (
    as_left,
    beside,
    columns_layout,
    eight_sums,
    left_layout,
    no_sums,
    rows_layout,
    start_product,
    sums_layout,
    without_unread,
)
from fusepass.kernels.attention.hopper.pipelines import (
    await_filled,
    next_place,
    pingpong_arrive,
    pingpong_wait,
    pinned,
    release,
)
from fusepass.kernels.attention.scores import EXPONENT, SCALE, widened

_NONE = gl.constexpr(float("-inf"))


@gluon.jit
def _start_scores(q, memory, stage, G: gl.constexpr, P: gl.constexpr):
    return start_product(q, memory[1], stage * P.matrices + G // P.stacked, no_sums(P.step), True, False)


@gluon.jit
def _bias(memory, stage, block, G: gl.constexpr, P: gl.constexpr):
    """One block's pair bias plus the key bias. The two are added in half precision, as in the portable kernels."""
    bias = 0.0
    if P.pair_steps:
        bias = memory[3].index(block * P.stacked + G % P.stacked).load(sums_layout(P.step))
        if P.key_bias:
            bias += memory[4].index(stage * P.matrices + G // P.stacked).load(columns_layout(P.step))[None, :]
    return bias


@gluon.jit
def _weigh(s, bias, row_max, block, scene, EDGE: gl.constexpr, SHIFTS: gl.constexpr, P: gl.constexpr):
    """One block's weights, and the new maxima."""
    first, work, numbers = scene
    if P.pair_steps:
        s = gl.fma(s, numbers[SCALE], widened(bias))
    if EDGE:
        s = without_unread(s, _NONE, first, block, work, P)
    if SHIFTS:
        row_max = gl.maximum(row_max, gl.max(s, 1))
        weights = weights_of(s, finite(row_max)[:, None], numbers, P)
    else:
        weights = gl.exp2(s * numbers[EXPONENT])
    return weights, row_max


@gluon.jit
def _faded(state, weighed, numbers, SHIFTS: gl.constexpr, P: gl.constexpr):
    """The weights as an operand, and the state to which their products are to be added."""
    total, row_max, row_sum = state
    weights, higher = weighed
    if SHIFTS:
        fade = gl.exp2((row_max - finite(higher)) * numbers[EXPONENT])
        total, row_sum = total * beside(fade, total), gl.fma(row_sum, beside(fade, row_sum), eight_sums(weights))
    return as_left(weights, P), (total, higher, row_sum)


@gluon.jit
def _start_values(weights, state, memory, stage, SHIFTS: gl.constexpr, G: gl.constexpr, P: gl.constexpr):
    """Starts the product of a block's weights and V.

    A long fp32 sum is kept out of the tensor cores, where it would drift towards zero.
    """
    stage, total = stage * P.matrices + G // P.stacked, no_sums(P.dim) if P.split_fp16 else state[0]
    started = (start_product(weights, memory[2], stage, total, False, not P.split_fp16),)
    if not SHIFTS:
        rounded = gl.convert_layout(weights[0], left_layout(8), assert_trivial=True)
        started += (warpgroup_mma(rounded, memory[5].permute((1, 0)), state[2], is_async=True),)
    return started


@gluon.jit
def _absorbed(started, state, P: gl.constexpr):
    total, row_max, row_sum = state
    if len(started) == 2:
        total, row_sum = warpgroup_mma_wait(0, deps=started)
    elif P.split_fp16:
        total += warpgroup_mma_wait(0, deps=started)
    else:
        total = warpgroup_mma_wait(0, deps=started)
    return total, row_max, row_sum


@gluon.jit
def key_loop(q, memory, pipeline, place, count, scene, SHIFTS: gl.constexpr, G: gl.constexpr, P: gl.constexpr):
    """Runs the online softmax over a tile's keys. Gives the state, and the next place in the pipeline.

    A step starts the product with a block's values, and the next block's scores. `P.order` says how: "together";
    "apart", which needs the fewest registers; or "overlapped", where the softmax runs while the values are multiplied.
    """
    state = no_sums(P.dim), gl.full((64,), _NONE, gl.float32, rows_layout(P.step)), no_sums(8)
    await_filled(pipeline, place)
    pingpong_wait(G, P)
    started_scores = _start_scores(q, memory, place[0], G, P)
    pingpong_arrive(G, P)
    bias = _bias(memory, place[0], count - 1, G, P)
    s = warpgroup_mma_wait(0, deps=[started_scores])
    weighed = _weigh(s, bias, state[1], count - 1, scene, P.causal or P.ragged, SHIFTS, P)
    weights, state = _faded(state, weighed, scene[2], SHIFTS, P)
    for done in range(1, count):
        before, place, block = place[0], next_place(place, P.stages), count - 1 - done
        await_filled(pipeline, place)
        pingpong_wait(G, P)
        if P.order == "overlapped":
            next_scores = _start_scores(q, memory, place[0], G, P)
        started = _start_values(weights, state, memory, before, SHIFTS, G, P)
        if P.order == "apart":
            state = _absorbed(started, state, P)
        if P.order != "overlapped":
            next_scores = _start_scores(q, memory, place[0], G, P)
        pingpong_arrive(G, P)
        bias = _bias(memory, place[0], block, G, P)
        if P.order == "overlapped":
            s = warpgroup_mma_wait(1 if SHIFTS else 2, deps=[next_scores])
            weighed = _weigh(s, bias, state[1], block, scene, P.causal, SHIFTS, P)
            weighed = pinned(weighed[0], pipeline, place), weighed[1]
            state = _absorbed(started, state, P)
            release(pipeline, before)
        else:
            if P.order == "together":
                state = _absorbed(started, state, P)
            s = warpgroup_mma_wait(0, deps=[next_scores])
            release(pipeline, before)
            weighed = _weigh(s, bias, state[1], block, scene, P.causal, SHIFTS, P)
        weights, state = _faded(state, weighed, scene[2], SHIFTS, P)
    state = _absorbed(_start_values(weights, state, memory, place[0], SHIFTS, G, P), state, P)
    release(pipeline, place[0])
    return state, next_place(place, P.stages)
