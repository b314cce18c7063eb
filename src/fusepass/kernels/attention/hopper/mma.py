"""A warpgroup's 64 rows in its registers: their products, masks and stores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from fusepass.kernels.hopper.layouts import columns_layout, left_layout, rows_layout, sums_layout, zeros


def _exchange(bit: int, low: int) -> str:
    """Of two lanes that differ in the bit, the first trades its register `low + bit` for the second's `low`."""
    high = low + bit
    send = f"and.b32 a, lane, {bit}; setp.ne.u32 p, a, 0; selp.b32 a, ${low}, ${high}, p;"
    return send + f"shfl.sync.bfly.b32 a, a, {bit}, 31, -1; @p mov.b32 ${low}, a; @!p mov.b32 ${high}, a;"


_TRANSPOSE = gl.constexpr(  # four registers in each of four lanes
    "{ .reg .pred p; .reg .b32 a, lane; mov.u32 lane, %laneid;"
    + "".join(f"mov.b32 ${n}, ${n + 4};" for n in range(4))
    + "".join(_exchange(*pair) for pair in ((1, 0), (1, 2), (2, 0), (2, 1)))
    + "}"
)


@gluon.constexpr_function
def _diagonal_asm(name, columns):
    """`mma.sync` of a warp's 16 rows in one tile with those in another, whose registers serve as its right operand.

    Each tile has four registers for 16 columns, after the results'. The lane with a diagonal element gives
    it as its row's first result, and all other results are −0.
    """
    held, kind = columns // 2, "bf16" if name == "bfloat16" else "f16"
    lines = ["{ .reg .pred own, odd; .reg .b32 row, pair; .reg .f32 c<8>;", *(f"mov.f32 c{n}, 0.0;" for n in range(8))]
    for left in range(held, held + held // 2, 4):
        operand = ", ".join(f"${left + n}" for n in range(4))
        for half in range(2):
            sums, right = ", ".join(f"c{4 * half + n}" for n in range(4)), left + held // 2 + half
            registers = f"{{{sums}}}, {{{operand}}}, {{${right}, ${right + 2}}}, {{{sums}}}"
            lines += [f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};"]
    lines += ["mov.u32 row, %laneid; and.b32 pair, row, 3; bfe.u32 row, row, 3, 2; setp.eq.u32 own, row, pair;"]
    lines += ["mov.u32 row, %laneid; and.b32 row, row, 4; setp.ne.u32 odd, row, 0;"]
    lines += [f"mov.f32 ${n}, 0f80000000;" for n in range(held)]
    return " ".join([*lines, "@own selp.f32 $0, c1, c0, odd; @own selp.f32 $2, c7, c6, odd; }"])


@gluon.constexpr_function
def _diagonal_constraints(columns):
    return ",".join(["=f"] * (columns // 2) + ["r"] * (columns // 2))


@gluon.jit
def row_products(a, b, C: gl.constexpr):
    """The product of each row of two half-precision tiles, with the bits that a matrix product would give it."""
    ASM: gl.constexpr = _diagonal_asm(C.mma_name, C.dim)
    terms = gl.inline_asm_elementwise(ASM, _diagonal_constraints(C.dim), [a, b], gl.float32, False, C.dim // 2)
    return gl.sum(terms, 1)


@gluon.constexpr_function
def _row_by_row(columns):
    """As `sums_layout`, but a thread's registers hold all of its first row before the second."""
    steps = [[0, 1 << n] for n in range(columns.bit_length() - 1)]
    registers, lanes = [steps[0], *steps[3:], [8, 0]], [*steps[1:3], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def beside(vector, tile):
    """A vector as a column, in the layout of the tile's rows."""
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def in_eights(tile):
    """The tile as [64, columns / 8, 8]. A sum over the middle axis stays within each thread."""
    return gl.reshape(tile, (64, tile.shape[1] // 8, 8))


@gluon.jit
def eight_sums(tile):
    """Eight columns that add up to each row's sum, without a shuffle."""
    return gl.convert_layout(gl.sum(in_eights(tile), 1), sums_layout(8), assert_trivial=True)


@gluon.jit
def spread(eight, like):
    """A tile like the other, in which each row has the number that is in all its `eight` columns."""
    groups = in_eights(like)
    column = gl.convert_layout(eight, gl.SliceLayout(1, groups.type.layout), assert_trivial=True)[:, None, :]
    return gl.convert_layout(gl.reshape(column.broadcast_to(groups.shape), like.shape), like.type.layout, True)


@gluon.jit
def columns_up_to(last, COLUMNS: gl.constexpr):
    """The mask of the columns up to `last`, which has one number for each row.

    Only the bits 1 and 2 of a column differ between threads, so the rest is a constant.
    """
    j = gl.arange(0, COLUMNS, columns_layout(COLUMNS))
    return (j & -7)[None, :] <= last[:, None] - (j & 6)[None, :]


@gluon.jit
def masked(tile, filling, first, block, shape, C: gl.constexpr):
    """Fills in for a block's keys that are past the end or masked. `first` is the tile's first query."""
    keys, diagonal = shape.loop_length, first + shape.diagonal
    if (block + 1) * C.block > (gl.minimum(keys, diagonal + 1) if C.causal else keys):
        last = gl.full((64,), keys - 1, gl.int32, rows_layout(C.block))
        if C.causal:
            last = gl.minimum(last, diagonal + gl.arange(0, 64, rows_layout(C.block)))
        tile = gl.where(columns_up_to(last - block * C.block, C.block), tile, filling)
    return tile


@gluon.jit
def as_left(tile, C: gl.constexpr):
    """A tile as the left operand of a product with `C.dim` columns."""
    return gl.convert_layout(tile.to(C.mma_type), left_layout(C.dim), assert_trivial=True)


@gluon.jit
def start(left, tiles, stage, total, TRANSPOSED: gl.constexpr, ADDS: gl.constexpr):
    """Starts an asynchronous matrix product with one of the `tiles`."""
    right = tiles.index(stage)
    return warpgroup_mma(left, right.permute((1, 0)) if TRANSPOSED else right, total, use_acc=ADDS, is_async=True)


@gluon.jit
def start_scores(left, tiles, stage, C: gl.constexpr):
    """Starts the product of `left` with a transposed block, as Q Kᵀ and dO Vᵀ are."""
    return start(left, tiles, stage, zeros(C.block), True, False)


@gluon.jit
def start_row_sums(left, ones, sums):
    """Starts adding the row sums of an operand to each of eight columns."""
    left = gl.convert_layout(left, left_layout(8), assert_trivial=True)
    return warpgroup_mma(left, ones.permute((1, 0)), sums, is_async=True)


@gluon.jit
def matrix_at(tensor, at, UNIT: gl.constexpr):
    """The base and the row stride of one matrix of a `Strided` tensor."""
    slow, middle, fast = tensor.outer_strides
    offset = at.slow.to(gl.int64) * slow + at.middle.to(gl.int64) * middle + at.fast.to(gl.int64) * fast
    return tensor.base + offset * UNIT, tensor.row_stride.to(gl.int64) * UNIT


@gluon.jit
def _gathered(tile):
    """Gives each thread eight adjacent half-precision numbers. `convert_layout` would need shared memory for it."""
    COLUMNS: gl.constexpr = tile.shape[1]
    tile = gl.convert_layout(tile, _row_by_row(COLUMNS), assert_trivial=True)
    tile = gl.inline_asm_elementwise(_TRANSPOSE, "=&r,=&r,=&r,=&r,r,r,r,r", [tile], tile.dtype, False, 8)
    return gl.reshape(gl.permute(gl.reshape(tile, (64, COLUMNS // 32, 4, 4, 2)), (0, 1, 3, 2, 4)), (64, COLUMNS))


@gluon.jit
def store_tile(tensor, at, first, end, tile):
    """Stores a tile from the row `first` on, and short of `end`."""
    base, stride = matrix_at(tensor, at, 8)
    tile = tile.to(base.dtype.element_ty)
    if tile.dtype != gl.float32:
        tile = _gathered(tile)
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, tile.type.layout))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    gl.store(base + rows * stride + columns[None, :], tile, rows < end)
