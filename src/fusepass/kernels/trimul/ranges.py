"""The range checks: whether fp16 held enough bits of this call's data.

fp16 operands are scaled by bounds that no input can exceed, so they never overflow. Data far below its bound
underflows instead. The kernels therefore test each token as they go, and leave two flags for `fallback`:

    REDO       some token has lost bits
    SUSPECT    some token's t is very small, which is an underflow unless the masks make it zero

The first of the table's planes has a scale for each token of t: 1, or 0 where it is suspect.
"""

import triton
import triton.language as tl

# Words of the table, from `status_at` on. `pack` zeroes them.
REDO = tl.constexpr(0)
SUSPECT = tl.constexpr(1)
CLAIMED, FINISHED = tl.constexpr(2), tl.constexpr(3)  # the fallback's task counters, as int32
_LEAST_SQUARES = tl.constexpr(4)
_LEAST_UPDATES = tl.constexpr(5)  # two words

# The least deviation of t, in its planes' units. With one part, underflow costs t at most about 2⁻²⁴ of them and with
# two 2⁻³⁵, and far less unless a or b is at its bound.
_LEAST_OF_ONE_PART, _LEAST_OF_TWO_PARTS = tl.constexpr(2.0**-14), tl.constexpr(2.0**-18)
# Underflow costs a norm's result 2⁻³⁵, which is 2⁻²¹ of that result where the variance is this fraction of eps.
LEAST_VARIANCE = tl.constexpr(2.0**-28)
# t is rounded before its mean is taken out, which magnifies the rounding by √(1 + mean² / variance).
MOST_MEAN_SQUARED = tl.constexpr(8.0)
# A gate's relative error grows with its logit. At this gate, a logit stored in fp16 doubles TF32's error.
LEAST_GATE = tl.constexpr(2.0**-16)
# The fallback saves exponents in steps of this size, from where σ is 1 in fp32 up to where it is 0.
_STEP, _MIDDLE, _NAN = tl.constexpr(156 / 65534), tl.constexpr(51.0), tl.constexpr(-32768)


@triton.jit
def raise_flag(table, FLAG: tl.constexpr, raised, P: tl.constexpr):
    """Sets the flag if any element of `raised` is true."""
    tl.store(table + P.status_at + FLAG + raised.to(tl.int32) * 0, raised.to(tl.float32), raised)


@triton.jit
def fell_back(table, P: tl.constexpr):
    """For the backward: whether the forward did."""
    return tl.load(table + P.status_at + REDO) != 0.0


@triton.jit
def check_norm(table, mean, squares, eps, W: tl.constexpr, P: tl.constexpr):
    """Flags a token so far below √eps that its norm underflows. One of zeros is exact.

    Beside a larger mean, eager's own rounding of that mean costs more than the underflow.
    """
    tiny = squares + mean * mean * (W.size / 64) < eps * (LEAST_VARIANCE * W.size)
    raise_flag(table, REDO, tiny & (squares + tl.abs(mean) != 0.0), P)


@triton.jit
def publish_limits(table, unscale, outputs, hidden, P: tl.constexpr):
    """Works out once what `load_limits` gives, from the units of t. The ranges are as in `least_updates`."""
    least = unscale * (_LEAST_OF_ONE_PART if P.parts == 1 else _LEAST_OF_TWO_PARTS)
    tl.store(table + P.status_at + _LEAST_SQUARES, tl.sum(least * least, 0))
    if P.gate == "first":
        updates = least_updates(table, outputs, hidden, P)
        tl.store(table + P.status_at + _LEAST_UPDATES, updates[0])
        tl.store(table + P.status_at + _LEAST_UPDATES + 1, updates[1])


@triton.jit
def load_limits(table, P: tl.constexpr):
    """The `least` of `check_product`, and that of `check_update`."""
    status = table + P.status_at
    updates = (tl.load(status + _LEAST_UPDATES), tl.load(status + _LEAST_UPDATES + 1)) if P.gate == "first" else ()
    return tl.load(status + _LEAST_SQUARES), updates


@triton.jit
def check_product(table, scales, valid, mean, squares, eps, least, P: tl.constexpr):
    """Writes the `scales` of a tile of t, and flags its suspects. NaN is one, since a bound may have overflowed.

    `least` is the sum of squared deviations that t's planes can hold, and `eps` is that of t's norm.
    """
    least = tl.maximum(least, eps * (LEAST_VARIANCE * P.hidden.size))
    excess = mean * mean * (P.hidden.size / MOST_MEAN_SQUARED)
    if P.hidden.size >= 32:
        trusted = squares > tl.maximum(least, excess)
    else:  # so few channels are sometimes alike by chance, which does no harm in a single token
        trusted = squares > least
        trusted &= tl.sum(tl.where(trusted, excess / squares, 0.0), 0) <= tl.sum(valid.to(tl.float32), 0)
    tl.store(scales, trusted.to(tl.float32))
    raise_flag(table, SUSPECT, valid & ~trusted, P)


@triton.jit
def least_updates(table, outputs, hidden, P: tl.constexpr):
    """What `check_update` takes as `least`. The two ranges cover Wo's rows and its columns."""
    least = tl.max(tl.load(table + P.output_row + outputs, outputs < P.dim.size, 0.0), 0) * (1024 * P.hidden.size**0.5)
    beta = tl.load(table + P.norm_at + P.hidden.padded + hidden, hidden < P.hidden.size, 0.0)
    return least, tl.where(tl.max(tl.abs(beta), 0) > 0.0, least, 0.0)


@triton.jit
def check_update(table, valid, largest, squares, least, P: tl.constexpr):
    """Flags a token whose first gate is so closed that what Wo multiplies underflows.

    `largest` is one of the token's largest updates, of which underflow costs about 2⁻²¹ at the first of `least`. The
    second is for a t without deviation, whose norm is exactly zero unless it has a bias.
    """
    raise_flag(table, REDO, valid & (largest < tl.where(squares == 0.0, least[1], least[0])), P)


@triton.jit
def check_gates(table, valid, widest, P: tl.constexpr):
    """Flags a token whose gates are all so closed that their logits need more bits than fp16 has."""
    raise_flag(table, REDO, valid & (widest < LEAST_GATE), P)


@triton.jit
def to_fixed_point(exponent):
    """A gate's exponent as 16 bits that are equally fine everywhere, under the type of fp16."""
    steps = tl.clamp(tl.floor((exponent - _MIDDLE) * (1.0 / _STEP) + 0.5), -32767.0, 32767.0)
    return tl.where(exponent == exponent, steps, _NAN).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def from_fixed_point(bits):
    steps = bits.to(tl.int16, bitcast=True)
    return tl.where(steps == _NAN, float("nan"), steps.to(tl.float32) * _STEP + _MIDDLE)
