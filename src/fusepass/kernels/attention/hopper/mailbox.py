"""How the producer tells the consumers their next tile.

It alone runs the tile scheduler, whose divisions and loads would leave the tensor cores idle. Each stage of the
consumers' own rows has a mailbox in shared memory, and a stage without a tile ends their loop.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusepass.kernels.attention.hopper import masks, retry, smem
from fusepass.kernels.attention.hopper.launch import Outer
from fusepass.kernels.attention.hopper.tile_scheduler import queued_tile, queued_tiles, tile_at
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.runtime.triton_compat import barrier, reinterpret

_WORDS = gl.constexpr(8)


class Tile(NamedTuple):
    """A block of rows in one matrix, and the length of its loop."""

    number: Any  # its round in the tile scheduler, or −1 if there is no tile
    at: Outer
    first: Any
    count: Any  # of its blocks
    clear_end: Any  # as in `masks.Blocks`


@gluon.jit
def new_mailboxes(C: gl.constexpr):
    return gl.allocate_shared_memory(gl.int32, [C.own_stages * _WORDS], smem.UNSWIZZLED)


@gluon.jit
def _scheduled(number, end, mask, shape, OWNS_KEYS: gl.constexpr, C: gl.constexpr):
    """This program's `Tile` in round `number`. Its rounds stop at `end`, or with `C.listed` when the queue is empty."""
    if C.listed:
        place = gl.program_id(0)
        if number > 0:
            place = gl.num_programs(0) + gl.atomic_add(masks.counter(mask, shape, C), 1, sem="relaxed")
        exists = place < queued_tiles(shape, C)
        at, first = queued_tile(gl.where(exists, place, 0), shape, OWNS_KEYS, C)
    else:
        exists = number < end
        at, first = tile_at(number, shape, OWNS_KEYS, C)
    count, clear_end = masks.count_blocks(mask, at, first, shape, OWNS_KEYS, C)
    return Tile(gl.where(exists, number, -1), at, first, count, clear_end)


@gluon.jit
def send(mailboxes, pipe, state, number, end, mask, shape, OWNS_KEYS: gl.constexpr, C: gl.constexpr):
    """The producer chooses the next `Tile`, and writes it to the stage once that is free.

    If there is a tile, it has yet to fill the stage with its rows.
    """
    tile = _scheduled(number, end, mask, shape, OWNS_KEYS, C)
    numbers = tile.number, tile.at.slow, tile.at.middle, tile.at.fast, tile.first, tile.count, tile.clear_end
    place = gl.arange(0, _WORDS, gl.BlockedLayout([1], [32], [1], [0]))
    words = gl.zeros_like(place)
    for n in gl.static_range(len(numbers)):
        words = gl.where(place == n, numbers[n], words)
    pipeline.wait_until_free(pipe, state)
    reinterpret(mailboxes, gl.int32, [C.own_stages, _WORDS], mailboxes.layout).index(state.stage).store(words)
    barrier()
    mbarrier.arrive(pipe.filled.index(state.stage), pred=tile.number < 0)
    return tile


@gluon.jit
def receive(mailboxes, pipe, state, C: gl.constexpr):
    """A consumer waits for the next `Tile` and its rows."""
    pipeline.wait(pipe, state)
    words, numbers = reinterpret(mailboxes, gl.int32, [C.own_stages * _WORDS, 1], mailboxes.layout), ()
    for n in gl.static_range(7):
        word = words.index(state.stage * _WORDS + n).load(gl.BlockedLayout([1], [32], [4], [0]))
        numbers += (retry.warp_uniform(gl.max(word, 0)),)
    number, slow, middle, fast, first, count, clear_end = numbers
    return Tile(number, Outer(slow, middle, fast), first, count, clear_end)
