"""The backward kernels and their launch.

With n the normalised x, two sums over the rows that choose one table row give every gradient but x's:

    p = Σ dy · n,  q = Σ dy:    dscale = weight · p + bias · q,  dshift = q,  dweight = scale · p,  dbias = scale · q

A program takes a stretch of rows, one table row after the other, and leaves its part of these. A second kernel adds
the parts that were written, in a fixed order. Slot T is for the rows in no segment.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.segments import plan
from fusepass.kernels.segments.rows import (
    choose,
    chunk_columns,
    mean_of,
    mean_of_products,
    normalised,
    places,
    read_rows,
    read_table,
    read_vector,
)
from fusepass.kernels.segments.spec import Segment, Spec, table_rows

LONGEST_STRETCH = tl.constexpr(1024)
PARTS_AT_ONCE, COLUMNS_AT_ONCE = tl.constexpr(64), tl.constexpr(64)


@triton.jit(do_not_specialize=["length", "stretch", "stretches", "count"])
def fusepass_segments_bwd(
    dx, parts, written, dy, x, scale, weight, bias, chooser, length, stretch, stretches, count,
    F: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """dx for one stretch of rows, and the stretch's partial sums for each table row that it uses."""
    block, part = tl.program_id(0) % P.blocks, tl.program_id(0) // P.blocks
    batch, start = part // stretches, (part % stretches).to(tl.int64 if P.long else tl.int32) * stretch
    place = tl.arange(0, LONGEST_STRETCH)
    live = (place < stretch) & (start + place < length)
    chosen = choose(chooser, batch, start, live, count, F)
    chosen = tl.where(live, tl.where(chosen < 0, count, chosen), -1)
    for slot in range(count + 1):
        first, cell = _first(chosen == slot), part.to(tl.int64) * (count + 1) + slot
        if parts is not None:
            tl.store(written + cell, (first < LONGEST_STRETCH).to(tl.int8), block == 0)
        if first < LONGEST_STRETCH:
            factors, p, q = (), (), ()
            for chunk in tl.static_range(tl.constexpr(P.chunks)):
                columns = chunk_columns(block, chunk, P)
                factor = _scale(scale, batch, slot, count, columns, F, P)
                factors += (factor * read_vector(weight, columns, P) if F.weight else factor,)
                p += (tl.full((P.rows, P.columns), 0.0, tl.float32),)
                q += (tl.full((P.rows, P.columns), 0.0, tl.float32),)
            unused = (slot == count) & (F.gaps != "x")
            while first < LONGEST_STRETCH:
                end = _first((chosen != slot) & (place > first))
                for at in tl.range(first, end, P.rows, num_stages=P.stages):
                    row = at + tl.arange(0, P.rows)
                    p, q = _tile(dx, dy, x, batch, start + row, row < end, block, unused, factors, p, q, F, P)
                first = _first((chosen == slot) & (place > end))
            if parts is not None:
                own, probe = parts + cell * (F.sums * P.width), tl.zeros_like(q[0])
                for chunk in tl.static_range(tl.constexpr(P.chunks)):
                    columns = chunk_columns(block, chunk, P)
                    factor = _scale(scale, batch, slot, count, columns, F, P)
                    _leave(own, columns, p[chunk], q[chunk], factor, weight, bias, F, P)
                    probe += q[chunk]
                if F.bias:
                    if tl.sum(probe) * 0.0 != 0.0:
                        _sum_row_by_row(own, dy, x, weight, bias, batch, start, chosen == slot, block, F, P)


@triton.jit
def _first(flags):
    return tl.min(tl.where(flags, tl.arange(0, LONGEST_STRETCH), LONGEST_STRETCH))


@triton.jit
def _scale(scale, batch, slot, count, columns, F: tl.constexpr, P: tl.constexpr):
    values = read_table(scale, batch, tl.minimum(slot, count - 1), columns, tl.constexpr(F.scale_steps), P)
    return tl.where(slot < count, values, 1.0)


@triton.jit
def _tile(dx, dy, x, batch, row, live, block, unused, factors, p, q, F: tl.constexpr, P: tl.constexpr):
    """Writes x's gradient, and adds to p and q. x has no part in rows that are `unused`."""
    seen = live & (unused == 0)
    upstream, inputs = read_rows(dy, batch, row, seen, block, P), read_rows(x, batch, row, seen, block, P)
    if F.norm != "":
        inputs, reciprocal = normalised(inputs, F, P)
    gradients, new_p, new_q = (), (), ()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        gradients += (upstream[chunk] * factors[chunk],)
        if F.norm != "" and F.eps < 1e-30:  # a row of zeros is then NaN
            new_p += (p[chunk] + tl.where(seen[:, None], upstream[chunk] * inputs[chunk], 0.0),)
        else:
            new_p += (p[chunk] + upstream[chunk] * inputs[chunk],)
        new_q += (q[chunk] + upstream[chunk],)
    if dx is not None:
        if F.norm != "":
            along = mean_of_products(gradients, inputs, P)
        if F.norm == "layer":
            level = mean_of(gradients, P)
        for chunk in tl.static_range(tl.constexpr(P.chunks)):
            columns, gradient = chunk_columns(block, chunk, P), gradients[chunk]
            if F.norm == "layer":
                gradient -= level
            if F.norm != "":
                gradient = (gradient - inputs[chunk] * along) * reciprocal
            tl.store(places(dx, batch, row, columns), gradient, live[:, None] & (columns < P.width))
    return new_p, new_q


