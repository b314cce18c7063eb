"""Stage 3: out = (LN(t) · σ(g)) Wo or (LN(t) Wo) · σ(g), times `keep`, plus a residual.

t is [B, H, pitch, pitch] and out is a contiguous [B, N, N, C]. The plan says where the logits g come from.
"""

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul.operands import ROWS, fetch_ahead, product, scale_and_bias, split
from fusepass.kernels.trimul.project import logit_unit
from fusepass.kernels.trimul.ranges import (
    check_gates,
    check_norm,
    check_product,
    check_update,
    fell_back,
    from_fixed_point,
    least_updates,
    load_limits,
)
from fusepass.kernels.trimul.tokens import (
    Normed,
    amplified,
    as_pairs,
    centered,
    load_channels,
    load_planes,
    locate,
    merge_largest,
    merge_moments,
    norm_factor,
    normalized_input,
    record_moments,
    record_normed,
    store_channels,
    store_pairs,
    token_pointers,
    with_affine,
)


@triton.jit
def token_scales(table, tile, area, offsets, P: tl.constexpr):
    """Where the scales of the tokens at these `offsets` in a tile lie."""
    return table + P.planes_at + tile.batch * area + tile.start + offsets


@triton.jit
def product_chunk(t, table, tile, area, channels, OURS: tl.constexpr, SAVED: tl.constexpr, P: tl.constexpr):
    """[channels, tokens] of t. The backward finds one that is `SAVED` with a scale for each token as well."""
    values = load_planes(t, tile, area, channels, P.hidden.size, OURS).to(tl.float32)
    if OURS and P.scaled:
        values *= tl.load(table + P.unscale_at + channels, channels < P.hidden.padded, 0.0)[:, None]
        if SAVED:
            values *= tl.load(token_scales(table, tile, area, tl.arange(0, tile.i.shape[0]), P))[None, :]
    return values


@triton.jit
def load_logits(logits, table, tile, area, channels, SAVED: tl.constexpr, P: tl.constexpr):
    """[channels, tokens]. Those that are `SAVED` for the backward may come from the fallback."""
    if P.gate_from == "rows":
        values = load_channels(logits, tile, channels, P.gate_width)
    else:
        values = load_planes(logits, tile, area, channels, P.gate_width, True)
        if SAVED and P.half_logits:
            values = tl.where(fell_back(table, P), from_fixed_point(values), values.to(tl.float32))
    return values


@triton.jit
def gate_affine(table, channels, P: tl.constexpr):
    """What turns `load_logits`, or the gate's `product`, into the exponent of its sigmoid."""
    if P.gate_from == "rows":
        scale, bias = tl.full(channels.shape, NEGATIVE_LOG2E, tl.float32), tl.zeros(channels.shape, tl.float32)
    else:
        packed = channels if P.gate == "last" else tl.minimum(channels, P.gate_width - 1)
        scale, bias = scale_and_bias(table, P.gate_row + packed, P)
        if P.gate_from == "planes":
            scale *= logit_unit(P)
    return scale, bias


@triton.jit
def opened(logits, affine):
    return sigmoid_of_exponent(logits.to(tl.float32) * affine[0][:, None] + affine[1][:, None])


@triton.jit
def widest_gate(gates, channels, P: tl.constexpr):
    """Each token's largest, leaving out the channels that pad them."""
    if P.gate_width % channels.shape[0] != 0:
        gates = tl.where((channels < P.gate_width)[:, None], gates, 0.0)
    return tl.max(gates, 0)


@triton.jit
def _first_gate_inputs(logits, table, tile, area, channels, SAVED: tl.constexpr, P: tl.constexpr):
    gamma, beta = tl.load(table + P.norm_at + channels), tl.load(table + P.norm_at + P.hidden.padded + channels)
    return gamma, beta, gate_affine(table, channels, P), load_logits(logits, table, tile, area, channels, SAVED, P)


