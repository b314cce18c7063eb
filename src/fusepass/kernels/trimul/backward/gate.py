"""Back through the gates, to the gradients of the linear layers' results.

Both kernels recompute as the forward does, from its packed weights, and record the norm that they recompute.
"""

import triton
import triton.language as tl

from fusepass.kernels.stagger import stagger
from fusepass.kernels.trimul.operands import ROWS, fetch_ahead
from fusepass.kernels.trimul.output import load_keep, normalized_product, output_weights, update_and_gate
from fusepass.kernels.trimul.project import load_mask, scaled_mask, value_and_gate
from fusepass.kernels.trimul.ranges import fell_back
from fusepass.kernels.trimul.tokens import load_channels, load_planes, locate, normalized_input, store_channels


@triton.jit(do_not_specialize=["n", "pitch"])
def fusepass_trimul_out_gate_bwd(
    dy, t, eps, x, x_eps, logits, keep, weights, table, record, d_update, d_logits, n, pitch, area,
    KEEP_BY_CHANNEL: tl.constexpr, OURS: tl.constexpr, TOKENS: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """From dy to the gradients of the output layer's result and of the output gate's logits.

    `d_update` is None where it would be a copy of dy.

    A gate that comes first is left to `fusepass_trimul_layer_norm_bwd`.
    """
    DTYPE: tl.constexpr = weights.dtype.element_ty
    C: tl.constexpr = P.dim.size
    tile = locate(tl.program_id(0), n, pitch, None, TOKENS)
    amplify = fell_back(table, P) if P.scaled and P.gate == "last" else None
    z = normalized_input(x, tile, x_eps, table, None, amplify, DTYPE, P) if P.gate_from == "recomputed" else ()
    normed = normalized_product(t, area, logits, area, table, tile, eps, record, amplify, DTYPE, OURS, P)
    if d_update is not None:
        queue = fetch_ahead(output_weights(weights, P), 0, tl.constexpr(P.hidden), P)
        for block in range((P.rows - P.output_row) // ROWS):
            channels = block * ROWS + tl.arange(0, ROWS)
            loaded = load_channels(dy, tile, channels, C)
            factor = 1.0 if keep is None else load_keep(keep, tile, channels, KEEP_BY_CHANNEL, P)
            if P.gate == "last":
                update, gate, queue = update_and_gate(weights, table, block, queue, normed, z, logits, tile, area, P)
                gradient = loaded.to(tl.float32) * factor * gate
                if d_logits is not None:
                    store_channels(d_logits, tile, channels, gradient * update * (1.0 - gate), C)
            else:
                gradient = loaded.to(tl.float32) * factor
            store_channels(d_update, tile, channels, gradient, C)


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_in_gate_bwd(
    da, db, x, eps, weights, table, record, d_sides, batch, n, pitch, delays,
    MASKS: tl.constexpr, SELECT: tl.constexpr, TOKENS: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """From da and db to the gradients of the four input layers' results.

    `d_sides` has a column for each packed row of the four layers. da lacks the scale of b's planes, and db a's.
    """
    stagger(delays)
    tile = locate(tl.program_id(0), n, pitch, None, TOKENS)
    in_gate_bwd_tile(da, db, x, eps, weights, table, record, d_sides, tile, batch, pitch, None, MASKS, SELECT, P)


@triton.jit
def in_gate_bwd_tile(
    da, db, x, eps, weights, table, record, d_sides, tile, batch, pitch, amplify,
    MASKS: tl.constexpr, SELECT: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """One tile of `fusepass_trimul_in_gate_bwd`."""
    BLOCKS: tl.constexpr = P.side_rows // ROWS
    TOKENS: tl.constexpr = tile.i.shape[0]
    area = pitch * pitch
    left, right = load_mask(table, 0, batch, tile, area, P), load_mask(table, MASKS - 1, batch, tile, area, P)
    z = normalized_input(x, tile, eps, table, record, amplify, weights.dtype.element_ty, P)
    queue = fetch_ahead(weights, 0, tl.constexpr(P.dim), P)
    left_mask, left_peak = scaled_mask(left, P)
    right_mask, right_peak = left_mask, left_peak
    if MASKS == 2:
        right_mask, right_peak = scaled_mask(right, P)

    for block in range(2 * BLOCKS):
        channels = block % BLOCKS * (ROWS // 2) + tl.arange(0, ROWS // 2)
        loaded = load_planes(tl.where(block < BLOCKS, da, db), tile, area, channels, P.hidden.size, True)
        value, gate, queue = value_and_gate(weights, table, block, queue, z, P)
        mask = (left_mask if MASKS == 1 else tl.where(block < BLOCKS, left_mask, right_mask))[None, :]
        gradient = loaded.to(tl.float32)
        if P.scaled:
            units = table + P.unit_at + tl.arange(0, ROWS // 2)[:, None]
            value *= tl.load(units + block * (ROWS // 2))
            gradient *= tl.load(units + (block + BLOCKS) % (2 * BLOCKS) * (ROWS // 2)) * left_peak * right_peak
        gradient *= mask
        if SELECT:
            gradient = tl.where(mask == 0.0, 0.0, gradient)
        gradient *= gate
        both = tl.join(gradient, gradient * value * (1.0 - gate)).reshape(ROWS // 16, 8, TOKENS, 2)
        rows = block * ROWS + tl.arange(0, ROWS)
        store_channels(d_sides, tile, rows, both.permute(0, 3, 1, 2).reshape(ROWS, TOKENS), 2 * P.side_rows)
