"""The output projection, (LN(t) · σ(g)) Wo or (LN(t) Wo) · σ(g), times `keep`, plus a residual; its gate's backward.

t is [B, H, pitch, pitch]: padded and scaled if the call has a front, and otherwise as given. The result is a
contiguous [B, N, N, C]. `Config.gate_from` says where the logits g come from.
"""

import triton
import triton.language as tl

from fusepass.kernels.parts import split
from fusepass.kernels.sigmoid import sigmoid_of_exponent
from fusepass.kernels.trimul.layer_norm import (
    Normed,
    centered,
    finish_moments,
    merge_largest,
    merge_moments,
    normalized_input,
    record_normed,
    with_affine,
)
from fusepass.kernels.trimul.logits import gates_of
from fusepass.kernels.trimul.mma import ROWS, TOP, fetch_ahead, output_weights, product, scale_and_bias
from fusepass.kernels.trimul.pack import TINY
from fusepass.kernels.trimul.range_checks import (
    REDO,
    check_norm,
    check_product,
    check_update,
    fell_back,
    find_limits,
    least_deviation,
    load_limits,
    raise_flag,
    token_scales,
)
from fusepass.kernels.trimul.tiles import (
    as_pairs,
    load_channels,
    load_planes,
    locate,
    store_channels,
    store_pairs,
    token_pointers,
)

CROP_TOKENS = tl.constexpr(256)  # in a tile of `fusepass_trimul_crop`
_CHUNK = tl.constexpr(16)  # channels that it crops at once


@triton.jit
def load_t(t, table, tile, area, channels, SAVED: tl.constexpr, CFG: tl.constexpr):
    """Loads [channels, tokens] of t, unscaled. One that is `SAVED` for the backward has a scale for each token too."""
    values = load_planes(t, tile, area, channels, CFG.hidden.size, CFG.has_front).to(tl.float32)
    if CFG.has_front and CFG.scaled:
        values *= tl.load(table + CFG.unscale_at + channels, channels < CFG.hidden.padded, 0.0)[:, None]
        if SAVED:
            values *= tl.load(token_scales(table, tile, area, tl.arange(0, tile.i.shape[0]), CFG))[None, :]
    return values


@triton.jit
def load_logits(logits, tile, area, channels, CFG: tl.constexpr):
    """Loads [channels, tokens] of the output gate's logits, for `gates_of`."""
    if CFG.gate_from == "rows":
        values = load_channels(logits, tile, channels, CFG.gate_width)
    else:
        values = load_planes(logits, tile, area, channels, CFG.gate_width, True)
    return values


@triton.jit
def _first_gate_inputs(logits, table, tile, area, channels, CFG: tl.constexpr):
    """Loads the γ and β of t's norm, and the logits of a gate that comes first."""
    gamma, beta = tl.load(table + CFG.norm_at + channels), tl.load(table + CFG.norm_at + CFG.hidden.padded + channels)
    return gamma, beta, load_logits(logits, tile, area, channels, CFG)


@triton.jit
def _normalized_t(
    t, area, logits, logit_area, table, tile, eps, record, amplify, DTYPE: tl.constexpr, CFG: tl.constexpr
):
    """What Wo multiplies: LN(t), times a gate that comes first. Only the backward has `record` and `amplify`."""
    W: tl.constexpr = CFG.hidden
    SAVED: tl.constexpr = record is not None
    REFINE: tl.constexpr = W.size < W.padded or (not CFG.has_front and t.dtype.element_ty == tl.float32)
    mean = tl.zeros(tile.i.shape, tl.float32)
    squares, largest = mean, mean
    if W.chunks == 1:
        channels = tl.arange(0, W.chunk)
        if CFG.gate == "first":  # asked for now, so that they arrive together with t
            gamma, beta, raw = _first_gate_inputs(logits, table, tile, logit_area, channels, CFG)
        values = load_t(t, table, tile, area, channels, SAVED, CFG)
        mean, squares = merge_moments(mean, squares, values, 0, REFINE, W)
        largest = merge_largest(largest, values, amplify)
    else:
        for first in range(0, W.padded, W.chunk):
            chunk = load_t(t, table, tile, area, first + tl.arange(0, W.chunk), SAVED, CFG)
            mean, squares = merge_moments(mean, squares, chunk, first, REFINE, W)
            largest = merge_largest(largest, chunk, amplify)
    factor, scale = finish_moments(mean, squares, largest, eps, tile, record, amplify, W, CFG)
    operands = ()
    for step in tl.static_range(tl.constexpr(W.chunks)):
        channels = step * W.chunk + tl.arange(0, W.chunk)
        if W.chunks > 1:
            if CFG.gate == "first":
                gamma, beta, raw = _first_gate_inputs(logits, table, tile, logit_area, channels, CFG)
            values = load_t(t, table, tile, area, channels, SAVED, CFG)
        normed = centered(values, mean, step * W.chunk, W) * factor
        gate = gates_of(raw, CFG) if CFG.gate == "first" else 1.0
        if record is not None:
            own = with_affine(normed * scale, table + CFG.affine_at + 2 * CFG.dim.padded, channels, W, CFG)
            record_normed(record, tile, channels, own * gate, W, CFG)
        if CFG.gate == "first":
            normed = (normed * gamma[:, None] + beta[:, None]) * gate
        operands += (split(normed, DTYPE, CFG.parts),)
    return Normed(operands, scale, mean, squares)


