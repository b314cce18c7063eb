"""Puts weights and masks in the form that the other kernels read. It runs on every call, in one launch.

A norm's weight γ and bias β are folded into the layer after it: LN(x) Wᵀ + b = x̂ (γ ⊙ W)ᵀ + (Wβ + b).
Since ‖x̂‖ ≤ √C, each channel of a and b then has a bound that depends on the weights and the mask alone.
fp16 planes are scaled by that bound so that nothing can overflow, whatever x holds. `range_checks` has the small end.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from fusepass.kernels.constants import round_up
from fusepass.kernels.parts import split
from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.mma import BIAS_COLUMNS, NORMED, TOP, output_weights, packed_offset

AMAX_PARTS = tl.constexpr(config.AMAX_PARTS)
TINY = tl.constexpr(2.0**-100)  # stands for a zero amax, and leaves every scale a normal number
STATUS_WORDS = tl.constexpr(config.STATUS_WORDS)
MASK_BLOCK = tl.constexpr(2048)


# An absent vector has size 0 and any data. Triton 3.6 takes neither a None nor a tuple inside a tuple argument.
class Linear(NamedTuple):
    weight: Buffer
    row_stride: int
    column_stride: int
    bias: Buffer
    bias_stride: int
    bias_size: int


class Norm(NamedTuple):
    weight: Buffer
    weight_stride: int
    weight_size: int
    bias: Buffer
    bias_stride: int
    bias_size: int


class Mask(NamedTuple):
    data: Buffer
    batch_stride: int
    row_stride: int
    column_stride: int
    present: int  # 0 stands for ones


@triton.jit
def _vector(data, stride, size, index, DEFAULT: tl.constexpr):
    return tl.load(data + index.to(tl.int64) * stride, index < size, DEFAULT).to(tl.float32)


@triton.jit
def _power_of_two_above(bound):
    """The next power of two, up to 2¹²⁷. Scaling by it rounds nothing."""
    bits = tl.minimum(bound, 2.0**127).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _affine(norm, W: tl.constexpr):
    """A norm's γ and β."""
    columns = tl.arange(0, W.block)
    gamma = _vector(norm.weight, norm.weight_stride, norm.weight_size, columns, 1.0)
    return gamma, _vector(norm.bias, norm.bias_stride, norm.bias_size, columns, 0.0)


@triton.jit
def _store_affine(target, gamma, beta, index, W: tl.constexpr):
    """Stores γ and β, if `index` is 0."""
    columns = tl.arange(0, W.block)
    mine = (columns < W.padded) & (index == 0)
    tl.store(target + columns, gamma, mine)
    tl.store(target + W.padded + columns, beta, mine)


@triton.jit
def _pack_rows(layer, channels, height, gamma, beta, weights, plain, copy, rows, W: tl.constexpr, CFG: tl.constexpr):
    """Packs `channels` of a layer as `rows`. Gives their scale, their bias and the bound on |x̂ (γ ⊙ W)ᵀ|.

    The fallback's `copy` gets them as they are.
    """
    columns = tl.arange(0, W.block)[None, :]
    offsets = channels.to(tl.int64)[:, None] * layer.row_stride + columns.to(tl.int64) * layer.column_stride
    values = tl.load(layer.weight + offsets, (channels < height)[:, None] & (columns < W.size), 0.0).to(tl.float32)
    if plain is not None:
        copies = split(values, plain.dtype.element_ty, CFG.plain_parts)
        for part in tl.static_range(tl.constexpr(CFG.plain_parts)):
            tl.store(
                plain + part * CFG.part_size + rows[:, None] * W.padded + columns, copies[part], columns < W.padded
            )
    bias = _vector(layer.bias, layer.bias_stride, layer.bias_size, channels, 0.0)
    if CFG.scaled and copy is not None:
        copy += channels * (W.padded + BIAS_COLUMNS)
        tl.store(copy[:, None] + columns, values, columns < W.padded)
        tl.store(copy + W.padded, bias)
    bias += tl.sum(values * beta[None, :], 1)
    values *= gamma[None, :]
    scale = tl.full(channels.shape, 1.0, tl.float32)
    reach = scale
    if CFG.scaled:
        largest = tl.max(tl.abs(values), 1)
        amax = _power_of_two_above(tl.maximum(largest, TINY))
        values *= tl.div_rn(TOP, amax)[:, None]
        scale = tl.where(largest > 0.0, amax * (1.0 / (TOP * NORMED)), 0.0)
        reach = tl.sqrt(tl.sum(values * values, 1) * W.size) * amax * (1.01 / TOP)  # 1% for the roundings
    parts = split(values, weights.dtype.element_ty, CFG.parts)
    for part in tl.static_range(tl.constexpr(CFG.parts)):
        target = weights + part * CFG.part_size + packed_offset(rows[:, None], columns, W.padded)
        tl.store(target, parts[part], columns < W.padded)
    return scale, bias, reach


