"""The products of a tile with a chunk of the packed weights. An operand is a tuple of parts, as in `kernels.parts`."""

import triton
import triton.language as tl

from fusepass.kernels.mlp.activation import activated, through_activation
from fusepass.kernels.mlp.tokens import load_tile, token_pointers
from fusepass.kernels.parts import add_product_of_parts, split


@triton.jit
def as_operand(values, weights, CFG: tl.constexpr):
    return split(values, weights.dtype.element_ty, CFG.parts, CLAMP=True)


@triton.jit
def _load_rows(weights, rows, WIDTH: tl.constexpr, CFG: tl.constexpr):
    parts = ()
    for part in tl.static_range(tl.constexpr(CFG.parts)):
        parts += (tl.load(weights + part * CFG.part_size + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]),)
    return parts


@triton.jit
def layer_rows(weights, rows, CFG: tl.constexpr):
    """These packed rows, as [rows, C]."""
    return _load_rows(weights, rows, CFG.padded, CFG)


@triton.jit
def down_rows(weights, hidden, CFG: tl.constexpr):
    """These rows of Wdᵀ."""
    return _load_rows(weights + CFG.down_at, hidden, CFG.padded_out, CFG)


@triton.jit
def times_transposed(left, right):
    """left · rightᵀ."""
    turned = ()
    for part in tl.static_range(tl.constexpr(len(right))):
        turned += (tl.trans(right[part]),)
    return add_product_of_parts(tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32), left, turned)


@triton.jit
def with_bias(product, table, rows, CFG: tl.constexpr):
    return product + tl.load(table + CFG.biases_at + rows)[None, :] if CFG.biases else product


@triton.jit
def linear(z, layer, table, rows, CFG: tl.constexpr):
    """z Wᵀ + b, where `layer` is these `layer_rows`."""
    return with_bias(times_transposed(z, layer), table, rows, CFG)


@triton.jit
def without_padding(values, hidden, CFG: tl.constexpr):
    """Zeros the hidden channels that only pad H, where an infinite token has left 0 · inf."""
    return values if CFG.hidden == CFG.padded_hidden else tl.where((hidden < CFG.hidden)[None, :], values, 0.0)


@triton.jit
def hidden_backward(u, v, dh, hidden, CFG: tl.constexpr):
    """h, du and dv, for a chunk of the `hidden` channels."""
    opened, slope = activated(u, CFG)
    du = through_activation(dh * v, slope, CFG)
    return opened * v, without_padding(du, hidden, CFG), without_padding(dh * opened, hidden, CFG)


@triton.jit
def load_keep(keep, tokens, valid, channels, CFG: tl.constexpr):
    """A tile of `keep`, or one column of it, or a plain 1 if there is none."""
    factors = 1.0
    if CFG.keeps_tokens:
        factors = tl.load(token_pointers(keep, tokens), valid, 0.0)[:, None]
    elif keep is not None:
        factors = load_tile(keep, tokens, valid, channels, CFG.out, CFG.padded_out)
    return factors


@triton.jit
def scaled(update, factors, table, channels, CFG: tl.constexpr):
    """An update, or its gradient, times `scale` and the result of `load_keep`."""
    update = update.to(tl.float32)
    if CFG.has_scale:
        update *= tl.load(table + CFG.scale_at + channels)[None, :]
    return update * tl.cast(factors, tl.float32)


@triton.jit
def kept(update, keep, tokens, valid, table, channels, CFG: tl.constexpr):
    """An update, or its gradient, times `scale` and `keep`."""
    return scaled(update, load_keep(keep, tokens, valid, channels, CFG), table, channels, CFG)
