"""The forward: out = softmax(steps(scale · Q Kᵀ)) V, for q [..., Lq, D], k [..., Lk, D] and v [..., Lk, Dv].

A program takes one block of queries, with a running maximum and sum over blocks of keys. The maximum is subtracted
before anything multiplies a score, and the backward gets it apart from the sum. Otherwise a row of finfo.min would
overflow, or lose its sum.

Narrow heads are bound by that work and not by the products. bf16 weights have fp32's range, so inference in bf16
first takes exp(s) as it is. A program whose sums then prove too large or too small starts again with the maximum.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides
from fusepass.kernels.attention import scores, tiles
from fusepass.kernels.attention.call import Call, Results, View
from fusepass.kernels.attention.config import kv_splits, tall_tiles_pay, unshifted_pays
from fusepass.kernels.attention.hopper import selection as hopper
from fusepass.kernels.attention.key_loop import block_at, block_info, expect_clear
from fusepass.kernels.attention.launch import align_aux, prepare_launch
from fusepass.kernels.attention.scores import NO_SCORE, SPLIT_FP16_SHIFT, Softmax, finite
from fusepass.kernels.attention.spec import Spec
from fusepass.kernels.attention.split_fp16 import FAINT_RESULT, launch_range_check, may_split_fp16, new_flag
from fusepass.kernels.attention.tiles import load_rows, load_split, matrix, positions, product, split, store_rows
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned


@planned
def forward(
    plan: LaunchPlan, buffers: list[Buffer], spec: Spec, numbers: Sequence[float], limits: Sequence[int], saves: bool
) -> list[Buffer]:
    """The result, and what it `saves` of `Results` for a backward."""
    call = Call(plan, buffers, spec, numbers, limits)
    results = call.new_results(saves)
    written = [view.buffer for view in dict.fromkeys(results)]
    align_aux(call, but=[view for view in call.aux if not view.strides[-2]])  # the triangle copies a key bias itself
    if (triangle := hopper.for_triangle(call, results, saves)) and triangle.pays:
        from fusepass.kernels.attention.hopper.triangle import launch_triangle

        launch_triangle(triangle, results)
        return written
    align_aux(call)
    if saves:
        launch = _launch_split_fp16 if may_split_fp16(call, trains=True) else _launch_unsplit
        launch(call, results, saves=True)
        return written
    out, heads = _with_heads_as_queries(call, results.out), math.prod(call.outer)
    if call.dtype == torch.bfloat16 and not (call.steps or call.aux):
        call.tall = tall_tiles_pay(call.width, heads, call.queries, call.keys)
    if may_split_fp16(call, trains=False):
        _launch_split_fp16(call, Results(out, out, out), saves=False)
    elif (splits := kv_splits(call.tiles("fwd"), call.work("fwd"), heads, plan.processors)) > 1:
        _launch_split_kv(call, out, splits)
    else:
        _launch_unsplit(call, Results(out, out, out), saves=False)
    return written


def _with_heads_as_queries(call: Call, out: View) -> View:
    """Lets lone queries that share their keys fill one tile together. Gives the result's view to match."""
    if call.queries > 1 or not call.groups or call.spec.dropout or any(step.band for step in call.steps):
        return out
    axis = max(call.groups, key=call.outer.__getitem__)
    call.q = call.q.transposed(axis, -2)
    call.replace_aux(lambda view: view.transposed(axis, -2))
    return out.transposed(axis, -2)


def _launch_unsplit(call: Call, results: Results, saves: bool) -> None:
    if (on_hopper := hopper.for_forward(call, results, saves)) and on_hopper.pays:
        from fusepass.kernels.attention.hopper.forward import launch_forward

        launch_forward(on_hopper, results)
    else:
        launch_portable(call, results, saves=saves)


