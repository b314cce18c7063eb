"""The tile scheduler: which tiles each program takes.

A tile is a block of rows in one matrix, or in `P.matrices` neighbours on the last of the three outer axes. A program's
tiles have consecutive numbers, and those that share a block of the pair bias make a run.

`work` is (outer sizes, rows, the loop's length, the highest diagonal that is kept).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def run_length(work, P: gl.constexpr):
    return gl.cdiv(work[0][2], P.matrices) if P.pair_steps else 1


@gluon.jit
def key_steps(first, work, P: gl.constexpr):
    """The number of key blocks for the tile that begins with the query `first`."""
    return gl.cdiv(gl.minimum(work[2], first + P.rows + work[3]) if P.causal else work[2], P.step)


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
def own_tiles(work, P: gl.constexpr):
    """The range [first, end) of this program's tile numbers.

    With a pair bias a program keeps to one block of queries. The others in its group take the other blocks of the same
    matrices at the same time, so that K and V come from memory once.
    """
    sizes, blocks = work[0], gl.cdiv(work[1], P.rows)
    if P.pair_steps:
        program_groups, program_group = gl.num_programs(0) // blocks, gl.program_id(0) // blocks
        first, end = even_share(sizes[0] * sizes[1] * run_length(work, P), program_groups, program_group)
    else:
        total = sizes[0] * sizes[1] * sizes[2] * blocks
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
def run_at(run, work, OWNS_KEYS: gl.constexpr, P: gl.constexpr):
    """The outer coordinates of a run's first tile, and its first row."""
    sizes, blocks = work[0], gl.cdiv(work[1], P.rows)
    if P.pair_steps:
        outer, last, block = run, gl.to_tensor(0), gl.program_id(0) % blocks
    else:
        if P.causal:
            matrix, rank = _by_length(run, sizes[0] * sizes[1] * sizes[2], blocks)
            block = rank if OWNS_KEYS else blocks - 1 - rank
        else:
            matrix, block = _scheduled_tile(run) // blocks, _scheduled_tile(run) % blocks
        outer, last = matrix // sizes[2], matrix % sizes[2]
    return (outer // sizes[1], outer % sizes[1], last), block * P.rows
