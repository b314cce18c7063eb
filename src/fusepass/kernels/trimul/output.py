"""Stage 3: out = (LN(t) · σ(g)) Wo or (LN(t) Wo) · σ(g), times `keep`, plus a residual.

t is [B, H, pitch, pitch] and out is a contiguous [B, N, N, C]. The plan says where the logits g come from.
"""

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul.operands import ROWS, fetch_ahead, product, scale_and_bias, split
from fusepass.kernels.trimul.project import logit_unit
from fusepass.kernels.trimul.tokens import (
    centered,
    load_channels,
    load_planes,
    locate,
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
def product_chunk(t, table, tile, area, channels, OURS: tl.constexpr, P: tl.constexpr):
    values = load_planes(t, tile, area, channels, P.hidden.size, OURS).to(tl.float32)
    if OURS and P.scaled:
        values *= tl.load(table + P.unscale_at + channels, channels < P.hidden.padded, 0.0)[:, None]
    return values


@triton.jit
def load_logits(logits, tile, area, channels, P: tl.constexpr):
    if P.gate_from == "rows":
        values = load_channels(logits, tile, channels, P.gate_width)
    else:
        values = load_planes(logits, tile, area, channels, P.gate_width, True)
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
def _first_gate_inputs(logits, table, tile, area, channels, P: tl.constexpr):
    gamma, beta = tl.load(table + P.norm_at + channels), tl.load(table + P.norm_at + P.hidden.padded + channels)
    return gamma, beta, gate_affine(table, channels, P), load_logits(logits, tile, area, channels, P)


@triton.jit
def normalized_product(
    t, area, logits, logit_area, table, tile, eps, record, DTYPE: tl.constexpr, OURS: tl.constexpr, P: tl.constexpr
):
    """What Wo multiplies, as operands of [chunk, tokens]."""
    W: tl.constexpr = P.hidden
    mean = tl.zeros(tile.i.shape, tl.float32)
    squares = mean
    if W.chunks == 1:
        if P.gate == "first":  # asked for now, so that they arrive together with t
            gamma, beta, affine, raw = _first_gate_inputs(logits, table, tile, logit_area, tl.arange(0, W.chunk), P)
        values = product_chunk(t, table, tile, area, tl.arange(0, W.chunk), OURS, P)
        mean, squares = merge_moments(mean, squares, values, 0, False, W)
    else:
        for first in range(0, W.padded, W.chunk):
            chunk = product_chunk(t, table, tile, area, first + tl.arange(0, W.chunk), OURS, P)
            mean, squares = merge_moments(mean, squares, chunk, first, False, W)
    factor = norm_factor(squares, eps, tile.valid, W, P)
    if record is not None:
        record_moments(record, tile, mean, factor, P)
    operands = ()
    for step in tl.static_range(tl.constexpr(W.chunks)):
        channels = step * W.chunk + tl.arange(0, W.chunk)
        if W.chunks > 1:
            if P.gate == "first":
                gamma, beta, affine, raw = _first_gate_inputs(logits, table, tile, logit_area, channels, P)
            values = product_chunk(t, table, tile, area, channels, OURS, P)
        normed = centered(values, mean, step * W.chunk, W) * factor
        gate = opened(raw, affine) if P.gate == "first" else 1.0
        if record is not None:
            own = with_affine(normed, table + P.affine_at + 2 * P.dim.padded, channels, W, P)
            record_normed(record, tile, channels, own * gate, W, P)
        if P.gate == "first":
            normed = (normed * gamma[:, None] + beta[:, None]) * gate
        operands += (split(normed, DTYPE, P.parts),)
    return operands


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
def update_and_gate(weights, table, block, queue, normed, z, logits, tile, logit_area, P: tl.constexpr):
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
        raw = load_logits(logits, tile, logit_area, channels, P)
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
    logit_area = area
    if band is not None:
        logits, logit_area = logits - band.first, band.places
    z = normalized_input(x, tile, x_eps, table, None, DTYPE, P) if P.gate_from == "recomputed" else ()
    normed = normalized_product(t, area, logits, logit_area, table, tile, eps, None, DTYPE, OURS, P)
    queue = fetch_ahead(output_weights(weights, P), 0, tl.constexpr(P.hidden), P)

    for block in range((P.rows - P.output_row) // ROWS):
        channels = block * ROWS + tl.arange(0, ROWS)
        if residual is not None:
            added = load_channels(residual, tile, channels, C)
        factor = 1.0 if keep is None else load_keep(keep, tile, channels, KEEP_BY_CHANNEL, P)
        result, gate, queue = update_and_gate(weights, table, block, queue, normed, z, logits, tile, logit_area, P)
        result = result * gate * factor
        if residual is not None:
            result += added.to(tl.float32)
        store_channels(out, tile, channels, result, C)
