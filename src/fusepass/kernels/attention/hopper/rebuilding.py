"""What the backward kernels share: the weights and dS from the saved statistics, and a warpgroup's own queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.hopper.fragments import (
    left_layout,
    matrix_at,
    no_sums,
    rows_layout,
    start_product,
    sums_layout,
)
from fusepass.kernels.attention.hopper.pipelines import fetch, new_tiles, new_vectors, reserve
from fusepass.kernels.attention.scores import EXPONENT, SCALE, widened


@gluon.jit
def start_rebuilding(own, others, stage, P: gl.constexpr):
    """The scores and dO Vᵀ, or their transposes: the first two of `own`, times a tile of each of the `others`."""
    s = start_product(own[:1], others[0], stage, no_sums(P.step), True, False)
    return s, start_product(own[1:2], others[1], stage, no_sums(P.step), True, False)


@gluon.jit
def rebuilt(s, d_weights, bias, rows, numbers, P: gl.constexpr):
    """p and dS. The `rows` are the queries' maxima, log row sums and δ."""
    if P.pair_steps:
        s = gl.fma(s, numbers[SCALE], widened(bias))
    weights = gl.exp2(gl.fma(s - rows[0], numbers[EXPONENT], rows[1] * -1.0))
    return weights, weights * (d_weights - rows[2])


@gluon.jit
def new_queries(dtype: gl.constexpr, COUNT: gl.constexpr, P: gl.constexpr):
    """Room for so many sets of 64 queries: Q, dO, the fp32 result and the statistics."""
    q, d_out = new_tiles(dtype, COUNT, 64, P.dim), new_tiles(dtype, COUNT, 64, P.dim)
    return q, d_out, new_tiles(gl.float32, COUNT, 64, P.dim), new_vectors(gl.float32, 2 * COUNT, 64)


@gluon.jit
def fetch_queries(sources, memory, pipeline, place, at, first, EACH: gl.constexpr, P: gl.constexpr):
    """A warpgroup gets its 64 rows in `EACH` neighbouring matrices. Both tuples begin as `new_queries` does."""
    q, exact, stats = sources[0], sources[2], sources[3]
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + exact.block_type.nbytes + 2 * stats.block_type.nbytes
    filled = reserve(pipeline, place, EACH * P.groups * BYTES)
    for stage in range(EACH * P.groups):
        own, row = (at[0], at[1], at[2] + stage % EACH), first + stage // EACH * 64
        for n in gl.static_range(3):
            fetch(sources[n], own, row, 0, filled, memory[n].index(stage))
        for n in gl.static_range(2):
            fetch(stats, own, n, row, filled, memory[3].index(2 * stage + n))


@gluon.jit
def own_queries(memory, stage, P: gl.constexpr):
    """Q and dO as operands, the `rows` that `rebuilt` takes, and δ as a vector."""
    q, d_out = memory[0].index(stage).load(left_layout(P.step)), memory[1].index(stage).load(left_layout(P.step))
    exact = memory[2].index(stage).load(sums_layout(P.dim))
    delta = gl.sum(widened(gl.convert_layout(d_out, sums_layout(P.dim), assert_trivial=True)) * exact, 1)
    delta = gl.convert_layout(delta, rows_layout(P.step), assert_trivial=True)
    row_max = memory[3].index(2 * stage).load(rows_layout(P.step))
    log_row_sum = memory[3].index(2 * stage + 1).load(rows_layout(P.step))
    return q, d_out, (row_max[:, None], log_row_sum[:, None], delta[:, None]), delta


@gluon.jit
def store_deltas(deltas, at, first, end, own, P: gl.constexpr):
    """Stores δ from what `own_queries` gave, from the row `first` on and short of `end`."""
    i = first + gl.arange(0, 64, rows_layout(P.step))
    gl.store(matrix_at(deltas, at, 1)[0] + i, own[3], i < end)