@triton.jit
def load_keep(keep, tile, channels, BY_CHANNEL: tl.constexpr, CFG: tl.constexpr):
    """Loads [channels, tokens] of `keep`, or [1, tokens] if it is the same in all channels."""
    if BY_CHANNEL:
        values = load_channels(keep, tile, channels, CFG.dim.size)
    else:
        values = tl.load(token_pointers(keep, tile), tile.valid, 0.0)[None, :]
    return values.to(tl.float32)


@triton.jit
def _update_and_gate(weights, table, block, queue, normed, z, logits, tile, area, CFG: tl.constexpr):
    """[ROWS, tokens] of the output layer, and of the gate after it: 1 where there is none."""
    DIM: tl.constexpr = CFG.dim
    HIDDEN: tl.constexpr = CFG.hidden
    channels = block * ROWS + tl.arange(0, ROWS)
    scale, bias = scale_and_bias(table, CFG.output_row + channels, CFG)
    if CFG.gate_from == "recomputed":
        gate_block = CFG.gate_row // ROWS + block
        gate_scale, gate_bias = scale_and_bias(table, CFG.gate_row + channels, CFG)
        raw, _ = product(weights, gate_block, fetch_ahead(weights, gate_block, DIM, CFG), z, DIM, CFG)
    elif CFG.gate == "last":
        raw = load_logits(logits, tile, area, channels, CFG)
    update, queue = product(output_weights(weights, CFG), block, queue, normed, HIDDEN, CFG)
    if CFG.gate_from == "recomputed":
        gate = sigmoid_of_exponent(raw * gate_scale[:, None] + gate_bias[:, None])
    else:
        gate = gates_of(raw, CFG) if CFG.gate == "last" else 1.0
    return update * scale[:, None] + bias[:, None], gate, queue


