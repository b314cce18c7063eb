"""The rules that choose tiles and extra launches. The numbers were measured on an H100."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Below these an extra launch costs more than it can save.
BLOCK_MASK_FROM_KEYS = 1024
PREPARE_FROM_SCORES = 1 << 24
BOUND_PRODUCT_FROM_SCORES = 1 << 26  # an estimate: half of the key loop then outlasts the launches in `lifting.py`
SPLIT_FP16_FROM_QUERIES = 256  # that read each block of K and V
KEYS_PER_SPLIT = 128
TILES_PER_SPLIT = 8
COMBINE_IN_KEYS = 384  # a program loops over so many in the time of `fusepass_attention_combine`'s launch
ROWS_IN_A_KEY = 6  # and through one more while it joins so many rows

FITS_L2 = 16 << 20  # bytes of a bias that stay in L2 whatever the order of the programs


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a limit that lets more programs share a processor
    heads: int = 1  # that share each tile of a bias


class Work(NamedTuple):
    kernel: str
    arithmetic: str  # "half", "split_fp16" or "fp32"
    parts: int
    width: int  # of the wider kind of head, padded
    tile_bytes: int  # for each score, of the sides that vary along both queries and keys
    queries: int
    keys: int
    light: bool  # few steps, and no dropout
    masks_keys: bool = False  # it is large, and a side varies along the keys
    tall: bool = False  # see `tall_tiles_pay`


# For widths up to 32, 64, 128 and 256.
_TABLE: dict[tuple[str, str], Sequence[tuple[int, ...]]] = {
    ("fusepass_attention_fwd", "half"): [(64, 64, 4, 3), (64, 64, 4, 3, 128), (64, 64, 4, 3), (128, 64, 8, 2)],
    ("fusepass_attention_bwd_dq", "half"): [(64, 64, 4, 3, 128), (64, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 2)],
    ("fusepass_attention_bwd_dkdv", "half"): [(32, 64, 4, 3, 128), (64, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 2)],
    ("fusepass_attention_bwd_dbias", "half"): [(64, 64, 4, 3, 168), (64, 64, 4, 3), (64, 64, 4, 2), (32, 32, 4, 2)],
    ("fusepass_attention_split_fp16", "split_fp16"): [(64, 64, 4, 1), (64, 64, 4, 1), (32, 32, 4, 1), (16, 16, 4, 1)],
    ("fusepass_attention_fwd", "split_fp16"): [
        (128, 64, 8, 3, 128),
        (128, 64, 8, 2, 128),
        (128, 64, 8, 2),
        (64, 32, 4, 2),
    ],
    ("fusepass_attention_fwd", "fp32"): [(64, 64, 4, 2), (64, 64, 4, 2), (128, 64, 8, 1), (32, 32, 4, 1)],
    ("fusepass_attention_bwd_dq", "fp32"): [(64, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 1), (16, 32, 4, 1)],
    ("fusepass_attention_bwd_dkdv", "fp32"): [(64, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 1), (16, 16, 4, 1)],
    ("fusepass_attention_bwd_dbias", "fp32"): [(64, 64, 4, 1), (64, 64, 4, 1), (32, 32, 4, 1), (16, 16, 4, 1)],
}
_HALF_WITH_A_BIAS: Sequence[tuple[int, ...]] = [
    (64, 64, 4, 3, 168, 2),
    (64, 64, 4, 3, 128),
    (128, 64, 8, 2, 128),
    (128, 32, 8, 2),
]
_HALF_WITH_A_KEY_MASK: dict[tuple[str, int], tuple[int, ...]] = {
    ("fusepass_attention_fwd", 128): (128, 64, 8, 2, 128),
    ("fusepass_attention_bwd_dq", 128): (64, 64, 4, 2),
    ("fusepass_attention_bwd_dq", 256): (128, 32, 8, 2),
    ("fusepass_attention_bwd_dkdv", 256): (64, 64, 8, 2),
}


def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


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


def kv_splits(tiles: Tiles, parts: int, width: int, heads: int, queries: int, keys: int, processors: int) -> int:
    """The number of splits for split-KV, so that a few queries still fill the GPU.

    Combining costs more with each row.
    """
    slowness = parts**2 * (2 if tiles.queries <= 16 else 1) * (2 if width > 128 else 1)  # of one key
    most = min(keys // max(tiles.keys, KEYS_PER_SPLIT // slowness), 128)
    count = max(1, min((4 if queries <= 16 else 2) * processors // (heads * -(-queries // tiles.queries)), most))
    return count if (keys - keys // count) * slowness > COMBINE_IN_KEYS + heads * queries // ROWS_IN_A_KEY else 1


def tiles(work: Work, capability: int) -> Tiles:
    row = _HALF_WITH_A_BIAS if work[:2] == ("fusepass_attention_fwd", "half") and work.tile_bytes else _TABLE[work[:2]]
    chosen = Tiles(*row[max(work.width.bit_length() - 6, 0)])
    if work.tall:
        chosen = Tiles(128, 64, 8, 3, 128)
    if work.masks_keys and work.arithmetic == "half" and not work.tile_bytes:
        chosen = Tiles(*_HALF_WITH_A_KEY_MASK.get((work.kernel, work.width), chosen))  # type: ignore[arg-type]
    if work.kernel == "fusepass_attention_fwd" and work.queries <= 16 and work.keys > 32:  # decoding
        chosen = Tiles(16, 32, 2, 3)
    if not work.light or capability != 90 or (work.arithmetic == "split_fp16" and work.tile_bytes):
        chosen = chosen._replace(registers=None, heads=1)
    queries, keys = min(chosen.queries, padded(work.queries)), min(chosen.keys, padded(work.keys))
    whole = keys == chosen.keys if work.kernel == "fusepass_attention_bwd_dkdv" else queries == chosen.queries
    chosen = chosen._replace(queries=queries, keys=keys, warps=chosen.warps if whole else min(chosen.warps, 4))
    while _shared_bytes(work, chosen) > (227 if capability == 90 else 99) * 1024 and (less := _smaller(chosen)):
        chosen = less
    return chosen


def _shared_bytes(work: Work, tiles: Tiles) -> int:
    """A bound on a program's shared memory.

    It counts the operands that stay, those that pass by, the sides, and a tile that changes its layout.
    """
    stay = {
        "fusepass_attention_fwd": tiles.queries,
        "fusepass_attention_bwd_dq": 2 * tiles.queries,
        "fusepass_attention_bwd_dkdv": 2 * tiles.keys,
    }
    passing = {
        "fusepass_attention_bwd_dkdv": 2 * tiles.queries,
        "fusepass_attention_bwd_dbias": 2 * (tiles.queries + tiles.keys),
    }
    parts = 2 * work.parts
    staged = 4 * (tiles.stages - 1) + parts if work.arithmetic == "fp32" else tiles.stages * parts
    operands = work.width * (stay.get(work.kernel, 0) * parts + passing.get(work.kernel, 2 * tiles.keys) * staged)
    return tiles.heads * operands + tiles.queries * tiles.keys * (work.tile_bytes * tiles.stages + 4)


def _smaller(tiles: Tiles) -> Tiles | None:
    if tiles.stages > 2:
        return tiles._replace(stages=2)
    if tiles.queries > tiles.keys:
        return tiles._replace(queries=tiles.queries // 2, warps=4, registers=None)
    if tiles.keys > 16:
        return tiles._replace(keys=tiles.keys // 2)
    return tiles._replace(stages=1) if tiles.stages > 1 else None