@triton.jit
def _leave(cell, columns, p, q, factor, weight, bias, F: tl.constexpr, P: tl.constexpr):
    p, q = tl.sum(p, 0, keep_dims=True), tl.sum(q, 0, keep_dims=True)
    dscale = p * read_vector(weight, columns, P) if F.weight else p
    sums = (dscale + q * read_vector(bias, columns, P) if F.bias else dscale,)
    if F.shifts > 0:
        sums += (q,)
    if F.weight:
        sums += (factor * p,)
    if F.bias:
        sums += (factor * q,)
    for at in tl.static_range(len(sums)):
        tl.store(cell + at * P.width + columns, sums[at], columns < P.width)


@triton.jit
def _sum_row_by_row(cell, dy, x, weight, bias, batch, start, chosen, block, F: tl.constexpr, P: tl.constexpr):
    """Overwrites dscale with Σ dy · (weight · n + bias). Where dy is infinite, p and q would give inf − inf."""
    sums, live = (), tl.arange(0, P.rows) == 0
    for _ in tl.static_range(tl.constexpr(P.chunks)):
        sums += (tl.full((P.rows, P.columns), 0.0, tl.float32),)
    at = _first(chosen)
    while at < LONGEST_STRETCH:
        row, more = start + at + tl.arange(0, P.rows), ()
        upstream = read_rows(dy, batch, row, live, block, P)
        inputs = normalised(read_rows(x, batch, row, live, block, P), F, P)[0]
        for chunk in tl.static_range(tl.constexpr(P.chunks)):
            columns = chunk_columns(block, chunk, P)
            normed = inputs[chunk] * read_vector(weight, columns, P) if F.weight else inputs[chunk]
            term = upstream[chunk] * (normed + read_vector(bias, columns, P))
            more += (sums[chunk] + tl.where(live[:, None], term, 0.0),)
        sums, at = more, _first(chosen & (tl.arange(0, LONGEST_STRETCH) > at))
    tl.debug_barrier()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        columns = chunk_columns(block, chunk, P)
        tl.store(cell + columns, tl.sum(sums[chunk], 0, keep_dims=True), columns < P.width)


@triton.jit(do_not_specialize=["stretches", "slots"])
def fusepass_segments_wgrad_reduce(sums, parts, written, stretches, slots, WIDTH: tl.constexpr):
    """sums [B, slots, WIDTH] = Σ parts [B, stretches, slots, WIDTH]"""
    blocks: tl.constexpr = (WIDTH + COLUMNS_AT_ONCE - 1) // COLUMNS_AT_ONCE
    target = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * COLUMNS_AT_ONCE + tl.arange(0, COLUMNS_AT_ONCE)
    total = tl.zeros((PARTS_AT_ONCE, COLUMNS_AT_ONCE), tl.float32)
    for first in range(0, stretches, PARTS_AT_ONCE):
        part = first + tl.arange(0, PARTS_AT_ONCE)
        cell = (target // slots * stretches + part) * slots + target % slots
        filled = tl.load(written + cell, part < stretches, 0) != 0
        total += tl.load(parts + cell[:, None] * WIDTH + columns[None, :], filled[:, None] & (columns < WIDTH), 0.0)
    tl.store(sums + target * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


@planned
def backward(
    program: LaunchPlan, buffers: list[Buffer], spec: Spec, segments: tuple[Segment, ...], dx_dtype: torch.dtype | None,
    summing: bool,
) -> list[Buffer]:  # fmt: skip
    """The last buffer is dy, which is not empty. Gives x's gradient if it has a dtype, then sums [B, T + 1, Q, H]."""
    operands, dy = spec.operands(buffers[:-1]), buffers[-1]
    batch, (length, width), count = math.prod(dy.shape[:-2]), dy.shape[-2:], table_rows(operands)
    P = plan.backward_tiles(operands.x, spec)
    wanted = max(1, plan.backward_programs(program.processors, spec, P) // (batch * P.blocks))
    shortest = max(P.rows, 4 * (count + 1))  # so that the parts take little more memory than x
    stretch = min(max(triton.cdiv(length, wanted), shortest), LONGEST_STRETCH.value)
    stretches = triton.cdiv(length, stretch)
    dx = program.empty(dy.shape, dx_dtype, dense_strides(dy.shape, spec.order)) if dx_dtype else None
    cells = batch * stretches * (count + 1)
    parts, written = (
        program.vectors((cells * spec.sums * width, torch.float32), (cells, torch.int8)) if summing else (None, None)
    )
    program.launch(
        fusepass_segments_bwd,
        [batch * stretches * P.blocks],
        *(plan.strided(dx), parts, written, plan.strided(dy), plan.strided(operands.x)),
        plan.tables(program, operands.scales, width),
        *(plan.strided(vector, 1) for vector in (operands.weight, operands.bias)),
        *(plan.chooser(operands, segments), length, stretch, stretches, count, spec, P),
        num_warps=P.warps,
    )
    results = [dx] if dx else []
    if summing:
        results.append(program.empty((batch, count + 1, spec.sums, width), torch.float32))
        grid = batch * (count + 1) * triton.cdiv(spec.sums * width, COLUMNS_AT_ONCE.value)
        program.launch(
            fusepass_segments_wgrad_reduce, [grid], results[-1], parts, written, stretches, count + 1, spec.sums * width
        )
    return results
