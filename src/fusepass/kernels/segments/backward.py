"""The backward kernels and their launch.

With n the normalised x, two sums over the rows that choose one table row give every gradient but x's:

    p = Σ dy · n,  q = Σ dy:    dscale = weight · p + bias · q,  dshift = q,  dweight = scale · p,  dbias = scale · q

A program takes a stretch of rows, one table row after the other, and leaves its part of these. A second kernel adds
the parts that were written, in a fixed order. Slot T is for the rows in no segment.
"""

import math

import torch
import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.segments import tiles
from fusepass.kernels.segments.config import backward_config, chooser, strided, tables, vector
from fusepass.kernels.segments.spec import Segment, Spec, table_rows

_SPARE_BYTES = 32 << 20  # for the parts of a small call, which needs short stretches to fill the GPU
LONGEST_STRETCH = tl.constexpr(1024)
PARTS_AT_ONCE, COLUMNS_AT_ONCE = tl.constexpr(64), tl.constexpr(64)


@triton.jit(do_not_specialize=["length", "stretch", "stretches", "count"])
def fusepass_segments_bwd(
    dx, parts, written, dy, x, scale, weight, bias, chooser, length, stretch, stretches, count,
    spec: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    """dx for one stretch of rows, and the stretch's partial sums for each table row that it uses."""
    block, part = tl.program_id(0) % config.blocks, tl.program_id(0) // config.blocks
    batch, start = part // stretches, (part % stretches).to(tl.int64 if config.long else tl.int32) * stretch
    place = tl.arange(0, LONGEST_STRETCH)
    live = (place < stretch) & (start + place < length)
    chosen = tiles.table_row_of(chooser, batch, start, live, count, spec)
    chosen = tl.where(live, tl.where(chosen < 0, count, chosen), -1)
    for slot in range(count + 1):
        first, cell = _first(chosen == slot), part.to(tl.int64) * (count + 1) + slot
        if parts is not None:
            tl.store(written + cell, (first < LONGEST_STRETCH).to(tl.int8), block == 0)
        if first < LONGEST_STRETCH:
            factors, p, q = (), _zeros(config), _zeros(config)
            for chunk in tl.static_range(tl.constexpr(config.chunks)):
                columns = tiles.chunk_columns(block, chunk, config)
                factor = _scale(scale, batch, slot, count, columns, spec, config)
                factors += (factor * tiles.load_vector(weight, columns, config) if spec.weight else factor,)
            unused = (slot == count) & (spec.gaps != "x")
            while first < LONGEST_STRETCH:
                end = _first((chosen != slot) & (place > first))
                for at in tl.range(first, end, config.rows, num_stages=config.stages):
                    row = at + tl.arange(0, config.rows)
                    p, q = _tile(dx, dy, x, batch, start + row, row < end, block, unused, factors, p, q, spec, config)
                first = _first((chosen == slot) & (place > end))
            if parts is not None:
                own, probe = parts + cell * (spec.sums * config.width), tl.zeros_like(q[0])
                for chunk in tl.static_range(tl.constexpr(config.chunks)):
                    columns = tiles.chunk_columns(block, chunk, config)
                    factor = _scale(scale, batch, slot, count, columns, spec, config)
                    _store_sums(own, columns, p[chunk], q[chunk], factor, weight, bias, spec, config)
                    probe += q[chunk]
                if spec.bias:
                    if tl.sum(probe) * 0.0 != 0.0:  # dy is not finite
                        _sum_row_by_row(own, dy, x, weight, bias, batch, start, chosen == slot, block, spec, config)


@triton.jit
def _zeros(config: tl.constexpr):
    chunks = ()
    for _ in tl.static_range(tl.constexpr(config.chunks)):
        chunks += (tl.full((config.rows, config.columns), 0.0, tl.float32),)
    return chunks


@triton.jit
def _first(flags):
    """The place of the first flag that is set, or `LONGEST_STRETCH`."""
    return tl.min(tl.where(flags, tl.arange(0, LONGEST_STRETCH), LONGEST_STRETCH))


@triton.jit
def _scale(scale, batch, slot, count, columns, spec: tl.constexpr, config: tl.constexpr):
    """A slot's scale. That of the rows in no segment is 1."""
    values = tiles.load_table(
        scale, batch, tl.minimum(slot, count - 1), columns, tl.constexpr(spec.scale_steps), config
    )
    return tl.where(slot < count, values, 1.0)


@triton.jit
def _tile(dx, dy, x, batch, row, live, block, unused, factors, p, q, spec: tl.constexpr, config: tl.constexpr):
    """Writes x's gradient, and adds to p and q. x has no part in rows that are `unused`."""
    seen = live & (unused == 0)
    upstream, inputs = (
        tiles.load_rows(dy, batch, row, seen, block, config),
        tiles.load_rows(x, batch, row, seen, block, config),
    )
    if spec.norm != "":
        inputs, reciprocal = tiles.normalised(inputs, spec, config)
    gradients, new_p, new_q = (), (), ()
    for chunk in tl.static_range(tl.constexpr(config.chunks)):
        gradients += (upstream[chunk] * factors[chunk],)
        if spec.norm != "" and spec.eps < 1e-30:  # a row of zeros is then NaN
            new_p += (p[chunk] + tl.where(seen[:, None], upstream[chunk] * inputs[chunk], 0.0),)
        else:
            new_p += (p[chunk] + upstream[chunk] * inputs[chunk],)
        new_q += (q[chunk] + upstream[chunk],)
    if dx is not None:
        if spec.norm != "":
            along = tiles.mean_of_products(gradients, inputs, config)
        if spec.norm == "layer":
            level = tiles.mean_of(gradients, config)
        for chunk in tl.static_range(tl.constexpr(config.chunks)):
            columns, gradient = tiles.chunk_columns(block, chunk, config), gradients[chunk]
            if spec.norm == "layer":
                gradient -= level
            if spec.norm != "":
                gradient = (gradient - inputs[chunk] * along) * reciprocal
            tl.store(tiles.addresses(dx, batch, row, columns), gradient, live[:, None] & (columns < config.width))
    return new_p, new_q


@triton.jit
def _store_sums(cell, columns, p, q, factor, weight, bias, spec: tl.constexpr, config: tl.constexpr):
    """Stores one chunk of a stretch's sums: dscale, and then those of dshift, dweight and dbias that exist."""
    p, q = tl.sum(p, 0, keep_dims=True), tl.sum(q, 0, keep_dims=True)
    dscale = p * tiles.load_vector(weight, columns, config) if spec.weight else p
    sums = (dscale + q * tiles.load_vector(bias, columns, config) if spec.bias else dscale,)
    if spec.shifts > 0:
        sums += (q,)
    if spec.weight:
        sums += (factor * p,)
    if spec.bias:
        sums += (factor * q,)
    for at in tl.static_range(len(sums)):
        tl.store(cell + at * config.width + columns, sums[at], columns < config.width)


@triton.jit
def _sum_row_by_row(cell, dy, x, weight, bias, batch, start, chosen, block, spec: tl.constexpr, config: tl.constexpr):
    """Overwrites dscale with Σ dy · (weight · n + bias). Where dy is infinite, p and q would give inf − inf."""
    sums, live = _zeros(config), tl.arange(0, config.rows) == 0
    at = _first(chosen)
    while at < LONGEST_STRETCH:
        row, more = start + at + tl.arange(0, config.rows), ()
        upstream = tiles.load_rows(dy, batch, row, live, block, config)
        inputs = tiles.normalised(tiles.load_rows(x, batch, row, live, block, config), spec, config)[0]
        for chunk in tl.static_range(tl.constexpr(config.chunks)):
            columns = tiles.chunk_columns(block, chunk, config)
            normed = inputs[chunk] * tiles.load_vector(weight, columns, config) if spec.weight else inputs[chunk]
            term = upstream[chunk] * (normed + tiles.load_vector(bias, columns, config))
            more += (sums[chunk] + tl.where(live[:, None], term, 0.0),)
        sums, at = more, _first(chosen & (tl.arange(0, LONGEST_STRETCH) > at))
    tl.debug_barrier()
    for chunk in tl.static_range(tl.constexpr(config.chunks)):
        columns = tiles.chunk_columns(block, chunk, config)
        tl.store(cell + columns, tl.sum(sums[chunk], 0, keep_dims=True), columns < config.width)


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
    plan: LaunchPlan, buffers: list[Buffer], spec: Spec, segments: tuple[Segment, ...], dx_dtype: torch.dtype | None,
    summing: bool,
) -> list[Buffer]:  # fmt: skip
    """Gives dx if it has a dtype, then perhaps sums [B, T + 1, Q, H]. The last buffer is dy, and not empty."""
    operands, dy = spec.operands(buffers[:-1]), buffers[-1]
    batch, (length, width), count = math.prod(dy.shape[:-2]), dy.shape[-2:], table_rows(operands)
    config = backward_config(operands.x, spec)
    programs = max(plan.processors, 2) * (8 // config.warps or 1) * (1 if spec.norm else 2)  # measured on an H100
    wanted = max(1, programs // (batch * config.blocks))
    cell_width = spec.sums * width
    roomy = triton.cdiv(4 * batch * length * (count + 1) * cell_width, _SPARE_BYTES)
    shortest = max(config.rows, min(roomy, 4 * (count + 1)))  # so that large parts take little more memory than x
    stretch = min(max(triton.cdiv(length, wanted), shortest), LONGEST_STRETCH.value)
    stretches = triton.cdiv(length, stretch)

    dx = plan.empty(dy.shape, dx_dtype, dense_strides(dy.shape, spec.order)) if dx_dtype else None
    cells = batch * stretches * (count + 1)
    parts, written = plan.vectors((cells * cell_width, torch.float32), (cells, torch.int8)) if summing else (None, None)
    tensors = strided(dx), parts, written, strided(dy), strided(operands.x), tables(plan, operands.scales, width)
    norm = vector(operands.weight), vector(operands.bias)
    arguments = *tensors, *norm, chooser(operands, segments), length, stretch, stretches, count, spec, config
    plan.launch(fusepass_segments_bwd, [batch * stretches * config.blocks], *arguments, num_warps=config.warps)
    results = [dx] if dx else []
    if summing:
        results.append(plan.empty((batch, count + 1, spec.sums, width), torch.float32))
        grid = [batch * (count + 1) * triton.cdiv(cell_width, COLUMNS_AT_ONCE.value)]
        plan.launch(fusepass_segments_wgrad_reduce, grid, results[-1], parts, written, stretches, count + 1, cell_width)
    return results
