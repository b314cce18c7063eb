"""The update with a, b and t in fp32, for data that fp16's range cannot hold.

These kernels take any grid, and end at once unless a range check has raised a flag. The forward is a single launch, so
that ordinary data pays for only one. It overwrites the result, and all that is saved but a and b. The backward makes
those two again, and their layers' gradients.

The forward first clears the suspects that the masks make zero. If any is left, it goes through the result in blocks of
`edge` by `edge` pairs, each in three stages: project its rows of a and b, contract them, and finish its tokens.
Programs claim the stages' tasks in order from a counter, and wait until all tasks of earlier stages are finished.
Only running programs hold tasks, so the grid need not fit on the chip.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.constants import round_up
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.in_proj import in_gate_bwd_tile, value_and_gate
from fusepass.kernels.trimul.layer_norm import norm_factor, normalized_input, with_affine
from fusepass.kernels.trimul.logits import encode_exponents, gates_of
from fusepass.kernels.trimul.mma import BIAS_COLUMNS, ROWS, fetch_ahead
from fusepass.kernels.trimul.out_proj import load_keep
from fusepass.kernels.trimul.pack import AMAX_PARTS
from fusepass.kernels.trimul.range_checks import CLAIMED, FINISHED, REDO, SUSPECT, fell_back, raise_flag
from fusepass.kernels.trimul.tiles import Pairs, Tile, as_pairs, load_channels, locate, store_channels, store_pairs

# Small tiles make little code, and every user waits for these kernels to compile.
_TOKENS = tl.constexpr(16)
_DEPTH = tl.constexpr(32)
_SQUARE = tl.constexpr(64)  # pairs along each side of a tile of the masks' or the planes' product


def block_edge(pitch: int) -> int:
    """The edge of a block. With five each way, the workspace is about as large as a t in fp16, which it follows."""
    return round_up(-(-pitch // 5), config.PITCH_STEP)


def workspace_size(pitch: int, hidden: int) -> int:
    """The fp32 elements of a block's t and what Wo multiplies, [H, edge, edge], then its a and b, [H, edge, pitch]."""
    edge = block_edge(pitch)
    return 2 * hidden * edge * (edge + pitch)


class _Moments(NamedTuple):
    mean: tl.tensor  # [1, tokens]
    factor: tl.tensor  # its `norm_factor`


@triton.jit
def _add_tf32x3(total, left, right):
    """total + left · right at fp32's accuracy. Tensor cores truncate sums, and Triton would move a `+` into them."""
    return tl.fma(tl.dot(left, right, input_precision="tf32x3"), tl.full(total.shape, 1.0, tl.float32), total)


@triton.jit
def _tile_of(item, i, j, n):
    """The pairs (i, j) of one item of the batch."""
    item = item.to(tl.int64)
    return Tile(item, 0, i, j, (item * n + i) * n + j, (i < n) & (j < n))