def launch_portable(
    call: Call, results: Results, saves: bool = False, splits: int = 1, split_fp16: bool = False
) -> None:
    """Launches the portable kernel, and combines its splits."""
    out, saved_out, stats = results
    matrices = call.q, call.k, call.v, out, saved_out
    launch = prepare_launch(call, "fwd", matrices, [stats], split_fp16=split_fp16)
    axes = launch.axes
    config = replace(launch.config, saves=saves, saves_copy=saves and call.spec.saves_copy, split_kv=splits > 1)
    needs_maximum = saves or config.split_kv or config.banded or config.dropout or config.has_sinks or config.may_lift
    if call.dtype == torch.bfloat16 and not needs_maximum:
        pays = unshifted_pays(max(config.dim, config.value_dim), call.queries, call.keys)
        config = replace(config, unshifted=pays or call.tall)
    args = (*launch.matrices(*matrices), axes.argument(stats), launch.block_lists, launch.info)
    groups = math.prod(axes.sizes[:-1]) * triton.cdiv(axes.sizes[-1], config.heads)
    grid = (groups * triton.cdiv(call.queries, config.block_q), splits)
    call.plan.launch(fusepass_attention_fwd, grid, *args, config, **launch.options)
    if splits > 1:
        totals, result = launch.matrices(saved_out, out)
        length = max(8, triton.next_power_of_2(splits))
        tensors = totals, axes.unspecialized_argument(stats), result
        settings = axes.sizes, launch.info.scales.exponent, call.queries, splits, length, config.without_loop()
        grid, warps = (axes.count * call.queries, 1), 1 if length * config.value_dim <= 2048 else 4
        call.plan.launch(fusepass_attention_combine, grid, *tensors, *settings, num_warps=warps)


def _launch_split_kv(call: Call, out: View, splits: int) -> None:
    """Runs split-KV, with each split's sums and statistics as further rows of a scratch tensor."""
    rows = splits * call.queries
    shapes = (*call.outer, rows, out.shape[-1]), (*call.outer, 2, rows)
    vectors = call.plan.vectors(*((math.prod(shape), torch.float32) for shape in shapes))
    totals, stats = (
        View.of(vector, shape, dense_strides(shape, range(len(shape))))
        for vector, shape in zip(vectors, shapes, strict=True)
    )
    launch_portable(call, Results(out, totals, stats), splits=splits)


def _launch_split_fp16(call: Call, results: Results, saves: bool) -> None:
    """Launches the forward in both its forms. The data's range decides which gives the result."""
    new_flag(call)
    on_hopper = hopper.for_split_fp16(call, results, saves)
    if on_hopper and on_hopper.pays:
        from fusepass.kernels.attention.hopper.split_fp16.forward import launch_forward

        # The backward repeats this very check, to learn which form ran. A scale above 1 lowers the bound on q and k.
        if saves or call.scale > 1:
            launch_range_check(call, saves)
        launch_forward(on_hopper, results)
    else:
        launch_range_check(call, saves)
        launch_portable(call, results, saves, split_fp16=True)
    launch_portable(call, results, saves)


class Head(NamedTuple):
    """One of a program's heads: its coordinates, its aux matrices, its block of Q, split, and its K and V."""

    at: Any
    aux: Any
    q: Any
    k: Any
    v: Any


@triton.jit
def _head(q, k, v, at, first, i, info, C: tl.constexpr):
    """The `Head` at `at`. An aux tensor that it shares with the `first` has the same address, and so is loaded once."""
    aux = scores.aux_at(info, at, C, first, C.common_aux)
    components = load_split(matrix(q, at, C.unit), i, info.queries, C.dim, C.ragged_q, C)
    return Head(at, aux, components, matrix(k, at, C.unit), matrix(v, at, C.unit))


@triton.jit
def _heads(q, k, v, number, i, info, C: tl.constexpr):
    """The program's heads, which are neighbours on the last outer axis. An odd one out is simply done twice."""
    LAST: tl.constexpr = C.rank - 1
    first = tiles.coordinates(number, info.sizes[:LAST] + (tl.cdiv(info.sizes[LAST], C.heads),), C)
    places = ()
    for h in tl.static_range(tl.constexpr(C.heads)):
        places += (first[:LAST] + (tl.minimum(first[LAST] * C.heads + h, info.sizes[LAST] - 1),),)
    return [_head(q, k, v, at, first, i, info, C) for at in places]


@triton.jit
def _start(head, i, C: tl.constexpr):
    """The softmax before any key. A sink counts only in the first split of split-KV."""
    ROWS: tl.constexpr = C.block_q
    row_max, row_sum = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if C.unshifted:
        row_sum = tiles.zeros(ROWS, 16)
    if C.has_sinks:
        sink = scores.load_sinks(head.aux, i, C)
        row_max = tl.where(tl.program_id(1) == 0, tl.reshape(tl.broadcast_to(sink, (ROWS, 1)), (ROWS,)), row_max)
        row_sum = tl.exp2(row_max - finite(row_max) + (SPLIT_FP16_SHIFT if C.split_fp16 else 0.0))
    return Softmax(tiles.zeros(ROWS, C.value_dim), row_max, row_sum)


