"""The forward kernel: one block of queries, with a running maximum and sum over blocks of keys.

The maximum is subtracted before anything multiplies a score, and the backward gets it apart from the sum. Otherwise
a row of finfo.min would overflow, or lose its sum.
"""

import triton
import triton.language as tl

from fusepass.kernels.attention.scores import (
    COARSE,
    EXPONENT,
    KEPT_SCALE,
    STRANDED,
    adjusted,
    load_side,
    operands,
    sides_at,
    survives,
)
from fusepass.kernels.attention.tiles import (
    QUICK_SCALE,
    coordinates,
    load_parts,
    load_rows,
    matrix,
    positions,
    product,
    split,
    split_scaled,
    store_rows,
    transposed,
    zeros,
)
from fusepass.kernels.attention.walk import block_at, expect_clear, walk_of

_NONE = tl.constexpr(float("-inf"))
_LIFT = tl.constexpr(15.0)  # the quick path's weights are 2¹⁵ times too large, to use fp16's range


@triton.jit
def _finite(peak):
    return tl.where(peak == _NONE, 0.0, peak)


@triton.jit
def _weights(s, shift, numbers, P: tl.constexpr):
    """exp(s − shift). Half precision can afford one fma, which is off by the rounding of shift · log₂e.

    Past 2²², where fp32 holds no fraction of a score anyway, a power of two stands in for log₂e and nothing rounds.
    """
    if P.quick:
        power = tl.fma(s - shift, numbers[EXPONENT], _LIFT)
    elif P.parts > 1:
        power = (s - shift) * numbers[EXPONENT]
    else:
        factor = tl.where(tl.abs(shift * numbers[EXPONENT]) < 4194304.0, numbers[EXPONENT], numbers[COARSE])
        power = tl.fma(s, tl.broadcast_to(factor, s.shape), tl.broadcast_to(-shift * factor, s.shape))
    return tl.exp2(power)


@triton.jit
def _absorb(state, q, k, v, i, block, scene, CLEAR: tl.constexpr, P: tl.constexpr):
    total, peak, mass = state
    STEPS: tl.constexpr = P.clear_steps if CLEAR else P.steps
    CHECK_I: tl.constexpr = not P.even_q
    CHECK_J: tl.constexpr = not (CLEAR or P.even_k)
    j, keys, exponent = positions(block, P.block_k, P), scene[4], scene[1][EXPONENT]
    tiles = operands(scene, i[:, None], j[None, :], STEPS, CHECK_I, CHECK_J)
    s = product(q, transposed(load_parts(k, j, keys, P.dim, CHECK_J, P)), P)
    s, _ = adjusted(s, tiles, scene, STEPS, P)
    if CHECK_J:
        s = tl.where(j[None, :] < keys, s, _NONE)
    new_peak = tl.maximum(peak, tl.max(s, 1))
    shift = _finite(new_peak)
    weights = _weights(s, shift[:, None], scene[1], P)
    fade = tl.exp2((peak - shift) * exponent)
    mass = tl.fma(mass, fade, tl.sum(weights, 1))
    if P.dropout:
        weights = tl.where(survives(scene, i[:, None], j[None, :], CHECK_I, CHECK_J, P), weights, 0.0)
    values = load_parts(v, j, keys, P.value_dim, CHECK_J, P)
    if P.parts == 1:
        total = tl.dot(split(weights, P)[0], values[0], total * fade[:, None])
    else:
        total = tl.fma(total, tl.broadcast_to(fade[:, None], total.shape), product(split(weights, P), values, P))
    return total, new_peak, mass


@triton.jit
def _share(begin, end, piece, pieces, P: tl.constexpr):
    """This program's part of a run, where several share the keys."""
    if P.pieces:
        each = tl.cdiv(end - begin, pieces)
        begin, end = begin + piece * each, tl.minimum(begin + (piece + 1) * each, end)
    return begin, end


