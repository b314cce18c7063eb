"""What a portable kernel is compiled for, and the rules that choose its tiles and any extra launches.

The numbers were measured on an H100. A kernel goes by its name without `fusepass_attention_`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton.language as tl

from fusepass.kernels.attention.spec import MASKS, SPLIT_FP16_TRAINS_FROM_SCORES

# Below these an extra launch costs more than it can save.
PREPARE_FROM_SCORES = 1 << 24
BOUND_PRODUCT_FROM_SCORES = 1 << 26  # an estimate: half of the key loop then outlasts the launches in `lifting.py`
SPLIT_FP16_FROM_QUERIES = 256  # that read each block of K and V
SHORT_VECTOR = 128  # elements. A lone bias of that size gains nothing from an aligned copy: its loop has two blocks
KEYS_PER_SPLIT = 128
TILES_PER_SPLIT = 8
COMBINE_IN_KEYS = 384  # a program loops over so many in the time of `fusepass_attention_combine`'s launch
ROWS_IN_A_KEY = 6  # and through one more while it joins so many rows

FITS_L2 = 16 << 20  # bytes of a bias that stay in L2 whatever the order of the programs


@dataclass(frozen=True)
class StaticStep:
    """What the compiler knows of a `spec.Step`. Its number, band and tensor are run-time arguments."""

    kind: str
    index: int  # among the call's steps
    aux: int  # its tensor's index among the aux tensors, or −1
    inverted: bool
    packed: bool  # its tensor has a bit for each key that it keeps
    has_lower: bool  # its band cuts the scores at that end
    has_upper: bool
    scaled: bool  # its number is not 1
    joins: bool  # the step before it is a hold
    zeroes: bool  # its masked keys get no gradient without a select, as in SDPA, which adds −inf
    narrow: bool = False  # it is one of two terms that are added in half precision

    @property
    def is_mask(self) -> bool:
        return self.kind in MASKS


@dataclass(frozen=True)
class Config:
    """A kernel's compile-time constants, which it calls `C`. `key_loop.py` explains clear blocks and edges."""

    unit: int  # of the outer and row strides of q, k, v and tensors like them
    wide: bool  # offsets within one matrix need 64 bits
    dim: int
    value_dim: int
    block_q: int
    block_k: int
    ragged_q: bool  # a block may reach past the last query, so loads check their bounds
    ragged_k: bool
    stages: int
    edge_stages: int
    mma_name: str  # the dtype of the products' operands
    components: int  # of that dtype, which sum to one operand
    split_fp16: bool
    along_queries: tuple[bool, ...]  # whether each aux tensor varies along that axis
    along_keys: tuple[bool, ...]
    steps: tuple[StaticStep, ...]
    clear_steps: tuple[StaticStep, ...]  # what is left of them in a clear block
    late_scale: bool  # the scale waits until the softmax's exponent
    rounds: bool  # the model holds its scores in half precision
    has_sinks: bool
    safe_softmax: bool
    dropout: bool
    banded: bool  # bands decide which blocks are skipped
    listed: bool  # a block mask does
    has_clear: bool
    has_edges: bool
    has_masked_rows: bool  # a row may be fully masked, and then needs the removed blocks
    may_lift: bool  # `CallInfo.masked_stay_low` must be read
    rank: int = 1  # of the outer axes, once merged
    shared_axis: bool = False  # the heads that share something differ only along the last outer axis
    heads: int = 1  # for each program
    common_aux: int = 0  # a bit for each aux tensor that those share
    checks_range: bool = False  # it runs only if the data is in split-fp16's range, or only if it is not
    split_kv: bool = False  # several programs share a query's keys
    saves: bool = False  # the statistics, for the backward
    saves_copy: bool = False  # and the result in fp32
    unshifted: bool = False  # it first tries the softmax without a maximum

    def key_block(self, clear: bool) -> Config:
        """The config for one block of keys in a loop. A clear one has fewer steps, and is whole."""
        return replace(self, steps=self.clear_steps, ragged_k=False) if clear else self

    def query_block(self, clear: bool) -> Config:
        """As `key_block`, in a loop over the queries."""
        return replace(self, steps=self.clear_steps, ragged_q=False) if clear else self

    def shifted(self) -> Config:
        return replace(self, unshifted=False)

    def ragged(self) -> Config:
        """The config under which every load checks its bounds."""
        return replace(self, ragged_q=True, ragged_k=True)

    def without_loop(self) -> Config:
        """The config of a kernel that loops over no blocks, so that it is not built again for each class of length."""
        return replace(self.ragged().shifted(), has_clear=False, has_edges=False, edge_stages=0)

    @property
    def mma_type(self) -> Any:
        return getattr(tl, self.mma_name)

    @property
    def aux_count(self) -> int:
        return len(self.along_keys)

    @property
    def first_step(self) -> int:
        """The position of the first step that touches the scores."""
        return next(n for n, step in enumerate(self.steps) if step.kind != "hold")

    @property
    def absorbs(self) -> bool:
        """Whether a score that is added to fp16's lowest number must vanish in it, as it does in the model."""
        adds = any(step.kind in ("add", "penalty") for step in self.steps)
        return adds and self.rounds and self.mma_name == "float16"


