"""The parameters' gradients, dW = gradientᵀ · input and db = Σ gradient, as a split-K product and its reduction.

A gradient is [pairs, height] and the input [pairs, parts, width]. Each share of the pairs gets a matrix of partial
sums, with one row for each column of the gradients: the weight's gradient, then the bias's.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusepass.kernels.trimul.config import Constant
from fusepass.kernels.trimul.mma import add_product, load_parts


@dataclass(eq=False, repr=False)
class Shares(Constant):
    """The shape of the partial sums, and the tile: the `S` of `fusepass_trimul_wgrad`."""

    height: int  # of the first gradient
    gate_height: int  # of the second, whose rows start at `gate_row`; 0 for none
    gate_row: int
    rows: int  # a whole number of tiles
    padded: int  # the input's width, and the bias's column
    pitch: int
    biases: bool
    parts: int
    tile_rows: int
    tile_columns: int
    depth: int


@dataclass(eq=False, repr=False)
class Total(Constant):
    """Where one parameter's gradient lies in every share."""

    of_norm: bool  # in the tiles' sums, which are many and small
    start: int
    rows: int
    columns: int
    row_stride: int
    share_stride: int
    interleaved: bool = False  # as `fusepass_trimul_pack` orders a side's rows

    @property
    def block(self) -> int:
        """Elements for one program."""
        return 8 if self.of_norm else 256


@triton.jit(do_not_specialize=["pairs", "share"])
def fusepass_trimul_wgrad(gradients, normed, shares, pairs, share, S: tl.constexpr):
    """One tile, summed over one `share` of the pairs. Programs with the same are neighbours, and meet in L2."""
    ROWS: tl.constexpr = S.tile_rows
    COLUMNS: tl.constexpr = S.tile_columns
    ACROSS: tl.constexpr = (S.padded + COLUMNS - 1) // COLUMNS
    first_row, first_column = tl.program_id(0) // ACROSS * ROWS, tl.program_id(0) % ACROSS * COLUMNS
    rows, columns, k = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS), tl.arange(0, S.depth)
    target = shares + tl.program_id(1) * (S.rows * S.pitch) + rows[:, None] * S.pitch
    gradient, height = gradients[0], S.height
    if S.gate_height > 0:
        of_gate = first_row >= S.gate_row
        gradient, height = tl.where(of_gate, gradients[1], gradient), tl.where(of_gate, S.gate_height, S.height)
        rows -= tl.where(of_gate, S.gate_row, 0)

    start = tl.program_id(1).to(tl.int64) * share
    count = tl.minimum(pairs - start, share).to(tl.int32)
    left = gradient + start * height + k[None, :] * height + rows[:, None]
    right = normed + start * (S.parts * S.padded) + k[:, None] * (S.parts * S.padded) + columns[None, :]
    total, bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 16), tl.float32)
    ones = (tl.full((k.shape[0], 16), 1.0, normed.dtype.element_ty),)
    for done in range(0, count, S.depth):
        values = tl.load(left, (rows[:, None] < height) & (k[None, :] < count - done), 0.0)
        inputs = load_parts(right, S.padded, (columns[None, :] < S.padded) & (k[:, None] < count - done), S.parts)
        total = add_product(total, values, inputs, S.parts)
        if S.biases:
            bias = add_product(bias, values, ones, S.parts)
        left += S.depth * height
        right += S.depth * S.parts * S.padded
    tl.store(target + columns[None, :], total, columns[None, :] < S.padded)
    if S.biases:
        tl.store(target + S.padded + tl.arange(0, 16)[None, :], bias, first_column == 0)


@triton.jit
def _add_up(result, source, count, TOTAL: tl.constexpr):
    """Sums one block of a parameter's gradient over the `count` shares in `source`."""
    AT_ONCE: tl.constexpr = 8192 // TOTAL.block
    element = tl.program_id(0) * TOTAL.block + tl.arange(0, TOTAL.block)
    row, inside = element // TOTAL.columns, element < TOTAL.rows * TOTAL.columns
    if TOTAL.interleaved:
        row = row // 8 * 16 + row % 8
    source += (TOTAL.start + row * TOTAL.row_stride + element % TOTAL.columns)[None, :]
    total = tl.zeros((AT_ONCE, element.shape[0]), tl.float32)
    for first in range(0, count, AT_ONCE):
        share = first + tl.arange(0, AT_ONCE)[:, None]
        total += tl.load(source + share.to(tl.int64) * TOTAL.share_stride, (share < count) & inside[None, :], 0.0)
    tl.store(result + element, tl.sum(total, 0).to(result.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["share_count", "sum_count"])
def fusepass_trimul_wgrad_reduce(results, shares, share_count, sums, sum_count, TOTALS: tl.constexpr):
    """Adds up the shares into the parameters' gradients. Each row of the grid gives one of the `results`."""
    for job in tl.static_range(tl.constexpr(len(results))):
        if tl.program_id(1) == job and tl.program_id(0) * TOTALS[job].block < TOTALS[job].rows * TOTALS[job].columns:
            if TOTALS[job].of_norm:
                _add_up(results[job], sums, sum_count, tl.constexpr(TOTALS[job]))
            else:
                _add_up(results[job], shares, share_count, tl.constexpr(TOTALS[job]))
