"""The warpgroup that fills the pipeline. It normalises a group of tokens while the next ones are on their way."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.runtime.triton_compat import async_load, barrier, reinterpret
from fusepass.kernels.trimul.hopper.layouts import CHUNK, FLAT, SWIZZLED, indices, run_of, spread
from fusepass.kernels.trimul.hopper.norm import normalized, normalized_about
from fusepass.kernels.trimul.hopper.pipeline import STAGES, TOKENS
from fusepass.kernels.trimul.operands import split
from fusepass.kernels.trimul.pack import PEAKS
from fusepass.kernels.trimul.project import publish_unscale
from fusepass.kernels.trimul.ranges import check_norm
from fusepass.kernels.trimul.tokens import locate_some, token_pointers


@gluon.constexpr_function
def _group_layout(run: int, tokens: int) -> Any:
    """The register layout of a group of tokens.

    Few threads share a token. Those that store together are four rows apart, and so in different banks.
    """
    width = 64 if tokens < 32 and run == 8 else 32  # the channels that they take at once
    steps, rows = [1 << bit for bit in range(6)], [[0, step] for step in (4, 1, 2, 8, 16, 32) if step < tokens]
    threads = [[step, 0] for step in steps if run <= step < width] + rows
    registers = [[step, 0] for step in steps if not run <= step < width] + threads[7:]
    return gl.DistributedLinearLayout(registers, threads[:5], threads[5:7], [], [64, tokens])


@gluon.jit
def _peak(table, side, P: gl.constexpr):
    return gl.max(gl.load(table + P.peak_at + side * PEAKS + gl.arange(0, PEAKS, FLAT)), 0) if P.scaled else 1.0


@gluon.jit
def _locate_group(index, group, rows, tiles, n, pitch, T: gl.constexpr):
    """Where these `rows` of a group lie, and which exist. One past the tile's end is in this program's next tile."""
    index, group = index + group // (TOKENS // T.group) * gl.num_programs(0), group % (TOKENS // T.group)
    tile = locate_some(index, n, pitch, None, spread(group * T.group + rows, 8), TOKENS)
    return tile, tile.valid & (index < tiles)


@gluon.jit
def _copy_group(staged, slot, x, channels, located):
    pointers = token_pointers(x, located[0])[None, :] + channels[:, None]
    for step in gl.static_range(len(staged)):
        target = staged[step].index(slot).permute((1, 0))
        async_load(target, pointers + step * CHUNK, located[1][None, :])
    async_copy.commit_group()


@gluon.jit
def _prefetch_group(x, index, group, tiles, n, pitch, P: gl.constexpr, T: gl.constexpr):
    """Prefetches a group of tokens into L2. Each thread asks for the lines of a share of one token."""
    SHARES: gl.constexpr = 128 // T.group
    ASM: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    thread = gl.arange(0, 128, FLAT)
    tile, wanted = _locate_group(index, group, thread // SHARES, tiles, n, pitch, T)
    first = token_pointers(x, tile) + thread % SHARES * (P.dim.size // SHARES)
    for at in gl.static_range(0, gl.constexpr(P.dim.size // SHARES), 8 * run_of(x.data.dtype)):
        gl.inline_asm_elementwise(ASM, "=r,l,r", [first + at, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _store_group(z, chunks, place, P: gl.constexpr, T: gl.constexpr):
    """Writes a normalised group of tokens into the pipeline. `place` counts the groups of all stages."""
    for step in gl.static_range(len(chunks)):
        parts = split(chunks[step], z[0].dtype, P.parts)
        for part in gl.static_range(len(parts)):
            pipeline = z[step * P.parts + part]
            groups = reinterpret(pipeline, pipeline.dtype, [STAGES * TOKENS // T.group, T.group, CHUNK], SWIZZLED)
            groups.index(place).store(parts[part].permute(1, 0))


@gluon.jit
def normalize(x, eps, table, pipeline, batch, n, pitch, MASKS: gl.constexpr, P: gl.constexpr, T: gl.constexpr):
    X: gl.constexpr = x.data.dtype.element_ty
    W: gl.constexpr = P.dim
    CHUNKS: gl.constexpr = W.size // CHUNK
    GROUPS: gl.constexpr = TOKENS // T.group
    LAYOUT: gl.constexpr = _group_layout(run_of(x.data.dtype), T.group)
    channels, rows = indices(CHUNK, T.group, LAYOUT)
    tiles, iteration, staged = batch * (pitch * pitch // TOKENS), 0, ()
    if T.ahead:
        STAGED: gl.constexpr = gl.NVMMASharedLayout(128, X.primitive_bitwidth)
        for _ in gl.static_range(CHUNKS):
            staged += (gl.allocate_shared_memory(X, [T.ahead, T.group, CHUNK], STAGED),)
        for early in gl.static_range(gl.constexpr(T.ahead)):
            _copy_group(staged, early, x, channels, _locate_group(gl.program_id(0), early, rows, tiles, n, pitch, T))
    else:
        _prefetch_group(x, gl.program_id(0), 0, tiles, n, pitch, P, T)
    gdc_wait()
    peaks = _peak(table, 0, P), _peak(table, MASKS - 1, P)
    if P.scaled:
        if gl.program_id(0) == 0:
            hidden, outputs = gl.arange(0, P.hidden.size, FLAT), gl.arange(0, P.dim.block, FLAT)
            publish_unscale(table, hidden, outputs, peaks[0], peaks[1], n, P)

    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        stage, masks = iteration % STAGES, ()
        for side in gl.static_range(MASKS):
            first = table + P.planes_at + ((P.scaled + side) * tiles + index).to(gl.int64) * TOKENS
            masks += (gl.load(first + gl.arange(0, TOKENS, FLAT)),)
        for group in range(GROUPS):
            tile, chunks = locate_some(index, n, pitch, None, spread(group * T.group + rows, 8), TOKENS), ()
            if T.ahead:
                slot = (iteration * GROUPS + group) % T.ahead
                async_copy.wait_group(T.ahead - 1)
                for step in gl.static_range(CHUNKS):
                    chunks += (staged[step].index(slot).permute((1, 0)).load(LAYOUT).to(gl.float32),)
                _copy_group(staged, slot, x, channels, _locate_group(index, group + T.ahead, rows, tiles, n, pitch, T))
                chunks, mean, squares = normalized(chunks, eps, tile.valid, X.is_fp32(), W, P)
            else:
                starts = token_pointers(x, tile)
                centre = gl.load(starts, tile.valid, 0.0).to(gl.float32)  # saves an exchange between the threads
                for step in gl.static_range(CHUNKS):
                    pointers = starts[None, :] + channels[:, None] + step * CHUNK
                    chunks += (gl.load(pointers, tile.valid[None, :], 0.0).to(gl.float32),)
                _prefetch_group(x, index, group + 1, tiles, n, pitch, P, T)
                chunks, mean, squares = normalized_about(centre, chunks, eps, tile.valid, True, W, P)
            if P.scaled:
                check_norm(table, mean, squares, eps, W, P)
            mbarrier.wait(pipeline.empty.index(stage), iteration // STAGES % 2 ^ 1, group == 0)
            _store_group(pipeline.z, chunks, stage * GROUPS + group, P, T)
        for side in gl.static_range(MASKS):
            pipeline.masks.index(stage * MASKS + side).store(masks[side] * (1.0 / peaks[side]))
        fence_async_shared()
        barrier()
        mbarrier.arrive(pipeline.full.index(stage))
        iteration += 1
    if T.ahead:
        async_copy.wait_group(0)