@triton.jit
def _project_side(
    target, channel_stride, x, eps, weights, table, tile, side, batch, pitch, IN_UNITS: tl.constexpr, CFG: tl.constexpr
):
    """Stores a tile of a (side 0) or b through its tokens' `target` pointers, as it is or in the planes' units.

    It rounds as `fusepass_trimul_fallback_in_gate_bwd` does, since some gradients cancel only with the same gates.
    """
    BLOCKS: tl.constexpr = CFG.side_rows // ROWS
    plane = (1 + side % CFG.masks) * batch + tile.batch
    mask = tl.load(table + CFG.planes_at + (plane * pitch + tile.i) * pitch + tile.j, tile.valid, 0.0)[None, :]
    z = normalized_input(x, tile, eps, table, None, True, weights.dtype.element_ty, CFG)
    queue = fetch_ahead(weights, side * BLOCKS, tl.constexpr(CFG.dim), CFG)
    for block in range(BLOCKS):
        channels = (block * (ROWS // 2) + tl.arange(0, ROWS // 2))[:, None]
        value, gate, queue = value_and_gate(weights, table, side * BLOCKS + block, queue, z, CFG)
        if not IN_UNITS:
            value *= tl.load(table + CFG.unit_at + side * (CFG.side_rows // 2) + channels)
        value = tl.where(mask != 0.0 if CFG.select else tile.valid[None, :], value * gate * mask, 0.0)
        tl.store(target[None, :] + channels.to(tl.int64) * channel_stride, value, channels < CFG.hidden.size)


@triton.jit
def _moments(source, tile, eps, W: tl.constexpr, CFG: tl.constexpr):
    """A tile's moments. A second pass mends the first one's rounding, and a third gives the squares.

    `merge_moments` would do, but takes longer to compile.
    """
    mean, squares = tl.zeros((1, _TOKENS), tl.float32), tl.zeros((ROWS, _TOKENS), tl.float32)
    for _ in range(3):
        total = tl.zeros_like(squares)
        squares = total
        for first in range(0, W.size, ROWS):
            channels = first + tl.arange(0, ROWS)
            deviations = load_channels(source, tile, channels, W.size).to(tl.float32) - mean
            deviations = tl.where((channels < W.size)[:, None], deviations, 0.0)
            total += deviations
            squares += deviations * deviations
        mean += tl.sum(total, 0)[None, :] * (1.0 / W.size)
    return _Moments(mean, norm_factor(tl.sum(squares, 0), eps, tile.valid, W, CFG))


@triton.jit
def _normalized(source, tile, norm, affine, channels, W: tl.constexpr, CFG: tl.constexpr):
    """These channels of the layer norm, given its `_Moments`."""
    values = (load_channels(source, tile, channels, W.size).to(tl.float32) - norm.mean) * norm.factor
    values = with_affine(values, affine, tl.minimum(channels, W.size - 1), W, CFG)
    return tl.where((channels < W.size)[:, None], values, 0.0)


@triton.jit
def _linear(weights, first_row, source, tile, norm, affine, W: tl.constexpr, CFG: tl.constexpr):
    """[ROWS, tokens] of a layer, from its copy in the table. With `_Moments`, it reads the norm."""
    weights += (first_row + tl.arange(0, ROWS))[:, None] * (W.padded + BIAS_COLUMNS)
    total = tl.zeros((ROWS, _TOKENS), tl.float32)
    for first in range(0, W.padded, _DEPTH):
        channels = first + tl.arange(0, _DEPTH)
        if norm is None:
            inputs = load_channels(source, tile, channels, W.size)
        else:
            inputs = _normalized(source, tile, norm, affine, channels, W, CFG)
        total = _add_tf32x3(total, tl.load(weights + channels[None, :]), inputs)
    return total + tl.load(weights + W.padded)


@triton.jit
def _counter(table, WORD: tl.constexpr, CFG: tl.constexpr):
    return (table + CFG.status_at + WORD).to(tl.pointer_type(tl.int32))


@triton.jit
def _finish_and_claim(table, CFG: tl.constexpr):
    """Publishes this program's stores, and gives its next task."""
    tl.debug_barrier()
    tl.atomic_add(_counter(table, FINISHED, CFG), 1, sem="release")
    return tl.atomic_add(_counter(table, CLAIMED, CFG), 1, sem="relaxed")


@triton.jit
def _await_finished(table, finished, count, CFG: tl.constexpr):
    """Waits until `count` tasks are finished. Takes and gives the number that is known to be."""
    while finished < count:
        finished = tl.atomic_add(_counter(table, FINISHED, CFG), 0, sem="acquire")
    tl.debug_barrier()
    return finished


@triton.jit
def _terms(left, right, i, j, pitch, INCOMING: tl.constexpr):
    """For each pair (i, j), the number of k at which neither mask is zero."""
    total = tl.zeros((_SQUARE, _SQUARE), tl.float32)
    for first in tl.range(0, pitch, _DEPTH, num_stages=3):
        k = first + tl.arange(0, _DEPTH)[None, :]
        a = tl.load(left + (k * pitch + i if INCOMING else i * pitch + k), (i < pitch) & (k < pitch), 0.0)
        k = first + tl.arange(0, _DEPTH)[:, None]
        b = tl.load(right + (k * pitch + j if INCOMING else j * pitch + k), (j < pitch) & (k < pitch), 0.0)
        total = tl.dot(tl.where(a != 0.0, 1.0, 0.0).to(tl.float16), tl.where(b != 0.0, 1.0, 0.0).to(tl.float16), total)
    return total


@triton.jit
def _judge_suspects(table, task, batch, n, pitch, incoming, CFG: tl.constexpr):
    """Flags a square of pairs if one of its suspects is a sum of any terms."""
    squares, area = tl.cdiv(pitch, _SQUARE), pitch.to(tl.int64) * pitch
    scales = table + CFG.planes_at + task // (squares * squares) * area
    i = (task // squares % squares * _SQUARE + tl.arange(0, _SQUARE))[:, None]
    j = (task % squares * _SQUARE + tl.arange(0, _SQUARE))[None, :]
    suspect = (tl.load(scales + i * pitch + j, (i < pitch) & (j < pitch), 1.0) == 0.0) & (i < n) & (j < n)
    if tl.max(suspect.to(tl.int32)) != 0:
        left, right = scales + batch * area, scales + CFG.masks * batch * area
        if incoming:
            terms = _terms(left, right, i, j, pitch, True)
        else:
            terms = _terms(left, right, i, j, pitch, False)
        raise_flag(table, REDO, tl.max(tl.where(suspect, terms, 0.0)) > 0.0, CFG)


@triton.jit
def _drop_scales(table, CFG: tl.constexpr):
    """Tells the backward that the masks and t have no common scale any more."""
    tl.store(table + CFG.amax_at + tl.arange(0, 2 * AMAX_PARTS), 1.0)
    channels = tl.arange(0, CFG.hidden.block)
    tl.store(table + CFG.unscale_at + channels, 1.0, channels < CFG.hidden.padded)


@triton.jit
def _contract_square(a, b, t, task, edge, pitch):
    """One square of one channel of a block's t. Both a and b have k last."""
    squares = tl.cdiv(edge, _SQUARE)
    channel = (task // (squares * squares)).to(tl.int64)
    i = (task // squares % squares * _SQUARE + tl.arange(0, _SQUARE))[:, None]
    j = (task % squares * _SQUARE + tl.arange(0, _SQUARE))[None, :]
    a, b = a + (channel * edge + i) * pitch, b + (channel * edge + j) * pitch
    total = tl.zeros((_SQUARE, _SQUARE), tl.float32)
    for first in range(0, pitch, _DEPTH):
        k = first + tl.arange(0, _DEPTH)
        left = tl.load(a + k[None, :], (i < edge) & (k < pitch)[None, :], 0.0)
        total = _add_tf32x3(total, left, tl.load(b + k[:, None], (j < edge) & (k < pitch)[:, None], 0.0))
    tl.store(t + (channel * edge + i) * edge + j, total, (i < edge) & (j < edge))


@triton.jit
def _copy_product(target, inside, t, tile, mean, factor, CFG: tl.constexpr):
    """Stores (t − mean) · factor for the tokens `inside`."""
    for first in range(0, CFG.hidden.size, _DEPTH):
        channels = first + tl.arange(0, _DEPTH)
        values = (load_channels(t, tile, channels, CFG.hidden.size) - mean) * factor
        store_pairs(target, tile, inside, channels, values, CFG.hidden.size)


@triton.jit
def _save_product(saved, table, t, tile, mean, pitch, CFG: tl.constexpr):
    """Saves t for the backward. That only normalises it, so it gets the deviations over each token's largest."""
    largest = tl.full((_TOKENS,), 2.0**-120, tl.float32)
    for first in range(0, CFG.hidden.size, _DEPTH):
        channels = first + tl.arange(0, _DEPTH)
        deviations = tl.abs(load_channels(t, tile, channels, CFG.hidden.size) - mean)
        largest = tl.maximum(largest, tl.max(tl.where((channels < CFG.hidden.size)[:, None], deviations, 0.0), 0))
    inside = (tile.i < pitch) & (tile.j < pitch)
    tl.store(table + CFG.planes_at + (tile.batch * pitch + tile.i) * pitch + tile.j, largest, inside)
    _copy_product(as_pairs(saved, CFG.hidden.size, pitch), inside, t, tile, mean, tl.div_rn(1.0, largest)[None, :], CFG)


@triton.jit
def _output_gate(first_row, x, norm, logits, table, tile, pitch, CFG: tl.constexpr):
    """[ROWS, tokens] of the gate. `logits` are the given ones, or None, or the planes that the backward reads."""
    rows = first_row + tl.arange(0, ROWS)
    if CFG.gate_from == "rows":
        gates = gates_of(load_channels(logits, tile, rows, CFG.gate_width), CFG)
    else:
        logit = _linear(
            table + CFG.gate_copy_at, first_row, x, tile, norm, table + CFG.affine_at, tl.constexpr(CFG.dim), CFG
        )
        gates = sigmoid_of_exponent(logit * NEGATIVE_LOG2E)
        if logits is not None:
            stored = encode_exponents(logit, NEGATIVE_LOG2E, 0.0, logits.dtype.element_ty)
            store_pairs(as_pairs(logits, CFG.gate_width, pitch), tile, tile.valid, rows, stored, CFG.gate_width)
    return gates


@triton.jit
def _finish_tile(
    t, normed, eps, x, x_eps, logits, keep, residual, table, out, saved, tile, pitch,
    KEEP_BY_CHANNEL: tl.constexpr, CFG: tl.constexpr,
):  # fmt: skip
    """From t to the result. What Wo multiplies passes through `normed`."""
    H: tl.constexpr = CFG.hidden
    x_norm = _moments(x, tile, x_eps, tl.constexpr(CFG.dim), CFG) if x is not None else ()
    norm = _moments(t, tile, eps, H, CFG)
    if saved is not None:
        _save_product(saved, table, t, tile, norm.mean, pitch, CFG)
    for first in range(0, H.size, ROWS):
        channels = first + tl.arange(0, ROWS)
        values = _normalized(t, tile, norm, table + CFG.affine_at + 2 * CFG.dim.padded, channels, H, CFG)
        if CFG.gate == "first":
            values *= _output_gate(first, x, x_norm, logits, table, tile, pitch, CFG)
        store_pairs(normed, tile, tile.valid, channels, values, H.size)
    tl.debug_barrier()
    for first in range(0, CFG.dim.size, ROWS):
        channels = first + tl.arange(0, ROWS)
        result = _linear(table + CFG.output_copy_at, first, normed, tile, None, None, H, CFG)
        if CFG.gate == "last":
            result *= _output_gate(first, x, x_norm, logits, table, tile, pitch, CFG)
        if keep is not None:
            result *= load_keep(keep, tile, channels, KEEP_BY_CHANNEL, CFG)
        if residual is not None:
            result += load_channels(residual, tile, channels, CFG.dim.size).to(tl.float32)
        store_channels(out, tile, channels, result, CFG.dim.size)


@triton.jit(do_not_specialize=["batch", "n", "incoming"])
def fusepass_trimul_fallback_fwd(
    x, x_eps, t, eps, logits, keep, residual, weights, table, workspace, out, batch, n, pitch, edge, incoming,
    FOLLOWS: tl.constexpr, KEEP_BY_CHANNEL: tl.constexpr, CFG: tl.constexpr,
):  # fmt: skip
    """Computes the forward again, if a range check asks for it.

    Without x, t is given. With x, it is None or the planes that the backward reads. If this kernel `FOLLOWS`, it may
    start before the last one has ended.
    """
    H: tl.constexpr = CFG.hidden.size
    if FOLLOWS:
        gdc_wait()
    status = table + CFG.status_at
    if tl.load(status + REDO) + tl.load(status + SUSPECT) != 0.0:
        ticket = tl.atomic_add(_counter(table, CLAIMED, CFG), 1, sem="relaxed")
        finished, judged, projected, contracted = ticket * 0, 0, 0, 0
        if x is not None:
            judged = batch * tl.cdiv(pitch, _SQUARE) * tl.cdiv(pitch, _SQUARE)
            projected = 2 * (edge * pitch // _TOKENS)
            contracted = projected + H * tl.cdiv(edge, _SQUARE) * tl.cdiv(edge, _SQUARE)
            while ticket < judged:
                _judge_suspects(table, ticket, batch, n, pitch, incoming != 0, CFG)
                ticket = _finish_and_claim(table, CFG)
            finished = _await_finished(table, finished, judged, CFG)

        blocks, per_block = tl.cdiv(pitch, edge), contracted + edge * edge // _TOKENS
        end = tl.where(tl.load(status + REDO, volatile=True) != 0.0, judged + batch * blocks * blocks * per_block, 0)
        block_size, side_size = edge.to(tl.int64) * edge * H, edge.to(tl.int64) * pitch * H
        sides = workspace + 2 * block_size
        while ticket < end:
            block, task = (ticket - judged) // per_block, (ticket - judged) % per_block
            item, top, left = block // (blocks * blocks), block // blocks % blocks * edge, block % blocks * edge
            stage_start = tl.where(task < projected, 0, tl.where(task < contracted, projected, contracted))
            finished = _await_finished(table, finished, ticket - task + stage_start, CFG)
            if task >= contracted:
                places = (task - contracted) * _TOKENS + tl.arange(0, _TOKENS)
                tile = _tile_of(item, top + places // edge, left + places % edge, n)
                product = Pairs(workspace - (top * edge + left), 0, edge, 1, edge * edge)
                normed = Pairs(product.data + block_size, 0, edge, 1, edge * edge)
                if CFG.has_back:
                    _finish_tile(
                        as_pairs(t, H, n) if x is None else product, normed, eps, x, x_eps, logits, keep, residual,
                        table, out, None if x is None else t, tile, pitch, KEEP_BY_CHANNEL, CFG,
                    )  # fmt: skip
                else:
                    _copy_product(as_pairs(out, H, n), tile.valid, product, tile, 0.0, 1.0, CFG)
            elif x is not None:
                if ticket == judged:
                    _drop_scales(table, CFG)
                if task >= projected:
                    _contract_square(sides, sides + side_size, workspace, task - projected, edge, pitch)
                elif (task % 2 == 1) | (left == 0):  # a row of blocks shares its a
                    side, at = task % 2, task // 2 * _TOKENS + tl.arange(0, _TOKENS)
                    own, k = tl.where(side == 0, top, left) + at // pitch, at % pitch
                    pairs = _tile_of(item, tl.where(incoming != 0, k, own), tl.where(incoming != 0, own, k), n)
                    target = sides + side * side_size + at
                    _project_side(target, edge * pitch, x, x_eps, weights, table, pairs, side, batch, pitch, False, CFG)
            ticket = _finish_and_claim(table, CFG)


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_fallback_in(x, eps, weights, table, a, b, batch, n, pitch, CFG: tl.constexpr):
    """a and b as fp32 planes of [B · H, pitch, pitch], for `bmm_bwd` to use in place of the saved ones."""
    if fell_back(table, CFG):
        area = pitch * pitch
        tiles = area // _TOKENS
        for task in range(tl.program_id(0), 2 * batch * tiles, tl.num_programs(0)):
            side, places = task % 2, task // 2 % tiles * _TOKENS + tl.arange(0, _TOKENS)
            tile = _tile_of(task // (2 * tiles), places // pitch, places % pitch, n)
            target = tl.where(side == 0, a, b) + tile.batch * CFG.hidden.size * area + places
            _project_side(target, area, x, eps, weights, table, tile, side, batch, pitch, True, CFG)


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_fallback_in_gate_bwd(da, db, x, eps, weights, table, d_sides, batch, n, pitch, CFG: tl.constexpr):
    """Overwrites `fusepass_trimul_in_gate_bwd`'s result, from the values and gates of the fallback's a and b."""
    if fell_back(table, CFG):
        for index in range(tl.program_id(0), batch * (pitch * pitch // _TOKENS), tl.num_programs(0)):
            tile = locate(index, n, pitch, None, _TOKENS)
            in_gate_bwd_tile(da, db, x, eps, weights, table, None, d_sides, tile, batch, pitch, True, CFG)
