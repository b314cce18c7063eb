"""(LN(t) · σ(g)) Wo or (LN(t) Wo) · σ(g), times `keep`, plus a residual, with the shapes of the portable `out_proj`.

The weights stay in shared memory, where one or two warpgroups read them. Each copies its next tile in while it works
on the last. Tokens are the rows of the products, so that four threads hold a whole token, and the normalised tile goes
from the registers into the tensor cores.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper.layouts import sums_layout
from fusepass.kernels.runtime.triton_compat import barrier
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul.hopper.layer_norm import normalized
from fusepass.kernels.trimul.hopper.layouts import (
    FLAT,
    SWIZZLED,
    column,
    in_runs,
    in_shared,
    indices,
    run_of,
    transposed_in_order,
)
from fusepass.kernels.trimul.hopper.resident import (
    as_operand,
    keep_weights,
    new_layer,
    new_ready,
    share_weights,
    start_product,
)
from fusepass.kernels.trimul.hopper.staging import TOKENS, copy_planes, copy_tokens, new_tokens
from fusepass.kernels.trimul.logits import gates_of
from fusepass.kernels.trimul.mma import ROWS, output_weights, scale_and_bias
from fusepass.kernels.trimul.out_proj import load_keep
from fusepass.kernels.trimul.range_checks import check_product, check_update, load_limits, token_scales
from fusepass.kernels.trimul.tiles import load_channels, locate_some, store_channels


class _Stage(NamedTuple):
    """A tile in shared memory."""

    t: gl.shared_memory_descriptor
    gate: Any  # x, or the logits, or () with no gate. A last gate's logits come one block at a time


class _Layers(NamedTuple):
    """Weights in shared memory, as [blocks, ROWS, width]."""

    out: gl.shared_memory_descriptor
    gate: Any  # () unless the gate is recomputed


@gluon.jit
def _new_stage(t, x, CFG: gl.constexpr):
    values, gate = gl.allocate_shared_memory(t.dtype.element_ty, [CFG.hidden.size, TOKENS], SWIZZLED), ()
    if CFG.gate_from == "recomputed":
        gate = new_tokens(x, CFG.dim.size)
    elif CFG.gate_from == "planes":
        HEIGHT: gl.constexpr = ROWS if CFG.gate == "last" else CFG.hidden.size
        gate = gl.allocate_shared_memory(t.dtype.element_ty, [HEIGHT, TOKENS], SWIZZLED)
    return _Stage(values, gate)


@gluon.jit
def _copy_tile(staged, t, x, logits, index, n, pitch, area, CFG: gl.constexpr):
    """Starts the copy of a tile into a `_Stage`, but for a last gate's logits."""
    copy_planes(staged.t, t, index, 0, area, CFG.hidden.size, 2)
    if CFG.gate == "first":
        copy_planes(staged.gate, logits, index, 0, area, CFG.hidden.size, 2)
    elif CFG.gate_from == "recomputed":
        copy_tokens(staged.gate, x, index, n, pitch)


@gluon.jit
def _both_in_shared(vectors, BLOCK: gl.constexpr):
    scales, biases = vectors
    return in_shared(scales, BLOCK), in_shared(biases, BLOCK)


@gluon.jit
def _affine(values, vectors, block, SCALE: gl.constexpr):
    """values · scale + bias, from `_both_in_shared` vectors. A `SCALE` stands for the scales of all channels."""
    LAYOUT: gl.constexpr = values.type.layout
    scales, biases = vectors
    scale = column(scales, block, LAYOUT) if SCALE is None else SCALE
    return values.to(gl.float32) * scale + column(biases, block, LAYOUT)


@gluon.jit
def _normalized(values, eps, REFINE: gl.constexpr, W: gl.constexpr, CFG: gl.constexpr):
    everywhere = gl.full((TOKENS,), True, gl.int1, gl.SliceLayout(0, values.type.layout))
    chunks, mean, squares = normalized((values.to(gl.float32),), eps, everywhere, REFINE, W, CFG)
    return chunks[0], mean, squares


@gluon.jit
def _take_logits(staged, logits, index, block, step, tiles, area, RUN: gl.constexpr, CFG: gl.constexpr):
    """Takes one block of a last gate's logits from shared memory. The copy of the next begins."""
    async_copy.wait_group(0)
    barrier()
    raw = transposed_in_order(staged.permute((1, 0)).load(sums_layout(ROWS)), RUN)
    barrier()
    is_last = block + 1 == CFG.dim.size // ROWS
    following = gl.where(is_last, index + step, index)
    if following < tiles:
        copy_planes(staged, logits, following, gl.where(is_last, 0, block + 1) * ROWS, area, CFG.dim.size, RUN)
    async_copy.commit_group()
    return raw


