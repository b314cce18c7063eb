"""a = mask · σ(z Wga) · (z Wa) and b likewise, for z = LN(x), with the shapes of the portable `in_proj`.

The kernel is warp-specialised: a producer normalises tiles into a pipeline, and two consumers make a and b of them.
"""

from typing import Any, NamedTuple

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

from fusepass.kernels.hopper.layouts import left_layout, sums_layout
from fusepass.kernels.parts import split
from fusepass.kernels.runtime.triton_compat import async_load, barrier, reinterpret
from fusepass.kernels.sigmoid import sigmoid_of_exponent
from fusepass.kernels.trimul.hopper import config
from fusepass.kernels.trimul.hopper.layer_norm import normalized, normalized_about
from fusepass.kernels.trimul.hopper.layouts import (
    CHUNK,
    FLAT,
    PLAIN,
    SWIZZLED,
    as_weights,
    column,
    in_order,
    in_shared,
    indices,
    load_words,
    run_of,
    spread,
    transposed_in_order,
)
from fusepass.kernels.trimul.hopper.staging import prefetch_lines
from fusepass.kernels.trimul.in_proj import publish_unscale
from fusepass.kernels.trimul.logits import encode_exponents
from fusepass.kernels.trimul.mma import ROWS, scale_and_bias, split_side
from fusepass.kernels.trimul.pack import AMAX_PARTS
from fusepass.kernels.trimul.range_checks import check_norm
from fusepass.kernels.trimul.tiles import locate_some, token_pointers

TOKENS, STAGES = gl.constexpr(config.IN_TOKENS), gl.constexpr(2)
_GATED = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_MASK = gl.constexpr(gl.SliceLayout(0, _GATED.value))
_PRODUCT = gl.constexpr(sums_layout(TOKENS.value))


