"""Stage 3 with the weights in shared memory, where one or two warpgroups read them.

Each copies its next tile in while it works on the last. Tokens are the rows of the products, so that four threads
hold a whole token, and the normalised tile goes from the registers into the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.runtime.triton_compat import barrier
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul.hopper.layouts import (
    FLAT,
    SWIZZLED,
    accumulator,
    column,
    in_runs,
    in_shared,
    indices,
    left_operand,
    run_of,
    transposed_in_order,
)
from fusepass.kernels.trimul.hopper.norm import normalized
from fusepass.kernels.trimul.hopper.staging import TOKENS, copy_planes, copy_tile, keep_weights, new_stage
from fusepass.kernels.trimul.logits import gates_of
from fusepass.kernels.trimul.operands import ROWS, scale_and_bias
from fusepass.kernels.trimul.output import load_keep, output_weights, token_scales
from fusepass.kernels.trimul.ranges import check_product, check_update, load_limits
from fusepass.kernels.trimul.tokens import load_channels, locate_some, store_channels


@gluon.jit
def _both_in_shared(vectors, BLOCK: gl.constexpr):
    return in_shared(vectors[0], BLOCK), in_shared(vectors[1], BLOCK)


@gluon.jit
def _affine(values, vectors, block, SCALE: gl.constexpr):
    """Without a `SCALE` for all channels, it is the first of the `vectors`."""
    LAYOUT: gl.constexpr = values.type.layout
    scale = column(vectors[0], block, LAYOUT) if SCALE is None else SCALE
    return values.to(gl.float32) * scale + column(vectors[1], block, LAYOUT)


@gluon.jit
def _normalized(values, eps, REFINE: gl.constexpr, W: gl.constexpr, P: gl.constexpr):
    everywhere = gl.full((TOKENS,), True, gl.int1, gl.SliceLayout(0, values.type.layout))
    chunks, mean, squares = normalized((values.to(gl.float32),), eps, everywhere, REFINE, W, P)
    return chunks[0], mean, squares


@gluon.jit
def _operand(tile, layer):
    return gl.convert_layout(tile.to(layer.dtype).permute(1, 0), left_operand(ROWS), assert_trivial=True)


@gluon.jit
def _start_product(operand, layer, block):
    total = gl.full((TOKENS, ROWS), 0.0, gl.float32, accumulator(ROWS))
    return warpgroup_mma(operand, layer.index(block).permute((1, 0)), total, use_acc=False, is_async=True)


@gluon.jit
def _take_logits(staged, logits, index, block, step, tiles, area, RUN: gl.constexpr, P: gl.constexpr):
    """Takes one block of a last gate's logits from shared memory. The copy of the next begins."""
    async_copy.wait_group(0)
    barrier()
    raw = transposed_in_order(staged.permute((1, 0)).load(accumulator(ROWS)), RUN)
    barrier()
    is_last = block + 1 == P.dim.size // ROWS
    following = gl.where(is_last, index + step, index)
    if following < tiles:
        copy_planes(staged, logits, following, gl.where(is_last, 0, block + 1) * ROWS, area, P.dim.size, RUN)
    async_copy.commit_group()
    return raw


