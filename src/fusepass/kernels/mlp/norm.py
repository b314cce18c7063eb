"""The layer norm or RMS norm of a tile of [tokens, channels], and its backward."""

import triton
import triton.language as tl

from fusepass.kernels.mlp.tokens import load_tile


@triton.jit
def _mean(values, CFG: tl.constexpr):
    return tl.sum(values, 1)[:, None] * (1.0 / CFG.dim)


@triton.jit
def _centered(values, channels, CFG: tl.constexpr):
    values -= _mean(values, CFG)
    return values if CFG.dim == CFG.padded else tl.where((channels < CFG.dim)[None, :], values, 0.0)


@triton.jit
def standardized(values, valid, channels, eps, CFG: tl.constexpr):
    """The norm before its weight and bias, and 1 / deviation as [tokens, 1]. Both are zero where not `valid`."""
    FROM_FP32: tl.constexpr = values.dtype == tl.float32
    values = values.to(tl.float32)
    if CFG.norm == "layer":
        values = _centered(values, channels, CFG)
        if FROM_FP32 or CFG.dim < CFG.padded:  # the mean is rounded, and a constant token must still become zero
            values = _centered(values, channels, CFG)
    factor = 1.0
    if CFG.norm != "none":
        # A thread may hold one channel. If its square were fused into the sum, the threads' totals would differ.
        factor = tl.where(valid[:, None], tl.rsqrt(_mean(tl.fma(values, values, 0.0), CFG) + eps), 0.0)
    return values * factor, factor


@triton.jit
def norm_parameters(table, channels, CFG: tl.constexpr):
    """The norm's weight and bias, as rows."""
    return tl.load(table + channels)[None, :], tl.load(table + CFG.padded + channels)[None, :]


@triton.jit
def affine(normed, parameters, CFG: tl.constexpr):
    return normed if CFG.norm == "none" else normed * parameters[0] + parameters[1]


@triton.jit
def load_standardized(x, tokens, valid, channels, eps, CFG: tl.constexpr):
    return standardized(load_tile(x, tokens, valid, channels, CFG.dim, CFG.padded), valid, channels, eps, CFG)


@triton.jit
def load_normed(x, tokens, valid, channels, eps, table, CFG: tl.constexpr):
    """z for these tokens, in fp32."""
    normed, _ = load_standardized(x, tokens, valid, channels, eps, CFG)
    return affine(normed, norm_parameters(table, channels, CFG), CFG)


@triton.jit
def through_norm(dz, normed, factor, parameters, CFG: tl.constexpr):
    """x's gradient, from z's and the results of `standardized`."""
    if CFG.norm != "none":
        dz *= parameters[0]
        along = normed * _mean(dz * normed, CFG)
        dz = (dz - (along + _mean(dz, CFG) if CFG.norm == "layer" else along)) * factor
    return dz


@triton.jit
def store_sums(sums, row, channels, of_weight, of_bias, CFG: tl.constexpr):
    """Sums two tiles over their tokens into one `row` of the partial sums of the norm's parameters."""
    sums += row.to(tl.int64) * (2 * CFG.padded) + channels
    tl.store(sums, tl.sum(of_weight, 0))
    tl.store(sums + CFG.padded, tl.sum(of_bias, 0))