@triton.jit
def _store_rows(table, rows, scale, bias, factor, CFG: tl.constexpr):
    """Stores what `scale_and_bias` loads, times `factor`."""
    tl.store(table + rows, scale * factor)
    tl.store(table + CFG.bias_at + rows, bias * factor)


@triton.jit
def _pack_side(value, gate, norm, weights, plain, table, index, SIDE: tl.constexpr, CFG: tl.constexpr):
    """Packs a's or b's layers: eight value rows, then their gate rows, so that one thread gets both for a channel."""
    W: tl.constexpr = CFG.dim
    gamma, beta = _affine(norm, W)
    _store_affine(table + CFG.affine_at, gamma, beta, index + SIDE, W)
    channels = index * CFG.pack_channels + tl.arange(0, CFG.pack_channels)
    rows = SIDE * CFG.side_rows + channels // 8 * 16 + channels % 8
    scale, bias, reach = _pack_rows(
        gate, channels, CFG.hidden.size, gamma, beta, weights, plain, None, rows + 8, W, CFG
    )
    _store_rows(table, rows + 8, scale, bias, NEGATIVE_LOG2E, CFG)
    widest_gate = tl.maximum(sigmoid_of_exponent((reach + bias) * NEGATIVE_LOG2E), 2.0**-40)
    scale, bias, reach = _pack_rows(value, channels, CFG.hidden.size, gamma, beta, weights, plain, None, rows, W, CFG)
    unit = tl.full(channels.shape, 1.0, tl.float32)
    if CFG.scaled:
        unit = tl.maximum((reach + tl.abs(bias)) * widest_gate, TINY) * (1.0 / TOP)
    if CFG.parts == 2:
        unit = _power_of_two_above(unit)
    _store_rows(table, rows, scale, bias, tl.div_rn(1.0, unit), CFG)
    tl.store(table + CFG.unit_at + SIDE * (CFG.side_rows // 2) + channels, unit)


@triton.jit
def _pack_gate(gate, norm, weights, plain, table, index, CFG: tl.constexpr):
    """Packs the output gate's layer."""
    W: tl.constexpr = CFG.dim
    gamma, beta = _affine(norm, W)
    channels = index * CFG.pack_channels + tl.arange(0, CFG.pack_channels)
    rows, copy = CFG.gate_row + channels, table + CFG.gate_copy_at
    scale, bias, _ = _pack_rows(gate, channels, CFG.gate_width, gamma, beta, weights, plain, copy, rows, W, CFG)
    _store_rows(table, rows, scale, bias, NEGATIVE_LOG2E, CFG)


@triton.jit
def _pack_output(layer, norm, weights, plain, table, index, CFG: tl.constexpr):
    """Packs Wo, with t's norm folded in as far as the gate allows."""
    W: tl.constexpr = CFG.hidden
    gamma, beta = _affine(norm, W)
    weights = output_weights(weights, CFG)
    if plain is not None:
        plain = output_weights(plain, CFG)
    _store_affine(table + CFG.affine_at + 2 * CFG.dim.padded, gamma, beta, index, W)
    if CFG.gate == "first":  # the gate stands between β and Wo, so only each channel's bound can be folded
        unit = tl.full(gamma.shape, 1.0, tl.float32)
        if CFG.scaled:
            unit = tl.maximum(tl.abs(gamma) * W.size**0.5 + tl.abs(beta), TINY) * (NORMED / TOP)
        beta = tl.div_rn(beta, unit) * (NORMED if CFG.scaled else 1.0)
        _store_affine(table + CFG.norm_at, tl.div_rn(gamma, unit), beta, index, W)
        gamma, beta = unit, tl.zeros_like(beta)
    channels, copy = index * CFG.pack_channels + tl.arange(0, CFG.pack_channels), table + CFG.output_copy_at
    scale, bias, _ = _pack_rows(layer, channels, CFG.dim.size, gamma, beta, weights, plain, copy, channels, W, CFG)
    _store_rows(table, CFG.output_row + channels, scale, bias, 1.0, CFG)


@triton.jit
def mask_plane(table, side, batch, item, area, CFG: tl.constexpr):
    """Where one item of the batch has its mask for a (side 0) or b."""
    return table + CFG.planes_at + ((CFG.scaled + side) * batch + item) * area


@triton.jit
def _pack_mask(mask, table, batch, n, pitch, index, SIDE: tl.constexpr, CFG: tl.constexpr):
    """Writes the mask as fp32 planes, zero in the padding, and this program's share of its largest magnitude."""
    area = pitch * pitch
    blocks = tl.cdiv(area, MASK_BLOCK)
    amax = tl.zeros((MASK_BLOCK,), tl.float32)
    for block in range(index, batch * blocks, tl.num_programs(0)):
        plane = (block // blocks).to(tl.int64)
        place = block % blocks * MASK_BLOCK + tl.arange(0, MASK_BLOCK)
        i, j = place // pitch, place % pitch
        valid = (i < n) & (j < n)
        values = valid.to(tl.float32)
        if mask.present != 0:
            offsets = plane * mask.batch_stride + i.to(tl.int64) * mask.row_stride + j.to(tl.int64) * mask.column_stride
            values = tl.load(mask.data + offsets, valid, 0).to(tl.float32)
        tl.store(mask_plane(table, SIDE, batch, plane, area, CFG) + place, values, place < area)
        amax = tl.maximum(amax, tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0))
    slots = tl.arange(0, AMAX_PARTS)
    largest = tl.maximum(tl.max(amax, 0), TINY)
    tl.store(table + CFG.amax_at + SIDE * AMAX_PARTS + slots, largest, slots % tl.num_programs(0) == index)


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_pack(
    left, left_gate, right, right_gate, gate, out, norm, out_norm, mask, right_mask, weights, plain, table, batch, n,
    pitch, LEADS: tl.constexpr, CFG: tl.constexpr,
):  # fmt: skip
    """Packs the weights, the norms and the masks. Each row of the grid does one job.

    Absent layers are None, and so is `right_mask` where `mask` serves both. If it `LEADS`, the next kernel may start at
    once. For training, `plain` gets the weights in the same rows, but row-major, unscaled and with no norm folded in.
    """
    if LEADS:
        gdc_launch_dependents()
    index, job = tl.program_id(0), tl.program_id(1)
    if CFG.scaled:
        if job == 0 and index == 0:
            tl.store(table + CFG.status_at + tl.arange(0, STATUS_WORDS), 0.0)
    if mask is not None:
        if job == 0:
            _pack_mask(mask, table, batch, n, pitch, index, 0, CFG)
    if right_mask is not None:
        if job == 1:
            _pack_mask(right_mask, table, batch, n, pitch, index, 1, CFG)
    if left is not None:
        if job == 2 and index < CFG.side_rows // (2 * CFG.pack_channels):
            _pack_side(left, left_gate, norm, weights, plain, table, index, 0, CFG)
        if job == 3 and index < CFG.side_rows // (2 * CFG.pack_channels):
            _pack_side(right, right_gate, norm, weights, plain, table, index, 1, CFG)
    if gate is not None:
        if job == 4 and index < CFG.gate_rows // CFG.pack_channels:
            _pack_gate(gate, norm, weights, plain, table, index, CFG)
    if out is not None:
        if job == 5 and index < CFG.output_rows // CFG.pack_channels:
            _pack_output(out, out_norm, weights, plain, table, index, CFG)


def grid(places: int, widths: config.Config) -> tuple[int, int]:
    """The grid for masks of `places` elements. At 1024 channels, the layers too need AMAX_PARTS programs."""
    layers = round_up(max(widths.dim.size, widths.hidden.size), config.ROWS) // widths.pack_channels
    return max(layers, min(config.AMAX_PARTS, places // MASK_BLOCK.value)), 6
