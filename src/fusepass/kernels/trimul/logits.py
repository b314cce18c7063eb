"""How the output gate's logits are stored in planes: as exponents for `sigmoid_of_exponent`, bias included.

A gate's relative error is its logit's absolute one, which in a 16-bit float would grow with the logit. Planes of 16
bits therefore hold fixed-point numbers, from −28, where σ is 1 in fp32, to 132, where it is 0. All ones are NaN.
"""

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent

_STEP = tl.constexpr(5 / 2048)
_MIDDLE = tl.constexpr(52.0)
_MOST_STEPS = tl.constexpr(32767.0)  # either way
# From 2²³ on, an fp32 has a whole number in its low bits. Adding that is quicker than converting.
_OFFSET, _OFFSET_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)
_NAN = tl.constexpr(0xFFFF)


@triton.jit
def encode_exponents(product, scale, bias, DTYPE: tl.constexpr):
    """product · scale + bias, as planes of this dtype hold it."""
    if tl.float32 == DTYPE:
        stored = product * scale + bias
    else:
        steps = product * (scale * (1.0 / _STEP)) + (bias - _MIDDLE) * (1.0 / _STEP)
        steps = tl.clamp(steps, -_MOST_STEPS, _MOST_STEPS, propagate_nan=tl.PropagateNan.ALL)
        bits = (steps + (_OFFSET + _MOST_STEPS)).to(tl.uint32, bitcast=True)
        stored = tl.minimum(bits, _OFFSET_BITS + _NAN).to(tl.uint16).to(DTYPE, bitcast=True)
    return stored


@triton.jit
def gates_of(logits, CFG: tl.constexpr):
    """σ of logits that were loaded: from our planes, or from the rows that the caller gave."""
    if CFG.gate_from == "rows":
        exponents = logits.to(tl.float32) * NEGATIVE_LOG2E
    elif logits.dtype == tl.float32:
        exponents = logits
    else:
        code = logits.to(tl.uint16, bitcast=True).to(tl.int32)
        steps = (code | _OFFSET_BITS).to(tl.float32, bitcast=True) - (_OFFSET + _MOST_STEPS)
        exponents = tl.where(code == _NAN, float("nan"), steps * _STEP + _MIDDLE)
    return sigmoid_of_exponent(exponents)
