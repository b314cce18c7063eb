"""The backward's portable kernels. With p the softmax's weights, δ each row's dO · O, and dS = p · (dO Vᵀ − δ):

    dQ = scale · dS K  [..., Lq, D]      dK = scale · dSᵀ Q  [..., Lk, D]      dV = pᵀ dO  [..., Lk, Dv]

Every gradient has a kernel in which one program owns each element, and recomputes p for its tiles. So nothing is added
atomically, and the bits are the same on every run.

In a one-hot row, dO Vᵀ − δ is zero at the row's key, and any rounding in it would be all of dS. In half precision
`_delta` makes the two alike to the bit. In fp32 a weight of 1 gets no dS.

In split-fp16 each row of dO is divided by a power of two, its unit, with which it fills fp16's range.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.attention import scores, tiles
from fusepass.kernels.attention.key_loop import block_at, block_info, expect_clear
from fusepass.kernels.attention.scores import RowStats, steps_backward
from fusepass.kernels.attention.tiles import load_rows, load_split, matrix, positions, product, split, store_rows

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _sharing_head(home, first, head, sizes, C: tl.constexpr):
    """The coordinates of a later one among the heads that share something, without dividing if they are one axis."""
    if C.shared_axis:
        at = home[: C.rank - 1] + (home[C.rank - 1] + head,)
    else:
        at = tiles.coordinates(first + head, sizes, C)
    return at


@triton.jit
def _load_vector(base, i, queries, CHECK: tl.constexpr):
    pointers = base + i.to(tl.int64)
    return tl.load(pointers, i < queries, 0.0) if CHECK else tl.load(pointers)


@triton.jit
def _load_stats(stats, i, queries, CHECK: tl.constexpr):
    """The maximum, and the binary logarithm of the sum."""
    return _load_vector(stats.base, i, queries, CHECK), _load_vector(stats.base + stats.row_stride, i, queries, CHECK)


@triton.jit
def _split_gradient(d_rows, units, i, queries, C: tl.constexpr):
    """The components of these rows of dO, and for each row the factor that its product with V needs."""
    if C.split_fp16:
        unit = _load_vector(units.base, i, queries, C.ragged_q)
        components, factor = tiles.halves(tiles.in_units(d_rows, unit), C), unit * (1 / tiles.SPLIT_FP16_SCALE)
    else:
        components, factor = split(d_rows, C), tl.full(i.shape, 1.0, tl.float32)
    return components, factor


@triton.jit
def _has_masked_row(row_max, log_row_sum, info, C: tl.constexpr):
    """Whether any of these rows needs the blocks that the masks remove.

    Rows without a key, or with a NaN, count too: eager spreads their NaN over every key's gradient.
    """
    return tl.max((~((row_max > scores.masked_level(info, C)) & (log_row_sum > -1.0))).to(tl.int32)) != 0


class Recomputed(NamedTuple):
    """One tile of the forward, done again."""

    weights: Any  # p, as dS has it
    kept: Any  # what dropout leaves of p
    d_scores: Any  # dS
    operands: Any  # these two are for `steps_backward`
    saved: Any


@triton.jit
def _recompute(s, d_weights, rows, aux, info, i, j, key_block, C: tl.constexpr):
    """One tile's weights and dS, from Q Kᵀ, dO Vᵀ and the `RowStats`."""
    operands = scores.load_operands(aux, info, i, j, key_block, C)
    s, saved = scores.apply_steps(s, operands, info, C)
    weights = tl.exp2(tl.fma(s - rows.row_max, info.scales.exponent, tl.broadcast_to(-rows.log_row_sum, s.shape)))
    kept = weights
    if C.dropout:
        alive = scores.survives_dropout(aux, info, i, j, C)
        kept, d_weights = tl.where(alive, weights, 0.0), tl.where(alive, d_weights * info.scales.dropout, 0.0)
    if C.components > 1:
        weights = scores.without_ones(weights)
    return Recomputed(weights, kept, weights * (d_weights - rows.delta), operands, saved)


@triton.jit
def _delta(d_out, out, info, C: tl.constexpr):
    """Each row's dO · O. In half precision the tensor cores add it up, and round as they will in dO Vᵀ."""
    if C.components > 1:
        delta = tl.sum(d_out * out, 1)
    else:
        scale = tl.maximum(info.scales.dropout, 1.0) if C.dropout else 1.0
        rounded, rows = (out * (1 / scale) if C.dropout else out).to(C.mma_type), tl.arange(0, C.block_q)
        delta = tl.sum(tl.where(rows[:, None] == rows[None, :], tl.dot(d_out, tl.trans(rounded)), 0.0), 1) * scale
        if out.dtype == tl.float32 or C.dropout:
            delta += tl.sum(d_out * tiles.beyond(out.to(tl.float32), rounded.to(tl.float32) * scale), 1)
    return delta


