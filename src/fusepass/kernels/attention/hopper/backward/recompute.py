"""What the backward kernels share: p and dS from the saved statistics, and the queries that a consumer owns for dQ."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.call import BackwardTensors
from fusepass.kernels.attention.hopper import mma, smem
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.hopper.tile_scheduler import with_fast
from fusepass.kernels.attention.scores import RowStats, widened
from fusepass.kernels.attention.tiles import beyond
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import left_layout, new_tiles, rows_layout, sums_layout


class QueryInputs(NamedTuple):
    """What dQ reads of its own queries: as descriptors, or as their tiles in shared memory."""

    q: Any
    d_out: Any
    saved_out: Any
    stats: Any


class Queries(NamedTuple):
    """A consumer's 64 queries in its registers."""

    q: Any  # these two are operands
    d_out: Any
    rows: RowStats
    delta: Any  # as a vector


def dq_arguments(launch: Launch, tensors: BackwardTensors) -> tuple[Any, ...]:
    """The first arguments of both kernels for dQ: the `QueryInputs`, K, V, dQ and δ."""
    call, descriptor, block = launch.call, launch.descriptor, launch.config.block
    queries = [descriptor(view, 64) for view in (call.q, tensors.d_out, tensors.saved_out)]
    keys = descriptor(call.k, block), descriptor(call.v, block)
    return (
        *queries,
        descriptor(tensors.stats, 1, 64),
        *keys,
        descriptor(tensors.d_q, 64),
        launch.strided(tensors.deltas),
    )


@gluon.jit
def recompute(s, d_weights, bias, rows, scales, C: gl.constexpr):
    """p and dS, from Q Kᵀ, dO Vᵀ and the `RowStats`."""
    if C.pair_bias:
        s = gl.fma(s, scales.product, widened(bias))
    weights = gl.exp2(gl.fma(s - rows.row_max, scales.exponent, rows.log_row_sum * -1.0))
    return weights, weights * (d_weights - rows.delta)


@gluon.jit
def new_queries(dtype: gl.constexpr, out_type: gl.constexpr, COUNT: gl.constexpr, C: gl.constexpr):
    """Shared memory for so many sets of 64 queries."""
    q, d_out = new_tiles(dtype, COUNT, 64, C.dim), new_tiles(dtype, COUNT, 64, C.dim)
    saved_out = new_tiles(out_type, COUNT, 64, C.dim)
    return QueryInputs(q, d_out, saved_out, smem.new_vectors(gl.float32, 2 * COUNT, 64))


@gluon.jit
def load_queries(sources, shared, pipe, state, at, first, EACH: gl.constexpr, C: gl.constexpr):
    """Copies each consumer's 64 queries in `EACH` neighbouring matrices, from one `QueryInputs` to the other."""
    q, d_out, saved_out, stats = sources
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + saved_out.block_type.nbytes + 2 * stats.block_type.nbytes
    filled = pipeline.acquire(pipe, state, EACH * C.consumers * BYTES)
    for slot in range(EACH * C.consumers):
        own, row = with_fast(at, at.fast + slot % EACH), first + slot // EACH * 64
        smem.load(q, own, row, 0, filled, shared.q.index(slot))
        smem.load(d_out, own, row, 0, filled, shared.d_out.index(slot))
        smem.load(saved_out, own, row, 0, filled, shared.saved_out.index(slot))
        for n in gl.static_range(2):
            smem.load(stats, own, n, row, filled, shared.stats.index(2 * slot + n))


@gluon.jit
def _delta(d_out, out, C: gl.constexpr):
    """As the portable `_delta`."""
    rounded = out.to(d_out.dtype)
    delta = mma.row_products(d_out, rounded, C)
    if out.dtype == gl.float32:
        delta += gl.sum(widened(d_out) * beyond(out, widened(rounded)), 1)
    return delta


@gluon.jit
def own_queries(shared, slot, C: gl.constexpr):
    """Reads one set of `Queries` from shared memory, and computes their δ."""
    q = shared.q.index(slot).load(left_layout(C.block))
    d_out = shared.d_out.index(slot).load(left_layout(C.block))
    out = shared.saved_out.index(slot).load(sums_layout(C.dim))
    delta = _delta(gl.convert_layout(d_out, sums_layout(C.dim), assert_trivial=True), out, C)
    delta = gl.convert_layout(delta, rows_layout(C.block), assert_trivial=True)
    row_max = shared.stats.index(2 * slot).load(rows_layout(C.block))
    log_row_sum = shared.stats.index(2 * slot + 1).load(rows_layout(C.block))
    return Queries(q, d_out, RowStats(row_max[:, None], log_row_sum[:, None], delta[:, None]), delta)


@gluon.jit
def start_scores(own, shared, slot, C: gl.constexpr):
    """Starts Q Kᵀ and dO Vᵀ for some `Queries` and one block of `shared.k` and `shared.v`."""
    return mma.start_scores(own.q, shared.k, slot, C), mma.start_scores(own.d_out, shared.v, slot, C)


@gluon.jit
def store_deltas(deltas, at, first, end, own, C: gl.constexpr):
    """Stores the δ of some `Queries`, from the row `first` on and short of `end`."""
    i = first + gl.arange(0, 64, rows_layout(C.block))
    base, _ = mma.matrix_at(deltas, at, 1)
    gl.store(base + i, own.delta, i < end)
