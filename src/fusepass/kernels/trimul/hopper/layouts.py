"""Which thread holds which element. Tiles are [channels, tokens], as in the portable kernels.

A tensor-core thread holds two neighbouring columns in every eight. Feeding the columns in `spread` order makes those
16 adjacent bytes of the result, which are then stored straight from the registers.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.runtime.triton_compat import reinterpret
from fusepass.kernels.trimul.mma import ROWS, unpacked

CHUNK = gl.constexpr(64)  # half-precision elements in one swizzled row of shared memory
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_WORDS = gl.constexpr(gl.pointer_type(gl.int32))


@gluon.constexpr_function
def in_runs(columns: int, run: int) -> Any:
    """The layout of a transposed accumulator, [columns, 64]. Four threads share each of the 64, `run` at a time."""
    steps = [[1 << bit, 0] for bit in range(columns.bit_length() - 1)]
    at = run.bit_length() - 1
    registers, lanes = [*steps[:at], [0, 8], *steps[at + 2 :]], [*steps[at : at + 2], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [columns, 64])


@gluon.constexpr_function
def run_of(pointer: Any) -> int:
    """Elements in 16 bytes."""
    return 128 // pointer.element_ty.primitive_bitwidth


@gluon.jit
def indices(HEIGHT: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def spread(column, RUN: gl.constexpr):
    """What a product's `column` must stand for, so that each thread gets `RUN` adjacent ones."""
    return column // (4 * RUN) * (4 * RUN) + column // 2 % 4 * RUN + column // 8 % (RUN // 2) * 2 + column % 2


@gluon.jit
def in_order(tile, RUN: gl.constexpr):
    """Sorts `spread` columns. It only renames registers."""
    HEIGHT: gl.constexpr = tile.shape[0]
    WIDTH: gl.constexpr = tile.shape[1]
    return tile.reshape(HEIGHT, WIDTH // (4 * RUN), RUN // 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(HEIGHT, WIDTH)


@gluon.jit
def in_spread_order(tile, RUN: gl.constexpr):
    """The inverse of `in_order`."""
    HEIGHT: gl.constexpr = tile.shape[0]
    WIDTH: gl.constexpr = tile.shape[1]
    return tile.reshape(HEIGHT, WIDTH // (4 * RUN), 4, RUN // 2, 2).permute(0, 1, 3, 2, 4).reshape(HEIGHT, WIDTH)


@gluon.jit
def transposed_in_order(product, RUN: gl.constexpr):
    return gl.convert_layout(in_order(product, RUN).permute(1, 0), in_runs(product.shape[1], RUN), assert_trivial=True)


@gluon.jit
def load_words(first, WIDTH: gl.constexpr):
    """[ROWS, WIDTH] of the packed weights, two in a word. Halves that a loop carries would take a register each."""
    return gl.load(first.to(_WORDS) + gl.arange(0, ROWS * WIDTH // 2, gl.BlockedLayout([4], [32], [4], [0])))


@gluon.jit
def as_weights(words, like):
    """The result of `load_words` in the dtype of `like`. Each thread has its part of a left operand."""
    twice = gl.join(words, words).reshape(2 * words.shape[0])
    return unpacked(gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], like.dtype, True, 2))


@gluon.jit
def to_bf16(values):
    """Rounds in pairs. Where the result has two uses, the compiler would round each alone, at an eighth of the rate."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [values], gl.bfloat16, True, 2)


@gluon.jit
def anew(area):
    """Keeps what is worked out from the `area` inside the loop. Moved out of it, the many addresses would spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [area // 256], gl.int32, False, 1) * 256


@gluon.jit
def in_shared(vector, BLOCK: gl.constexpr):
    """Puts a vector in shared memory as [blocks, BLOCK]. A global load would wait behind a kernel's stores."""
    whole = gl.allocate_shared_memory(gl.float32, vector.shape, PLAIN, vector)
    return reinterpret(whole, gl.float32, [vector.shape[0] // BLOCK, BLOCK], PLAIN)


@gluon.jit
def column(blocks, index, LAYOUT: gl.constexpr):
    """One block of an `in_shared` vector, as a column."""
    return blocks.index(index).load(gl.SliceLayout(1, LAYOUT))[:, None]
