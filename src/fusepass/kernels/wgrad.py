"""Linear layers' parameter gradients, dW = gradientᵀ · input and db = Σ gradient, as a split-K product and a reduction.

A gradient is a contiguous [tokens, height], and the input a contiguous [tokens, parts, width]. Each share of the tokens
gets a matrix of partial sums, with one row for each column of the gradients: the weight's gradient, then the bias's.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusepass.kernels.constants import SMALL_TILE, Constant, MatmulTile, round_up, three_parts_tile
from fusepass.kernels.parts import add_product, load_parts
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.launcher import unspecialized


@dataclass(eq=False, repr=False)
class _Shares(Constant):
    """The shape of one group's partial sums, and its tile: the `S` of `fusepass_wgrad`."""

    first_block: int  # among the grid's columns
    blocks: int
    rows: int  # a whole number of tiles
    padded: int  # the input's width, and the bias's column
    pitch: int
    biases: bool
    parts: int
    tile_rows: int
    tile_columns: int
    depth: int


@dataclass(eq=False, repr=False)
class _Place(Constant):
    """Where one parameter's gradient lies in every share."""

    block: int  # elements for one program
    start: int
    rows: int
    columns: int
    row_stride: int
    share_stride: int
    interleaved: bool = False  # eight of its rows take turns with eight of another layer's


class Total(NamedTuple):
    """One parameter's partial sums."""

    shares: Buffer
    place: _Place


@triton.jit
def matrix_at(matrices, column, HEIGHTS: tl.constexpr, STEP: tl.constexpr):
    """Of matrices side by side, each padded to `STEP` columns, the one with this column: it, its height, its start."""
    matrix, height, start, end = matrices[0], HEIGHTS[0], 0, 0
    for n in tl.static_range(1, tl.constexpr(len(matrices))):
        end += (HEIGHTS[n - 1] + STEP - 1) // STEP * STEP
        reached = column >= end
        matrix, height = tl.where(reached, matrices[n], matrix), tl.where(reached, HEIGHTS[n], height)
        start = tl.where(reached, end, start)
    return matrix, height, start


@triton.jit(do_not_specialize=["tokens", "share", "adds"])
def fusepass_wgrad(gradients, inputs, shares, skipped, tokens, share, adds, HEIGHTS: tl.constexpr, S: tl.constexpr):
    """One tile of one group, summed over one `share` of the tokens. The tuples have an item for each group.

    Programs with the same share are neighbours, and meet in L2.
    """
    for n in tl.static_range(tl.constexpr(len(inputs))):
        block = tl.program_id(0) - S[n].first_block
        if block >= 0 and block < S[n].blocks:
            _sum_tile(
                gradients[n],
                inputs[n],
                shares[n],
                skipped[n],
                block,
                tokens,
                share,
                adds,
                tl.constexpr(HEIGHTS[n]),
                tl.constexpr(S[n]),
            )


@triton.jit
def _sum_tile(gradients, inputs, shares, skipped, block, tokens, share, adds, HEIGHTS: tl.constexpr, S: tl.constexpr):
    ROWS: tl.constexpr = S.tile_rows
    COLUMNS: tl.constexpr = S.tile_columns
    ACROSS: tl.constexpr = (S.padded + COLUMNS - 1) // COLUMNS
    first_row, first_column = block // ACROSS * ROWS, block % ACROSS * COLUMNS
    rows, columns, k = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS), tl.arange(0, S.depth)
    target = shares + tl.program_id(1) * (S.rows * S.pitch) + rows[:, None] * S.pitch
    gradient, height, own_start = matrix_at(gradients, first_row, HEIGHTS, ROWS)
    rows -= own_start

    start = tl.program_id(1).to(tl.int64) * share
    count = tl.minimum(tokens - start, share).to(tl.int32)
    left = gradient + (skipped + start) * height + k[None, :] * height + rows[:, None]
    right = inputs + start * (S.parts * S.padded) + k[:, None] * (S.parts * S.padded) + columns[None, :]
    total, bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 16), tl.float32)
    bias_target = target + S.padded + tl.arange(0, 16)[None, :]
    if adds:
        total = tl.load(target + columns[None, :], columns[None, :] < S.padded, 0.0)
        if S.biases:
            bias = tl.load(bias_target, first_column == 0, 0.0)
    ones = (tl.full((k.shape[0], 16), 1.0, inputs.dtype.element_ty),)
    for done in range(0, count, S.depth):
        values = tl.load(left, (rows[:, None] < height) & (k[None, :] < count - done), 0.0)
        parts = load_parts(right, S.padded, (columns[None, :] < S.padded) & (k[:, None] < count - done), S.parts)
        total = add_product(total, values, parts, S.parts)
        if S.biases:
            bias = add_product(bias, values, ones, S.parts)
        left += S.depth * height
        right += S.depth * S.parts * S.padded
    tl.store(target + columns[None, :], total, columns[None, :] < S.padded)
    if S.biases:
        tl.store(bias_target, bias, first_column == 0)


