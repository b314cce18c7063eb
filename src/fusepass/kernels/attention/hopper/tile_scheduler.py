"""The tile scheduler: which tiles each program takes.

A tile is a block of rows in one matrix, or in `C.matrices` neighbours on the last of the three outer axes. A program's
tiles have consecutive numbers, and those that share a block of the pair bias make a run.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.hopper.config import Outer


@gluon.jit
def with_fast(at, fast):
    """The coordinates `at`, with another one on the last axis."""
    return Outer(at.slow, at.middle, fast)


@gluon.jit
def run_length(shape, C: gl.constexpr):
    """The number of tiles in a run."""
    return gl.cdiv(shape.outer.fast, C.matrices) if C.pair_blocks else 1


@gluon.jit
def key_blocks(first, shape, C: gl.constexpr):
    """The number of key blocks for the tile that begins with the query `first`."""
    end = gl.minimum(shape.loop_length, first + C.rows + shape.diagonal) if C.causal else shape.loop_length
    return gl.cdiv(end, C.block)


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
    """The range [first, end) of this program's tile numbers.

    With a pair bias a program keeps to one block of queries. The others in its group take the other blocks of the same
    matrices at the same time, so that K and V come from memory once.
    """
    sizes, blocks = shape.outer, gl.cdiv(shape.rows, C.rows)
    if C.pair_blocks:
        program_groups, program_group = gl.num_programs(0) // blocks, gl.program_id(0) // blocks
        first, end = even_share(sizes.slow * sizes.middle * run_length(shape, C), program_groups, program_group)
    else:
        total = sizes.slow * sizes.middle * sizes.fast * blocks
        rounds = total // gl.num_programs(0)
        first, end = gl.to_tensor(0), rounds + (_scheduled_tile(rounds) < total).to(gl.int32)
    return first, end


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
def run_at(run, shape, OWNS_KEYS: gl.constexpr, C: gl.constexpr):
    """The outer coordinates of a run's first tile, and its first row."""
    sizes, blocks = shape.outer, gl.cdiv(shape.rows, C.rows)
    if C.pair_blocks:
        outer, last, block = run, gl.to_tensor(0), gl.program_id(0) % blocks
    else:
        if C.causal:
            matrix, rank = _by_length(run, sizes.slow * sizes.middle * sizes.fast, blocks)
            block = rank if OWNS_KEYS else blocks - 1 - rank
        else:
            matrix, block = _scheduled_tile(run) // blocks, _scheduled_tile(run) % blocks
        outer, last = matrix // sizes.fast, matrix % sizes.fast
    return Outer(outer // sizes.middle, outer % sizes.middle, last), block * C.rows
