"""The forward kernel and its launch: y = (norm(x) · scale[i] + addend) + shift[i].

x, the addend and y are [B, S, H], and the tables [B, T, H]. The `chooser` gives each row's i.
"""

import math

import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.segments import tiles
from fusepass.kernels.segments.config import chooser, forward_config, strided, tables, vector
from fusepass.kernels.segments.spec import Operands, Segment, Spec, table_rows


@triton.jit(do_not_specialize=["length", "row_tiles", "count"])
def fusepass_segments_fwd(
    y,
    x,
    addend,
    scale,
    shift,
    weight,
    bias,
    chooser,
    length,
    row_tiles,
    count,
    spec: tl.constexpr,
    config: tl.constexpr,
):
    """Normalises, scales and shifts one tile of rows, each by its own table row."""
    block, tile = tl.program_id(0) % config.blocks, tl.program_id(0) // config.blocks
    batch, first = tile // row_tiles, (tile % row_tiles).to(tl.int64 if config.long else tl.int32) * config.rows
    row = first + tl.arange(0, config.rows)
    live = row < length
    if spec.choice == "bounds" and spec.gaps == "target":
        chosen = tiles.table_row_of(chooser, batch, first, live, count, spec)
        live &= chosen >= 0
    chunks = tiles.load_rows(x, batch, row, live, block, config)
    if spec.addend:
        addends = tiles.load_rows(addend, batch, row, live, block, config)
    if spec.choice != "bounds" or spec.gaps != "target":
        chosen = tiles.table_row_of(chooser, batch, first, live, count, spec)  # while those loads are under way
    covered, safe = chosen[:, None] >= 0, tl.maximum(chosen, 0)[:, None]
    if spec.norm != "":
        chunks, _ = tiles.normalised(chunks, spec, config)
    for chunk in tl.static_range(len(chunks)):
        columns, value = tiles.chunk_columns(block, chunk, config), chunks[chunk]
        if spec.weight:
            value *= tiles.load_vector(weight, columns, config)
        if spec.bias:
            value += tiles.load_vector(bias, columns, config)
        value = tiles.apply_steps(value, tl.constexpr(spec.x_steps))
        factor = tiles.load_table(scale, batch, safe, columns, tl.constexpr(spec.scale_steps), config)
        result = tiles.apply_steps(value * factor, tl.constexpr(spec.product_steps))
        if spec.addend:
            other = tiles.apply_steps(addends[chunk], tl.constexpr(spec.addend_steps))
            result = tl.fma(value, factor, other) if spec.fused else result + other
            result = tiles.apply_steps(result, tl.constexpr(spec.sum_steps))
        if spec.shifts > 0:
            offset = tiles.load_table(shift, batch, safe, columns, tl.constexpr(spec.shift_steps), config)
            result = tl.fma(value, factor, offset) if spec.fused and not spec.addend else result + offset
            result = tiles.apply_steps(result, tl.constexpr(spec.last_steps))
        result = result.to(y.pointer.dtype.element_ty)
        if spec.choice == "bounds" and spec.gaps != "target":
            kept = value if spec.gaps == "x" else other if spec.gaps == "addend" else tl.zeros_like(value)
            result = tl.where(covered, result, kept.to(result.dtype))
        tl.store(tiles.addresses(y, batch, row, columns), result, live[:, None] & (columns < config.width))


@planned
def forward(plan: LaunchPlan, buffers: list[Buffer], spec: Spec, segments: tuple[Segment, ...]) -> Buffer:
    """Launches the forward into a new tensor."""
    shape = buffers[0].shape
    y = plan.empty(shape, spec.dtype, dense_strides(shape, spec.order))
    _launch(plan, spec.operands(buffers), y, spec, segments)
    return y


@planned
def forward_into(plan: LaunchPlan, buffers: list[Buffer], spec: Spec, segments: tuple[Segment, ...]) -> Buffer:
    """Launches the forward into the last buffer. It may be x or the addend as well."""
    _launch(plan, spec.operands(buffers[:-1]), buffers[-1], spec, segments)
    return buffers[-1]


def _launch(plan: LaunchPlan, operands: Operands, y: Buffer, spec: Spec, segments: tuple[Segment, ...]) -> None:
    if not y.meta.numel():
        return
    config, length = forward_config(operands.x, spec), y.shape[-2]
    row_tiles = triton.cdiv(length, config.rows)
    scale, shift = (tables(plan, buffers, config.width) for buffers in (operands.scales, operands.shifts))
    tensors = strided(y), strided(operands.x), strided(operands.addend), scale, shift
    norm = vector(operands.weight), vector(operands.bias)
    arguments = *tensors, *norm, chooser(operands, segments), length, row_tiles, table_rows(operands), spec, config
    grid = [math.prod(y.shape[:-2]) * row_tiles * config.blocks]
    asserts = {"debug": spec.choice != "bounds", "sanitize_overflow": False}  # only the one on the index is kept
    plan.launch(fusepass_segments_fwd, grid, *arguments, num_warps=config.warps, enable_fp_fusion=False, **asserts)