class Tiles(NamedTuple):
    """A kernel's block sizes and launch options."""

    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a limit that lets more programs share a processor
    heads: int = 1  # that share each tile of a bias
    edge_stages: int | None = None  # in the masked blocks, if that differs


class Work(NamedTuple):
    """All that the choice of tiles depends on."""

    kernel: str
    arithmetic: str  # "half", "split_fp16" or "fp32"
    components: int
    width: int  # of the wider kind of head, padded
    tile_bytes: int  # for each score, of the aux tensors that vary along both queries and keys
    queries: int
    keys: int
    light: bool  # few steps, and no dropout
    masks_keys: bool = False  # it is large, and a step's tensor varies along the keys
    tall: bool = False  # see `tall_tiles_pay`


# For widths up to 32, 64, 128 and 256.
_TABLE: dict[tuple[str, str], Sequence[tuple[int, ...]]] = {
    ("fwd", "half"): [(64, 64, 4, 3), (64, 64, 4, 3, 128), (64, 64, 4, 3), (128, 64, 8, 2)],
    ("bwd_dq", "half"): [(64, 64, 4, 3, 128), (64, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 2)],
    ("bwd_dkdv", "half"): [(32, 64, 4, 3, 128), (64, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 2)],
    ("bwd_dbias", "half"): [(64, 64, 4, 3, 168), (64, 64, 4, 3), (64, 64, 4, 2), (32, 32, 4, 2)],
    ("check_range", "split_fp16"): [(64, 64, 4, 1), (64, 64, 4, 1), (32, 32, 4, 1), (16, 16, 4, 1)],
    ("fwd", "split_fp16"): [(128, 64, 8, 3, 128), (128, 64, 8, 1, 128), (128, 64, 8, 2), (64, 32, 4, 2)],
    ("fwd", "fp32"): [(64, 64, 4, 2), (64, 64, 4, 2), (128, 64, 8, 1), (32, 32, 4, 1)],
    ("bwd_dq", "fp32"): [(64, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 1), (16, 32, 4, 1)],
    ("bwd_dkdv", "fp32"): [(64, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 1), (16, 16, 4, 1)],
    ("bwd_dbias", "fp32"): [(64, 64, 4, 1), (64, 64, 4, 1), (32, 32, 4, 1), (16, 16, 4, 1)],
}
_TABLE |= {(kernel, "split_fp16"): _TABLE[kernel, "fp32"] for kernel in ("bwd_dq", "bwd_dkdv", "bwd_dbias")}
_HALF_WITH_A_BIAS: Sequence[Any] = [(64, 64, 4, 3, 168, 2), (64, 64, 4, 3, 128), (128, 64, 8, 2, 128), (128, 32, 8, 2)]
_HALF_WITH_MORE_WORK = {  # for each score, as under a mask. By kernel and width
    ("fwd", 128): Tiles(128, 64, 8, 2, 128, edge_stages=1),
    ("bwd_dq", 128): Tiles(64, 64, 4, 2),
    ("bwd_dq", 256): Tiles(128, 32, 8, 2),
    ("bwd_dkdv", 256): Tiles(64, 64, 8, 2),
}


def padded(width: int) -> int:
    """The size of the tile that holds so many elements."""
    return max(16, 1 << (width - 1).bit_length())


def choose_tiles(work: Work, capability: int) -> Tiles:
    """The table's tiles, cut down to the call's lengths and then to the chip's shared memory."""
    entry = work.kernel, work.arithmetic
    row = _HALF_WITH_A_BIAS if entry == ("fwd", "half") and work.tile_bytes else _TABLE[entry]
    chosen = Tiles(*row[max(work.width.bit_length() - 6, 0)])
    if work.tall:
        chosen = Tiles(128, 64, 8, 3, 128)
    is_heavy_dq = work.kernel == "bwd_dq" and work.width == 128 and not work.light
    if (work.masks_keys or is_heavy_dq) and work.arithmetic == "half" and work.tile_bytes <= 1:
        chosen = _HALF_WITH_MORE_WORK.get((work.kernel, work.width), chosen)
    if work.kernel == "fwd" and work.queries <= 16 and work.keys > 32:  # decoding
        chosen = Tiles(16, 32, 2, 3)
    if not work.light or capability != 90 or (work.arithmetic == "split_fp16" and work.tile_bytes):
        is_narrow_split = entry == ("fwd", "split_fp16") and chosen.registers  # one such program would fill a processor
        chosen = Tiles(64, 64, 4, 2) if is_narrow_split else chosen._replace(registers=None, heads=1)
    queries, keys = min(chosen.queries, padded(work.queries)), min(chosen.keys, padded(work.keys))
    whole = keys == chosen.keys if work.kernel == "bwd_dkdv" else queries == chosen.queries
    chosen = chosen._replace(queries=queries, keys=keys, warps=chosen.warps if whole else min(chosen.warps, 4))
    while _shared_bytes(work, chosen) > (227 if capability == 90 else 99) * 1024 and (less := _smaller(chosen)):
        chosen = less
    return chosen


