"""The input projection, a = mask · σ(z Wga) · (z Wa) and b likewise for z = LN(x), and its gates' backward.

x is [B, N, N, C]. a and b are [parts, B, H, pitch, pitch], zero in the padding, so that the contraction is a
batch of plain matrix products. `logits`, where the output gate is stored, is [B, gate width, pitch, pitch].
The backward recomputes as the forward does, from its packed weights, and records the norm.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import sigmoid_of_exponent
from fusepass.kernels.stagger import stagger
from fusepass.kernels.trimul.layer_norm import normalized_input
from fusepass.kernels.trimul.logits import encode_exponents
from fusepass.kernels.trimul.mma import PRODUCT_TOP, ROWS, TOP, fetch_ahead, product, scale_and_bias, split_side
from fusepass.kernels.trimul.pack import AMAX_PARTS, mask_plane
from fusepass.kernels.trimul.range_checks import check_norm, find_limits, least_deviation, store_limits
from fusepass.kernels.trimul.tiles import load_planes, locate, store_channels, store_planes


class _Mask(NamedTuple):
    factors: tl.tensor  # of one tile
    amax: tl.tensor  # the largest magnitude in the whole mask; as loaded, its partial maxima


@triton.jit
def _load_mask(table, side, batch, tile, area, CFG: tl.constexpr):
    first = mask_plane(table, side, batch, tile.batch, area, CFG) + tile.start
    amaxes = table + CFG.amax_at + side * AMAX_PARTS
    return _Mask(tl.load(first + tl.arange(0, tile.i.shape[0])), tl.load(amaxes + tl.arange(0, AMAX_PARTS)))


@triton.jit
def _scaled(mask, CFG: tl.constexpr):
    """A loaded mask, divided by its amax where the planes need it within ±1."""
    amax = tl.max(mask.amax, 0) if CFG.scaled else 1.0
    return _Mask(mask.factors * (1.0 / amax), amax)


@triton.jit
def publish_unscale(table, channels, outputs, left_amax, right_amax, n, CFG: tl.constexpr):
    """Stores the units of a scaled t, and the range checks' limits. The two ranges cover H and C."""
    inside = channels < CFG.hidden.size
    left = tl.load(table + CFG.unit_at + channels, inside, 0.0) * TOP * left_amax
    right = tl.load(table + CFG.unit_at + CFG.side_rows // 2 + channels, inside, 0.0) * TOP * right_amax
    unscale = left * right * (n * (1.0 / PRODUCT_TOP))
    tl.store(table + CFG.unscale_at + channels, unscale, channels < CFG.hidden.padded)
    # The backward needs a's bits even in a channel where b is zero, so the bounds also count apart.
    apart = tl.max(left, 0) * tl.max(right, 0) * (n * (0.25 / PRODUCT_TOP))
    least = tl.where(inside, tl.maximum(unscale, apart), 0.0) * least_deviation(CFG)
    store_limits(table, find_limits(table, tl.sum(least * least, 0), outputs, channels, CFG), CFG)


@triton.jit
def value_and_gate(weights, table, block, queue, z, CFG: tl.constexpr):
    """One block of packed rows gives [ROWS / 2, tokens] of a side's linear layer, and of its gate."""
    TOKENS: tl.constexpr = z.mean.shape[0]
    scale, bias = scale_and_bias(table, block * ROWS + tl.arange(0, ROWS), CFG)
    both, queue = product(weights, block, queue, z, tl.constexpr(CFG.dim), CFG)
    both = (both * scale[:, None] + bias[:, None]).reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
    value, exponent = both.reshape(ROWS // 2, TOKENS, 2).split()
    return value, sigmoid_of_exponent(exponent), queue


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_in_fwd(
    x, eps, weights, table, a, b, logits, batch, n, pitch, band, delays,
    FIRST: tl.constexpr, COUNT: tl.constexpr, CFG: tl.constexpr,
):  # fmt: skip
    """From one tile of x to a and b: the norm, the four layers, the gates and the masks.

    a and b get `COUNT` channels from `FIRST` on. With a `band`, `logits` has room for that alone.
    """
    DTYPE: tl.constexpr = weights.dtype.element_ty
    W: tl.constexpr = CFG.dim
    BLOCKS: tl.constexpr = CFG.side_rows // ROWS
    SKIPPED: tl.constexpr = FIRST // (ROWS // 2)
    stagger(delays)
    tile = locate(tl.program_id(0), n, pitch, band, CFG.in_tokens)
    area = pitch * pitch
    # Asked for before x and used after it, so that their latency is hidden.
    left, right = _load_mask(table, 0, batch, tile, area, CFG), _load_mask(table, CFG.masks - 1, batch, tile, area, CFG)
    z = normalized_input(x, tile, eps, table, None, None, DTYPE, CFG)
    if CFG.scaled:
        check_norm(table, z.mean, z.squares, eps, W, CFG)
    queue = fetch_ahead(weights, SKIPPED if COUNT > 0 else 2 * BLOCKS, W, CFG)

    if COUNT > 0:
        left = _scaled(left, CFG)
        right = _scaled(right, CFG) if CFG.masks == 2 else left
        if CFG.scaled:
            if tl.program_id(0) == 0:
                hidden, outputs = tl.arange(0, CFG.hidden.block), tl.arange(0, W.block)
                publish_unscale(table, hidden, outputs, left.amax, right.amax, n, CFG)
        for side in range(2):
            planes = tl.where(side == 0, a, b)
            mask = left.factors if CFG.masks == 1 else tl.where(side == 0, left.factors, right.factors)
            for step in range((COUNT + ROWS // 2 - 1) // (ROWS // 2)):
                value, gate, queue = value_and_gate(weights, table, side * BLOCKS + SKIPPED + step, queue, z, CFG)
                value = value * mask[None, :] * gate
                if CFG.select:
                    value = tl.where(mask[None, :] == 0.0, 0.0, value)
                parts, channels = split_side(value, DTYPE, CFG.parts), step * (ROWS // 2) + tl.arange(0, ROWS // 2)
                for part in tl.static_range(tl.constexpr(CFG.parts)):
                    first_plane = planes + part * batch.to(tl.int64) * COUNT * area
                    store_planes(first_plane, tile, area, channels, parts[part], COUNT, True)
            if CFG.hidden.size > COUNT:
                queue = fetch_ahead(weights, BLOCKS + SKIPPED, W, CFG)

    if logits is not None:
        if band is not None:
            logits, area = logits - band.first, band.places
        for index in range(CFG.gate_rows // ROWS):
            rows = index * ROWS + tl.arange(0, ROWS)
            scale, bias = scale_and_bias(table, CFG.gate_row + rows, CFG)
            raw, queue = product(weights, 2 * BLOCKS + index, queue, z, W, CFG)
            stored = encode_exponents(raw, scale[:, None], bias[:, None], logits.dtype.element_ty)
            store_planes(logits, tile, area, rows, stored, CFG.gate_width, True)


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_in_gate_bwd(
    da, db, x, eps, weights, table, record, d_sides, batch, n, pitch, delays, TOKENS: tl.constexpr, CFG: tl.constexpr
):
    """From da and db to the gradients of the four input layers' results.

    `d_sides` has a column for each packed row of the four layers. da lacks the scale of b's planes, and db a's.
    """
    stagger(delays)
    tile = locate(tl.program_id(0), n, pitch, None, TOKENS)
    in_gate_bwd_tile(da, db, x, eps, weights, table, record, d_sides, tile, batch, pitch, None, CFG)


@triton.jit
def in_gate_bwd_tile(da, db, x, eps, weights, table, record, d_sides, tile, batch, pitch, amplify, CFG: tl.constexpr):
    """One tile of `fusepass_trimul_in_gate_bwd`."""
    BLOCKS: tl.constexpr = CFG.side_rows // ROWS
    TOKENS: tl.constexpr = tile.i.shape[0]
    area = pitch * pitch
    left, right = _load_mask(table, 0, batch, tile, area, CFG), _load_mask(table, CFG.masks - 1, batch, tile, area, CFG)
    z = normalized_input(x, tile, eps, table, record, amplify, weights.dtype.element_ty, CFG)
    queue = fetch_ahead(weights, 0, tl.constexpr(CFG.dim), CFG)
    left = _scaled(left, CFG)
    right = _scaled(right, CFG) if CFG.masks == 2 else left

    for block in range(2 * BLOCKS):
        channels = block % BLOCKS * (ROWS // 2) + tl.arange(0, ROWS // 2)
        loaded = load_planes(tl.where(block < BLOCKS, da, db), tile, area, channels, CFG.hidden.size, True)
        value, gate, queue = value_and_gate(weights, table, block, queue, z, CFG)
        mask = (left.factors if CFG.masks == 1 else tl.where(block < BLOCKS, left.factors, right.factors))[None, :]
        gradient = loaded.to(tl.float32)
        if CFG.scaled:
            units = table + CFG.unit_at + tl.arange(0, ROWS // 2)[:, None]
            value *= tl.load(units + block * (ROWS // 2))
            gradient *= tl.load(units + (block + BLOCKS) % (2 * BLOCKS) * (ROWS // 2)) * left.amax * right.amax
        gradient *= mask
        if CFG.select:
            gradient = tl.where(mask == 0.0, 0.0, gradient)
        gradient *= gate
        both = tl.join(gradient, gradient * value * (1.0 - gate)).reshape(ROWS // 16, 8, TOKENS, 2)
        rows = block * ROWS + tl.arange(0, ROWS)
        store_channels(d_sides, tile, rows, both.permute(0, 3, 1, 2).reshape(ROWS, TOKENS), 2 * CFG.side_rows)