@triton.jit
def _scores(head, info, i, j, block, C: tl.constexpr):
    """One tile of finished scores, with −inf for the keys past the end."""
    operands = scores.load_operands(head.aux, info, i[:, None], j[None, :], block, C)
    s = product(head.q, tiles.transposed(load_split(head.k, j, info.keys, C.dim, C.ragged_k, C)), C)
    s, _ = scores.apply_steps(s, operands, info, C)
    if C.ragged_k:
        s = tl.where(j[None, :] < info.keys, s, NO_SCORE)
    return s


@triton.jit
def _add_block(state, head, info, i, j, block, C: tl.constexpr):
    """Adds one block of keys to the online softmax."""
    s = _scores(head, info, i, j, block, C)
    row_max = tl.maximum(state.row_max, tl.max(s, 1))
    shift = finite(row_max)
    weights = scores.shifted_exp(s, shift[:, None], info.scales, C)
    rescale = tl.exp2((state.row_max - shift) * info.scales.exponent)
    row_sum = tl.fma(state.row_sum, rescale, tl.sum(weights, 1))
    if C.dropout:
        weights = tl.where(scores.survives_dropout(head.aux, info, i[:, None], j[None, :], C), weights, 0.0)
    v, total = load_split(head.v, j, info.keys, C.value_dim, C.ragged_k, C), state.total
    if C.components == 1:
        total = tl.dot(split(weights, C)[0], v[0], total * rescale[:, None])
    else:
        total = tl.fma(total, tl.broadcast_to(rescale[:, None], total.shape), product(split(weights, C), v, C))
    return Softmax(total, row_max, row_sum)


@triton.jit
def _add_block_unshifted(state, head, info, i, j, block, C: tl.constexpr):
    """Adds one block of keys without a running maximum.

    Each of 16 columns of `row_sum` adds up the rounded weights, so that a row with one key gives exactly its value.
    """
    weights = tl.exp2(_scores(head, info, i, j, block, C) * info.scales.exponent).to(tl.bfloat16)
    total = tl.dot(weights, load_rows(head.v, j, info.keys, C.value_dim, C.ragged_k, C), state.total)
    return Softmax(total, state.row_max, tl.dot(weights, tl.full((j.shape[0], 16), 1.0, tl.bfloat16), state.row_sum))


@triton.jit
def _key_loop(states, heads, info, i, blocks, span, CLEAR: tl.constexpr, STAGES: tl.constexpr, C: tl.constexpr):
    """Adds the blocks in the range `span` of the loop to each head's softmax."""
    begin, end = span
    for n in tl.range(begin, end, num_stages=STAGES):
        block = block_at(blocks, n, CLEAR, C)
        j, updated = positions(block, C.block_k, C), ()
        for h in tl.static_range(len(heads)):
            if C.unshifted:
                updated += (_add_block_unshifted(states[h], heads[h], info, i, j, block, C.key_block(CLEAR)),)
            else:
                updated += (_add_block(states[h], heads[h], info, i, j, block, C.key_block(CLEAR)),)
        states = [Softmax(*fields) for fields in updated]  # in Triton 3.6, `+=` drops their names
    return states


@triton.jit
def _own_split(begin, end, C: tl.constexpr):
    """This program's part of a run, where several share the keys."""
    if C.split_kv:
        split_index, each = tl.program_id(1), tl.cdiv(end - begin, tl.num_programs(1))
        begin, end = begin + split_index * each, tl.minimum(begin + (split_index + 1) * each, end)
    return begin, end


@triton.jit
def _store_stats(stats, at, rows, inside, first, second):
    base, stride, _ = matrix(stats, at, 1)
    tl.store(base + rows, first, inside)
    tl.store(base + stride + rows, second, inside)


@triton.jit
def _finish(state, at, info, i, out, saved_out, stats, C: tl.constexpr):
    """Stores one head's result, or with split-KV its sums as they are."""
    total, row_max, row_sum = state
    queries, factor = info.queries, info.scales.dropout / (tiles.SPLIT_FP16_SCALE if C.split_fp16 else 1.0)
    if C.split_kv:
        first = tl.program_id(1) * queries
        store_rows(matrix(saved_out, at, C.unit), first + i, first + queries, total * factor, C.value_dim, C)
        _store_stats(stats, at, first + i, i < queries, row_max, row_sum)
    else:
        if C.split_fp16:
            row_sum, factor = row_sum * 2.0**-SPLIT_FP16_SHIFT, factor * 2.0**-SPLIT_FP16_SHIFT
        has_keys = row_sum > 0
        row_sum = scores.divisor(row_sum, C)
        total *= (factor / row_sum)[:, None]
        if C.split_fp16 and not C.saves:
            is_faint = has_keys & (i < queries) & (tl.sum(tl.abs(total), 1) < C.value_dim * FAINT_RESULT)
            tl.store(info.out_of_range + 0 * i, 1, is_faint)
        store_rows(matrix(out, at, C.unit), i, queries, total, C.value_dim, C)
        if C.saves_copy:
            store_rows(matrix(saved_out, at, C.unit), i, queries, total, C.value_dim, C)
        if C.saves:
            _store_stats(stats, at, i, i < queries, finite(row_max), tl.log2(row_sum))


