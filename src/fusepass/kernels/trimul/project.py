"""Stage 1: a = mask · σ(z Wga) · (z Wa) and b likewise, for z = LN(x).

x is [B, N, N, C]. `planes` is [2, parts, B, H, pitch, pitch], zero in the padding, so that the contraction is a
batch of plain matrix products. `logits`, where the output gate is stored, is [B, gate width, pitch, pitch].
"""

import triton
import triton.language as tl

from fusepass.kernels.trimul.operands import (
    NORMED,
    ROWS,
    fetch_ahead,
    product,
    scale_and_bias,
    sigmoid_of_exponent,
    split,
)
from fusepass.kernels.trimul.pack import PEAKS
from fusepass.kernels.trimul.tokens import locate, normalized_input


@triton.jit
def logit_unit(P: tl.constexpr):
    """What 1.0 in a plane of logits stands for, as a `product`: chosen so that fp16 cannot overflow."""
    return NORMED * P.dim.size if P.scaled else 1.0


@triton.jit
def _store_planes(first_plane, area, channels, values, WIDTH: tl.constexpr):
    pointers = first_plane + channels.to(tl.int64)[:, None] * area + tl.arange(0, values.shape[1])[None, :]
    tl.store(pointers, values, None if WIDTH % values.shape[0] == 0 else (channels < WIDTH)[:, None])


@triton.jit
def _mask_peak(table, side):
    return tl.max(tl.load(table + side * PEAKS + tl.arange(0, PEAKS)), 0)


@triton.jit
def _publish_unscale(table, MASKS: tl.constexpr, P: tl.constexpr):
    channels = tl.arange(0, P.hidden.block)
    inside = channels < P.hidden.size
    left = tl.load(table + P.unit_at + channels, inside, 0.0)
    right = tl.load(table + P.unit_at + P.side_rows // 2 + channels, inside, 0.0)
    if P.scaled:
        left *= _mask_peak(table + P.peak_at, 0)
        right *= _mask_peak(table + P.peak_at, MASKS - 1)
    tl.store(table + P.unscale_at + channels, left * right, channels < P.hidden.padded)


@triton.jit(do_not_specialize=["batch", "n"])
def project(
    x, eps, weights, table, planes, logits, batch, n, pitch, MASKS: tl.constexpr, SELECT: tl.constexpr, P: tl.constexpr
):
    """`MASKS` is 1 where a and b share theirs. With `SELECT`, a zero in a mask gives zero even against NaN."""
    TOKENS: tl.constexpr = P.project_tokens
    DTYPE: tl.constexpr = weights.dtype.element_ty
    W: tl.constexpr = P.dim
    H: tl.constexpr = P.hidden.size
    BLOCKS: tl.constexpr = P.side_rows // ROWS
    if tl.program_id(0) == 0:
        _publish_unscale(table, MASKS, P)
    tile = locate(tl.program_id(0), n, pitch, TOKENS)
    area = pitch * pitch
    z = normalized_input(x, tile, eps, DTYPE, P)
    queue = fetch_ahead(weights, 0, W, P)

    for side in range(2):
        which = side * (MASKS - 1)
        mask = tl.load(table + P.mask_at + (which * batch + tile.batch) * area + tile.start + tl.arange(0, TOKENS))
        if P.scaled:
            mask *= 1.0 / _mask_peak(table + P.peak_at, which)
        for step in range(BLOCKS):
            block = side * BLOCKS + step
            scale, bias = scale_and_bias(table, block * ROWS + tl.arange(0, ROWS), P)
            both, queue = product(weights, block, queue, z, W, P)
            both = (both * scale + bias).reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
            value, exponent = both.reshape(ROWS // 2, TOKENS, 2).split()
            value = value * mask[None, :] * sigmoid_of_exponent(exponent)
            if SELECT:
                value = tl.where(mask[None, :] == 0.0, 0.0, value)
            parts = split(value, DTYPE, P.parts)
            for part in tl.static_range(tl.constexpr(P.parts)):
                first_plane = planes + ((side * P.parts + part) * batch + tile.batch) * H * area + tile.start
                _store_planes(first_plane, area, step * (ROWS // 2) + tl.arange(0, ROWS // 2), parts[part], H)

    if P.gate_from == "planes":
        first_logit = logits + tile.batch * P.gate_width * area + tile.start
        for index in range((P.output_row - P.gate_row) // ROWS):
            raw, queue = product(weights, 2 * BLOCKS + index, queue, z, W, P)
            stored = (raw * (1.0 / logit_unit(P))).to(logits.dtype.element_ty)
            _store_planes(first_logit, area, index * ROWS + tl.arange(0, ROWS), stored, P.gate_width)
