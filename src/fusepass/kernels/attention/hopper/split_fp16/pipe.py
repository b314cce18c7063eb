"""The pipeline of split blocks, and the products that read them.

The producer copies a block in fp32. The splitter replaces it by its high and its low half, which fill the same memory,
and only then is the stage filled.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from fusepass.kernels.attention.hopper import smem
from fusepass.kernels.attention.tiles import SPLIT_FP16_SCALE, in_units, row_units
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import left_layout, new_tiles, swizzled, zeros
from fusepass.kernels.runtime.triton_compat import barrier, reinterpret

REGISTERS = 128  # for each thread at the start: the producer counts as a fourth warpgroup
# A warp has whole rows. Eight neighbouring lanes take eight of them, which the swizzle puts in different banks.
BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [0, 1]))
_ROWS = gl.constexpr(32)  # that the splitter converts while it loads as many
_HALVES = gl.constexpr(  # of two numbers
    "{ .reg .b16 a, b; .reg .f32 x, y; cvt.rn.f16x2.f32 $0, $3, $2; mov.b32 {a, b}, $0;"
    "cvt.f32.f16 x, a; cvt.f32.f16 y, b; sub.rn.f32 x, $2, x; sub.rn.f32 y, $3, y; cvt.rn.f16x2.f32 $1, y, x; }"
)


class Pipe(NamedTuple):
    """A `Pipeline` with its tiles."""

    halves: Any  # two for each stage
    copied: Any
    filled: Any
    free: Any


@gluon.jit
def new_pipe(C: gl.constexpr):
    copied = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(gl.constexpr(C.stages)):
        mbarrier.init(copied.index(stage), 1)
    filled, free = pipeline.new_pipeline(C.stages, C)
    return Pipe(new_tiles(gl.float16, 2 * C.stages, C.block, C.dim), copied, filled, free)


@gluon.jit
def _whole(pipe, state, dtype: gl.constexpr, COLUMNS: gl.constexpr, C: gl.constexpr):
    """A stage as one tile. The swizzle keeps each 128 bytes of its rows together, so its two sides are the halves."""
    both = smem.together(pipe.halves, 2).index(state.stage)
    return reinterpret(both, dtype, [C.block, COLUMNS], swizzled(dtype, COLUMNS))


@gluon.jit
def copy_block(source, at, first, pipe, state, C: gl.constexpr, MORE_BYTES: gl.constexpr = 0):
    """The producer starts to copy a block, and gives its next state. Further copies may bring `MORE_BYTES`."""
    copied = pipeline.acquire(pipeline.Pipeline(pipe.copied, pipe.free), state, source.block_type.nbytes + MORE_BYTES)
    smem.load(source, at, first, 0, copied, _whole(pipe, state, gl.float32, C.dim, C))
    return pipeline.advance(state, C.stages)


@gluon.jit
def wait_for_copy(pipe, state, C: gl.constexpr):
    """The splitter waits for a block, and gives it in fp32."""
    mbarrier.wait(pipe.copied.index(state.stage), state.phase)
    return _whole(pipe, state, gl.float32, C.dim, C)


@gluon.jit
def halves(tile):
    """The portable `halves`, in a sixth fewer instructions than the compiler finds."""
    return gl.inline_asm_elementwise(_HALVES, "=&r,=&r,r,r", [tile], (gl.float16, gl.float16), True, 2)


@gluon.jit
def split_block(block, pipe, state, C: gl.constexpr, IS_GRADIENT: gl.constexpr = False):
    """The splitter fills a stage with the halves of its `block`, and gives its next state."""
    target = _whole(pipe, state, gl.float16, 2 * C.dim, C)
    following = block.slice(0, _ROWS).load(BY_ROWS)
    for first in gl.static_range(0, gl.constexpr(C.block), _ROWS):
        rows = following
        if first + _ROWS < C.block:
            following = block.slice(first + _ROWS, _ROWS).load(BY_ROWS)
        high, low = halves(in_units(rows, row_units(rows)) if IS_GRADIENT else rows * SPLIT_FP16_SCALE)
        barrier()  # a lane overwrites what others have read
        target.slice(first, _ROWS).store(gl.reshape(gl.permute(gl.join(high, low), (0, 2, 1)), (_ROWS, 2 * C.dim)))
    fence_async_shared()
    barrier()
    mbarrier.arrive(pipe.filled.index(state.stage))
    return pipeline.advance(state, C.stages)


@gluon.jit
def block_halves(pipe, state):
    return pipe.halves.index(2 * state.stage), pipe.halves.index(2 * state.stage + 1)


@gluon.jit
def as_left(tile, C: gl.constexpr):
    """A tile in fp16, as the left operand of a product with `C.dim` columns."""
    return gl.convert_layout(tile, left_layout(C.dim), assert_trivial=True)


@gluon.jit
def left_halves(tile, C: gl.constexpr):
    high, low = halves(tile)
    return as_left(high, C), as_left(low, C)


@gluon.jit
def start_product(left, pipe, state, TRANSPOSED: gl.constexpr, MIRRORED: gl.constexpr = False):
    """Starts the product of two halves with a stage's. Its three terms are the portable `product`'s, in its order."""
    right = block_halves(pipe, state)
    if TRANSPOSED:
        right = right[0].permute((1, 0)), right[1].permute((1, 0))
    FIRST: gl.constexpr = 0 if MIRRORED else 1
    total = warpgroup_mma(left[FIRST], right[1 - FIRST], zeros(right[0].shape[1]), use_acc=False, is_async=True)
    total = warpgroup_mma(left[1 - FIRST], right[FIRST], total, is_async=True)
    return warpgroup_mma(left[0], right[0], total, is_async=True)
