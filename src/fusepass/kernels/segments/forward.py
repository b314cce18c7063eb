"""The forward kernel and its launch."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.segments import plan
from fusepass.kernels.segments.rows import (
    choose,
    chunk_columns,
    normalised,
    places,
    read_rows,
    read_table,
    read_vector,
    stepped,
)
from fusepass.kernels.segments.spec import Operands, Segment, Spec, table_rows


@triton.jit(do_not_specialize=["length", "tiles", "count"])
def fusepass_segments_fwd(
    y, x, addend, scale, shift, weight, bias, chooser, length, tiles, count, F: tl.constexpr, P: tl.constexpr
):
    """Normalises, scales and shifts one tile of rows, each by its own table row."""
    block, tile = tl.program_id(0) % P.blocks, tl.program_id(0) // P.blocks
    batch, first = tile // tiles, (tile % tiles).to(tl.int64 if P.long else tl.int32) * P.rows
    row = first + tl.arange(0, P.rows)
    live = row < length
    if F.choice == "bounds" and F.gaps == "target":
        chosen = choose(chooser, batch, first, live, count, F)
        live &= chosen >= 0
    chunks = read_rows(x, batch, row, live, block, P)
    if F.addend:
        addends = read_rows(addend, batch, row, live, block, P)
    if F.choice != "bounds" or F.gaps != "target":
        chosen = choose(chooser, batch, first, live, count, F)  # while those loads are under way
    covered, safe = chosen[:, None] >= 0, tl.maximum(chosen, 0)[:, None]
    if F.norm != "":
        chunks, _ = normalised(chunks, F, P)
    for chunk in tl.static_range(len(chunks)):
        columns, value = chunk_columns(block, chunk, P), chunks[chunk]
        if F.weight:
            value *= read_vector(weight, columns, P)
        if F.bias:
            value += read_vector(bias, columns, P)
        value = stepped(value, tl.constexpr(F.x_steps))
        factor = read_table(scale, batch, safe, columns, tl.constexpr(F.scale_steps), P)
        result = stepped(value * factor, tl.constexpr(F.product_steps))
        if F.addend:
            other = stepped(addends[chunk], tl.constexpr(F.addend_steps))
            result = stepped(tl.fma(value, factor, other) if F.fused else result + other, tl.constexpr(F.sum_steps))
        if F.shifts > 0:
            offset = read_table(shift, batch, safe, columns, tl.constexpr(F.shift_steps), P)
            result = tl.fma(value, factor, offset) if F.fused and not F.addend else result + offset
            result = stepped(result, tl.constexpr(F.last_steps))
        result = result.to(y[0].dtype.element_ty)
        if F.choice == "bounds" and F.gaps != "target":
            kept = value if F.gaps == "x" else other if F.gaps == "addend" else tl.zeros_like(value)
            result = tl.where(covered, result, kept.to(result.dtype))
        tl.store(places(y, batch, row, columns), result, live[:, None] & (columns < P.width))


@planned
def forward(program: LaunchPlan, buffers: list[Buffer], spec: Spec, segments: tuple[Segment, ...]) -> Buffer:
    shape = buffers[0].shape
    y = program.empty(shape, spec.dtype, dense_strides(shape, spec.order))
    _launch(program, spec.operands(buffers), y, spec, segments)
    return y


@planned
def forward_into(program: LaunchPlan, buffers: list[Buffer], spec: Spec, segments: tuple[Segment, ...]) -> Buffer:
    """Launches the forward into the last buffer. It may be x or the addend as well."""
    _launch(program, spec.operands(buffers[:-1]), buffers[-1], spec, segments)
    return buffers[-1]


def _launch(program: LaunchPlan, operands: Operands, y: Buffer, spec: Spec, segments: tuple[Segment, ...]) -> None:
    if not y.meta.numel():
        return
    P, length = plan.forward_tiles(operands.x, spec), y.shape[-2]
    tiles = triton.cdiv(length, P.rows)
    program.launch(
        fusepass_segments_fwd,
        [math.prod(y.shape[:-2]) * tiles * P.blocks],
        *(plan.strided(tensor) for tensor in (y, operands.x, operands.addend)),
        *(plan.tables(program, tables, P.width) for tables in (operands.scales, operands.shifts)),
        *(plan.strided(vector, 1) for vector in (operands.weight, operands.bias)),
        *(plan.chooser(operands, segments), length, tiles, table_rows(operands), spec, P),
        num_warps=P.warps,
        enable_fp_fusion=False,
        debug=spec.choice != "bounds",  # keeps the assert on the index
        sanitize_overflow=False,
    )
