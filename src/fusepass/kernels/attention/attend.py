"""The forward kernel: one block of queries, with a running maximum and sum over blocks of keys.

The maximum is subtracted before anything multiplies a score, and the backward gets it apart from the sum. Otherwise
a row of finfo.min would overflow, or lose its sum.

Narrow heads are bound by those steps and not by the products. bf16 weights have fp32's range, so inference in bf16
first takes exp(s) as it is. A program whose sums then prove too large or too small starts again with the maximum.
"""

import triton
import triton.language as tl

from fusepass.kernels.attention.key_loop import block_at, expect_clear, loop_bounds
from fusepass.kernels.attention.scores import (
    COARSE,
    EXPONENT,
    KEPT_SCALE,
    adjusted,
    load_side,
    operands,
    side,
    stranded_level,
    survives,
)
from fusepass.kernels.attention.tiles import (
    SPLIT_FP16_SCALE,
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

_NONE = tl.constexpr(float("-inf"))
_LIFT = tl.constexpr(15.0)  # split-fp16's weights are 2¹⁵ times too large, to use fp16's range


@triton.jit
def finite(row_max):
    return tl.where(row_max == _NONE, 0.0, row_max)


@triton.jit
def weights_of(s, shift, numbers, P: tl.constexpr):
    """exp(s − shift). Half-precision scores can afford one fma, which is off by the rounding of shift · log₂e.

    Past 2²², where fp32 holds no fraction of a score anyway, a power of two stands in for log₂e and nothing rounds.
    """
    if P.split_fp16:
        power = tl.fma(s - shift, numbers[EXPONENT], _LIFT)
    elif not P.rounds:
        power = (s - shift) * numbers[EXPONENT]
    else:
        factor = tl.where(tl.abs(shift * numbers[EXPONENT]) < 4194304.0, numbers[EXPONENT], numbers[COARSE])
        power = tl.fma(s, tl.broadcast_to(factor, s.shape), tl.broadcast_to(-shift * factor, s.shape))
    return tl.exp2(power)


@triton.jit
def _scores(head, i, j, CLEAR: tl.constexpr, P: tl.constexpr):
    _, scene, q, k, _ = head
    STEPS: tl.constexpr = P.clear_steps if CLEAR else P.steps
    CHECK_J: tl.constexpr = not (CLEAR or P.even_k)
    tiles = operands(scene, i[:, None], j[None, :], STEPS, not P.even_q, CHECK_J)
    s = product(q, transposed(load_parts(k, j, scene[4], P.dim, CHECK_J, P)), P)
    s, _ = adjusted(s, tiles, scene, STEPS, P)
    if CHECK_J:
        s = tl.where(j[None, :] < scene[4], s, _NONE)
    return s


@triton.jit
def _absorb_unshifted(sums, head, i, j, CLEAR: tl.constexpr, P: tl.constexpr):
    """Adds one block of keys to the sums, without a running maximum.

    `row_sum` adds up the rounded weights, so that a row with one key gives exactly its value.
    """
    weights = tl.exp2(_scores(head, i, j, CLEAR, P) * head[1][1][EXPONENT]).to(tl.bfloat16)
    values = load_rows(head[4], j, head[1][4], P.value_dim, not (CLEAR or P.even_k), P)
    return tl.dot(weights, values, sums[0]), tl.dot(weights, tl.full((j.shape[0], 16), 1.0, tl.bfloat16), sums[1])


@triton.jit
def _absorb(state, head, i, j, CLEAR: tl.constexpr, P: tl.constexpr):
    total, row_max, row_sum = state
    _, scene, _, _, v = head
    CHECK_I: tl.constexpr = not P.even_q
    CHECK_J: tl.constexpr = not (CLEAR or P.even_k)
    s, keys, exponent = _scores(head, i, j, CLEAR, P), scene[4], scene[1][EXPONENT]
    new_row_max = tl.maximum(row_max, tl.max(s, 1))
    shift = finite(new_row_max)
    weights = weights_of(s, shift[:, None], scene[1], P)
    fade = tl.exp2((row_max - shift) * exponent)
    row_sum = tl.fma(row_sum, fade, tl.sum(weights, 1))
    if P.dropout:
        weights = tl.where(survives(scene, i[:, None], j[None, :], CHECK_I, CHECK_J, P), weights, 0.0)
    values = load_parts(v, j, keys, P.value_dim, CHECK_J, P)
    if P.parts == 1:
        total = tl.dot(split(weights, P)[0], values[0], total * fade[:, None])
    else:
        total = tl.fma(total, tl.broadcast_to(fade[:, None], total.shape), product(split(weights, P), values, P))
    return total, new_row_max, row_sum


@triton.jit
def _share(begin, end, P: tl.constexpr):
    """This program's part of a run, where several share the keys."""
    if P.split_kv:
        split_index, each = tl.program_id(1), tl.cdiv(end - begin, tl.num_programs(1))
        begin, end = begin + split_index * each, tl.minimum(begin + (split_index + 1) * each, end)
    return begin, end


@triton.jit
def _absorb_run(states, heads, i, loop, begin, end, CLEAR: tl.constexpr, STAGES: tl.constexpr, P: tl.constexpr):
    for n in tl.range(begin, end, num_stages=STAGES):
        j, updated = positions(block_at(loop, n, CLEAR, P), P.block_k, P), ()
        for h in tl.static_range(len(heads)):
            if len(states[h]) == 2:
                updated += (_absorb_unshifted(states[h], heads[h], i, j, CLEAR, P),)
            else:
                updated += (_absorb(states[h], heads[h], i, j, CLEAR, P),)
        states = updated
    return states


@triton.jit
def _heads(q, k, v, number, i, sizes, tensors, layouts, rest, P: tl.constexpr):
    """The program's heads, which are neighbours on the last outer axis. An odd one out is simply done twice.

    They get the same address for a side that they share, so the compiler loads each of its tiles once.
    """
    LAST: tl.constexpr = P.rank - 1
    first = coordinates(number, sizes[:LAST] + (tl.cdiv(sizes[LAST], P.heads),), P)
    heads = ()
    for h in tl.static_range(tl.constexpr(P.heads)):
        at = first[:LAST] + (tl.minimum(first[LAST] * P.heads + h, sizes[LAST] - 1),)
        sides = ()
        for n in tl.static_range(tl.constexpr(P.sides)):
            sides += (side(tensors, layouts, first if (P.common_sides >> n) & 1 else at, n),)
        rows = load_rows(matrix(q, at, P.unit), i, rest[2], P.dim, not P.even_q, P)
        parts = split_scaled(rows, P) if P.split_fp16 else split(rows, P)
        heads += ((at, (sides,) + rest, parts, matrix(k, at, P.unit), matrix(v, at, P.unit)),)
    return heads


@triton.jit
def _start(scene, i, P: tl.constexpr):
    ROWS: tl.constexpr = P.block_q
    row_max, row_sum = tl.full((ROWS,), _NONE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if P.has_sinks:
        sink = load_side(scene, i[:, None], 0, tl.constexpr(P.sinks), True, False).to(tl.float32)
        row_max = tl.where(tl.program_id(1) == 0, tl.reshape(tl.broadcast_to(sink, (ROWS, 1)), (ROWS,)), row_max)
        row_sum = tl.exp2(row_max - finite(row_max) + (_LIFT if P.split_fp16 else 0.0))
    return zeros(ROWS, P.value_dim), row_max, row_sum


@triton.jit
def _finish(state, head, i, out, exact, stats, P: tl.constexpr):
    total, row_max, row_sum = state
    at, queries, factor = head[0], head[1][3], head[1][1][KEPT_SCALE] / (SPLIT_FP16_SCALE if P.split_fp16 else 1.0)
    if P.split_kv:
        first = tl.program_id(1) * queries
        store_rows(matrix(exact, at, P.unit), first + i, first + queries, total * factor, P.value_dim, P)
        _store_stats(stats, at, first + i, i < queries, row_max, row_sum)
    else:
        total *= (factor / row_sum)[:, None]
        store_rows(matrix(out, at, P.unit), i, queries, total, P.value_dim, P)
        if P.saves:
            store_rows(matrix(exact, at, P.unit), i, queries, total, P.value_dim, P)
            _store_stats(stats, at, i, i < queries, finite(row_max), tl.log2(row_sum))


@triton.jit
def fusepass_attention_fwd(
    q, k, v, out, exact, stats, lists, sizes, tensors, layouts, numbers, limits, queries, keys, unusual, P: tl.constexpr
):
    """The attention forward for one block of queries, into `out`.

    For the backward it also writes `exact`, the same in fp32, and each row's `stats`.

    With `P.split_kv`, the grid's second axis cuts up the keys, and `exact` and `stats` take the sums for
    `fusepass_attention_combine`.
    """
    if P.gated:
        if (tl.load(unusual) == 0) != P.split_fp16:
            return
    blocks = tl.cdiv(queries, P.block_q)
    own = blocks - 1 - tl.program_id(0) % blocks  # under a causal mask the last has most to do
    i = positions(own, P.block_q, P)
    heads = _heads(q, k, v, tl.program_id(0) // blocks, i, sizes, tensors, layouts, (numbers, limits, queries, keys), P)
    loop, states = loop_bounds(own, lists, heads[0][0], heads[0][1], True, P), ()
    for h in tl.static_range(len(heads)):
        states += ((zeros(P.block_q, P.value_dim), zeros(P.block_q, 16)) if P.unshifted else _start(heads[h][1], i, P),)
    if P.has_clear:
        begin, end = _share(0, loop[0], P)
        if not P.split_kv:
            expect_clear(loop, P)
        states = _absorb_run(states, heads, i, loop, begin, end, True, P.stages, P)
    if P.has_edges:
        begin, end = _share(loop[0], loop[1], P)
        states = _absorb_run(states, heads, i, loop, begin, end, False, P.edge_stages, P)
    if P.unshifted:
        sums, states, sound = states, (), True
        for h in tl.static_range(len(heads)):
            row_sum, largest = tl.max(sums[h][1], 1), tl.sum(tl.abs(sums[h][0]), 1)
            fine = (row_sum > 2.0**-64) & (row_sum < 2.0**120) & (largest > 2.0**-100) & (largest < 2.0**127)
            sound = sound & (tl.min((fine | (i >= queries)).to(tl.int32)) != 0)
            states += ((sums[h][0], row_sum, row_sum),)
        if sound:
            for h in tl.static_range(len(heads)):
                _finish(states[h], heads[h], i, out, exact, stats, P)
            return
        states = ()
        for h in tl.static_range(len(heads)):
            states += (_start(heads[h][1], i, P),)
        tl.assume(loop[2] > 0)
        states = _absorb_run(states, heads, i, loop, 0, loop[2], False, 2, P)
    elif P.strands:
        begin, end = _share(loop[1], loop[2], P)
        lowest = states[0][1]
        for h in tl.static_range(1, len(heads)):
            lowest = tl.minimum(lowest, states[h][1])
        stranded = tl.min(tl.where(i < queries, lowest, 0.0)) <= stranded_level(numbers, P)
        states = _absorb_run(states, heads, i, loop, begin, tl.where(stranded, end, begin), False, 1, P)
    for h in tl.static_range(len(heads)):
        _finish(states[h], heads[h], i, out, exact, stats, P)


@triton.jit
def _store_stats(stats, at, rows, inside, first, second):
    base, stride, _ = matrix(stats, at, 1)
    tl.store(base + rows, first, inside)
    tl.store(base + stride + rows, second, inside)


@triton.jit(do_not_specialize=["queries", "splits"])
def fusepass_attention_combine(
    totals, stats, out, sizes, exponent, queries, splits, LENGTH: tl.constexpr, P: tl.constexpr
):
    """One query's result, from the partial results of split-KV."""
    query, at = tl.program_id(0) % queries, coordinates(tl.program_id(0) // queries, sizes, P)
    split_index = tl.arange(0, LENGTH)
    rows = split_index * queries + query
    base, stride, _ = matrix(stats, at, 1)
    row_max, row_sum = (
        tl.load(base + rows, split_index < splits, _NONE),
        tl.load(base + stride + rows, split_index < splits, 0.0),
    )
    fade = tl.exp2((row_max - finite(tl.max(row_max))) * exponent)
    total = load_rows(matrix(totals, at, P.unit), rows, splits * queries, P.value_dim, True, P)
    result = tl.sum(total * fade[:, None], 0, keep_dims=True) / tl.sum(row_sum * fade)
    store_rows(matrix(out, at, P.unit), positions(query, 1, P), queries, result, P.value_dim, P)
