"""The logistic function, in two special-function instructions."""

import triton
import triton.language as tl

NEGATIVE_LOG2E = tl.constexpr(-1.4426950408889634)


@triton.jit
def sigmoid_of_exponent(exponent):
    """σ(v), given v · NEGATIVE_LOG2E. tanh.approx would lose the relative accuracy of a nearly closed gate."""
    return tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [1.0 + tl.exp2(exponent)], tl.float32, True, 1
    )
