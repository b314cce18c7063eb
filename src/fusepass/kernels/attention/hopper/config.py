"""The Gluon kernels' tiles, and the sizes from which they pay. The numbers were measured on an H100."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

_NARROWEST_BAND = 512  # the portable kernels' smaller tiles reach less far beyond a narrower one
_SHORTEST = 128  # rows of a short call: see `_Entry.short_up_to`
_SHORT_FROM_ELEMENTS = 1 << 24  # of its q and of its k


@dataclass(frozen=True)
class Config:
    """A Gluon kernel's compile-time constants, which it calls `C`. No length is among them."""

    block: int  # keys in one iteration of the loop, or queries for dK and dV
    stacked: int  # consumers that share a matrix
    matrices: int  # in one tile
    stages: int
    own_stages: int = 1  # for the rows that the consumers own
    in_registers: bool = True  # they keep those rows there
    pingpong: bool = True  # they alternate at the tensor cores
    order: str = "together"  # of an iteration's two products: see `softmax.key_loop` and `dkdv._query_loop`
    each: int = 1  # matrices for each consumer
    bias_major: bool = False  # the matrices that share a pair bias run together, since it is too large for L2
    # The table leaves the rest to the call.
    dim: int = 0
    mma_name: str = ""
    causal: bool = False  # a band cuts off the later keys
    windowed: bool = False  # and the earlier ones, which needs a list
    listed: bool = False  # there is a boolean mask: see `masks`
    grouped: bool = False  # dK and dV add up the heads of the last outer axis
    rounds: bool = False  # the model holds its scores in half precision
    safe_softmax: bool = False
    ragged: bool = False  # the blocks do not divide the loop's length
    split_fp16: bool = False
    pair_bias: bool = False
    key_bias: bool = False
    dropout: bool = False
    saves: bool = False  # the statistics
    saves_copy: bool = False  # and the result in fp32
    unshifted: bool = False

    @property
    def consumers(self) -> int:
        return self.stacked * self.matrices // self.each

    @property
    def rows(self) -> int:
        return 64 * self.stacked

    @property
    def mma_type(self) -> Any:
        return getattr(tl, self.mma_name)


class Work(NamedTuple):
    """The sizes on which it depends whether a launch pays. See `launch.Shape`."""

    matrices: int
    rows: int
    loop_length: int
    processors: int
    sharing: int = 1  # matrices with the same pair bias
    group: int = 1  # matrices that one tile of dK and dV adds up
    band: float = math.inf  # keys that a query may read


class _Entry(NamedTuple):
    tiles: Config
    pays_from: float  # the shorter length, from which it is ahead of the portable kernel
    beats_cudnn_from: float = math.inf
    least_scores: int = 1 << 26  # below which encoding the descriptors costs more than it gains
    least_fill: float = 0.8  # the portable kernels have smaller tiles, and lose less to ragged ones
    least_sharing: int = 1
    longest: float = math.inf  # of the loops that pay
    taller: Config | None = None  # tiles that are faster, unless they add more rows past the end
    with_dropout: Config | None = None  # its tiles for that, if it then pays
    short_up_to: int = 0  # the length up to which training waits for memory, and is ahead of cuDNN at any fill

    def tiles_for(self, rows: int) -> Config:
        return self.taller if self.taller and -rows % self.taller.rows <= -rows % self.tiles.rows else self.tiles

    def takes_as_short(self, dim: int, work: Work) -> bool:
        shorter, longer = sorted((work.rows, work.loop_length))
        is_large = work.matrices * shorter * dim >= _SHORT_FROM_ELEMENTS
        return is_large and shorter >= _SHORTEST and longer <= self.short_up_to


