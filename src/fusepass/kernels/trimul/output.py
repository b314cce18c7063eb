"""Stage 3: out = (LN(t) · σ(g)) Wo or (LN(t) Wo) · σ(g), times `keep`, plus a residual.

t is [B, H, pitch, pitch] and out is a contiguous [B, N, N, C]. The plan says where the logits g come from.
"""

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import sigmoid_of_exponent
from fusepass.kernels.trimul.logits import gates_of
from fusepass.kernels.trimul.operands import ROWS, fetch_ahead, product, scale_and_bias, split
from fusepass.kernels.trimul.ranges import check_norm, check_product, check_update, find_limits, load_limits
from fusepass.kernels.trimul.tokens import (
    Normed,
    amplified,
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
def load_logits(logits, tile, area, channels, P: tl.constexpr):
    """[channels, tokens], for `gates_of`."""
    if P.gate_from == "rows":
        values = load_channels(logits, tile, channels, P.gate_width)
    else:
        values = load_planes(logits, tile, area, channels, P.gate_width, True)
    return values


@triton.jit
def _first_gate_inputs(logits, table, tile, area, channels, P: tl.constexpr):
    gamma, beta = tl.load(table + P.norm_at + channels), tl.load(table + P.norm_at + P.hidden.padded + channels)
    return gamma, beta, load_logits(logits, tile, area, channels, P)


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
    squares, largest = mean, mean
    if W.chunks == 1:
        channels = tl.arange(0, W.chunk)
        if P.gate == "first":  # asked for now, so that they arrive together with t
            gamma, beta, raw = _first_gate_inputs(logits, table, tile, logit_area, channels, P)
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
                gamma, beta, raw = _first_gate_inputs(logits, table, tile, logit_area, channels, P)
            values = product_chunk(t, table, tile, area, channels, OURS, SAVED, P)
        normed = centered(values, mean, step * W.chunk, W) * factor
        gate = gates_of(raw, P) if P.gate == "first" else 1.0
        if record is not None:
            own = with_affine(normed * scale, table + P.affine_at + 2 * P.dim.padded, channels, W, P)
            record_normed(record, tile, channels, own * gate, W, P)
        if P.gate == "first":
            normed = (normed * gamma[:, None] + beta[:, None]) * gate
        operands += (split(normed, DTYPE, P.parts),)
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
def update_and_gate(weights, table, block, queue, normed, z, logits, tile, area, P: tl.constexpr):
    """[ROWS, tokens] of the output layer, and of the gate after it: 1 where there is none."""
    DIM: tl.constexpr = P.dim
    HIDDEN: tl.constexpr = P.hidden
    channels = block * ROWS + tl.arange(0, ROWS)
    scale, bias = scale_and_bias(table, P.output_row + channels, P)
    if P.gate_from == "recomputed":
        gate_block = P.gate_row // ROWS + block
        gate_scale, gate_bias = scale_and_bias(table, P.gate_row + channels, P)
        raw, _ = product(weights, gate_block, fetch_ahead(weights, gate_block, DIM, P), z, DIM, P)
    elif P.gate == "last":
        raw = load_logits(logits, tile, area, channels, P)
    update, queue = product(output_weights(weights, P), block, queue, normed, HIDDEN, P)
    if P.gate_from == "recomputed":
        gate = sigmoid_of_exponent(raw * gate_scale[:, None] + gate_bias[:, None])
    else:
        gate = gates_of(raw, P) if P.gate == "last" else 1.0
    return update * scale[:, None] + bias[:, None], gate, queue


@triton.jit(do_not_specialize=["n", "pitch"])
def fusepass_trimul_out_fwd(
    t, eps, x, x_eps, logits, keep, residual, weights, table, out, n, pitch, area, band,
    KEEP_BY_CHANNEL: tl.constexpr, OURS: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """From one tile of t to the result: the norm, the output layer, the gate and the residual.

    `OURS` says that t comes from `contract`: padded, and scaled as the table says.
    """
    DTYPE: tl.constexpr = weights.dtype.element_ty
    C: tl.constexpr = P.dim.size
    tile = locate(tl.program_id(0), n, pitch, band, P.output_tokens)
    if P.scaled and OURS:  # asked for now, so that they arrive together with t
        limits = load_limits(table, P)
    elif P.scaled:
        limits = find_limits(table, 0.0, tl.arange(0, P.dim.block), tl.arange(0, P.hidden.block), P)
    logit_area = area
    if band is not None:
        logits, logit_area = logits - band.first, band.places
    z = normalized_input(x, tile, x_eps, table, None, None, DTYPE, P) if P.gate_from == "recomputed" else ()
    normed = normalized_product(t, area, logits, logit_area, table, tile, eps, None, None, DTYPE, OURS, P)
    queue = fetch_ahead(output_weights(weights, P), 0, tl.constexpr(P.hidden), P)
    if OURS and P.scaled:
        scales = token_scales(table, tile, area, tl.arange(0, P.output_tokens), P)
        check_product(table, scales, tile, normed.mean, normed.squares, eps, limits, P)
    elif P.scaled:
        check_norm(table, normed.mean, normed.squares, eps, tl.constexpr(P.hidden), P)

    for block in range((P.rows - P.output_row) // ROWS):
        channels = block * ROWS + tl.arange(0, ROWS)
        if residual is not None:
            added = load_channels(residual, tile, channels, C)
        factor = 1.0 if keep is None else load_keep(keep, tile, channels, KEEP_BY_CHANNEL, P)
        update, gate, queue = update_and_gate(weights, table, block, queue, normed, z, logits, tile, logit_area, P)
        result = update * gate * factor
        if residual is not None:
            result += added.to(tl.float32)
        store_channels(out, tile, channels, result, C)
        if P.scaled and P.gate == "first":
            if block == 0:  # one block is enough to clear ordinary data
                check_update(table, tile, tl.max(tl.abs(update), 0), normed.squares, limits, P)
