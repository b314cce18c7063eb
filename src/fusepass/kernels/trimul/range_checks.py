"""The range checks: whether fp16 held enough bits of this call's data.

fp16 operands are scaled by bounds that no input can exceed, so they never overflow. Data far below its bound
underflows instead. The kernels therefore test each token as they go, and leave two flags for `fallback`:

    REDO       some token has lost bits
    SUSPECT    some token's t is very small, which is an underflow unless the masks make it zero

The first of the table's planes has a scale for each token of t: 1, or 0 where it is suspect.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# Words of the table, from `status_at` on. `fusepass_trimul_pack` zeroes them.
REDO = tl.constexpr(0)
SUSPECT = tl.constexpr(1)
CLAIMED, FINISHED = tl.constexpr(2), tl.constexpr(3)  # the fallback's task counters, as int32
_LIMITS = tl.constexpr(4)

# Underflow costs a norm's result 2⁻³⁵, which is 2⁻²¹ of that result where the variance is this fraction of eps.
LEAST_VARIANCE = tl.constexpr(2.0**-28)
# t is rounded before its mean is taken out, which magnifies the rounding by √(1 + mean² / variance).
MOST_MEAN_SQUARED = tl.constexpr(8.0)


class Limits(NamedTuple):
    """The least values of a token at which underflow costs less than the precision."""

    squares: tl.tensor  # t's sum of squared deviations
    update: tl.tensor  # the largest result of Wo, where the gate comes first
    blank_update: tl.tensor  # the same where t has no deviation. It is 0 if t's norm has no bias, and so gives zeros


@triton.jit
def raise_flag(table, FLAG: tl.constexpr, raised, CFG: tl.constexpr):
    """Sets the flag if any element of `raised` is true."""
    tl.store(table + CFG.status_at + FLAG + raised.to(tl.int32) * 0, raised.to(tl.float32), raised)


@triton.jit
def fell_back(table, CFG: tl.constexpr):
    """Whether the forward fell back. The backward asks."""
    return tl.load(table + CFG.status_at + REDO) != 0.0


@triton.jit
def check_norm(table, mean, squares, eps, W: tl.constexpr, CFG: tl.constexpr):
    """Flags a token so far below √eps that its norm underflows. One of zeros is exact.

    Beside a larger mean, eager's own rounding of that mean costs more than the underflow.
    """
    tiny = squares + mean * mean * (W.size / 64) < eps * (LEAST_VARIANCE * W.size)
    raise_flag(table, REDO, tiny & (squares + tl.abs(mean) != 0.0), CFG)


@triton.jit
def least_deviation(CFG: tl.constexpr):
    """The least safe deviation of t, in its planes' units.

    Underflow costs t about 2⁻²⁴ of them with one part and 2⁻³⁵ with two if a or b is at its bound, and else less.
    """
    return 2.0**-14 if CFG.parts == 1 else 2.0**-18


@triton.jit
def find_limits(table, least_squares, outputs, hidden, CFG: tl.constexpr):
    """Completes the `Limits` from the packed output layer. The two ranges cover Wo's rows and its columns."""
    update, blank_update = least_squares * 0.0, least_squares * 0.0
    if CFG.gate == "first":  # here underflow costs about 2⁻²¹ of the update
        scales = tl.load(table + CFG.output_row + outputs, outputs < CFG.dim.size, 0.0)
        beta = tl.load(table + CFG.norm_at + CFG.hidden.padded + hidden, hidden < CFG.hidden.size, 0.0)
        update = tl.max(scales, 0) * (1024 * CFG.hidden.size**0.5)
        blank_update = tl.where(tl.max(tl.abs(beta), 0) > 0.0, update, 0.0)
    return Limits(least_squares, update, blank_update)


@triton.jit
def store_limits(table, limits, CFG: tl.constexpr):
    """Stores the `Limits` in the table. One program finds them for all, since loading them is quicker."""
    for field in tl.static_range(len(limits)):
        tl.store(table + CFG.status_at + _LIMITS + field, limits[field])


@triton.jit
def load_limits(table, CFG: tl.constexpr):
    stored = table + CFG.status_at + _LIMITS
    return Limits(tl.load(stored), tl.load(stored + 1), tl.load(stored + 2))


@triton.jit
def check_product(table, scales, tile, mean, squares, eps, limits, CFG: tl.constexpr):
    """Flags the suspects in a tile of t, and writes its `scales`. NaN is suspect, as a bound may have overflowed."""
    trusted = squares > tl.maximum(limits.squares, eps * (LEAST_VARIANCE * CFG.hidden.size))
    # Where a is b, the diagonal's channels are sums of squares. They are alike, but few, so they may be more so.
    share = tl.where(tile.i == tile.j, 1 / 512, 1.0)
    excess = mean * mean * share * (CFG.hidden.size / MOST_MEAN_SQUARED)
    if CFG.hidden.size >= 32:
        trusted &= squares > excess
    else:  # so few channels are sometimes alike by chance, which does no harm in a single token
        trusted &= tl.sum(tl.where(trusted, excess / squares, 0.0), 0) <= tl.sum(tile.valid.to(tl.float32), 0)
    tl.store(scales, trusted.to(tl.float32))
    raise_flag(table, SUSPECT, tile.valid & ~trusted, CFG)


@triton.jit
def check_update(table, tile, largest, squares, limits, CFG: tl.constexpr):
    """Flags a token whose first gate is so closed that what Wo multiplies underflows, by its `largest` update."""
    least = tl.where(squares == 0.0, limits.blank_update, limits.update)
    raise_flag(table, REDO, tile.valid & (largest < least), CFG)


@triton.jit
def token_scales(table, tile, area, offsets, CFG: tl.constexpr):
    """Where the scales of the tokens at these `offsets` in a tile lie."""
    return table + CFG.planes_at + tile.batch * area + tile.start + offsets