@triton.jit(do_not_specialize=["n", "pitch"])
def fusepass_trimul_out_fwd(
    t, eps, x, x_eps, logits, keep, residual, weights, table, out, n, pitch, area, band,
    KEEP_BY_CHANNEL: tl.constexpr, CFG: tl.constexpr,
):  # fmt: skip
    """From one tile of t to the result: the norm, the output layer, the gate and the residual."""
    DTYPE: tl.constexpr = weights.dtype.element_ty
    C: tl.constexpr = CFG.dim.size
    tile = locate(tl.program_id(0), n, pitch, band, CFG.out_tokens)
    if CFG.scaled and CFG.has_front:  # asked for now, so that they arrive together with t
        limits = load_limits(table, CFG)
    elif CFG.scaled:
        limits = find_limits(table, 0.0, tl.arange(0, CFG.dim.block), tl.arange(0, CFG.hidden.block), CFG)
    logit_area = area
    if band is not None:
        logits, logit_area = logits - band.first, band.places
    z = normalized_input(x, tile, x_eps, table, None, None, DTYPE, CFG) if CFG.gate_from == "recomputed" else ()
    normed = _normalized_t(t, area, logits, logit_area, table, tile, eps, None, None, DTYPE, CFG)
    queue = fetch_ahead(output_weights(weights, CFG), 0, tl.constexpr(CFG.hidden), CFG)
    if CFG.has_front and CFG.scaled:
        scales = token_scales(table, tile, area, tl.arange(0, CFG.out_tokens), CFG)
        check_product(table, scales, tile, normed.mean, normed.squares, eps, limits, CFG)
    elif CFG.scaled:
        check_norm(table, normed.mean, normed.squares, eps, tl.constexpr(CFG.hidden), CFG)

    for block in range(CFG.output_rows // ROWS):
        channels = block * ROWS + tl.arange(0, ROWS)
        if residual is not None:
            added = load_channels(residual, tile, channels, C)
        factor = 1.0 if keep is None else load_keep(keep, tile, channels, KEEP_BY_CHANNEL, CFG)
        update, gate, queue = _update_and_gate(weights, table, block, queue, normed, z, logits, tile, logit_area, CFG)
        result = update * gate * factor
        if residual is not None:
            result += added.to(tl.float32)
        store_channels(out, tile, channels, result, C)
        if CFG.scaled and CFG.gate == "first":
            if block == 0:  # one block is enough to clear ordinary data
                check_update(table, tile, tl.max(tl.abs(update), 0), normed.squares, limits, CFG)


@triton.jit(do_not_specialize=["n", "pitch"])
def fusepass_trimul_out_gate_bwd(
    dy, t, eps, x, x_eps, logits, keep, weights, table, record, d_update, d_logits, n, pitch, area,
    KEEP_BY_CHANNEL: tl.constexpr, CFG: tl.constexpr,
):  # fmt: skip
    """From dy to the gradients of the output layer's result and of a last gate's logits. It records the norm.

    `d_update` is None where it would be a copy of dy. A first gate is left to `fusepass_trimul_layer_norm_bwd`.
    """
    DTYPE: tl.constexpr = weights.dtype.element_ty
    C: tl.constexpr = CFG.dim.size
    tile = locate(tl.program_id(0), n, pitch, None, CFG.out_tokens)
    amplify = fell_back(table, CFG) if CFG.scaled and CFG.gate == "last" else None
    z = normalized_input(x, tile, x_eps, table, None, amplify, DTYPE, CFG) if CFG.gate_from == "recomputed" else ()
    normed = _normalized_t(t, area, logits, area, table, tile, eps, record, amplify, DTYPE, CFG)
    if d_update is not None:
        queue = fetch_ahead(output_weights(weights, CFG), 0, tl.constexpr(CFG.hidden), CFG)
        for block in range(CFG.output_rows // ROWS):
            channels = block * ROWS + tl.arange(0, ROWS)
            loaded = load_channels(dy, tile, channels, C)
            factor = 1.0 if keep is None else load_keep(keep, tile, channels, KEEP_BY_CHANNEL, CFG)
            if CFG.gate == "last":
                update, gate, queue = _update_and_gate(weights, table, block, queue, normed, z, logits, tile, area, CFG)
                gradient = loaded.to(tl.float32) * factor * gate
                if d_logits is not None:
                    store_channels(d_logits, tile, channels, gradient * update * (1.0 - gate), C)
            else:
                gradient = loaded.to(tl.float32) * factor
            store_channels(d_update, tile, channels, gradient, C)


@triton.jit
def _is_live(table, channels, CFG: tl.constexpr):
    """Whether neither a nor b has only zero weights in these channels."""
    units, inside = table + CFG.unit_at + channels, channels < CFG.hidden.size
    return tl.minimum(tl.load(units, inside, 0.0), tl.load(units + CFG.side_rows // 2, inside, 0.0)) > 2 * TINY / TOP


@triton.jit(do_not_specialize=["n"])
def fusepass_trimul_crop(t, table, out, n, pitch, area, CFG: tl.constexpr):
    """Where t is the result, copies it to a contiguous [B, H, N, N], without its padding and its scale.

    The model may go on to magnify any channel, so each one is checked for underflow, and not only each token.
    """
    H: tl.constexpr = CFG.hidden.size
    tile = locate(tl.program_id(0), n, pitch, None, CROP_TOKENS)
    total, squares = tl.zeros((_CHUNK, CROP_TOKENS), tl.float32), tl.zeros((_CHUNK, CROP_TOKENS), tl.float32)
    underflows = tl.zeros((_CHUNK,), tl.int1)
    for first in range(0, H, _CHUNK):
        channels = first + tl.arange(0, _CHUNK)
        values = load_planes(t, tile, area, channels, H, True).to(tl.float32)
        if CFG.scaled:
            underflows |= (tl.max(tl.abs(values), 1) < least_deviation(CFG)) & _is_live(table, channels, CFG)
            values *= tl.load(table + CFG.unscale_at + channels)[:, None]
            total += values
            squares += values * values
        store_pairs(as_pairs(out, H, n), tile, tile.valid, channels, values, H)
    if CFG.scaled:
        mean, squares = tl.sum(total, 0) * (1.0 / H), tl.sum(squares, 0)
        scales = token_scales(table, tile, area, tl.arange(0, CROP_TOKENS), CFG)
        check_product(table, scales, tile, mean, squares - mean * mean * H, 0.0, load_limits(table, CFG), CFG)
        # A channel of fewer tokens that are not masked can be small by chance.
        raise_flag(table, REDO, underflows & (tl.sum((squares > 0.0).to(tl.int32), 0) >= 4), CFG)
