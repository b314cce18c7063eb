"""Which of a call's masks let a kernel skip blocks, and the two kernels that list those blocks for a data mask.

The block mask is [..., query blocks, key blocks], and says whether each tile is clear, an edge, or removed.
A block list is one program's row of it, sorted into the runs of `key_loop.py`. The lists also take in the band, and a
mask's summary, so neither needs a block mask.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusepass.kernels.attention.call import Axes, Call, View
from fusepass.kernels.attention.config import Config, StaticStep
from fusepass.kernels.attention.key_loop import band_blocks
from fusepass.kernels.attention.lifting import Lift
from fusepass.kernels.attention.scores import aux_at, load_operands
from fusepass.kernels.attention.spec import MASKED_OUT, MASKS, Band
from fusepass.kernels.attention.summary import KEEPS, TOUCHES, bits_of, cut_of
from fusepass.kernels.attention.tiles import coordinates, coordinates_in, matrix, positions
from fusepass.kernels.runtime.launcher import unspecialized

_CLEAR, _EDGE, _REMOVED = map(tl.constexpr, range(3))
_AT_ONCE = tl.constexpr(128)  # blocks that one warp sorts into runs


class Skipping:
    """The steps by which one kernel skips blocks, as indices into `call.steps`.

    The `banded` ones do so by their common `band`, and the `block_masked` ones by their tensors.
    """

    def __init__(self, call: Call, enabled: bool = True, over_keys: bool = True) -> None:
        self._call, self._steps, self.over_keys = call, call.steps, over_keys
        self._biases = [n for n, step in enumerate(call.steps) if step.kind == "add" and not call.follows_a_hold(n)]
        self._cut = self._choose_cut()
        self._removers = self._find_removers() if enabled else []
        whole = Band(-call.queries, call.keys)
        self.banded = [n for n in self._removers if self._steps[n].band not in (None, whole)]
        self.block_masked = self._worth_a_block_mask()
        bands = [self._steps[n].band for n in self.banded] or [whole]
        self.band = Band(max(band.lower for band in bands), min(band.upper for band in bands))

    def _choose_cut(self) -> float:
        """The highest value by which a bias masks a key out. One above fp32's lowest costs a pass over Q and K."""
        cut = max(map(cut_of, (torch.float32, *(self._steps[n].tensor.dtype for n in self._biases))))
        return cut if all(Lift(self._call, n, cut).can_be_ruled_out for n in self._biases) else -math.inf

    def _lift(self, n: int) -> Lift:
        return Lift(self._call, n, self._cut if n in self._biases else self._steps[n].number)

    def _find_removers(self) -> list[int]:
        """The steps that can mask a key out, and that no other step is left to undo."""
        removers = []
        for n, step in reversed(list(enumerate(self._steps))):
            masks = (step.kind in MASKS and step.number <= MASKED_OUT) or n in self._biases
            if masks and self._lift(n).can_be_ruled_out:
                removers.append(n)
            elif step.kind in ("times", "cap", "fill") or (step.kind == "penalty" and not step.number <= 0):
                break
        return removers[::-1]

    def _heads(self, n: int) -> int:
        """The number of heads over which a step's tensor varies.

        What all heads share is likely a mask. A bias for each head would leave no block clear.
        """
        return math.prod(self._steps[n].tensor.distinct[-3:-2])

    def _joint_shape(self, *steps: int) -> list[int]:
        """The shape to which these steps' tensors broadcast."""
        return [max(sizes) for sizes in zip(*(self._steps[n].tensor.distinct for n in steps), strict=True)]

    def _worth_a_block_mask(self) -> list[int]:
        """Every mask that varies along the keys, and such biases as all heads share and keep the block mask small."""
        call, steps = self._call, self._steps
        if not call.block_mask_pays:
            return []
        chosen: list[int] = []
        candidates = [n for n in self._removers if steps[n].tensor and steps[n].tensor.strides[-1]]
        for n in sorted(candidates, key=lambda n: (n in self._biases, self._heads(n), math.prod(self._joint_shape(n)))):
            is_small = 2 * math.prod(self._joint_shape(*chosen, n)) <= call.scores
            if n not in self._biases or (is_small and self._heads(n) == 1):
                chosen.append(n)
        return chosen

    @property
    def lifts(self) -> list[Lift]:
        """The lifts that the GPU must rule out. A fill counts even if it skips nothing, as it replaces a −inf."""
        used = [*self.banded, *self.block_masked]
        lifts = (self._lift(n) for n in self._removers if used and (n in used or self._steps[n].kind == "fill"))
        return [lift for lift in lifts if lift.needs_a_check]

    @property
    def seldom_read(self) -> list[View]:
        """The tensors that are likely needed only in a few blocks."""
        return [self._steps[n].tensor for n in self.block_masked if self._heads(n) == 1]

    @property
    def has_masked_rows(self) -> bool:
        """Whether a row might need the removed blocks. It cannot if −inf removes them and no later fill undoes that."""
        call, (lower, upper) = self._call, self.band
        every_row_has_a_key = lower <= min(upper, call.keys - call.queries) and upper >= 0
        deciding = [self._steps[n] for n in self._removers if n in self.banded or self._steps[n].kind == "fill"]
        certain = every_row_has_a_key and all(step.number == -math.inf for step in deciding)
        absolute = all(self._steps[n].kind in MASKS and self._steps[n].number == -math.inf for n in self._removers)
        if call.spec.safe_softmax and absolute:  # a row without a key then gives zeros, whatever was removed
            return False
        return bool(self.block_masked or (self.banded and not certain))

    def in_a_clear_block(self, steps: list[StaticStep]) -> list[StaticStep]:
        """The steps without the bands and tensors that change nothing there."""
        left = []
        for step in steps:
            if step.index in self.banded:
                step = replace(step, has_lower=False, has_upper=False)
            if step.index in self.block_masked:
                step = replace(step, aux=-1)
            if step.aux >= 0 or step.has_lower or step.has_upper or step.kind == "cap":
                left.append(step)
        return left

    @property
    def _summarized(self) -> int | None:
        """The block-masked step whose summary says what a pass over its tensor would."""
        n = self._call.spec.summarized
        if n is None or n not in self.block_masked:
            return None
        step = self._steps[n]
        return n if step.kind in MASKS or (step.number == 1 and cut_of(step.tensor.dtype) == self._cut) else None

    def block_lists(self, config: Config) -> View:
        """Launches the kernels that list each program's blocks. Heads that share the masks share the lists."""
        call, order = self._call, 1 if self.over_keys else -1
        *outer, mask_rows, _ = self._joint_shape(*self.block_masked)
        lengths, blocks = (call.queries, call.keys)[::order], (config.block_q, config.block_k)[::order]
        owners = 1 if self.over_keys and mask_rows == 1 and not self.banded else triton.cdiv(lengths[0], blocks[0])
        summarized = self._summarized
        read = [n for n in self.block_masked if n != summarized]
        table = self._block_mask(outer, read, config) if read else None
        summary = None if summarized is None else call.summary
        return launch_block_lists(call, (*outer, owners), table, summary, self.band, blocks, self.over_keys)

    def _block_mask(self, outer: list[int], read: list[int], config: Config) -> View:
        """Launches the kernel that classifies the tiles of these steps' tensors. Key masks need only one row."""
        call, flat = self._call, self._joint_shape(*read)[-2] == 1
        rows, columns = 1 if flat else triton.cdiv(call.queries, config.block_q), triton.cdiv(call.keys, config.block_k)
        table = View.of(call.plan.empty((*outer, rows, columns), torch.int8))
        axes = Axes(outer, (table, *(self._steps[n].tensor for n in read)))
        steps = tuple(replace(call.static_step(n), has_lower=False, has_upper=False) for n in read)
        config = replace(config.without_loop(), rank=len(axes.sizes), steps=steps)
        args = axes.unspecialized_argument(table), call.info(axes, self.band), rows, columns, self._cut, config
        grid = (axes.count * rows * columns,)
        call.plan.launch(fusepass_attention_block_mask, grid, *args, num_warps=1 if flat else 4)
        return table


