"""Stage 3: out = (LN(t) · σ(g)) Wo or (LN(t) Wo) · σ(g), plus a residual.

t is [B, H, pitch, pitch] and out is a contiguous [B, N, N, C]. The plan says where the logits g come from.
"""

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul.operands import (
    ROWS,
    fetch_ahead,
    product,
    scale_and_bias,
    split,
)
from fusepass.kernels.trimul.project import logit_unit
from fusepass.kernels.trimul.tokens import centered, load_channels, locate, merge_moments, norm_factor, normalized_input


@triton.jit
def _load_planes(planes, tile, area, channels, WIDTH: tl.constexpr, WHOLE: tl.constexpr):
    """[channels, tokens]. `WHOLE` says that no tile reaches past the end of its plane."""
    places = tile.start + tl.arange(0, tile.i.shape[0])[None, :]
    pointers = planes + (tile.batch * WIDTH + channels)[:, None] * area + places
    if WHOLE and WIDTH % channels.shape[0] == 0:
        values = tl.load(pointers)
    elif WHOLE:
        values = tl.load(pointers, (channels < WIDTH)[:, None], 0.0)
    else:
        values = tl.load(pointers, (channels < WIDTH)[:, None] & (places < area), 0.0)
    return values


@triton.jit
def _product_chunk(t, table, tile, area, first, OURS: tl.constexpr, P: tl.constexpr):
    channels = first + tl.arange(0, P.hidden.chunk)
    values = _load_planes(t, tile, area, channels, P.hidden.size, OURS).to(tl.float32)
    if OURS and P.scaled:
        values *= tl.load(table + P.unscale_at + channels)[:, None]
    return values


@triton.jit
def _load_logits(logits, tile, area, channels, P: tl.constexpr):
    if P.gate_from == "rows":
        values = load_channels(logits, tile, channels, P.gate_width)
    else:
        values = _load_planes(logits, tile, area, channels, P.gate_width, True)
    return values


@triton.jit
def _gate_affine(table, channels, P: tl.constexpr):
    """What turns `_load_logits`, or the gate's `product`, into the exponent of its sigmoid."""
    if P.gate_from == "rows":
        scale, bias = tl.full(channels.shape, NEGATIVE_LOG2E, tl.float32), tl.zeros(channels.shape, tl.float32)
    else:
        packed = channels if P.gate == "last" else tl.minimum(channels, P.gate_width - 1)
        scale, bias = scale_and_bias(table, P.gate_row + packed, P)
        if P.gate_from == "planes":
            scale *= logit_unit(P)
    return scale, bias


@triton.jit
def _gate(logits, affine):
    return sigmoid_of_exponent(logits.to(tl.float32) * affine[0][:, None] + affine[1][:, None])


@triton.jit
def _first_gate_inputs(logits, table, tile, area, channels, P: tl.constexpr):
    gamma, beta = tl.load(table + P.norm_at + channels), tl.load(table + P.norm_at + P.hidden.padded + channels)
    return gamma, beta, _gate_affine(table, channels, P), _load_logits(logits, tile, area, channels, P)


@triton.jit
def _normalized_product(t, logits, table, tile, area, eps, DTYPE: tl.constexpr, OURS: tl.constexpr, P: tl.constexpr):
    """What Wo multiplies, as operands of [chunk, tokens]."""
    W: tl.constexpr = P.hidden
    mean = tl.zeros(tile.i.shape, tl.float32)
    squares = mean
    if W.chunks == 1:
        if P.gate == "first":  # asked for now, so that they arrive together with t
            gamma, beta, affine, raw = _first_gate_inputs(logits, table, tile, area, tl.arange(0, W.chunk), P)
        values = _product_chunk(t, table, tile, area, 0, OURS, P)
        mean, squares = merge_moments(mean, squares, values, 0, False, W)
    else:
        for first in range(0, W.padded, W.chunk):
            chunk = _product_chunk(t, table, tile, area, first, OURS, P)
            mean, squares = merge_moments(mean, squares, chunk, first, False, W)
    factor = norm_factor(squares, eps, tile.valid, W, P)
    operands = ()
    for step in tl.static_range(tl.constexpr(W.chunks)):
        channels = step * W.chunk + tl.arange(0, W.chunk)
        if W.chunks > 1:
            if P.gate == "first":
                gamma, beta, affine, raw = _first_gate_inputs(logits, table, tile, area, channels, P)
            values = _product_chunk(t, table, tile, area, step * W.chunk, OURS, P)
        normed = centered(values, mean, step * W.chunk, W) * factor
        if P.gate == "first":
            normed = (normed * gamma[:, None] + beta[:, None]) * _gate(raw, affine)
        operands += (split(normed, DTYPE, P.parts),)
    return operands


@triton.jit(do_not_specialize=["n", "pitch"])
def output(
    t, eps, x, x_eps, logits, residual, weights, table, out, n, pitch, area, OURS: tl.constexpr, P: tl.constexpr
):
    """`OURS` says that t comes from `contract`: padded, and scaled as the table says."""
    DTYPE: tl.constexpr = weights.dtype.element_ty
    DIM: tl.constexpr = P.dim
    HIDDEN: tl.constexpr = P.hidden
    C: tl.constexpr = DIM.size
    tile = locate(tl.program_id(0), n, pitch, P.output_tokens)
    if P.gate_from == "recomputed":
        z = normalized_input(x, tile, x_eps, DTYPE, P)
    normed = _normalized_product(t, logits, table, tile, area, eps, DTYPE, OURS, P)
    output_weights = weights + P.output_row * P.dim.padded
    queue = fetch_ahead(output_weights, 0, HIDDEN, P)
    starts = out + ((tile.batch * n + tile.i) * n + tile.j) * C

    for block in range((P.rows - P.output_row) // ROWS):
        channels = block * ROWS + tl.arange(0, ROWS)
        scale, bias = scale_and_bias(table, P.output_row + channels, P)
        if P.gate == "last":
            affine = _gate_affine(table, channels, P)
        if residual is not None:
            added = load_channels(residual, tile, channels, C)
        if P.gate_from == "recomputed":
            gate_block = P.gate_row // ROWS + block
            raw, _ = product(weights, gate_block, fetch_ahead(weights, gate_block, DIM, P), z, DIM, P)
        elif P.gate == "last":
            raw = _load_logits(logits, tile, area, channels, P)
        result, queue = product(output_weights, block, queue, normed, HIDDEN, P)
        result = result * scale[:, None] + bias[:, None]
        if P.gate == "last":
            result *= _gate(raw, affine)
        if residual is not None:
            result += added.to(tl.float32)
        inside = tile.valid[None, :]
        if C % ROWS != 0:
            inside &= (channels < C)[:, None]
        tl.store(starts[None, :] + channels[:, None], result.to(out.dtype.element_ty), inside)
