"""The tile scheduler: which tiles each program takes.

A tile is a block of rows in one matrix. The triangle's forward has larger ones: see `triangle_tile`.
Under a boolean mask the tiles' lengths are data, so programs take them from a queue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.hopper.launch import Outer


@gluon.jit
def with_fast(at, fast):
    """The coordinates `at`, with another one on the last axis."""
    return Outer(at.slow, at.middle, fast)


@gluon.jit
def _scheduled_tile(number):
    """This program's tile in round `number`. The snake order evens out a rise or a fall in the tiles' lengths."""
    programs, own = gl.num_programs(0), gl.program_id(0)
    return number * programs + gl.where(number % 2 == 0, own, programs - 1 - own)


@gluon.jit
def even_share(total, shares, share):
    """The range [first, end) of tiles for one of `shares` equal parts."""
    first = total // shares * share + gl.minimum(share, total % shares)
    return first, first + total // shares + (share < total % shares).to(gl.int32)


@gluon.jit
def own_tiles(shape, C: gl.constexpr):
    """The number of this program's tiles."""
    sizes = shape.outer
    total = sizes.slow * sizes.middle * sizes.fast * gl.cdiv(shape.rows, C.rows)
    rounds = total // gl.num_programs(0)
    return rounds + (_scheduled_tile(rounds) < total).to(gl.int32)


@gluon.jit
def _from_both_ends(number, count):
    return gl.where(number % 2 == 0, number // 2, count - 1 - number // 2)


@gluon.jit
def _by_length(number, matrices, blocks):
    """Under a causal mask: a tile's matrix, and how many of that matrix's tiles are longer.

    Programs take a long tile and a short one in turn, matrix by matrix, so that few matrices are in L2 at once. The
    matrices of the last three to five rounds go longest tiles first, so that all programs end together.
    """
    programs = gl.num_programs(0)
    paired = gl.maximum(matrices * blocks - 3 * programs, 0) // (2 * programs) * (2 * programs)
    tile, early = _scheduled_tile(number), paired // blocks
    if tile < paired:
        tile = (number // 2 * programs + gl.program_id(0)) * 2 + number % 2
    if tile < early * blocks:
        matrix, rank = tile // blocks, _from_both_ends(tile % blocks, blocks)
    else:
        late, place = matrices - early, tile - early * blocks
        place = gl.where(tile < paired, _from_both_ends(place, late * blocks), place - paired % blocks // 2)
        matrix, rank = early + place % late, place // late
    return matrix, rank


@gluon.jit
def tile_at(number, shape, OWNS_KEYS: gl.constexpr, C: gl.constexpr):
    """The outer coordinates and the first row of this program's tile in round `number`."""
    sizes, blocks = shape.outer, gl.cdiv(shape.rows, C.rows)
    if C.causal:
        matrix, rank = _by_length(number, sizes.slow * sizes.middle * sizes.fast, blocks)
        block = rank if OWNS_KEYS else blocks - 1 - rank
    else:
        matrix, block = _scheduled_tile(number) // blocks, _scheduled_tile(number) % blocks
    outer = matrix // sizes.fast
    return Outer(outer // sizes.middle, outer % sizes.middle, matrix % sizes.fast), block * C.rows


@gluon.jit
def queued_tiles(shape, C: gl.constexpr):
    """The number of tiles in the queue, from which programs take one whenever they are free."""
    sizes = shape.outer
    return sizes.slow * sizes.middle * (1 if C.grouped else sizes.fast) * gl.cdiv(shape.rows, C.rows)


@gluon.jit
def queued_tile(tile, shape, OWNS_KEYS: gl.constexpr, C: gl.constexpr):
    """The outer coordinates and the first row of a tile in that queue.

    It goes matrix by matrix, and in its last three rounds by length, as a causal mask would have it.
    """
    sizes, blocks = shape.outer, gl.cdiv(shape.rows, C.rows)
    fast = 1 if C.grouped else sizes.fast
    matrices = sizes.slow * sizes.middle * fast
    late = gl.minimum(gl.cdiv(3 * gl.num_programs(0), blocks), matrices)
    place = tile - (matrices - late) * blocks
    matrix = gl.where(place < 0, tile // blocks, matrices - late + place % late)
    outer, rank = matrix // fast, gl.where(place < 0, tile % blocks, place // late)
    block = rank if OWNS_KEYS else blocks - 1 - rank
    return Outer(outer // sizes.middle, outer % sizes.middle, matrix % fast), block * C.rows


@gluon.jit
def triangle_tiles(shape, C: gl.constexpr):
    """The number of tiles in the triangle's forward, which the programs take in turn."""
    sizes = shape.outer
    return sizes.slow * sizes.middle * gl.cdiv(sizes.fast, C.matrices) * gl.cdiv(shape.rows, C.rows)


@gluon.jit
def triangle_tile(tile, shape, C: gl.constexpr):
    """The first matrix and the first row of a tile, which has `C.matrices` neighbours on the last outer axis.

    All rows and heads of those matrices run at the same time, so that K and V come from memory once. With
    `C.bias_major` all matrices of one head do, so that its pair bias does.
    """
    sizes, blocks = shape.outer, gl.cdiv(shape.rows, C.rows)
    groups, rest = gl.cdiv(sizes.fast, C.matrices), tile // blocks
    if C.bias_major:
        middle, group = rest // groups % sizes.middle, rest % groups
    else:
        middle, group = rest % sizes.middle, rest // sizes.middle % groups
    return Outer(rest // sizes.middle // groups, middle, group * C.matrices), tile % blocks * C.rows