@gluon.jit
def _finish_tiles(
    t, eps, x, x_eps, logits, keep, residual, weights, table, out, layers, ready, tiles, n, pitch, area,
    GROUP: gl.constexpr, GROUPS: gl.constexpr, KEEP_BY_CHANNEL: gl.constexpr, CFG: gl.constexpr,
):  # fmt: skip
    """One warpgroup's work: it loads its share of the weights, and then takes its tiles from t to the result."""
    C: gl.constexpr = CFG.dim.size
    H: gl.constexpr = CFG.hidden.size
    RUN: gl.constexpr = run_of(out.dtype)
    BY_BLOCK: gl.constexpr = CFG.gate == "last" and CFG.gate_from == "planes"
    staged = _new_stage(t, x, CFG)
    first, step = gl.program_id(0) + GROUP * gl.num_programs(0), GROUPS * gl.num_programs(0)
    gdc_wait()
    if first < tiles:
        _copy_tile(staged, t, x, logits, first, n, pitch, area, CFG)
        if BY_BLOCK:
            copy_planes(staged.gate, logits, first, 0, area, C, RUN)
    async_copy.commit_group()
    keep_weights(layers.out, output_weights(weights, CFG), GROUP, GROUPS, RUN, 2)
    if CFG.gate_from == "recomputed":
        keep_weights(layers.gate, weights + CFG.gate_row * C, GROUP, GROUPS, RUN, 2)
    hidden, channels = gl.arange(0, H, FLAT), gl.minimum(gl.arange(0, CFG.dim.block, FLAT), C - 1)
    of_output = _both_in_shared(scale_and_bias(table, CFG.output_row + channels, CFG), ROWS)
    if CFG.scaled:
        unscale = in_shared(gl.load(table + CFG.unscale_at + hidden), H)
        limits = load_limits(table, CFG)
    if CFG.gate == "first":
        of_norm = _both_in_shared((gl.load(table + CFG.norm_at + hidden), gl.load(table + CFG.norm_at + H + hidden)), H)
    elif CFG.gate_from == "recomputed":
        of_gate = _both_in_shared(scale_and_bias(table, CFG.gate_row + channels, CFG), ROWS)
    share_weights(ready)

    rows, tokens = indices(ROWS, TOKENS, in_runs(ROWS, RUN))
    BY_TOKEN: gl.constexpr = tokens.type.layout
    for index in range(first, tiles, step):
        async_copy.wait_group(0)
        barrier()
        values = staged.t.load(in_runs(H, 2))
        if CFG.gate == "first":
            exponents = staged.gate.load(in_runs(H, 2))
        elif CFG.gate_from == "recomputed":
            z = staged.gate.permute((1, 0)).load(in_runs(C, 2))
        barrier()
        if index + step < tiles:
            _copy_tile(staged, t, x, logits, index + step, n, pitch, area, CFG)
        async_copy.commit_group()
        if CFG.scaled:
            values = values.to(gl.float32) * column(unscale, 0, in_runs(H, 2))
        values, mean, squares = _normalized(values, eps, False, gl.constexpr(CFG.hidden), CFG)
        if CFG.gate == "first":
            values = _affine(values, of_norm, 0, None) * gates_of(exponents, CFG)
        values = as_operand(values, layers.out, 2)
        if CFG.gate_from == "recomputed":
            z = as_operand(_normalized(z, x_eps, z.dtype == gl.float32, gl.constexpr(CFG.dim), CFG)[0], layers.gate, 2)

        tile = locate_some(index, n, pitch, None, tokens, TOKENS)
        if CFG.scaled:
            mean, squares = gl.convert_layout(mean, BY_TOKEN), gl.convert_layout(squares, BY_TOKEN)
            scales = token_scales(table, tile, area, tokens, CFG)
            check_product(table, scales, tile, mean, squares, eps, limits, CFG)
        largest = gl.zeros_like(tokens).to(gl.float32)  # of each token's updates
        for block in range(C // ROWS):
            own = block * ROWS + rows
            if CFG.gate_from == "recomputed":
                gate = start_product(z, layers.gate, block)
            update = start_product(values, layers.out, block)
            if residual is not None:
                added = load_channels(residual, tile, own, C)
            factor = 1.0 if keep is None else load_keep(keep, tile, own, KEEP_BY_CHANNEL, CFG)
            if BY_BLOCK:
                factor *= gates_of(_take_logits(staged.gate, logits, index, block, step, tiles, area, RUN, CFG), CFG)
            elif CFG.gate == "last":
                raw = transposed_in_order(warpgroup_mma_wait(1, (gate,)), RUN)
                factor *= sigmoid_of_exponent(_affine(raw, of_gate, block, None if CFG.scaled else NEGATIVE_LOG2E))
            result = transposed_in_order(warpgroup_mma_wait(0, (update,)), RUN)
            result = _affine(result, of_output, block, None if CFG.scaled else 1.0)
            if CFG.scaled and CFG.gate == "first":
                largest = gl.maximum(largest, gl.max(gl.abs(result), 0))
            result *= factor
            if residual is not None:
                result += added.to(gl.float32)
            store_channels(out, tile, own, result, C)
        if CFG.scaled and CFG.gate == "first":
            check_update(table, tile, largest, squares, limits, CFG)


@gluon.jit(do_not_specialize=["tiles", "n", "pitch"])
def fusepass_trimul_out_fwd_sm90(
    t, eps, x, x_eps, logits, keep, residual, weights, table, out, tiles, n, pitch, area,
    GROUPS: gl.constexpr, KEEP_BY_CHANNEL: gl.constexpr, CFG: gl.constexpr,
):  # fmt: skip
    """As `fusepass_trimul_out_fwd`, for a call that has a front."""
    C: gl.constexpr = CFG.dim.size
    wo, wg = new_layer(weights, C, CFG.hidden.size), ()
    if CFG.gate_from == "recomputed":
        wg = new_layer(weights, C, C)
    layers = _Layers(wo, wg)
    ready = new_ready(GROUPS)
    if GROUPS == 1:
        _finish_tiles(
            t, eps, x, x_eps, logits, keep, residual, weights, table, out, layers, ready, tiles, n, pitch, area,
            0, GROUPS, KEEP_BY_CHANNEL, CFG,
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_finish_tiles, (
                    t, eps, x, x_eps, logits, keep, residual, weights, table, out, layers, ready, tiles, n, pitch, area,
                    group, GROUPS, KEEP_BY_CHANNEL, CFG,
                ))
                for group in (0, 1)
            ],
            [4],
            [248],
        )  # fmt: skip