def launch_block_lists(
    call: Call,
    shape: Sequence[int],
    table: View | None,
    summary: View | None,
    band: Band,
    blocks: Sequence[int],
    over_keys: bool,
) -> View:
    """Launches the kernel that writes a list for each element of `shape`, whose last axis has a matrix's programs.

    `blocks` are the sizes of a program's own block and of those that it loops over.
    """
    (*outer, owners), extent = shape, _Extent(call.queries, call.keys, *band)
    if not over_keys:
        extent = _Extent(call.keys, call.queries, -band.upper, -band.lower)
        table, summary = (view and view.transposed(-2, -1) for view in (table, summary))
    lists = View.of(call.plan.empty((*shape, 3 + triton.cdiv(extent.loop, blocks[1])), torch.int32))
    axes = Axes(outer, list(filter(None, (table, summary, lists))))
    views = (view and axes.unspecialized_argument(view) for view in (table, summary, lists))
    sizes = axes.sizes, owners, _Extent(*unspecialized(extent))
    call.plan.launch(fusepass_attention_block_list, (axes.count * owners,), *views, *sizes, *blocks, num_warps=1)
    return lists


class _Extent(NamedTuple):
    """The length along which programs own blocks, the one that they loop over, and the limits of loop − own."""

    own: Any
    loop: Any
    lower: Any
    upper: Any


