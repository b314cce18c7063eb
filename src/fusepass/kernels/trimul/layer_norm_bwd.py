"""Back through linear layers and the norm that they read: to t or to x. With v̂ the normalised value,

    d = Σ gradient · W (times a gate that comes first)      g = d · γ / deviation
    result = g − mean(g) − v̂ · mean(g · v̂)                  dγ = Σ d · v̂      dβ = Σ d

`sums` gets each tile's share of dγ and dβ. Where a token has several chunks, g waits in the result for the means.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.constants import Constant
from fusepass.kernels.parts import LIFT, add_product, load_parts, split
from fusepass.kernels.trimul.logits import gates_of
from fusepass.kernels.trimul.mma import output_weights
from fusepass.kernels.trimul.out_proj import load_logits, load_t
from fusepass.kernels.trimul.tiles import load_channels, load_planes, locate, store_channels, store_planes


@dataclass(eq=False, repr=False)
class NormConfig(Constant):
    """Which norm the kernel goes back through, and its tile. The functions here take it as `S`."""

    to_input: bool  # otherwise to t
    has_front: bool  # so t is padded
    result_parts: int
    size: int
    padded: int
    tokens: int
    chunk: int
    depth: int


class _Source(NamedTuple):
    """A tile of the norm's input, and its recorded moments as [tokens, 1]."""

    data: Any  # x as `Pairs`, or t's planes
    area: tl.tensor
    mean: tl.tensor
    factor: tl.tensor


@triton.jit
def _through_layer(total, gradient, rows, tile, channels, HEIGHT: tl.constexpr, S: tl.constexpr, CFG: tl.constexpr):
    """Adds [tokens, HEIGHT] of a gradient times [HEIGHT, channels] of the weights, which have zeros up to `depth`."""
    k = tl.arange(0, S.depth)
    left = gradient + tile.pair[:, None] * HEIGHT + k[None, :]
    right = rows + k[:, None] * S.padded + channels[None, :]
    for first in range(0, HEIGHT, S.depth):
        inside = tile.valid[:, None]
        if HEIGHT % S.depth != 0:
            inside &= k[None, :] < HEIGHT - first
        weights = load_parts(right + first * S.padded, CFG.part_size, channels[None, :] < S.padded, CFG.plain_parts)
        total = add_product(total, tl.load(left + first, inside, 0.0), weights, CFG.plain_parts)
    return total


@triton.jit
def _normalized(source, table, tile, channels, S: tl.constexpr, CFG: tl.constexpr):
    """v̂, as [tokens, chunk]."""
    if S.to_input:
        values = load_channels(source.data, tile, channels, S.size).to(tl.float32)
    else:
        values = load_t(source.data, table, tile, source.area, channels, True, CFG)
    normed = (values.T - source.mean) * source.factor
    if S.size % S.chunk != 0:
        normed = tl.where(channels[None, :] < S.size, normed, 0.0)
    return normed


@triton.jit
def _store(result, part_size, tile, area, channels, values, S: tl.constexpr):
    """Stores [tokens, chunk] in the result."""
    if S.to_input:
        store_channels(result, tile, channels, values.T, S.size)
    else:
        parts = split(values.T, result.dtype.element_ty, S.result_parts)
        for part in tl.static_range(tl.constexpr(S.result_parts)):
            store_planes(result + part * part_size, tile, area, channels, parts[part], S.size, S.has_front)


@triton.jit
def _reload(result, part_size, tile, area, channels, S: tl.constexpr):
    """Loads what `_store` has stored."""
    if S.to_input:
        inside = tile.valid[:, None] & (channels[None, :] < S.size)
        values = tl.load(result + tile.pair[:, None] * S.size + channels[None, :], inside, 0.0).to(tl.float32)
    else:
        values = tl.zeros((tile.i.shape[0], channels.shape[0]), tl.float32)
        for part in tl.static_range(tl.constexpr(S.result_parts)):
            loaded = load_planes(result + part * part_size, tile, area, channels, S.size, S.has_front).T.to(tl.float32)
            values += loaded * (LIFT**-part if S.result_parts == 3 else 1.0)
    return values


