"""The layer norm or RMS norm of a tile of [tokens, channels], and its backward."""

import triton
import triton.language as tl

from fusepass.kernels.mlp.tokens import load_tile, store_tile


@triton.jit
def _mean(values, CFG: tl.constexpr):
    return tl.sum(values, 1)[:, None] * (1.0 / CFG.dim)


@triton.jit
def _centered(values, channels, CFG: tl.constexpr):
    values -= _mean(values, CFG)
    return values if CFG.dim == CFG.padded else tl.where((channels < CFG.dim)[None, :], values, 0.0)


@triton.jit
def standardized(values, valid, channels, eps, FROM_FP32: tl.constexpr, CFG: tl.constexpr):
    """The norm before its weight and bias, and 1 / deviation as [tokens, 1]. Both are zero where not `valid`."""
    if CFG.norm == "layer":
        values = _centered(values, channels, CFG)
        if FROM_FP32 or CFG.dim < CFG.padded:  # the mean is rounded, and a constant token must still become zero
            values = _centered(values, channels, CFG)
    # A thread may hold one channel. If its square were fused into the sum, the threads' totals would differ.
    factor = tl.rsqrt(_mean(tl.fma(values, values, 0.0), CFG) + eps)
    factor = tl.where(valid[:, None], factor, 0.0)
    return values * factor, factor


@triton.jit
def affine(normed, table, channels, CFG: tl.constexpr):
    return normed * tl.load(table + channels)[None, :] + tl.load(table + CFG.padded + channels)[None, :]


@triton.jit
def _load_standardized(x, tokens, valid, eps, CFG: tl.constexpr):
    channels = tl.arange(0, CFG.padded)
    values = load_tile(x, tokens, valid, channels, CFG.dim, CFG.padded)
    return standardized(values, valid, channels, eps, x.data.dtype.element_ty == tl.float32, CFG)


@triton.jit
def load_normed(x, tokens, valid, eps, table, CFG: tl.constexpr):
    """z for these tokens, in fp32."""
    channels = tl.arange(0, CFG.padded)
    if CFG.norm == "none":
        z = load_tile(x, tokens, valid, channels, CFG.dim, CFG.padded)
    else:
        z = affine(_load_standardized(x, tokens, valid, eps, CFG)[0], table, channels, CFG)
    return z


@triton.jit
def norm_backward(dz, x, added, tokens, valid, eps, table, dx, sums, tile, CFG: tl.constexpr):
    """From z's gradient, stores x's plus the `added` tensor, and this tile's sums for the norm's weight and bias."""
    channels = tl.arange(0, CFG.padded)
    if CFG.norm != "none":
        normed, factor = _load_standardized(x, tokens, valid, eps, CFG)
        if sums is not None:
            sums += tile.to(tl.int64) * (2 * CFG.padded) + channels
            tl.store(sums, tl.sum(dz * normed, 0))
            tl.store(sums + CFG.padded, tl.sum(dz, 0))
        dz *= tl.load(table + channels)[None, :]
        along = normed * _mean(dz * normed, CFG)
        dz = (dz - (along + _mean(dz, CFG) if CFG.norm == "layer" else along)) * factor
    if dx is not None:
        if added is not None:
            dz += load_tile(added, tokens, valid, channels, CFG.dim, CFG.padded)
        store_tile(dx, tokens, valid, channels, dz, CFG.dim, CFG.padded)
