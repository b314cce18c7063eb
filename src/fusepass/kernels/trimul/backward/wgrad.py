"""The parameters' gradients.

`fusepass_trimul_wgrad` sums gradientᵀ · input over a share of the pairs, and `fusepass_trimul_wgrad_reduce` joins the
shares.

A share holds one row for each column of the gradients: the weight's gradient, then the bias's.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from fusepass.kernels.trimul.backward.products import add_product, load_parts


@dataclass(frozen=True)
class Shares:
    """A compile-time constant of `fusepass_trimul_wgrad`."""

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

    def __repr__(self) -> str:
        return "_".join(str(value) for value in vars(self).values())


@dataclass(frozen=True)
class Total:
    """Where one parameter's gradient lies in every share."""

    of_norm: bool  # in the tiles' sums, which are many and small
    start: int
    rows: int
    columns: int
    row_stride: int
    share_stride: int
    interleaved: bool = False  # as `fusepass_trimul_pack` orders a side's rows

    def __repr__(self) -> str:
        return "_".join(str(int(value)) for value in vars(self).values())

    @property
    def block(self) -> int:
        """Elements for one program."""
        return 8 if self.of_norm else 256


@triton.jit(do_not_specialize=["pairs", "share"])
def fusepass_trimul_wgrad(gradients, normed, shares, pairs, share, S: tl.constexpr):
    """One tile of gradientᵀ · input, summed over a share of the pairs.

    Programs that read the same `share` of the pairs are neighbours, and meet in L2.
    """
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
def _add_up(result, source, count, T: tl.constexpr):
    AT_ONCE: tl.constexpr = 8192 // T.block
    element = tl.program_id(0) * T.block + tl.arange(0, T.block)
    row, inside = element // T.columns, element < T.rows * T.columns
    if T.interleaved:
        row = row // 8 * 16 + row % 8
    source += (T.start + row * T.row_stride + element % T.columns)[None, :]
    total = tl.zeros((AT_ONCE, element.shape[0]), tl.float32)
    for first in range(0, count, AT_ONCE):
        share = first + tl.arange(0, AT_ONCE)[:, None]
        total += tl.load(source + share.to(tl.int64) * T.share_stride, (share < count) & inside[None, :], 0.0)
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