@gluon.jit
def _finish_tiles(
    t, eps, x, x_eps, logits, keep, residual, weights, table, out, layers, ready, tiles, n, pitch, area,
    GROUP: gl.constexpr, GROUPS: gl.constexpr, KEEP_BY_CHANNEL: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    C: gl.constexpr = P.dim.size
    H: gl.constexpr = P.hidden.size
    RUN: gl.constexpr = run_of(out.dtype)
    BY_BLOCK: gl.constexpr = P.gate == "last" and P.gate_from == "planes"
    staged = new_stage(t, x, P)
    first, step = gl.program_id(0) + GROUP * gl.num_programs(0), GROUPS * gl.num_programs(0)
    gdc_wait()
    if first < tiles:
        copy_tile(staged, t, x, logits, first, n, pitch, area, P)
        if BY_BLOCK:
            copy_planes(staged[1], logits, first, 0, area, C, RUN)
    async_copy.commit_group()
    keep_weights(layers[0], output_weights(weights, P), GROUP, GROUPS, RUN)
    if P.gate_from == "recomputed":
        keep_weights(layers[1], weights + P.gate_row * C, GROUP, GROUPS, RUN)
    hidden, channels = gl.arange(0, H, FLAT), gl.minimum(gl.arange(0, P.dim.block, FLAT), C - 1)
    of_output = _both_in_shared(scale_and_bias(table, P.output_row + channels, P), ROWS)
    if P.scaled:
        unscale = in_shared(gl.load(table + P.unscale_at + hidden), H)
        limits = load_limits(table, P)
    if P.gate == "first":
        of_norm = _both_in_shared((gl.load(table + P.norm_at + hidden), gl.load(table + P.norm_at + H + hidden)), H)
    elif P.gate_from == "recomputed":
        of_gate = _both_in_shared(scale_and_bias(table, P.gate_row + channels, P), ROWS)
    fence_async_shared()
    barrier()
    mbarrier.arrive(ready)
    mbarrier.wait(ready, 0)

    rows, tokens = indices(ROWS, TOKENS, in_runs(ROWS, RUN))
    BY_TOKEN: gl.constexpr = tokens.type.layout
    for index in range(first, tiles, step):
        async_copy.wait_group(0)
        barrier()
        values = staged[0].load(in_runs(H, 2))
        if P.gate == "first":
            exponents = staged[1].load(in_runs(H, 2))
        elif P.gate_from == "recomputed":
            z = staged[1].permute((1, 0)).load(in_runs(C, 2))
        barrier()
        if index + step < tiles:
            copy_tile(staged, t, x, logits, index + step, n, pitch, area, P)
        async_copy.commit_group()
        if P.scaled:
            values = values.to(gl.float32) * column(unscale, 0, in_runs(H, 2))
        values, mean, squares = _normalized(values, eps, False, gl.constexpr(P.hidden), P)
        if P.gate == "first":
            values = _affine(values, of_norm, 0, None) * gates_of(exponents, P)
        values = _operand(values, layers[0])
        if P.gate_from == "recomputed":
            z = _operand(_normalized(z, x_eps, z.dtype == gl.float32, gl.constexpr(P.dim), P)[0], layers[1])

        tile = locate_some(index, n, pitch, None, tokens, TOKENS)
        if P.scaled:
            mean, squares = gl.convert_layout(mean, BY_TOKEN), gl.convert_layout(squares, BY_TOKEN)
            scales = token_scales(table, tile, area, tokens, P)
            check_product(table, scales, tile, mean, squares, eps, limits, P)
        largest = gl.zeros_like(tokens).to(gl.float32)  # of each token's updates
        for block in range(C // ROWS):
            own = block * ROWS + rows
            if P.gate_from == "recomputed":
                gate = _start_product(z, layers[1], block)
            update = _start_product(values, layers[0], block)
            if residual is not None:
                added = load_channels(residual, tile, own, C)
            factor = 1.0 if keep is None else load_keep(keep, tile, own, KEEP_BY_CHANNEL, P)
            if BY_BLOCK:
                factor *= gates_of(_take_logits(staged[1], logits, index, block, step, tiles, area, RUN, P), P)
            elif P.gate == "last":
                raw = transposed_in_order(warpgroup_mma_wait(1, (gate,)), RUN)
                factor *= sigmoid_of_exponent(_affine(raw, of_gate, block, None if P.scaled else NEGATIVE_LOG2E))
            result = transposed_in_order(warpgroup_mma_wait(0, (update,)), RUN)
            result = _affine(result, of_output, block, None if P.scaled else 1.0)
            if P.scaled and P.gate == "first":
                largest = gl.maximum(largest, gl.max(gl.abs(result), 0))
            result *= factor
            if residual is not None:
                result += added.to(gl.float32)
            store_channels(out, tile, own, result, C)
        if P.scaled and P.gate == "first":
            check_update(table, tile, largest, squares, limits, P)


@gluon.jit(do_not_specialize=["tiles", "n", "pitch"])
def fusepass_trimul_out_fwd_sm90(
    t, eps, x, x_eps, logits, keep, residual, weights, table, out, tiles, n, pitch, area,
    GROUPS: gl.constexpr, KEEP_BY_CHANNEL: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    """As `fusepass_trimul_out_fwd`, for a t that comes from `contract`."""
    C: gl.constexpr = P.dim.size
    layers = (gl.allocate_shared_memory(t.dtype.element_ty, [C // ROWS, ROWS, P.hidden.size], SWIZZLED),)
    if P.gate_from == "recomputed":
        layers += (gl.allocate_shared_memory(t.dtype.element_ty, [C // ROWS, ROWS, C], SWIZZLED),)
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(ready, GROUPS)
    if GROUPS == 1:
        _finish_tiles(
            t, eps, x, x_eps, logits, keep, residual, weights, table, out, layers, ready, tiles, n, pitch, area,
            0, GROUPS, KEEP_BY_CHANNEL, P,
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_finish_tiles, (
                    t, eps, x, x_eps, logits, keep, residual, weights, table, out, layers, ready, tiles, n, pitch, area,
                    group, GROUPS, KEEP_BY_CHANNEL, P,
                ))
                for group in (0, 1)
            ],
            [4],
            [248],
        )  # fmt: skip
