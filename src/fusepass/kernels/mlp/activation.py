"""The activations and their slopes, in fp32. Each keeps its relative accuracy far out in the negative tail."""

import triton
import triton.language as tl

from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent

_TANH_LINEAR = tl.constexpr(1.5957691216057308)  # 2 √(2 / π), since 1 + tanh v = 2 σ(2 v)
_TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
_DENSITY = tl.constexpr(0.3989422804014327)  # 1 / √(2 π)


@triton.jit
def _normal_cdf(u, CFG: tl.constexpr):
    """Φ(u). Below fp32 accuracy, log₂ Φ(−|u|) is a minimax polynomial, within 4e-6 of Φ's own size up to |u| = 5.5."""
    if CFG.parts == 3:
        cdf = 0.5 + 0.5 * tl.erf(u * 0.7071067811865476)
    else:
        a = tl.abs(u)
        high = ((-1.73514428e-06 * a + 5.9744534e-05) * a - 0.000916871025) * a + 0.00845727912
        tail = tl.exp2((((high * a - 0.0538610556) * a - 0.45856191) * a - 1.15120995) * a - 1.0)
        cdf = tl.where(u > 0.0, 1.0 - tail, tail)
    return cdf


@triton.jit
def activated(u, CFG: tl.constexpr):
    """act(u) and act′(u). The compiler drops the slope where it is unused."""
    if CFG.activation == "relu":
        result, slope = tl.maximum(u, 0.0, tl.PropagateNan.ALL), tl.where(u <= 0.0, 0.0, 1.0)
    elif CFG.activation == "gelu":
        cdf = _normal_cdf(u, CFG)
        result, slope = u * cdf, cdf + u * _DENSITY * tl.exp2(u * u * (0.5 * NEGATIVE_LOG2E))
    elif CFG.activation == "gelu_tanh":
        gate = sigmoid_of_exponent(u * (_TANH_LINEAR * NEGATIVE_LOG2E + _TANH_CUBIC * NEGATIVE_LOG2E * u * u))
        result = u * gate
        slope = gate + result * (1.0 - gate) * (_TANH_LINEAR + 3 * _TANH_CUBIC * u * u)
    elif CFG.activation == "silu":
        gate = sigmoid_of_exponent(u * NEGATIVE_LOG2E)
        result = u * gate
        slope = gate + result * (1.0 - gate)
    else:
        result = sigmoid_of_exponent(u * NEGATIVE_LOG2E)
        slope = result * (1.0 - result)
    return result, slope


@triton.jit
def through_activation(gradient, slope, CFG: tl.constexpr):
    """The gradient of u. As in eager, a closed ReLU stops an inf or a NaN too."""
    return tl.where(slope == 0.0, 0.0, gradient) if CFG.activation == "relu" else gradient * slope