@triton.jit
def _chunk(gradients, plain, table, source, logits, d_logits, sums, tile, channels, S: tl.constexpr, CFG: tl.constexpr):
    """Gives g and v̂ as [tokens, chunk], and stores their share of dγ, dβ and a first gate's gradient."""
    total = tl.zeros((tile.i.shape[0], channels.shape[0]), tl.float32)
    if S.to_input:
        total = _through_layer(total, gradients[0], plain, tile, channels, 2 * CFG.side_rows, S, CFG)
        if CFG.gate_width > 0:
            rows = plain + CFG.gate_row * S.padded
            total = _through_layer(total, gradients[1], rows, tile, channels, CFG.gate_width, S, CFG)
    else:
        rows = output_weights(plain, CFG)
        total = _through_layer(total, gradients[0], rows, tile, channels, CFG.dim.size, S, CFG)
    normed = _normalized(source, table, tile, channels, S, CFG)
    inside = channels < S.padded
    affine = table + CFG.affine_at + (0 if S.to_input else 2 * CFG.dim.padded) + channels
    gamma = tl.load(affine, inside, 0.0)[None, :]
    if logits is not None:
        gate = gates_of(load_logits(logits, tile, source.area, channels, CFG), CFG).T
        total *= gate
        if d_logits is not None:
            own = normed * gamma + tl.load(affine + S.padded, inside, 0.0)[None, :]
            store_channels(d_logits, tile, channels, (total * own * (1.0 - gate)).T, S.size)
    if sums is not None:
        mine = sums + tl.program_id(0).to(tl.int64) * (2 * S.padded) + channels
        tl.store(mine, tl.sum(total * normed, 0), inside)
        tl.store(mine + S.padded, tl.sum(total, 0), inside)
    return total * gamma * source.factor, normed


@triton.jit
def _finish(scaled, normed, total, along, added, result, part_size, tile, area, channels, S: tl.constexpr):
    """Stores the result, from g, v̂, and each token's sums of g (`total`) and of g · v̂ (`along`)."""
    values = scaled - (total * (1.0 / S.size))[:, None] - normed * (along * (1.0 / S.size))[:, None]
    if added is not None:
        values += load_channels(added, tile, channels, S.size).T.to(tl.float32)
    _store(result, part_size, tile, area, channels, values, S)


@triton.jit(do_not_specialize=["batch", "n", "pitch"])
def fusepass_trimul_layer_norm_bwd(
    gradients, plain, table, data, moments, logits, d_logits, added, result, sums, batch, n, pitch, area,
    S: tl.constexpr, CFG: tl.constexpr,
):  # fmt: skip
    """One tile's gradient of a norm's input, and its share of dγ and dβ.

    `logits` are those of a gate that comes first. `added` is the result's gradient by another path.
    """
    tile = locate(tl.program_id(0), n, pitch, None, S.tokens)
    part_size = batch.to(tl.int64) * S.size * area
    mean = tl.load(moments + 2 * tile.pair, tile.valid, 0.0)[:, None]
    factor = tl.load(moments + 2 * tile.pair + 1, tile.valid, 0.0)[:, None]
    source, channels = _Source(data, area, mean, factor), tl.arange(0, S.chunk)
    if S.size <= S.chunk:
        scaled, normed = _chunk(gradients, plain, table, source, logits, d_logits, sums, tile, channels, S, CFG)
        if result is not None:
            total, along = tl.sum(scaled, 1), tl.sum(scaled * normed, 1)
            _finish(scaled, normed, total, along, added, result, part_size, tile, area, channels, S)
    else:
        total = tl.zeros(tile.i.shape, tl.float32)
        along = total
        for first in range(0, S.size, S.chunk):
            some = first + channels
            scaled, normed = _chunk(gradients, plain, table, source, logits, d_logits, sums, tile, some, S, CFG)
            if result is not None:
                total += tl.sum(scaled, 1)
                along += tl.sum(scaled * normed, 1)
                _store(result, part_size, tile, area, some, scaled, S)
        if result is not None:
            tl.debug_barrier()
            for first in range(0, S.size, S.chunk):
                some = first + channels
                scaled = _reload(result, part_size, tile, area, some, S)
                normed = _normalized(source, table, tile, some, S, CFG)
                _finish(scaled, normed, total, along, added, result, part_size, tile, area, some, S)