@triton.jit
def _all(flags):
    return tl.min(flags.to(tl.int32)) != 0


@triton.jit(do_not_specialize=["rows", "columns"])
def fusepass_attention_block_mask(table, info, rows, columns, cut, C: tl.constexpr):
    """Writes one entry of the block mask. A bias removes a key with `cut` or less."""
    tile = tl.program_id(0)
    row, column = tile // columns % rows, tile % columns
    at = coordinates(tile // columns // rows, info.sizes, C)
    aux = aux_at(info, at, C)
    i, j = positions(row, C.block_q, C)[:, None], positions(column, C.block_k, C)[None, :]
    operands = load_operands(aux, info, i, j, column, C)
    clear = tl.full((1, 1), True, tl.int1)
    kept = clear
    for n in tl.static_range(len(C.steps)):
        if C.steps[n].is_mask:
            clear, kept = clear & operands[n], kept & operands[n]
        else:
            clear, kept = clear & (operands[n] == 0), kept & ~(operands[n] <= cut)
    outside = tl.full((1, 1), False, tl.int1)
    if clear.shape[0] > 1:
        outside = outside | (i >= info.queries)
    if clear.shape[1] > 1:
        outside = outside | (j >= info.keys)
    kind = tl.where(_all(~kept | outside), _REMOVED, tl.where(_all(clear | outside), _CLEAR, _EDGE))
    base, row_stride, column_stride = matrix(table, at, 1)
    tl.store(base + row.to(tl.int64) * row_stride + column * column_stride, kind.to(tl.int8))


@triton.jit
def _flags(table, summary, at, own, block, extent, OWN: tl.constexpr, OTHER: tl.constexpr):
    """Which of these blocks are clear, and which are not removed, by the band, the block mask and the summary."""
    band = band_blocks(own, extent.own, extent.loop, extent.lower, extent.upper, OWN, OTHER)
    clear = (block >= band.first_clear) & (block < band.first_clear + band.clear_count)
    kept = (block >= band.first) & (block < band.end)
    if table is not None:
        base, own_stride, other_stride = matrix(table, at, 1)
        kind = tl.load(base + own.to(tl.int64) * own_stride + block.to(tl.int64) * other_stride, kept, _REMOVED)
        clear, kept = clear & (kind == _CLEAR), kind != _REMOVED
    if summary is not None:
        bits = bits_of(summary, at, extent.own, extent.loop, own, block, OWN, OTHER)
        clear, kept = clear & (bits & TOUCHES == 0), kept & (bits & KEEPS != 0)
    return clear, kept


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["owners"])
def fusepass_attention_block_list(table, summary, lists, sizes, owners, extent, OWN: tl.constexpr, OTHER: tl.constexpr):
    """Writes one program's list: where two runs end, then the blocks, and a 0 with which a Gluon kernel may count.

    It owns `OWN` positions, and loops over blocks of `OTHER`. Only the longest stretch of clear ones counts as clear.
    `table` or `summary` may be None.
    """
    own, total = tl.program_id(0) % owners, tl.cdiv(extent.loop, OTHER)
    at = coordinates_in(tl.program_id(0) // owners, sizes, len(sizes))
    base, stride, _ = matrix(lists, at, 1)
    entries = base + own.to(tl.int64) * stride
    first_clear, clear_end, kept_end, start = 0, 0, 0, 0
    for first in range(0, total, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        clear, kept = _flags(table, summary, at, own, block, extent, OWN, OTHER)
        starts = tl.associative_scan(tl.where(clear, start, block + 1), 0, _larger)  # of each block's stretch
        longest = tl.max(block + 1 - starts)
        found = tl.max(tl.where(block + 1 - starts == longest, starts, 0))
        first_clear, clear_end = tl.where(longest > clear_end, found, first_clear), tl.maximum(longest, clear_end)
        kept_end, start = kept_end + tl.sum(kept.to(tl.int32)), tl.max(starts)
    tl.store(entries, clear_end)
    tl.store(entries + 1, kept_end)
    tl.store(entries + 2 + total, 0)
    kept_done = 0
    for first in range(0, total, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        kept = _flags(table, summary, at, own, block, extent, OWN, OTHER)[1].to(tl.int32)
        kept_before, ahead = kept_done + tl.cumsum(kept, 0) - kept, block - first_clear
        place = tl.where(ahead < 0, clear_end + kept_before, tl.where(ahead < clear_end, ahead, kept_before))
        tl.store(entries + 2 + tl.where(kept != 0, place, kept_end + block - kept_before), block, block < total)
        kept_done += tl.sum(kept)
