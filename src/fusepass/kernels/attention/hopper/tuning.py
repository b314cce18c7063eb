"""The Gluon kernels' tiles, and the sizes at which they pay. The numbers were measured on an H100."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    """A Gluon kernel's tile sizes and pipeline depths. `Plan` explains the fields."""

    step: int
    stacked: int
    matrices: int
    stages: int
    own_stages: int
    holds: bool
    pingpong: bool
    order: str = "together"


class Work(NamedTuple):
    """The sizes of one launch.

    A program owns `rows`, which are queries in the forward, and loops over the other length.
    """

    matrices: int
    rows: int
    loop_length: int
    processors: int
    sharing: int = 1  # matrices that follow one another with the same pair bias


class _Entry(NamedTuple):
    tiles: Tiles
    pays_from: int  # the shorter length, from which it is ahead of the portable kernel
    beats_cudnn_from: float = math.inf
    least_scores: int = 1 << 26  # below which encoding the descriptors costs more than it gains
    least_fill: float = 0.8  # the portable kernels have smaller tiles, and lose less to ragged ones
    least_sharing: int = 1


PAIR_LENGTH = 512  # at which the pair bias of a tile's rows fills the shared memory that the pipelines leave
_NARROW, _WIDE = Tiles(128, 2, 1, 4, 1, True, True), Tiles(128, 2, 1, 3, 1, True, True)
_OF_THREE = Tiles(128, 3, 1, 4, 2, False, True)
_FOR_KEYS = Tiles(64, 2, 1, 6, 1, True, True)
_TRIANGLE = _Entry(_FOR_KEYS._replace(pingpong=False), 256, least_fill=0.9, least_sharing=64)
# By kind, head size and whether there is a causal mask.
_TABLE = {
    ("triangle", 32, False): _TRIANGLE._replace(
        tiles=Tiles(64, 2, 2, 4, 1, True, False, "apart"), least_scores=1 << 27
    ),
    ("saving_with_pairs", 32, False): _TRIANGLE._replace(tiles=Tiles(64, 1, 3, 4, 1, True, False)),
    ("pair_gradient", 32, False): _TRIANGLE._replace(tiles=Tiles(64, 2, 1, 2, 1, True, True), least_fill=0.8),
    ("key_gradients_with_pairs", 32, False): _TRIANGLE,
    ("split_fp16", 64, False): _Entry(_WIDE, 512, least_scores=1 << 24),
    ("unshifted", 64, False): _Entry(Tiles(64, 4, 1, 8, 2, False, False), 1024, 1024, 1 << 27, least_fill=0.9),
    ("unshifted", 64, True): _Entry(_NARROW._replace(order="overlapped"), 1024, 1536),
    ("unshifted", 128, False): _Entry(_WIDE, 1024, 4096),
    ("unshifted", 128, True): _Entry(_WIDE, 1024, 2048),
    ("shifted", 64, False): _Entry(_OF_THREE, 2048, least_fill=0.9),
    ("shifted", 64, True): _Entry(_NARROW, 2048, 4096),
    ("shifted", 128, False): _Entry(_WIDE, 1024),
    ("shifted", 128, True): _Entry(_WIDE, 1024),
    ("saving", 64, False): _Entry(_OF_THREE._replace(stages=3), 1024, least_fill=0.9),
    ("saving", 64, True): _Entry(_NARROW, 1024, 1024),
    ("query_gradient", 64, False): _Entry(_NARROW, 1024, least_fill=0.9),
    ("query_gradient", 64, True): _Entry(_NARROW, 2048),
    ("key_gradients", 64, False): _Entry(_FOR_KEYS, 1024, least_fill=0.9),
    ("key_gradients", 64, True): _Entry(_FOR_KEYS, 1024),
}


def kind_of(dtype: torch.dtype, saves: bool) -> str:
    """The table's key for a forward in half precision without a pair bias."""
    return "saving" if saves else "unshifted" if dtype == torch.bfloat16 else "shifted"


def tiles(kind: str, dim: int, causal: bool) -> Tiles | None:
    entry = _TABLE.get((kind, dim, causal))
    return entry.tiles if entry else None


def pays(kind: str, dim: int, causal: bool, work: Work) -> bool:
    entry = _TABLE[kind, dim, causal]
    large = min(work.rows, work.loop_length) >= entry.pays_from and math.prod(work[:3]) >= entry.least_scores
    return large and work.sharing >= entry.least_sharing and _fill(entry.tiles, causal, work) >= entry.least_fill


def beats_cudnn(kind: str, dim: int, causal: bool, work: Work) -> bool:
    entry = _TABLE.get((kind, dim, causal))
    return bool(entry and min(work.rows, work.loop_length) >= entry.beats_cudnn_from and pays(kind, dim, causal, work))


def _fill(tiles: Tiles, causal: bool, work: Work) -> float:
    """The share of the processors' time that goes into scores that exist. Causal tiles even out only in pairs."""

    def share(size: int, unit: int) -> float:
        return size / (math.ceil(size / unit) * unit)

    count = math.ceil(work.matrices / tiles.matrices) * math.ceil(work.rows / (64 * tiles.stacked))
    busy = min(1.0, count / (2 * work.processors)) if causal else share(count, work.processors)
    return share(work.rows, 64 * tiles.stacked) * share(work.loop_length, tiles.step) * busy
