"""Stage 1: a = mask · σ(z Wga) · (z Wa) and b likewise, for z = LN(x).

x is [B, N, N, C]. a and b are [parts, B, H, pitch, pitch], zero in the padding, so that the contraction is a
batch of plain matrix products. `logits`, where the output gate is stored, is [B, gate width, pitch, pitch].
"""

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import sigmoid_of_exponent
from fusepass.kernels.stagger import stagger
from fusepass.kernels.trimul.logits import encode_exponents
from fusepass.kernels.trimul.operands import (
    PRODUCT_TOP,
    ROWS,
    TOP,
    fetch_ahead,
    product,
    scale_and_bias,
    split_side,
)
from fusepass.kernels.trimul.pack import PEAKS
from fusepass.kernels.trimul.ranges import check_norm, find_limits, least_deviation, store_limits
from fusepass.kernels.trimul.tokens import locate, normalized_input, store_planes


@triton.jit
def load_mask(table, side, batch, tile, area, P: tl.constexpr):
    """A tile's mask, and the partial maxima of the whole mask."""
    first = table + P.planes_at + ((P.scaled + side) * batch + tile.batch) * area + tile.start
    peaks = table + P.peak_at + side * PEAKS
    return tl.load(first + tl.arange(0, tile.i.shape[0])), tl.load(peaks + tl.arange(0, PEAKS))


@triton.jit
def scaled_mask(loaded, P: tl.constexpr):
    """The mask within ±1 where the planes need that, and what it was divided by."""
    peak = tl.max(loaded[1], 0) if P.scaled else 1.0
    return loaded[0] * (1.0 / peak), peak


@triton.jit
def publish_unscale(table, channels, outputs, left_peak, right_peak, n, P: tl.constexpr):
    """Stores the units of a scaled t, and the range checks' limits. The two ranges cover H and C."""
    inside = channels < P.hidden.size
    left = tl.load(table + P.unit_at + channels, inside, 0.0) * TOP * left_peak
    right = tl.load(table + P.unit_at + P.side_rows // 2 + channels, inside, 0.0) * TOP * right_peak
    unscale = left * right * (n * (1.0 / PRODUCT_TOP))
    tl.store(table + P.unscale_at + channels, unscale, channels < P.hidden.padded)
    # The backward needs a's bits even in a channel where b is zero, so the bounds also count apart.
    apart = tl.max(left, 0) * tl.max(right, 0) * (n * (0.25 / PRODUCT_TOP))
    least = tl.where(inside, tl.maximum(unscale, apart), 0.0) * least_deviation(P)
    store_limits(table, find_limits(table, tl.sum(least * least, 0), outputs, channels, P), P)


@triton.jit
def value_and_gate(weights, table, block, queue, z, P: tl.constexpr):
    """One block of packed rows gives [ROWS / 2, tokens] of a side's linear layer, and of its gate."""
    TOKENS: tl.constexpr = z.chunks[0][0].shape[1]
    scale, bias = scale_and_bias(table, block * ROWS + tl.arange(0, ROWS), P)
    both, queue = product(weights, block, queue, z, tl.constexpr(P.dim), P)
    both = (both * scale[:, None] + bias[:, None]).reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
    value, exponent = both.reshape(ROWS // 2, TOKENS, 2).split()
    return value, sigmoid_of_exponent(exponent), queue


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_in_fwd(
    x, eps, weights, table, a, b, logits, batch, n, pitch, band, delays,
    FIRST: tl.constexpr, COUNT: tl.constexpr, MASKS: tl.constexpr, SELECT: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """From one tile of x to a and b: the norm, the four layers, the gates and the masks.

    a and b get `COUNT` channels from `FIRST` on. With a `band`, `logits` has room for that alone.

    `MASKS` is 1 where a and b share theirs. With `SELECT`, a zero in a mask gives zero even against NaN.
    """
    DTYPE: tl.constexpr = weights.dtype.element_ty
    W: tl.constexpr = P.dim
    BLOCKS: tl.constexpr = P.side_rows // ROWS
    SKIPPED: tl.constexpr = FIRST // (ROWS // 2)
    stagger(delays)
    tile = locate(tl.program_id(0), n, pitch, band, P.project_tokens)
    area = pitch * pitch
    # Asked for before x and used after it, so that their latency is hidden.
    left, right = load_mask(table, 0, batch, tile, area, P), load_mask(table, MASKS - 1, batch, tile, area, P)
    z = normalized_input(x, tile, eps, table, None, None, DTYPE, P)
    if P.scaled:
        check_norm(table, z.mean, z.squares, eps, W, P)
    queue = fetch_ahead(weights, SKIPPED if COUNT > 0 else 2 * BLOCKS, W, P)

    if COUNT > 0:
        left_mask, left_peak = scaled_mask(left, P)
        right_mask, right_peak = left_mask, left_peak
        if MASKS == 2:
            right_mask, right_peak = scaled_mask(right, P)
        if P.scaled:
            if tl.program_id(0) == 0:
                publish_unscale(table, tl.arange(0, P.hidden.block), tl.arange(0, W.block), left_peak, right_peak, n, P)
        for side in range(2):
            planes = tl.where(side == 0, a, b)
            mask = left_mask if MASKS == 1 else tl.where(side == 0, left_mask, right_mask)
            for step in range((COUNT + ROWS // 2 - 1) // (ROWS // 2)):
                value, gate, queue = value_and_gate(weights, table, side * BLOCKS + SKIPPED + step, queue, z, P)
                value = value * mask[None, :] * gate
                if SELECT:
                    value = tl.where(mask[None, :] == 0.0, 0.0, value)
                parts, channels = split_side(value, DTYPE, P.parts), step * (ROWS // 2) + tl.arange(0, ROWS // 2)
                for part in tl.static_range(tl.constexpr(P.parts)):
                    first_plane = planes + part * batch.to(tl.int64) * COUNT * area
                    store_planes(first_plane, tile, area, channels, parts[part], COUNT, True)
            if P.hidden.size > COUNT:
                queue = fetch_ahead(weights, BLOCKS + SKIPPED, W, P)

    if logits is not None:
        if band is not None:
            logits, area = logits - band.first, band.places
        for index in range((P.output_row - P.gate_row) // ROWS):
            rows = index * ROWS + tl.arange(0, ROWS)
            scale, bias = scale_and_bias(table, P.gate_row + rows, P)
            raw, queue = product(weights, 2 * BLOCKS + index, queue, z, W, P)
            stored = encode_exponents(raw, scale[:, None], bias[:, None], logits.dtype.element_ty)
            store_planes(logits, tile, area, rows, stored, P.gate_width, True)