@triton.jit(do_not_specialize=["pieces"])
def attend(
    q, k, v, out, exact, stats, lists, sizes, tensors, layouts, numbers, limits, queries, keys, unusual, pieces,
    P: tl.constexpr,
):  # fmt: skip
    """Writes `out`. For the backward it also writes `exact`, the same in fp32, and each row's `stats`.

    With `P.pieces`, `exact` and `stats` take every piece's unfinished sums instead, for `merge`.
    """
    if P.gated:
        if (tl.load(unusual) == 0) != P.quick:
            return
    program, piece = tl.program_id(0), tl.program_id(1)
    blocks = tl.cdiv(queries, P.block_q)
    own = blocks - 1 - program % blocks  # under a causal mask the last has most to do
    at = coordinates(program // blocks, sizes, P)
    scene = sides_at(tensors, layouts, at, P), numbers, limits, queries, keys
    i = positions(own, P.block_q, P)
    walk = walk_of(own, lists, at, scene, True, P)
    rows = load_rows(matrix(q, at, P.unit), i, queries, P.dim, not P.even_q, P)
    q_parts = split_scaled(rows, P) if P.quick else split(rows, P)
    k_rows, v_rows = matrix(k, at, P.unit), matrix(v, at, P.unit)

    ROWS: tl.constexpr = P.block_q
    peak, mass = tl.full((ROWS,), _NONE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if P.has_sinks:
        sink = tl.broadcast_to(load_side(scene, i[:, None], 0, tl.constexpr(P.sinks), True, False).to(tl.float32), (ROWS, 1))
        peak = tl.where(piece == 0, tl.reshape(sink, (ROWS,)), peak)
        mass = tl.exp2(peak - _finite(peak) + (_LIFT if P.quick else 0.0))
    state = zeros(P.block_q, P.value_dim), peak, mass
    if P.has_clear:
        begin, end = _share(0, walk[0], piece, pieces, P)
        if not P.pieces:
            expect_clear(walk, P)
        for n in tl.range(begin, end, num_stages=P.stages):
            state = _absorb(state, q_parts, k_rows, v_rows, i, block_at(walk, n, True, P), scene, True, P)
    if P.has_edges:
        begin, end = _share(walk[0], walk[1], piece, pieces, P)
        for n in tl.range(begin, end, num_stages=P.edge_stages):
            state = _absorb(state, q_parts, k_rows, v_rows, i, block_at(walk, n, False, P), scene, False, P)
    if P.strands:
        begin, end = _share(walk[1], walk[2], piece, pieces, P)
        lowest = tl.min(tl.where(i < queries, state[1], 0.0))
        for n in tl.range(begin, tl.where(lowest > numbers[STRANDED], begin, end), num_stages=1):
            state = _absorb(state, q_parts, k_rows, v_rows, i, block_at(walk, n, False, P), scene, False, P)

    total, peak, mass = state
    factor = numbers[KEPT_SCALE] / QUICK_SCALE if P.quick else numbers[KEPT_SCALE]
    if P.pieces:
        store_rows(matrix(exact, at, P.unit), piece * queries + i, (piece + 1) * queries, total * factor, P.value_dim, P)
        _store_stats(stats, at, piece * queries + i, i < queries, peak, mass)
    else:
        total *= (factor / mass)[:, None]
        store_rows(matrix(out, at, P.unit), i, queries, total, P.value_dim, P)
        if P.saves:
            store_rows(matrix(exact, at, P.unit), i, queries, total, P.value_dim, P)
            _store_stats(stats, at, i, i < queries, _finite(peak), tl.log2(mass))


@triton.jit
def _store_stats(stats, at, rows, inside, first, second):
    base, stride, _ = matrix(stats, at, 1)
    tl.store(base + rows, first, inside)
    tl.store(base + stride + rows, second, inside)


@triton.jit(do_not_specialize=["queries", "pieces"])
def merge(totals, stats, out, sizes, exponent, queries, pieces, LENGTH: tl.constexpr, P: tl.constexpr):
    """One query's result, from the pieces into which its keys were cut."""
    query, at = tl.program_id(0) % queries, coordinates(tl.program_id(0) // queries, sizes, P)
    piece = tl.arange(0, LENGTH)
    rows = piece * queries + query
    base, stride, _ = matrix(stats, at, 1)
    peak, mass = tl.load(base + rows, piece < pieces, _NONE), tl.load(base + stride + rows, piece < pieces, 0.0)
    fade = tl.exp2((peak - _finite(tl.max(peak))) * exponent)
    total = load_rows(matrix(totals, at, P.unit), rows, pieces * queries, P.value_dim, True, P)
    result = tl.sum(total * fade[:, None], 0, keep_dims=True) / tl.sum(mass * fade)
    store_rows(matrix(out, at, P.unit), positions(query, 1, P), queries, result, P.value_dim, P)