class Pipeline(NamedTuple):
    """The normalised tiles in shared memory: one stage is written while the other is read."""

    z: tuple  # [STAGES, TOKENS, CHUNK] for each part of each chunk. In one allocation, Triton would fence each store
    masks: gl.shared_memory_descriptor  # [STAGES * masks, TOKENS]
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _barriers(ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.constexpr_function
def _group_layout(run: int, tokens: int) -> Any:
    """A group's layout. Few threads share a token. Those that store together are four rows apart, in other banks."""
    width = 64 if tokens < 32 and run == 8 else 32  # the channels that they take at once
    steps, rows = [1 << bit for bit in range(6)], [[0, step] for step in (4, 1, 2, 8, 16, 32) if step < tokens]
    threads = [[step, 0] for step in steps if run <= step < width] + rows
    registers = [[step, 0] for step in steps if not run <= step < width] + threads[7:]
    return gl.DistributedLinearLayout(registers, threads[:5], threads[5:7], [], [64, tokens])


@gluon.jit
def _amax(table, side, CFG: gl.constexpr):
    return (
        gl.max(gl.load(table + CFG.amax_at + side * AMAX_PARTS + gl.arange(0, AMAX_PARTS, FLAT)), 0)
        if CFG.scaled
        else 1.0
    )


@gluon.jit
def _locate_group(index, group, rows, tiles, n, pitch, ROLES: gl.constexpr):
    """Where these `rows` of a group lie, and which exist. One past the tile's end is in this program's next tile."""
    index, group = index + group // (TOKENS // ROLES.group) * gl.num_programs(0), group % (TOKENS // ROLES.group)
    tile = locate_some(index, n, pitch, None, spread(group * ROLES.group + rows, 8), TOKENS)
    return tile, tile.valid & (index < tiles)


@gluon.jit
def _copy_group(staged, slot, x, channels, tile, wanted):
    """Starts the copy of a group's `wanted` tokens into a `slot` of shared memory."""
    pointers = token_pointers(x, tile)[None, :] + channels[:, None]
    for step in gl.static_range(len(staged)):
        target = staged[step].index(slot).permute((1, 0))
        async_load(target, pointers + step * CHUNK, wanted[None, :])
    async_copy.commit_group()


@gluon.jit
def _prefetch_group(x, index, group, tiles, n, pitch, CFG: gl.constexpr, ROLES: gl.constexpr):
    """Prefetches a group of tokens into L2. Each thread asks for the lines of a share of one token."""
    SHARES: gl.constexpr = 128 // ROLES.group
    thread = gl.arange(0, 128, FLAT)
    tile, wanted = _locate_group(index, group, thread // SHARES, tiles, n, pitch, ROLES)
    first = token_pointers(x, tile) + thread % SHARES * (CFG.dim.size // SHARES)
    prefetch_lines(first, wanted, CFG.dim.size // SHARES)


@gluon.jit
def _store_group(z, chunks, place, CFG: gl.constexpr, ROLES: gl.constexpr):
    """Writes a normalised group of tokens into the pipeline. `place` counts the groups of all stages."""
    for step in gl.static_range(len(chunks)):
        parts = split(chunks[step], z[0].dtype, CFG.parts)
        for part in gl.static_range(len(parts)):
            stages = z[step * CFG.parts + part]
            groups = reinterpret(stages, stages.dtype, [STAGES * TOKENS // ROLES.group, ROLES.group, CHUNK], SWIZZLED)
            groups.index(place).store(parts[part].permute(1, 0))


@gluon.jit
def _producer(x, eps, table, pipeline, batch, n, pitch, CFG: gl.constexpr, ROLES: gl.constexpr):
    """Fills the pipeline. It normalises a group of tokens while the next ones are on their way."""
    X: gl.constexpr = x.data.dtype.element_ty
    W: gl.constexpr = CFG.dim
    CHUNKS: gl.constexpr = W.size // CHUNK
    GROUPS: gl.constexpr = TOKENS // ROLES.group
    LAYOUT: gl.constexpr = _group_layout(run_of(x.data.dtype), ROLES.group)
    channels, rows = indices(CHUNK, ROLES.group, LAYOUT)
    tiles, iteration, staged = batch * (pitch * pitch // TOKENS), 0, ()
    if ROLES.ahead:
        STAGED: gl.constexpr = gl.NVMMASharedLayout(128, X.primitive_bitwidth)
        for _ in gl.static_range(CHUNKS):
            staged += (gl.allocate_shared_memory(X, [ROLES.ahead, ROLES.group, CHUNK], STAGED),)
        for early in gl.static_range(gl.constexpr(ROLES.ahead)):
            coming, wanted = _locate_group(gl.program_id(0), early, rows, tiles, n, pitch, ROLES)
            _copy_group(staged, early, x, channels, coming, wanted)
    else:
        _prefetch_group(x, gl.program_id(0), 0, tiles, n, pitch, CFG, ROLES)
    gdc_wait()
    amaxes = _amax(table, 0, CFG), _amax(table, CFG.masks - 1, CFG)
    if CFG.scaled:
        if gl.program_id(0) == 0:
            hidden, outputs = gl.arange(0, CFG.hidden.size, FLAT), gl.arange(0, CFG.dim.block, FLAT)
            publish_unscale(table, hidden, outputs, amaxes[0], amaxes[1], n, CFG)

    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        stage, masks = iteration % STAGES, ()
        for side in gl.static_range(gl.constexpr(CFG.masks)):
            first = table + CFG.planes_at + ((CFG.scaled + side) * tiles + index).to(gl.int64) * TOKENS
            masks += (gl.load(first + gl.arange(0, TOKENS, FLAT)),)
        for group in range(GROUPS):
            tile, chunks = locate_some(index, n, pitch, None, spread(group * ROLES.group + rows, 8), TOKENS), ()
            if ROLES.ahead:
                slot = (iteration * GROUPS + group) % ROLES.ahead
                async_copy.wait_group(ROLES.ahead - 1)
                for step in gl.static_range(CHUNKS):
                    chunks += (staged[step].index(slot).permute((1, 0)).load(LAYOUT).to(gl.float32),)
                ahead, exists = _locate_group(index, group + ROLES.ahead, rows, tiles, n, pitch, ROLES)
                _copy_group(staged, slot, x, channels, ahead, exists)
                chunks, mean, squares = normalized(chunks, eps, tile.valid, X.is_fp32(), W, CFG)
            else:
                starts = token_pointers(x, tile)
                centre = gl.load(starts, tile.valid, 0.0).to(gl.float32)  # saves an exchange between the threads
                for step in gl.static_range(CHUNKS):
                    pointers = starts[None, :] + channels[:, None] + step * CHUNK
                    chunks += (gl.load(pointers, tile.valid[None, :], 0.0).to(gl.float32),)
                _prefetch_group(x, index, group + 1, tiles, n, pitch, CFG, ROLES)
                chunks, mean, squares = normalized_about(centre, chunks, eps, tile.valid, True, W, CFG)
            if CFG.scaled:
                check_norm(table, mean, squares, eps, W, CFG)
            mbarrier.wait(pipeline.empty.index(stage), iteration // STAGES % 2 ^ 1, group == 0)
            _store_group(pipeline.z, chunks, stage * GROUPS + group, CFG, ROLES)
        for side in gl.static_range(gl.constexpr(CFG.masks)):
            pipeline.masks.index(stage * CFG.masks + side).store(masks[side] * (1.0 / amaxes[side]))
        fence_async_shared()
        barrier()
        mbarrier.arrive(pipeline.full.index(stage))
        iteration += 1
    if ROLES.ahead:
        async_copy.wait_group(0)


@gluon.jit
def _fetch(weights, block, CFG: gl.constexpr):
    """Loads one block of weights, from L2 straight into registers."""
    words = ()
    for step in gl.static_range(gl.constexpr(CFG.dim.size // CHUNK)):
        for part in gl.static_range(gl.constexpr(CFG.parts)):
            words += (load_words(weights + part * CFG.part_size + (block * CFG.dim.size + step * CHUNK) * ROWS, CHUNK),)
    return words


@gluon.jit
def _start_product(words, z, stage, CFG: gl.constexpr):
    """Starts the product of a block of weights and the tile in this stage of the pipeline."""
    total, left, right = gl.full((ROWS, TOKENS), 0.0, gl.float32, _PRODUCT), (), ()
    for n in gl.static_range(len(z)):
        left += (gl.convert_layout(as_weights(words[n], z[n]), left_layout(TOKENS), assert_trivial=True),)
        right += (z[n].index(stage).permute((1, 0)),)
    if CFG.parts == 2:  # the small terms come first, since tensor cores truncate what they add to a large sum
        for n in gl.static_range(len(z)):
            total = warpgroup_mma(left[n ^ 1], right[n], total, use_acc=n > 0, is_async=True)
    for n in gl.static_range(0, len(z), gl.constexpr(CFG.parts)):
        total = warpgroup_mma(left[n], right[n], total, use_acc=n > 0 or CFG.parts == 2, is_async=True)
    return total


@gluon.jit
def _store(first, area, values):
    """Stores [channels, TOKENS] into planes."""
    rows, columns = indices(values.shape[0], TOKENS, gl.constexpr(values.type.layout))
    gl.store(first + (rows.to(gl.int64) * area)[:, None] + columns[None, :], values.to(first.dtype.element_ty))


@gluon.jit
def _gated(both, mask, CFG: gl.constexpr):
    """[ROWS / 2, TOKENS], from a side's layer and its gate's exponent in alternating rows of eight."""
    both = in_order(both, 8).reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
    value, exponent = both.reshape(ROWS // 2, TOKENS, 2).split()
    gate = gl.convert_layout(sigmoid_of_exponent(exponent), _GATED, assert_trivial=True)
    value = gl.convert_layout(value, _GATED, assert_trivial=True) * mask[None, :] * gate
    return gl.where(mask[None, :] == 0.0, 0.0, value) if CFG.select else value


@gluon.jit
def _consumer(weights, table, planes, logits, pipeline, batch, pitch, SIDE: gl.constexpr, CFG: gl.constexpr):
    """Makes a or b, and half of the output gate's logits, from the tiles in the pipeline."""
    BLOCKS: gl.constexpr = CFG.side_rows // ROWS
    GATES: gl.constexpr = 0 if logits is None else CFG.gate_width // ROWS // 2
    FIRST: gl.constexpr = SIDE * BLOCKS
    FIRST_GATE: gl.constexpr = 2 * BLOCKS + SIDE * GATES
    HOLD_MASK: gl.constexpr = len(pipeline.z) <= 4  # more weights leave no registers for it
    # The stage is worked out from `done` for each block. Otherwise all operands' addresses are kept, and spill.
    area, iteration, done = pitch * pitch, 0, 0
    in_plane, part_size = area // TOKENS, batch.to(gl.int64) * CFG.hidden.size * area
    gdc_wait()
    words = _fetch(weights, FIRST, CFG)
    scales, biases = scale_and_bias(table, FIRST * ROWS + gl.arange(0, BLOCKS * ROWS, FLAT), CFG)
    scales, biases = in_shared(scales, ROWS), in_shared(biases, ROWS)
    if GATES > 0:
        rows = gl.minimum(gl.arange(0, 4 * ROWS, FLAT), GATES * ROWS - 1)
        gate_scales, gate_biases = scale_and_bias(table, FIRST_GATE * ROWS + rows, CFG)
        gate_scales, gate_biases = in_shared(gate_scales, ROWS), in_shared(gate_biases, ROWS)
    barrier()

    for index in range(gl.program_id(0), batch * in_plane, gl.num_programs(0)):
        stage, plane, start = iteration % STAGES, (index // in_plane).to(gl.int64), index % in_plane * TOKENS
        mbarrier.wait(pipeline.full.index(stage), iteration // STAGES % 2)
        mask = pipeline.masks.index(stage * CFG.masks + SIDE % CFG.masks)
        if HOLD_MASK:
            mask = mask.load(_MASK)
        for step in range(BLOCKS):
            pending = _start_product(words, pipeline.z, done // (BLOCKS + GATES) % STAGES, CFG)
            scale, bias = column(scales, step, _PRODUCT), column(biases, step, _PRODUCT)
            raw = warpgroup_mma_wait(0, (pending,))
            words = _fetch(weights, gl.where(step + 1 < BLOCKS, FIRST + step + 1, FIRST_GATE if GATES else FIRST), CFG)
            values = _gated(raw * scale + bias, mask if HOLD_MASK else mask.load(_MASK), CFG)
            parts = split_side(values, planes.dtype.element_ty, CFG.parts)
            target = planes + (plane * CFG.hidden.size + step * (ROWS // 2)) * area + start
            for part in gl.static_range(len(parts)):
                _store(target + part * part_size, area, parts[part])
            done += 1
        if GATES > 0:
            for step in range(GATES):
                pending = _start_product(words, pipeline.z, done // (BLOCKS + GATES) % STAGES, CFG)
                scale, bias = column(gate_scales, step, _PRODUCT), column(gate_biases, step, _PRODUCT)
                raw = warpgroup_mma_wait(0, (pending,))
                words = _fetch(weights, gl.where(step + 1 < GATES, FIRST_GATE + step + 1, FIRST), CFG)
                target = logits + (plane * CFG.gate_width + (SIDE * GATES + step) * ROWS) * area + start
                stored = encode_exponents(raw, scale, bias, logits.dtype.element_ty)
                _store(target, area, transposed_in_order(stored, 8).permute(1, 0))
                done += 1
        barrier()
        mbarrier.arrive(pipeline.empty.index(stage))
        iteration += 1


@gluon.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_in_fwd_sm90(
    x, eps, weights, table, a, b, logits, batch, n, pitch, CFG: gl.constexpr, ROLES: gl.constexpr
):
    """As `fusepass_trimul_in_fwd`, for all channels."""
    z = ()
    for _ in gl.static_range(gl.constexpr(CFG.parts * CFG.dim.size // CHUNK)):
        z += (gl.allocate_shared_memory(weights.dtype.element_ty, [STAGES, TOKENS, CHUNK], SWIZZLED),)
    masks = gl.allocate_shared_memory(gl.float32, [STAGES * CFG.masks, TOKENS], PLAIN)
    pipeline = Pipeline(z, masks, _barriers(1), _barriers(2))
    gl.warp_specialize(
        [
            (_producer, (x, eps, table, pipeline, batch, n, pitch, CFG, ROLES)),
            (_consumer, (weights, table, a, logits, pipeline, batch, pitch, gl.constexpr(0), CFG)),
            (_consumer, (weights, table, b, logits, pipeline, batch, pitch, gl.constexpr(1), CFG)),
        ],
        [4, 4],
        [ROLES.registers, ROLES.registers],
    )