@triton.jit
def fusepass_attention_fwd(q, k, v, out, saved_out, stats, block_lists, info, C: tl.constexpr):
    """The attention forward for one block of queries.

    With `C.split_kv`, the grid's second axis cuts up the keys, and `saved_out` and `stats` take the sums for
    `fusepass_attention_combine`.
    """
    info = scores.as_values(info)
    if C.checks_range:
        if scores.is_idle(info, C):
            return
    query_blocks = tl.cdiv(info.queries, C.block_q)
    own = query_blocks - 1 - tl.program_id(0) % query_blocks  # under a causal mask the last has most to do
    i = positions(own, C.block_q, C)
    heads = _heads(q, k, v, tl.program_id(0) // query_blocks, i, info, C)
    blocks = block_info(own, block_lists, heads[0].at, info, True, C)
    states = [_start(head, i, C) for head in heads]
    if C.has_clear:
        span = _own_split(0, blocks.clear_end, C)
        if not C.split_kv:
            expect_clear(blocks, C)
        states = _key_loop(states, heads, info, i, blocks, span, True, C.stages, C)
    if C.has_edges:
        span = _own_split(blocks.clear_end, blocks.edge_end, C)
        states = _key_loop(states, heads, info, i, blocks, span, False, C.edge_stages, C)
    if C.unshifted:
        sums, sound = (), True
        for h in tl.static_range(len(heads)):
            row_sum = tl.max(states[h].row_sum, 1)
            fine = scores.in_unshifted_range(row_sum, tl.sum(tl.abs(states[h].total), 1))
            sound = sound & (tl.min((fine | (i >= info.queries)).to(tl.int32)) != 0)
            sums += (Softmax(states[h].total, states[h].row_max, row_sum),)
        if sound:
            for h in tl.static_range(len(heads)):
                _finish(sums[h], heads[h].at, info, i, out, saved_out, stats, C)
            return
        states = [_start(head, i, C.shifted()) for head in heads]
        tl.assume(blocks.end > 0)
        states = _key_loop(states, heads, info, i, blocks, (0, blocks.end), False, 2, C.shifted())
    elif C.has_masked_rows:
        begin, end = _own_split(blocks.edge_end, blocks.end, C)
        lowest = states[0].row_max
        for h in tl.static_range(1, len(heads)):
            lowest = tl.minimum(lowest, states[h].row_max)
        masked = tl.min(tl.where(i < info.queries, lowest, 0.0)) <= scores.masked_level(info, C)
        states = _key_loop(states, heads, info, i, blocks, (begin, tl.where(masked, end, begin)), False, 1, C)
    for h in tl.static_range(len(heads)):
        _finish(states[h], heads[h].at, info, i, out, saved_out, stats, C)


@triton.jit(do_not_specialize=["queries", "splits"])
def fusepass_attention_combine(
    totals, stats, out, sizes, exponent, queries, splits, LENGTH: tl.constexpr, C: tl.constexpr
):
    """One query's result, from the partial results of split-KV. `LENGTH` is `splits`, padded."""
    query, at = tl.program_id(0) % queries, tiles.coordinates(tl.program_id(0) // queries, sizes, C)
    split_index = tl.arange(0, LENGTH)
    rows = split_index * queries + query
    base, stride, _ = matrix(stats, at, 1)
    row_max = tl.load(base + rows, split_index < splits, NO_SCORE)
    row_sum = tl.load(base + stride + rows, split_index < splits, 0.0)
    rescale = tl.exp2((row_max - finite(tl.max(row_max))) * exponent)
    total = load_rows(matrix(totals, at, C.unit), rows, splits * queries, C.value_dim, True, C)
    result = tl.sum(total * rescale[:, None], 0, keep_dims=True) / scores.divisor(tl.sum(row_sum * rescale), C)
    store_rows(matrix(out, at, C.unit), positions(query, 1, C), queries, result, C.value_dim, C)