class DqSums(NamedTuple):
    """The sums over the keys for a block of dQ. The last two are taken only in fp32: see `_corrected`."""

    total: Any  # dS K
    residue: Any  # each row's sum of dS
    mean_key: Any  # p K, roughly


@triton.jit
def _add_to_dq(sums, queries, k, v, block, aux, info, C: tl.constexpr):
    """Adds one block of keys to the sums. `queries` is the program's Q, dO, factors, `RowStats` and indices."""
    q, d_out, factor, rows, i = queries
    j = positions(block, C.block_k, C)
    k_split = load_split(k, j, info.keys, C.dim, C.ragged_k, C)
    s = product(q, tiles.transposed(k_split), C)
    d_weights = product(d_out, tiles.transposed(load_split(v, j, info.keys, C.value_dim, C.ragged_k, C)), C)
    d_weights *= factor[:, None]
    weights, _, d_scores, operands, saved = _recompute(s, d_weights, rows, aux, info, i[:, None], j[None, :], block, C)
    if C.ragged_k:
        inside = j[None, :] < info.keys
        weights, d_scores = tl.where(inside, weights, 0.0), tl.where(inside, d_scores, 0.0)
    total, residue, mean_key = sums
    total = tiles.add_product(total, steps_backward(d_scores, operands, saved, 0, C), k_split, C)
    if C.components > 1:
        mean_key = tl.dot(steps_backward(weights, operands, saved, 0, C).to(C.mma_type), k_split[0], mean_key)
        residue += tl.sum(d_scores, 1)
    return DqSums(total, residue, mean_key)


@triton.jit
def _corrected(sums, delta, row_max, log_row_sum, aux, info, i, C: tl.constexpr):
    """The sum for dQ, and δ, both corrected for the error in δ.

    A row of dS, with its sink, sums to zero. What is left is δ's error, which all the row's keys would share.
    In fp32 that shows in long or peaked rows. The correction is so small that one rough product does for it.
    """
    total, residue, mean_key = sums
    if C.has_sinks:
        sink = scores.load_sinks(aux, i, C)
        residue -= delta * tl.sum(tl.exp2((sink - row_max[:, None]) * info.scales.exponent - log_row_sum[:, None]), 1)
    correction = residue[:, None] * (mean_key * (1 / tiles.SPLIT_FP16_SCALE) if C.split_fp16 else mean_key)
    total = tl.where(tl.abs(correction) < _INFINITY, total - correction, total)
    return total, tl.where(tl.abs(residue) < _INFINITY, delta + residue, delta)