@triton.jit
def normalized_product(
    t, area, logits, logit_area, table, tile, eps, record, amplify,
    DTYPE: tl.constexpr, OURS: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """What Wo multiplies. The backward passes a `record`, and may ask for it `amplified`."""
    W: tl.constexpr = P.hidden
    SAVED: tl.constexpr = record is not None
    REFINE: tl.constexpr = W.size < W.padded or (not OURS and t.dtype.element_ty == tl.float32)
    mean = tl.zeros(tile.i.shape, tl.float32)
    squares, largest, widest = mean, mean, mean
    if W.chunks == 1:
        channels = tl.arange(0, W.chunk)
        if P.gate == "first":  # asked for now, so that they arrive together with t
            gamma, beta, affine, raw = _first_gate_inputs(logits, table, tile, logit_area, channels, SAVED, P)
        values = product_chunk(t, table, tile, area, channels, OURS, SAVED, P)
        mean, squares = merge_moments(mean, squares, values, 0, REFINE, W)
        largest = merge_largest(largest, values, amplify)
    else:
        for first in range(0, W.padded, W.chunk):
            chunk = product_chunk(t, table, tile, area, first + tl.arange(0, W.chunk), OURS, SAVED, P)
            mean, squares = merge_moments(mean, squares, chunk, first, REFINE, W)
            largest = merge_largest(largest, chunk, amplify)
    factor = norm_factor(squares, eps, tile.valid, W, P)
    if record is not None:
        record_moments(record, tile, mean, factor, P)
    scale = 1.0
    if amplify is not None:
        factor, scale = amplified(factor, largest)
    operands = ()
    for step in tl.static_range(tl.constexpr(W.chunks)):
        channels = step * W.chunk + tl.arange(0, W.chunk)
        if W.chunks > 1:
            if P.gate == "first":
                gamma, beta, affine, raw = _first_gate_inputs(logits, table, tile, logit_area, channels, SAVED, P)
            values = product_chunk(t, table, tile, area, channels, OURS, SAVED, P)
        normed = centered(values, mean, step * W.chunk, W) * factor
        gate = opened(raw, affine) if P.gate == "first" else 1.0
        if P.gate == "first" and P.half_logits and not SAVED:
            widest = tl.maximum(widest, widest_gate(gate, channels, P))
        if record is not None:
            own = with_affine(normed * scale, table + P.affine_at + 2 * P.dim.padded, channels, W, P)
            record_normed(record, tile, channels, own * gate, W, P)
        if P.gate == "first":
            normed = (normed * gamma[:, None] + beta[:, None]) * gate
        operands += (split(normed, DTYPE, P.parts),)
    if P.gate == "first" and P.half_logits and not SAVED:
        check_gates(table, tile.valid, widest, P)
    return Normed(operands, scale, mean, squares)


@triton.jit
def load_keep(keep, tile, channels, BY_CHANNEL: tl.constexpr, P: tl.constexpr):
    if BY_CHANNEL:
        values = load_channels(keep, tile, channels, P.dim.size)
    else:
        values = tl.load(token_pointers(keep, tile), tile.valid, 0.0)[None, :]
    return values.to(tl.float32)


@triton.jit
def output_weights(weights, P: tl.constexpr):
    return weights + P.output_row * P.dim.padded


@triton.jit
def update_and_gate(weights, table, block, queue, normed, z, logits, tile, area, SAVED: tl.constexpr, P: tl.constexpr):
    """[ROWS, tokens] of the output layer, and of the gate after it: 1 where there is none."""
    DIM: tl.constexpr = P.dim
    HIDDEN: tl.constexpr = P.hidden
    channels = block * ROWS + tl.arange(0, ROWS)
    scale, bias = scale_and_bias(table, P.output_row + channels, P)
    if P.gate == "last":
        affine = gate_affine(table, channels, P)
    if P.gate_from == "recomputed":
        gate_block = P.gate_row // ROWS + block
        raw, _ = product(weights, gate_block, fetch_ahead(weights, gate_block, DIM, P), z, DIM, P)
    elif P.gate == "last":
        raw = load_logits(logits, table, tile, area, channels, SAVED, P)
    update, queue = product(output_weights(weights, P), block, queue, normed, HIDDEN, P)
    return update * scale[:, None] + bias[:, None], opened(raw, affine) if P.gate == "last" else 1.0, queue


@triton.jit(do_not_specialize=["n", "pitch"])
def output(
    t, eps, x, x_eps, logits, keep, residual, weights, table, out, n, pitch, area, band,
    KEEP_BY_CHANNEL: tl.constexpr, OURS: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """`OURS` says that t comes from `contract`: padded, and scaled as the table says."""
    DTYPE: tl.constexpr = weights.dtype.element_ty
    C: tl.constexpr = P.dim.size
    tile = locate(tl.program_id(0), n, pitch, band, P.output_tokens)
    if P.scaled and OURS:  # asked for now, so that they arrive together with t
        least_squares, least = load_limits(table, P)
    elif P.scaled and P.gate == "first":
        least = least_updates(table, tl.arange(0, P.dim.block), tl.arange(0, P.hidden.block), P)
    logit_area = area
    if band is not None:
        logits, logit_area = logits - band.first, band.places
    z = normalized_input(x, tile, x_eps, table, None, None, DTYPE, P) if P.gate_from == "recomputed" else ()
    normed = normalized_product(t, area, logits, logit_area, table, tile, eps, None, None, DTYPE, OURS, P)
    queue = fetch_ahead(output_weights(weights, P), 0, tl.constexpr(P.hidden), P)
    if OURS and P.scaled:
        scales = token_scales(table, tile, area, tl.arange(0, P.output_tokens), P)
        check_product(table, scales, tile.valid, normed.mean, normed.squares, eps, least_squares, P)
    elif P.scaled:
        check_norm(table, normed.mean, normed.squares, eps, tl.constexpr(P.hidden), P)

    for block in range((P.rows - P.output_row) // ROWS):
        channels = block * ROWS + tl.arange(0, ROWS)
        if residual is not None:
            added = load_channels(residual, tile, channels, C)
        factor = 1.0 if keep is None else load_keep(keep, tile, channels, KEEP_BY_CHANNEL, P)
        update, gate, queue = update_and_gate(
            weights, table, block, queue, normed, z, logits, tile, logit_area, False, P
        )
        result = update * gate * factor
        if residual is not None:
            result += added.to(tl.float32)
        store_channels(out, tile, channels, result, C)
        if P.scaled and P.gate == "first":
            if block == 0:  # one block is enough to clear ordinary data
                check_update(table, tile.valid, tl.max(tl.abs(update), 0), normed.squares, least, P)
        elif P.half_logits:
            if block == 0:
                check_gates(table, tile.valid, widest_gate(gate, channels, P), P)


@triton.jit(do_not_specialize=["n"])
def crop(t, table, out, n, pitch, area, TOKENS: tl.constexpr, P: tl.constexpr):
    """Where t is the result: as a contiguous [B, H, N, N], without its padding and its scale."""
    tile = locate(tl.program_id(0), n, pitch, None, TOKENS)
    squares = tl.zeros((TOKENS,), tl.float32)
    for first in range(0, P.hidden.size, 16):
        channels = first + tl.arange(0, 16)
        values = product_chunk(t, table, tile, area, channels, True, False, P)
        store_pairs(as_pairs(out, P.hidden.size, n), tile, tile.valid, channels, values, P.hidden.size)
        squares += tl.sum(values * values, 0)
    if P.scaled:
        scales = token_scales(table, tile, area, tl.arange(0, TOKENS), P)
        check_product(table, scales, tile.valid, 0.0, squares, 0.0, load_limits(table, P)[0], P)