@triton.jit
def _add_up(result, source, count, PLACE: tl.constexpr):
    """Sums one block of a parameter's gradient over the `count` shares in `source`."""
    AT_ONCE: tl.constexpr = 8192 // PLACE.block
    element = tl.program_id(0) * PLACE.block + tl.arange(0, PLACE.block)
    row, inside = element // PLACE.columns, element < PLACE.rows * PLACE.columns
    if PLACE.interleaved:
        row = row // 8 * 16 + row % 8
    source += (PLACE.start + row * PLACE.row_stride + element % PLACE.columns)[None, :]
    total = tl.zeros((AT_ONCE, element.shape[0]), tl.float32)
    for first in range(0, count, AT_ONCE):
        share = first + tl.arange(0, AT_ONCE)[:, None]
        total += tl.load(source + share.to(tl.int64) * PLACE.share_stride, (share < count) & inside[None, :], 0.0)
    tl.store(result + element, tl.sum(total, 0).to(result.dtype.element_ty), inside)


@triton.jit
def fusepass_wgrad_reduce(results, sources, counts, PLACES: tl.constexpr):
    """Adds up the shares into the parameters' gradients. Each row of the grid gives one of the `results`."""
    for job in tl.static_range(tl.constexpr(len(results))):
        if tl.program_id(1) == job and tl.program_id(0) * PLACES[job].block < PLACES[job].rows * PLACES[job].columns:
            _add_up(results[job], sources[job], counts[job], tl.constexpr(PLACES[job]))


def _tile(parts: int, capability: int) -> MatmulTile:
    """Measured on an H100, for TriMul at N = 384 to 768. Other chips get a small tile that fits."""
    by_parts = {1: MatmulTile(128, 128, 64, 4, 4), 2: MatmulTile(128, 128, 64, 8, 3), 3: three_parts_tile()}
    return by_parts[parts] if capability == 90 else SMALL_TILE


class Group(NamedTuple):
    """Layers that read one input."""

    gradients: tuple[Buffer, ...]
    inputs: Buffer
    biases: bool  # whether a bias's gradient is wanted

    @property
    def heights(self) -> tuple[int, ...]:
        return tuple(gradient.shape[-1] for gradient in self.gradients)


class LayerSums:
    """The partial sums of some groups of layers, whose inputs hold at most `tokens` at a time."""

    def __init__(self, plan: LaunchPlan, groups: Sequence[Group], parts: int, tokens: int) -> None:
        self._plan, self._groups, self._tile = plan, groups, _tile(parts, plan.capability)
        self._shapes: list[_Shares] = []
        self._blocks, self._has_sums = 0, False
        for at, group in enumerate(groups):
            rows, width = self.first_rows(at)[-1], group.inputs.shape[-1] // parts
            tile = self._tile._replace(columns=min(self._tile.columns, triton.next_power_of_2(width)))
            blocks = rows // tile.rows * triton.cdiv(width, tile.columns)
            self._shapes.append(
                _Shares(self._blocks, blocks, rows, width, width + 16, group.biases, parts, *tile.shape)
            )
            self._blocks += blocks
        self._share = round_up(triton.cdiv(tokens, max(2, plan.processors // self._blocks)), self._tile.depth)
        self._count = triton.cdiv(tokens, self._share)
        self._shares = tuple(
            plan.empty([self._count, shape.rows, shape.pitch], torch.float32) for shape in self._shapes
        )

    def first_rows(self, group: int = 0) -> list[int]:
        """Where each of a group's gradients starts among the rows of its sums, and where the last one ends."""
        heights = (round_up(height, self._tile.rows) for height in self._groups[group].heights)
        return list(itertools.accumulate(heights, initial=0))

    def launch(self, tokens: int, skipped: Sequence[int] = (0,)) -> None:
        """Adds the inputs' first `tokens` to the sums. A group's gradients for them follow its `skipped` ones."""
        gradients, inputs, _ = zip(*self._groups, strict=True)
        args = (gradients, inputs, self._shares, unspecialized(skipped), tokens, self._share, int(self._has_sums))
        constants = tuple(group.heights for group in self._groups), tuple(self._shapes)
        self._plan.launch(fusepass_wgrad, (self._blocks, self._count), *args, *constants, **self._tile.options)
        self._has_sums = True

    def total(self, first_row: int, shape: Sequence[int], group: int = 0, interleaved: bool = False) -> Total:
        """The gradient of the weight, or of the bias if `shape` is a vector's, whose layer starts at this row."""
        sums = self._shapes[group]
        start, columns = (0, shape[1]) if len(shape) == 2 else (sums.padded, 1)
        where = first_row * sums.pitch + start, shape[0], columns, sums.pitch, sums.rows * sums.pitch
        return Total(self._shares[group], _Place(256, *where, interleaved))


def tile_sums(sums: Buffer, row: int, size: int) -> Total:
    """A vector's gradient, which is one `row` of the many small sums in [tiles, rows, padded size]."""
    _, rows, padded = sums.shape
    return Total(sums, _Place(8, row * padded, 1, size, 0, rows * padded))


def matrix_sums(shares: Buffer, start: int, shape: Sequence[int], row_stride: int) -> Total:
    """The gradient of a matrix or a vector, which lies at `start` in each row of `shares`."""
    rows, columns = (1, *shape)[-2:]
    return Total(shares, _Place(256, start, rows, columns, row_stride, shares.shape[1]))


def add_up(plan: LaunchPlan, totals: Mapping[Buffer, Total]) -> None:
    """Launches the reduction of these partial sums, each into its gradient."""
    if totals:
        sources, places = zip(*totals.values(), strict=True)
        grid = max(triton.cdiv(place.rows * place.columns, place.block) for place in places), len(places)
        counts = unspecialized([source.shape[0] for source in sources])
        plan.launch(fusepass_wgrad_reduce, grid, tuple(totals), sources, counts, places, num_warps=8)