@triton.jit
def fusepass_attention_bwd_dq(q, k, v, d_out, saved_out, d_q, stats, deltas, units, block_lists, info, C: tl.constexpr):
    """dQ for one block of queries. It runs first, and leaves δ for the others."""
    info = scores.as_values(info)
    if C.checks_range:
        if scores.is_idle(info, C):
            return
    queries = info.queries
    query_blocks = tl.cdiv(queries, C.block_q)
    block = query_blocks - 1 - tl.program_id(0) % query_blocks
    at = tiles.coordinates(tl.program_id(0) // query_blocks, info.sizes, C)
    aux = scores.aux_at(info, at, C)
    i = positions(block, C.block_q, C)
    blocks = block_info(block, block_lists, at, info, True, C)
    q_split = load_split(matrix(q, at, C.unit), i, queries, C.dim, C.ragged_q, C)
    d_rows = load_rows(matrix(d_out, at, C.unit), i, queries, C.value_dim, C.ragged_q, C)
    delta = _delta(d_rows, load_rows(matrix(saved_out, at, C.unit), i, queries, C.value_dim, C.ragged_q, C), info, C)
    row_max, log_row_sum = _load_stats(matrix(stats, at, 1), i, queries, C.ragged_q)
    d_split, factor = _split_gradient(d_rows, matrix(units, at, 1), i, queries, C)
    own = q_split, d_split, factor, RowStats(row_max[:, None], log_row_sum[:, None], delta[:, None]), i
    k_rows, v_rows = matrix(k, at, C.unit), matrix(v, at, C.unit)
    sums = DqSums(tiles.zeros(C.block_q, C.dim), tl.zeros_like(delta), tiles.zeros(C.block_q, C.dim))
    if C.has_clear:
        expect_clear(blocks, C)
        for n in tl.range(0, blocks.clear_end, num_stages=C.stages):
            sums = _add_to_dq(sums, own, k_rows, v_rows, block_at(blocks, n, True, C), aux, info, C.key_block(True))
    if C.has_edges:
        end = blocks.edge_end
        if C.has_masked_rows:
            end = tl.where(_has_masked_row(row_max, log_row_sum, info, C), blocks.end, end)
        for n in tl.range(blocks.clear_end, end, num_stages=C.edge_stages):
            sums = _add_to_dq(sums, own, k_rows, v_rows, block_at(blocks, n, False, C), aux, info, C)
    total = sums.total
    if C.components > 1:
        total, delta = _corrected(sums, delta, row_max, log_row_sum, aux, info, i, C)
    tl.store(matrix(deltas, at, 1).base + i, delta, i < queries)
    store_rows(matrix(d_q, at, C.unit), i, queries, total * info.scales.gradient, C.dim, C)


@triton.jit
def _add_to_dkdv(d_k, d_v, keys, head, block, aux, info, C: tl.constexpr):
    """Adds one block of a head's queries to dK and dV. `keys` is the program's K and V, their indices and block.

    The tile is transposed, so that p and dS are left operands, which can stay in registers.
    """
    k, v, j, key_block = keys
    q, d_out, stats, deltas, units = head
    i, queries = positions(block, C.block_q, C), info.queries
    q_split = load_split(q, i, queries, C.dim, C.ragged_q, C)
    d_split, factor = _split_gradient(load_rows(d_out, i, queries, C.value_dim, C.ragged_q, C), units, i, queries, C)
    row_max, log_row_sum = _load_stats(stats, i, queries, C.ragged_q)
    rows = RowStats(row_max[None, :], log_row_sum[None, :], _load_vector(deltas.base, i, queries, C.ragged_q)[None, :])
    s, d_weights = product(k, tiles.transposed(q_split), C, True), product(v, tiles.transposed(d_split), C, True)
    tile = _recompute(s, d_weights * factor[None, :], rows, aux, info, i[None, :], j[:, None], key_block, C)
    weights, d_scores = tile.kept, steps_backward(tile.d_scores, tile.operands, tile.saved, 0, C)
    if C.ragged_q:
        weights, d_scores = tl.where(i[None, :] < queries, weights, 0.0), tl.where(i[None, :] < queries, d_scores, 0.0)
    if C.split_fp16:  # dO is in its units, and not scaled as `add_product` expects
        weights *= (factor * (tiles.SPLIT_FP16_SCALE * tiles.SPLIT_FP16_SCALE))[None, :]
    d_v = tiles.add_product(d_v, weights, d_split, C)
    return tiles.add_product(d_k, d_scores, q_split, C), d_v


@triton.jit
def _head_has_masked_row(stats, info, C: tl.constexpr):
    """As `_has_masked_row`, for all of a head's queries."""
    found = False
    for first in range(0, info.queries, 1024):
        row_max, log_row_sum = _load_stats(stats, first + tl.arange(0, 1024), info.queries, True)
        found = found | _has_masked_row(row_max, log_row_sum, info, C)
    return found


@triton.jit
def fusepass_attention_bwd_dkdv(
    q, k, v, d_out, d_k, d_v, stats, deltas, units, block_lists, info, shared, C: tl.constexpr
):
    """dK and dV for one block of keys, over the `shared` heads that read it."""
    info = scores.as_values(info)
    if C.checks_range:
        if scores.is_idle(info, C):
            return
    keys = info.keys
    key_blocks = tl.cdiv(keys, C.block_k)
    block, first = tl.program_id(0) % key_blocks, tl.program_id(0) // key_blocks * shared
    home, j = tiles.coordinates(first, info.sizes, C), positions(block, C.block_k, C)
    k_split = load_split(matrix(k, home, C.unit), j, keys, C.dim, C.ragged_k, C)
    own = k_split, load_split(matrix(v, home, C.unit), j, keys, C.value_dim, C.ragged_k, C), j, block
    k_sum, v_sum = tiles.zeros(C.block_k, C.dim), tiles.zeros(C.block_k, C.value_dim)
    for h in range(shared):
        at = _sharing_head(home, first, h, info.sizes, C)
        aux = scores.aux_at(info, at, C)
        q_rows, d_rows = matrix(q, at, C.unit), matrix(d_out, at, C.unit)
        head = q_rows, d_rows, matrix(stats, at, 1), matrix(deltas, at, 1), matrix(units, at, 1)
        blocks = block_info(block, block_lists, at, info, False, C)
        end = blocks.edge_end
        if C.has_masked_rows:
            end = tl.where(_head_has_masked_row(matrix(stats, at, 1), info, C), blocks.end, end)
        if C.has_clear:
            expect_clear(blocks, C)
            for n in tl.range(0, blocks.clear_end, num_stages=C.stages):
                clear = block_at(blocks, n, True, C)
                k_sum, v_sum = _add_to_dkdv(k_sum, v_sum, own, head, clear, aux, info, C.query_block(True))
        if C.has_edges:
            for n in tl.range(blocks.clear_end, end, num_stages=C.edge_stages):
                k_sum, v_sum = _add_to_dkdv(k_sum, v_sum, own, head, block_at(blocks, n, False, C), aux, info, C)
    store_rows(matrix(d_k, home, C.unit), j, keys, k_sum * info.scales.gradient, C.dim, C)
    store_rows(matrix(d_v, home, C.unit), j, keys, v_sum * info.scales.dropout, C.value_dim, C)


@triton.jit(do_not_specialize=["split_stride"])
def fusepass_attention_bwd_dbias(
    q, k, v, d_out, result, stats, deltas, units, info, shared, split_stride,
    STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """One tile of the gradient of step `STEP`'s tensor: a sum over all the tiles of scores to which it is broadcast.

    Those are `shared` heads, and all queries or keys unless it has `ROWS` or `COLUMNS`. The grid's second axis cuts
    the sum into splits.
    """
    info = scores.as_values(info)
    if C.checks_range:
        if scores.is_idle(info, C):
            return
    queries, keys = info.queries, info.keys
    row_blocks, column_blocks = tl.cdiv(queries, C.block_q), tl.cdiv(keys, C.block_k)
    own_rows, own_columns = row_blocks if ROWS else 1, column_blocks if COLUMNS else 1
    more_rows, more_columns = 1 if ROWS else row_blocks, 1 if COLUMNS else column_blocks
    program = tl.program_id(0)
    row, column = program // own_columns % own_rows, program % own_columns
    first = program // own_columns // own_rows * shared
    home = tiles.coordinates(first, info.sizes, C)
    count = shared * more_rows * more_columns
    each = tl.cdiv(count, tl.num_programs(1))
    total = tiles.zeros(C.block_q, C.block_k)
    for n in tl.range(tl.program_id(1) * each, tl.minimum((tl.program_id(1) + 1) * each, count), num_stages=C.stages):
        at = _sharing_head(home, first, n // more_columns // more_rows, info.sizes, C)
        i = positions(row if ROWS else n // more_columns % more_rows, C.block_q, C)
        key_block = column if COLUMNS else n % more_columns
        j = positions(key_block, C.block_k, C)
        aux = scores.aux_at(info, at, C, home, 1 << C.steps[STEP].aux)  # its own tile is loaded ahead of the loop
        q_split = load_split(matrix(q, at, C.unit), i, queries, C.dim, C.ragged_q, C)
        s = product(q_split, tiles.transposed(load_split(matrix(k, at, C.unit), j, keys, C.dim, C.ragged_k, C)), C)
        d_rows = load_rows(matrix(d_out, at, C.unit), i, queries, C.value_dim, C.ragged_q, C)
        d_split, factor = _split_gradient(d_rows, matrix(units, at, 1), i, queries, C)
        v_split = load_split(matrix(v, at, C.unit), j, keys, C.value_dim, C.ragged_k, C)
        row_max, log_row_sum = _load_stats(matrix(stats, at, 1), i, queries, C.ragged_q)
        delta = _load_vector(matrix(deltas, at, 1).base, i, queries, C.ragged_q)
        rows = RowStats(row_max[:, None], log_row_sum[:, None], delta[:, None])
        d_weights = product(d_split, tiles.transposed(v_split), C) * factor[:, None]
        tile = _recompute(s, d_weights, rows, aux, info, i[:, None], j[None, :], key_block, C)
        gradient = steps_backward(tile.d_scores, tile.operands, tile.saved, STEP + 1, C)
        if C.steps[STEP].kind == "times":
            gradient *= tile.saved[STEP]
        if (C.ragged_q and not ROWS) or (C.ragged_k and not COLUMNS):
            gradient = tl.where((i[:, None] < queries) & (j[None, :] < keys), gradient, 0.0)
        total += gradient
    if not ROWS:
        total = tl.sum(total, 0, keep_dims=True)
    if not COLUMNS:
        total = tl.sum(total, 1, keep_dims=True)
    own_i, own_j = positions(row, total.shape[0], C)[:, None], positions(column, total.shape[1], C)[None, :]
    base, row_stride, column_stride = matrix(result, home, 1)
    pointers = base + tl.program_id(1).to(tl.int64) * split_stride + own_i * row_stride + own_j * column_stride
    total *= info.steps[STEP].number
    tl.store(pointers, total.to(pointers.dtype.element_ty), (own_i < queries) & (own_j < keys))


@triton.jit(do_not_specialize=["splits", "size"])
def fusepass_attention_bwd_dbias_combine(sums, result, splits, size, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds up the sums [splits, size] of `fusepass_attention_bwd_dbias`."""
    element = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, splits, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(sums + row * size + element[None, :], (row < splits) & (element[None, :] < size), 0.0)
    tl.store(result + element, tl.sum(total, 0).to(result.dtype.element_ty), element < size)