def _shared_bytes(work: Work, tiles: Tiles) -> int:
    """A bound on a program's shared memory.

    It counts the operands that stay, those that pass by, the aux tensors, and a tile that changes its layout.
    """
    stay = {"fwd": tiles.queries, "bwd_dq": 2 * tiles.queries, "bwd_dkdv": 2 * tiles.keys}
    passing = {"bwd_dkdv": 2 * tiles.queries, "bwd_dbias": 2 * (tiles.queries + tiles.keys)}
    components = 2 * work.components
    staged = 4 * (tiles.stages - 1) + components if work.arithmetic != "half" else tiles.stages * components
    operands = work.width * (stay.get(work.kernel, 0) * components + passing.get(work.kernel, 2 * tiles.keys) * staged)
    return tiles.heads * operands + tiles.queries * tiles.keys * (work.tile_bytes * tiles.stages + 4)


def _smaller(tiles: Tiles) -> Tiles | None:
    """The next tiles that need less shared memory, if there are any."""
    if tiles.stages > 2:
        return tiles._replace(stages=2)
    if tiles.queries > tiles.keys:
        return tiles._replace(queries=tiles.queries // 2, warps=4, registers=None)
    if tiles.keys > 16:
        return tiles._replace(keys=tiles.keys // 2)
    return tiles._replace(stages=1) if tiles.stages > 1 else None


def edge_stages(tiles: Tiles, work: Work, listed: bool, capability: int) -> int:
    """The stages of the loop over masked blocks.

    If their numbers come from a list, Triton gives half of the stages to reading that. Making up for it gains wide
    heads a sixth under a key mask that touches every block. Narrow ones would lose a twentieth where few are touched,
    and a dense mask's tiles, or another chip, leave no room.
    """
    gains = listed and work.arithmetic == "half" and work.width == 128 and not work.tile_bytes and capability == 90
    return 2 * tiles.stages - 1 if gains else tiles.edge_stages or tiles.stages


def is_short_loop(length: int, block: int, over_unmasked_keys: bool) -> bool:
    """Whether a loop with an edge is faster if all its blocks are taken as edges, since it is then pipelined as one."""
    return length <= max(2 * block, 192 * over_unmasked_keys)


def preparing_pays(scores: int, bounds_product: bool = False) -> bool:
    """Whether a call is large enough for a launch that only speeds up the next one."""
    return scores >= (BOUND_PRODUCT_FROM_SCORES if bounds_product else PREPARE_FROM_SCORES)


def split_fp16_pays(readers: int, scores: int, trains: bool) -> bool:
    """Whether to check the range of K and V, of which so many queries read each block."""
    is_large = scores >= SPLIT_FP16_TRAINS_FROM_SCORES if trains else preparing_pays(scores)
    return readers >= SPLIT_FP16_FROM_QUERIES and is_large


def unshifted_pays(width: int, queries: int, keys: int) -> bool:
    """Whether to try the softmax without a maximum first.

    Checking the sums costs each program about as much as a few blocks save. Wider heads gain nothing.
    """
    return queries >= 64 and width <= 64 and keys >= (256 if width <= 32 else 1024)


def tall_tiles_pay(width: int, heads: int, queries: int, keys: int) -> bool:
    """Whether to take tiles of 128 queries, in bfloat16 inference without steps.

    With the unshifted softmax they keep up with cuDNN at middling lengths.
    """
    return width == 64 and queries >= 256 and 256 <= keys < 4096 and heads * queries >= 1 << 15


def kv_splits(tiles: Tiles, work: Work, heads: int, processors: int) -> int:
    """The number of splits for split-KV, so that a few queries still fill the GPU. Each row makes combining dearer."""
    queries, keys = work.queries, work.keys
    slowness = work.components**2 * (2 if tiles.queries <= 16 else 1) * (2 if work.width > 128 else 1)  # of one key
    most = min(keys // max(tiles.keys, KEYS_PER_SPLIT // slowness), 128)
    count = max(1, min((4 if queries <= 16 else 2) * processors // (heads * -(-queries // tiles.queries)), most))
    return count if (keys - keys // count) * slowness > COMBINE_IN_KEYS + heads * queries // ROWS_IN_A_KEY else 1


def dbias_splits(programs: int, tiles_each: int, processors: int) -> int:
    """The number of splits of a bias's gradient, where each of so many programs would otherwise sum `tiles_each`."""
    splits = max(1, min(16 * processors // programs, tiles_each // TILES_PER_SPLIT))
    if splits > 1:  # they are added up anyway, so there may as well be enough to fill the GPU
        splits = max(splits, min(2 * processors // programs, tiles_each))
    return splits


def dbias_combine_tile(splits: int) -> tuple[int, int]:
    """The splits and the elements that are added up at a time. Only a small gradient has many splits."""
    return (256, 32) if splits > 64 else (8, 512)
