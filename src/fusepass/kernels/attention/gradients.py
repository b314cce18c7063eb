"""The backward kernels. Each rebuilds the weights p of its tiles, and from them dS = p · (dO Vᵀ − δ).

δ is each row's dO · O. Every gradient has a kernel in which one program owns each element, so nothing is added
atomically and the bits are the same on every run.
"""

import triton
import triton.language as tl

from fusepass.kernels.attention.key_loop import block_at, expect_clear, loop_bounds
from fusepass.kernels.attention.scores import (
    EXPONENT,
    FIRST_STEP,
    GRADIENT_SCALE,
    KEPT_SCALE,
    adjusted,
    back_through,
    load_side,
    operands,
    side,
    sides_at,
    stranded_level,
    survives,
)
from fusepass.kernels.attention.tiles import (
    add_product,
    coordinates,
    load_parts,
    load_rows,
    matrix,
    positions,
    product,
    split,
    store_rows,
    transposed,
    zeros,
)

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _further(home, first, head, sizes, P: tl.constexpr):
    """The coordinates of a later one among the heads that share something, without dividing if they are one axis."""
    if P.shared_axis:
        at = home[: P.rank - 1] + (home[P.rank - 1] + head,)
    else:
        at = coordinates(first + head, sizes, P)
    return at


@triton.jit
def _load_vector(base, i, queries, CHECK: tl.constexpr):
    pointers = base + i.to(tl.int64)
    return tl.load(pointers, i < queries, 0.0) if CHECK else tl.load(pointers)


@triton.jit
def _row_stats(stats, i, queries, CHECK: tl.constexpr):
    """The maximum, and the binary logarithm of the sum."""
    return _load_vector(stats[0], i, queries, CHECK), _load_vector(stats[0] + stats[1], i, queries, CHECK)


@triton.jit
def _is_stranded(row_max, log_row_sum, scene, P: tl.constexpr):
    """Whether any of these rows needs the blocks that the masks remove.

    Rows without a key, or with a NaN, count too: eager spreads their NaN over every key's gradient.
    """
    return tl.max((~((row_max > stranded_level(scene[1], P)) & (log_row_sum > -1.0))).to(tl.int32)) != 0