_NARROW, _WIDE, _FOR_KEYS = Config(128, 2, 1, stages=4), Config(128, 2, 1, stages=3), Config(64, 2, 1, stages=6)
_FOR_WIDE_KEYS = Config(64, 2, 1, stages=3, own_stages=2, in_registers=False, order="apart")
_OF_THREE = Config(128, 3, 1, stages=4, own_stages=2, in_registers=False)
_OF_FOUR = Config(64, 4, 1, stages=8, own_stages=2, in_registers=False, pingpong=False)
_OF_FOUR_MATRICES = Config(64, 2, 4, stages=3, own_stages=2, each=4)
_OF_TWO_MATRICES = Config(64, 2, 2, stages=4, own_stages=2, each=2)  # which leaves room to stage the fp32 result
_SPLIT_BACKWARD = Config(64, 2, 1, stages=10)
_WITH_PAIRS = _Entry(replace(_FOR_KEYS, pingpong=False), 256, least_fill=0.9, least_sharing=64)
_WITH_A_BIAS = _Entry(Config(64, 2, 1, stages=4, bias_major=True), 1024, least_sharing=2)
_SAVING_WIDE = _Entry(Config(64, 2, 1, stages=3), 1024, with_dropout=Config(64, 2, 1, stages=3))
_DQ_WIDE = _Entry(Config(64, 2, 1, stages=2), math.inf)  # it pays only in short steps
_DKDV = _Entry(_FOR_KEYS, 1024, with_dropout=_FOR_KEYS, short_up_to=768)
_DKDV_WIDE = _Entry(_FOR_WIDE_KEYS, 1024, with_dropout=replace(_FOR_WIDE_KEYS, stages=2))
_LISTED = _Entry(_FOR_KEYS, 1024, least_scores=1 << 27)
# By kind, head size and whether there is a causal mask. A boolean mask makes a kind "listed", and counts as causal.
# With heads of 64 only its dK and dV are ahead of the portable kernels.
TABLE = {
    ("triangle", 32, False): _Entry(_OF_FOUR_MATRICES, 256, least_scores=1 << 27, least_fill=0.5, least_sharing=16),
    ("saving_triangle", 32, False): _WITH_PAIRS._replace(
        tiles=_OF_TWO_MATRICES, taller=replace(_OF_TWO_MATRICES, stacked=3, stages=3), least_fill=0.8
    ),
    ("dq_dbias", 32, False): _WITH_PAIRS._replace(tiles=Config(64, 2, 1, stages=2), least_fill=0.8, longest=512),
    ("dkdv_with_pairs", 32, False): _WITH_PAIRS._replace(taller=Config(64, 3, 1, 4, pingpong=False, order="apart")),
    ("split_fp16", 64, False): _Entry(Config(128, 2, 1, stages=6), 512, least_scores=1 << 24),
    ("split_fp16_dq", 64, False): _Entry(_SPLIT_BACKWARD, 512),
    ("split_fp16_dkdv", 64, False): _Entry(_SPLIT_BACKWARD, 512),
    ("triangle", 64, False): _Entry(replace(_OF_TWO_MATRICES, stages=3, bias_major=True), 1024, least_sharing=4),
    ("dq_with_pairs", 64, False): _WITH_A_BIAS,
    ("dkdv_with_pairs", 64, False): _WITH_A_BIAS,
    ("listed", 128, True): _LISTED._replace(tiles=_WIDE, pays_from=1536),
    ("listed_dq", 128, True): _LISTED._replace(tiles=Config(64, 2, 1, stages=3)),
    ("listed_dkdv", 64, True): _LISTED,
    ("listed_dkdv", 128, True): _LISTED._replace(tiles=_FOR_WIDE_KEYS),
    ("unshifted", 64, False): _Entry(_OF_FOUR, 1024, 1024, 1 << 27, least_fill=0.9),
    ("unshifted", 64, True): _Entry(replace(_NARROW, order="overlapped"), 1024, 1536),
    ("unshifted", 128, False): _Entry(_WIDE, 1024, 4096),
    ("unshifted", 128, True): _Entry(_WIDE, 1024, 2048),
    ("shifted", 64, False): _Entry(_OF_THREE, 2048, least_fill=0.9),
    ("shifted", 64, True): _Entry(_NARROW, 2048, 4096),
    ("shifted", 128, False): _Entry(_WIDE, 1024),
    ("shifted", 128, True): _Entry(_WIDE, 1024),
    ("saving", 64, False): _Entry(replace(_OF_THREE, stages=3), 1024, least_fill=0.9, short_up_to=768),
    ("saving", 64, True): _Entry(_NARROW, 1024, 1024, short_up_to=768),
    ("dq", 64, False): _Entry(_NARROW, 1024, least_fill=0.9, short_up_to=768),
    ("dq", 64, True): _Entry(_NARROW, 2048, short_up_to=768),
    ("dkdv", 64, False): _DKDV._replace(least_fill=0.9),
    ("dkdv", 64, True): _DKDV,
    ("saving", 128, False): _SAVING_WIDE._replace(short_up_to=512),
    ("saving", 128, True): _SAVING_WIDE._replace(short_up_to=768),
    ("dq", 128, False): _DQ_WIDE._replace(short_up_to=512),
    ("dq", 128, True): _DQ_WIDE._replace(short_up_to=768),
    ("dkdv", 128, False): _DKDV_WIDE._replace(short_up_to=512),
    ("dkdv", 128, True): _DKDV_WIDE._replace(short_up_to=768),
}


def kind_of(dtype: torch.dtype, saves: bool) -> str:
    """The table's key for a forward in half precision without a pair bias."""
    return "saving" if saves else "unshifted" if dtype == torch.bfloat16 else "shifted"


def pays(kind: str, dim: int, causal: bool, work: Work) -> bool:
    """Whether this entry of the table is ahead of the portable kernel."""
    entry, scores = TABLE[kind, dim, causal], work.matrices * work.rows * work.loop_length
    if entry.takes_as_short(dim, work):
        return True
    large = min(work.rows, work.loop_length) >= entry.pays_from and scores >= entry.least_scores
    suits = work.sharing >= entry.least_sharing and work.loop_length <= entry.longest and work.band >= _NARROWEST_BAND
    return large and suits and _fill(entry.tiles_for(work.rows), causal, work) >= entry.least_fill


def beats_cudnn(kind: str, dim: int, causal: bool, work: Work) -> bool:
    """Whether this entry of the table, if there is one, is ahead of cuDNN's kernel too."""
    entry = TABLE.get((kind, dim, causal))
    if entry is None or not pays(kind, dim, causal, work):
        return False
    return min(work.rows, work.loop_length) >= entry.beats_cudnn_from or entry.takes_as_short(dim, work)


def _fill(tiles: Config, causal: bool, work: Work) -> float:
    """The share of the processors' time that goes into scores that exist. Causal tiles even out only in pairs."""

    def share(size: int, unit: int) -> float:
        return size / (math.ceil(size / unit) * unit)

    count = math.ceil(work.matrices / work.group / tiles.matrices) * math.ceil(work.rows / tiles.rows)
    busy = min(1.0, count / (2 * work.processors)) if causal else share(count, work.processors)
    return share(work.rows, tiles.rows) * share(work.loop_length, tiles.block) * busy