@triton.jit
def _tile(
    s, d_weights, rows, i, j, scene,
    STEPS: tl.constexpr, CHECK_I: tl.constexpr, CHECK_J: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """From Q Kᵀ and dO Vᵀ: p, what dropout leaves of it, dS, and what `back_through` needs."""
    row_max, log_row_sum, delta = rows
    tiles = operands(scene, i, j, STEPS, CHECK_I, CHECK_J)
    s, saved = adjusted(s, tiles, scene, STEPS, P)
    weights = tl.exp2(tl.fma(s - row_max, scene[1][EXPONENT], tl.broadcast_to(-log_row_sum, s.shape)))
    kept = weights
    if P.dropout:
        alive = survives(scene, i, j, CHECK_I, CHECK_J, P)
        kept, d_weights = tl.where(alive, weights, 0.0), tl.where(alive, d_weights * scene[1][KEPT_SCALE], 0.0)
    return weights, kept, weights * (d_weights - delta), (tiles, saved)


@triton.jit
def _add_to_queries(sums, own, k, v, block, scene, CLEAR: tl.constexpr, P: tl.constexpr):
    q, d_out, rows, i = own
    CHECK_J: tl.constexpr = not (CLEAR or P.even_k)
    j = positions(block, P.block_k, P)
    k_parts = load_parts(k, j, scene[4], P.dim, CHECK_J, P)
    s = product(q, transposed(k_parts), P)
    d_weights = product(d_out, transposed(load_parts(v, j, scene[4], P.value_dim, CHECK_J, P)), P)
    STEPS: tl.constexpr = P.clear_steps if CLEAR else P.steps
    weights, _, d_scores, tape = _tile(
        s, d_weights, rows, i[:, None], j[None, :], scene, STEPS, not P.even_q, CHECK_J, P
    )
    if CHECK_J:
        inside = j[None, :] < scene[4]
        weights, d_scores = tl.where(inside, weights, 0.0), tl.where(inside, d_scores, 0.0)
    total = add_product(sums[0], split(back_through(d_scores, tape, STEPS, 0), P), k_parts, P)
    if P.parts == 3:
        pull = tl.dot(back_through(weights, tape, STEPS, 0).to(tl.bfloat16), k_parts[0], sums[2])
        sums = total, sums[1] + tl.sum(d_scores, 1), pull
    else:
        sums = (total,)
    return sums


@triton.jit
def _corrected(sums, delta, row_max, log_row_sum, scene, i, P: tl.constexpr):
    """The sum for dQ, corrected for the error in δ.

    A row of dS, with its sink, sums to zero. What is left is δ's error, which all the row's keys would share.

    At fp32 accuracy that shows in long rows. The correction is so small that one rough product does for it.
    """
    total, residue, pull = sums
    if P.has_sinks:
        sink = load_side(scene, i[:, None], 0, tl.constexpr(P.sinks), True, False).to(tl.float32)
        residue -= delta * tl.sum(tl.exp2((sink - row_max[:, None]) * scene[1][EXPONENT] - log_row_sum[:, None]), 1)
    correction = residue[:, None] * pull
    total = tl.where(tl.abs(correction) < _INFINITY, total - correction, total)
    return total, tl.where(tl.abs(residue) < _INFINITY, delta + residue, delta)


@triton.jit
def fusepass_attention_bwd_dq(
    q, k, v, d_out, exact, d_q, stats, deltas, lists, sizes, tensors, layouts, numbers, limits, queries, keys,
    P: tl.constexpr,
):  # fmt: skip
    """dQ = scale · dS K for one block of queries. It runs first, and leaves δ for the others."""
    blocks = tl.cdiv(queries, P.block_q)
    block = blocks - 1 - tl.program_id(0) % blocks
    at = coordinates(tl.program_id(0) // blocks, sizes, P)
    scene = sides_at(tensors, layouts, at, P), numbers, limits, queries, keys
    i = positions(block, P.block_q, P)
    CHECK: tl.constexpr = not P.even_q
    loop = loop_bounds(block, lists, at, scene, True, P)
    q_parts = load_parts(matrix(q, at, P.unit), i, queries, P.dim, CHECK, P)
    d_rows = load_rows(matrix(d_out, at, P.unit), i, queries, P.value_dim, CHECK, P)
    delta = tl.sum(d_rows.to(tl.float32) * load_rows(matrix(exact, at, P.unit), i, queries, P.value_dim, CHECK, P), 1)
    row_max, log_row_sum = _row_stats(matrix(stats, at, 1), i, queries, CHECK)
    own = q_parts, split(d_rows, P), (row_max[:, None], log_row_sum[:, None], delta[:, None]), i
    k_rows, v_rows = matrix(k, at, P.unit), matrix(v, at, P.unit)
    sums = (zeros(P.block_q, P.dim),)
    if P.parts == 3:
        sums = sums[0], tl.zeros_like(delta), sums[0]
    if P.has_clear:
        expect_clear(loop, P)
        for n in tl.range(0, loop[0], num_stages=P.stages):
            sums = _add_to_queries(sums, own, k_rows, v_rows, block_at(loop, n, True, P), scene, True, P)
    if P.has_edges:
        end = tl.where(_is_stranded(row_max, log_row_sum, scene, P), loop[2], loop[1]) if P.strands else loop[1]
        for n in tl.range(loop[0], end, num_stages=P.edge_stages):
            sums = _add_to_queries(sums, own, k_rows, v_rows, block_at(loop, n, False, P), scene, False, P)
    total = sums[0]
    if P.parts == 3:
        total, delta = _corrected(sums, delta, row_max, log_row_sum, scene, i, P)
    tl.store(matrix(deltas, at, 1)[0] + i, delta, i < queries)
    store_rows(matrix(d_q, at, P.unit), i, queries, total * numbers[GRADIENT_SCALE], P.dim, P)


@triton.jit
def _add_to_keys(totals, own, others, block, scene, CLEAR: tl.constexpr, P: tl.constexpr):
    """Adds one block of queries to dK and dV.

    The tile is transposed, so that p and dS are left operands, which can stay in registers.
    """
    k, v, j = own
    q, d_out, stats, deltas = others
    CHECK_I: tl.constexpr = not (CLEAR or P.even_q)
    i, queries = positions(block, P.block_q, P), scene[3]
    q_parts, d_parts = (
        load_parts(q, i, queries, P.dim, CHECK_I, P),
        load_parts(d_out, i, queries, P.value_dim, CHECK_I, P),
    )
    row_max, log_row_sum = _row_stats(stats, i, queries, CHECK_I)
    rows = row_max[None, :], log_row_sum[None, :], _load_vector(deltas, i, queries, CHECK_I)[None, :]
    s, d_weights = product(k, transposed(q_parts), P, True), product(v, transposed(d_parts), P, True)
    STEPS: tl.constexpr = P.clear_steps if CLEAR else P.steps
    _, weights, d_scores, tape = _tile(
        s, d_weights, rows, i[None, :], j[:, None], scene, STEPS, CHECK_I, not P.even_k, P
    )
    d_scores = back_through(d_scores, tape, STEPS, 0)
    if CHECK_I:
        weights, d_scores = tl.where(i[None, :] < queries, weights, 0.0), tl.where(i[None, :] < queries, d_scores, 0.0)
    d_v = add_product(totals[1], split(weights, P), d_parts, P)
    return add_product(totals[0], split(d_scores, P), q_parts, P), d_v


@triton.jit
def _any_stranded(stats, scene, P: tl.constexpr):
    found = False
    for first in range(0, scene[3], 1024):
        row_max, log_row_sum = _row_stats(stats, first + tl.arange(0, 1024), scene[3], True)
        found = found | _is_stranded(row_max, log_row_sum, scene, P)
    return found


@triton.jit
def fusepass_attention_bwd_dkdv(
    q, k, v, d_out, d_k, d_v, stats, deltas, lists, sizes, tensors, layouts, numbers, limits, queries, keys, shared,
    P: tl.constexpr,
):  # fmt: skip
    """dK = scale · dSᵀ Q and dV = pᵀ dO for one block of keys, over the `shared` heads that read it."""
    blocks = tl.cdiv(keys, P.block_k)
    block, first = tl.program_id(0) % blocks, tl.program_id(0) // blocks * shared
    home, j = coordinates(first, sizes, P), positions(block, P.block_k, P)
    k_parts = load_parts(matrix(k, home, P.unit), j, keys, P.dim, not P.even_k, P)
    own = k_parts, load_parts(matrix(v, home, P.unit), j, keys, P.value_dim, not P.even_k, P), j
    totals = zeros(P.block_k, P.dim), zeros(P.block_k, P.value_dim)
    for head in range(shared):
        at = _further(home, first, head, sizes, P)
        scene = sides_at(tensors, layouts, at, P), numbers, limits, queries, keys
        others = matrix(q, at, P.unit), matrix(d_out, at, P.unit), matrix(stats, at, 1), matrix(deltas, at, 1)[0]
        loop = loop_bounds(block, lists, at, scene, False, P)
        end = tl.where(_any_stranded(others[2], scene, P), loop[2], loop[1]) if P.strands else loop[1]
        if P.has_clear:
            expect_clear(loop, P)
            for n in tl.range(0, loop[0], num_stages=P.stages):
                totals = _add_to_keys(totals, own, others, block_at(loop, n, True, P), scene, True, P)
        if P.has_edges:
            for n in tl.range(loop[0], end, num_stages=P.edge_stages):
                totals = _add_to_keys(totals, own, others, block_at(loop, n, False, P), scene, False, P)
    store_rows(matrix(d_k, home, P.unit), j, keys, totals[0] * numbers[GRADIENT_SCALE], P.dim, P)
    store_rows(matrix(d_v, home, P.unit), j, keys, totals[1] * numbers[KEPT_SCALE], P.value_dim, P)


@triton.jit(do_not_specialize=["split_stride"])
def fusepass_attention_bwd_dbias(
    q, k, v, d_out, result, stats, deltas, sizes, tensors, layouts, numbers, limits, queries, keys, shared,
    split_stride, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """One tile of the gradient of `STEP`'s tensor: a sum over all the tiles of scores to which it is broadcast.

    Those are `shared` heads, and all queries or keys unless it has `ROWS` or `COLUMNS`. The grid's second axis cuts
    the sum into splits.
    """
    row_blocks, column_blocks = tl.cdiv(queries, P.block_q), tl.cdiv(keys, P.block_k)
    own_rows, own_columns = row_blocks if ROWS else 1, column_blocks if COLUMNS else 1
    more_rows, more_columns = 1 if ROWS else row_blocks, 1 if COLUMNS else column_blocks
    program = tl.program_id(0)
    row, column = program // own_columns % own_rows, program % own_columns
    first = program // own_columns // own_rows * shared
    home = coordinates(first, sizes, P)
    count = shared * more_rows * more_columns
    each = tl.cdiv(count, tl.num_programs(1))
    STEPS: tl.constexpr = P.steps
    CHECK_I: tl.constexpr = not P.even_q
    CHECK_J: tl.constexpr = not P.even_k
    total = zeros(P.block_q, P.block_k)
    for n in tl.range(tl.program_id(1) * each, tl.minimum((tl.program_id(1) + 1) * each, count), num_stages=P.stages):
        at = _further(home, first, n // more_columns // more_rows, sizes, P)
        i = positions(row if ROWS else n // more_columns % more_rows, P.block_q, P)
        j = positions(column if COLUMNS else n % more_columns, P.block_k, P)
        sides = ()
        for index in tl.static_range(tl.constexpr(P.sides)):  # its own tile can then be loaded ahead of the loop
            sides += (side(tensors, layouts, home if index == STEP.side.index else at, index),)
        scene = sides, numbers, limits, queries, keys
        q_parts = load_parts(matrix(q, at, P.unit), i, queries, P.dim, CHECK_I, P)
        s = product(q_parts, transposed(load_parts(matrix(k, at, P.unit), j, keys, P.dim, CHECK_J, P)), P)
        d_parts = load_parts(matrix(d_out, at, P.unit), i, queries, P.value_dim, CHECK_I, P)
        v_parts = load_parts(matrix(v, at, P.unit), j, keys, P.value_dim, CHECK_J, P)
        row_max, log_row_sum = _row_stats(matrix(stats, at, 1), i, queries, CHECK_I)
        delta = _load_vector(matrix(deltas, at, 1)[0], i, queries, CHECK_I)
        rows = row_max[:, None], log_row_sum[:, None], delta[:, None]
        d_weights = product(d_parts, transposed(v_parts), P)
        _, _, gradient, tape = _tile(s, d_weights, rows, i[:, None], j[None, :], scene, STEPS, CHECK_I, CHECK_J, P)
        gradient = back_through(gradient, tape, STEPS, STEP.index + 1)
        if STEP.kind == "times":
            gradient *= tape[1][STEP.index]
        if (CHECK_I and not ROWS) or (CHECK_J and not COLUMNS):
            gradient = tl.where((i[:, None] < queries) & (j[None, :] < keys), gradient, 0.0)
        total += gradient
    if not ROWS:
        total = tl.sum(total, 0, keep_dims=True)
    if not COLUMNS:
        total = tl.sum(total, 1, keep_dims=True)
    own_i, own_j = positions(row, total.shape[0], P)[:, None], positions(column, total.shape[1], P)[None, :]
    base, row_stride, column_stride = matrix(result, home, 1)
    pointers = base + tl.program_id(1).to(tl.int64) * split_stride + own_i * row_stride + own_j * column_stride
    total *= numbers[FIRST_STEP + STEP.index]
    tl.store(pointers, total.to(pointers.dtype.element_ty), (own_i < queries) & (own_j < keys))
