"""The whole forward as one launch, so that ordinary data pays for no more than one that ends at once.

It first clears the suspects that the masks make zero. If any other is left, it goes through the result in blocks of
`edge` by `edge` pairs, each in three stages: project its rows of a and b, contract them, and finish its tokens.
Programs claim the stages' tasks in order from a counter, and wait until all tasks of earlier stages are finished.
Only running programs hold tasks, so the grid need not fit on the chip.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul import plan
from fusepass.kernels.trimul.fallback.layers import (
    DEPTH,
    TOKENS,
    add_product,
    linear,
    moments,
    normalized,
    project_side,
    tile_of,
)
from fusepass.kernels.trimul.logits import encode_exponents, gates_of
from fusepass.kernels.trimul.operands import ROWS
from fusepass.kernels.trimul.output import load_keep
from fusepass.kernels.trimul.pack import PEAKS
from fusepass.kernels.trimul.ranges import CLAIMED, FINISHED, REDO, SUSPECT, raise_flag
from fusepass.kernels.trimul.tokens import Pairs, as_pairs, load_channels, store_channels, store_pairs

_SQUARE = tl.constexpr(64)  # pairs along each side of a tile of the masks' or the planes' product


def block_edge(pitch: int) -> int:
    """The edge of the square blocks of pairs in which the fallback works.

    With five blocks each way, the workspace is about as large as a t in fp16, which it follows.
    """
    return plan.round_up(-(-pitch // 5), plan.PITCH_STEP)


def workspace_size(pitch: int, hidden: int) -> int:
    """The workspace's size in fp32 elements.

    It holds a block's t and what Wo multiplies, as [H, edge, edge], and then its a and b, as [H, edge, pitch].
    """
    edge = block_edge(pitch)
    return 2 * hidden * edge * (edge + pitch)


@triton.jit
def _counter(table, WORD: tl.constexpr, P: tl.constexpr):
    return (table + P.status_at + WORD).to(tl.pointer_type(tl.int32))


@triton.jit
def _finish_and_claim(table, P: tl.constexpr):
    """Publishes this program's stores, and gives its next task."""
    tl.debug_barrier()
    tl.atomic_add(_counter(table, FINISHED, P), 1, sem="release")
    return tl.atomic_add(_counter(table, CLAIMED, P), 1, sem="relaxed")


@triton.jit
def _await_finished(table, finished, count, P: tl.constexpr):
    """Waits until `count` tasks are finished. Takes and gives the number that is known to be."""
    while finished < count:
        finished = tl.atomic_add(_counter(table, FINISHED, P), 0, sem="acquire")
    tl.debug_barrier()
    return finished


@triton.jit
def _terms(left, right, i, j, pitch, INCOMING: tl.constexpr):
    """For each pair (i, j), the number of k at which neither mask is zero."""
    total = tl.zeros((_SQUARE, _SQUARE), tl.float32)
    for first in tl.range(0, pitch, DEPTH, num_stages=3):
        k = first + tl.arange(0, DEPTH)[None, :]
        a = tl.load(left + (k * pitch + i if INCOMING else i * pitch + k), (i < pitch) & (k < pitch), 0.0)
        k = first + tl.arange(0, DEPTH)[:, None]
        b = tl.load(right + (k * pitch + j if INCOMING else j * pitch + k), (j < pitch) & (k < pitch), 0.0)
        total = tl.dot(tl.where(a != 0.0, 1.0, 0.0).to(tl.float16), tl.where(b != 0.0, 1.0, 0.0).to(tl.float16), total)
    return total


@triton.jit
def _judge_suspects(table, task, batch, n, pitch, incoming, MASKS: tl.constexpr, P: tl.constexpr):
    """Flags a square of pairs if one of its suspects is a sum of any terms."""
    squares, area = tl.cdiv(pitch, _SQUARE), pitch.to(tl.int64) * pitch
    scales = table + P.planes_at + task // (squares * squares) * area
    i = (task // squares % squares * _SQUARE + tl.arange(0, _SQUARE))[:, None]
    j = (task % squares * _SQUARE + tl.arange(0, _SQUARE))[None, :]
    suspect = (tl.load(scales + i * pitch + j, (i < pitch) & (j < pitch), 1.0) == 0.0) & (i < n) & (j < n)
    if tl.max(suspect.to(tl.int32)) != 0:
        left, right = scales + batch * area, scales + MASKS * batch * area
        if incoming:
            terms = _terms(left, right, i, j, pitch, True)
        else:
            terms = _terms(left, right, i, j, pitch, False)
        raise_flag(table, REDO, tl.max(tl.where(suspect, terms, 0.0)) > 0.0, P)


@triton.jit
def _drop_scales(table, P: tl.constexpr):
    """Tells the backward that the masks and t have no common scale any more."""
    tl.store(table + P.peak_at + tl.arange(0, 2 * PEAKS), 1.0)
    channels = tl.arange(0, P.hidden.block)
    tl.store(table + P.unscale_at + channels, 1.0, channels < P.hidden.padded)


@triton.jit
def _contract_square(a, b, t, task, edge, pitch):
    """One square of one channel of a block's t. Both a and b have k last."""
    squares = tl.cdiv(edge, _SQUARE)
    channel = (task // (squares * squares)).to(tl.int64)
    i = (task // squares % squares * _SQUARE + tl.arange(0, _SQUARE))[:, None]
    j = (task % squares * _SQUARE + tl.arange(0, _SQUARE))[None, :]
    a, b = a + (channel * edge + i) * pitch, b + (channel * edge + j) * pitch
    total = tl.zeros((_SQUARE, _SQUARE), tl.float32)
    for first in range(0, pitch, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = tl.load(a + k[None, :], (i < edge) & (k < pitch)[None, :], 0.0)
        total = add_product(total, left, tl.load(b + k[:, None], (j < edge) & (k < pitch)[:, None], 0.0))
    tl.store(t + (channel * edge + i) * edge + j, total, (i < edge) & (j < edge))


@triton.jit
def _copy_product(target, inside, t, tile, mean, factor, P: tl.constexpr):
    """Stores (t − mean) · factor for the tokens `inside`."""
    for first in range(0, P.hidden.size, DEPTH):
        channels = first + tl.arange(0, DEPTH)
        values = (load_channels(t, tile, channels, P.hidden.size) - mean) * factor
        store_pairs(target, tile, inside, channels, values, P.hidden.size)


@triton.jit
def _save_product(saved, table, t, tile, mean, pitch, P: tl.constexpr):
    """The backward only normalises t, so it gets the deviations, with the largest as each token's scale."""
    largest = tl.full((TOKENS,), 2.0**-120, tl.float32)
    for first in range(0, P.hidden.size, DEPTH):
        channels = first + tl.arange(0, DEPTH)
        deviations = tl.abs(load_channels(t, tile, channels, P.hidden.size) - mean)
        largest = tl.maximum(largest, tl.max(tl.where((channels < P.hidden.size)[:, None], deviations, 0.0), 0))
    inside = (tile.i < pitch) & (tile.j < pitch)
    tl.store(table + P.planes_at + (tile.batch * pitch + tile.i) * pitch + tile.j, largest, inside)
    _copy_product(as_pairs(saved, P.hidden.size, pitch), inside, t, tile, mean, tl.div_rn(1.0, largest)[None, :], P)


@triton.jit
def _output_gate(first_row, x, norm, logits, table, tile, pitch, P: tl.constexpr):
    """[ROWS, tokens] of it. `logits` are the given ones, or None, or the planes that the backward reads."""
    rows = first_row + tl.arange(0, ROWS)
    if P.gate_from == "rows":
        gates = gates_of(load_channels(logits, tile, rows, P.gate_width), P)
    else:
        logit = linear(table + P.gate_copy_at, first_row, x, tile, norm, table + P.affine_at, tl.constexpr(P.dim), P)
        gates = sigmoid_of_exponent(logit * NEGATIVE_LOG2E)
        if logits is not None:
            stored = encode_exponents(logit, NEGATIVE_LOG2E, 0.0, logits.dtype.element_ty)
            store_pairs(as_pairs(logits, P.gate_width, pitch), tile, tile.valid, rows, stored, P.gate_width)
    return gates


@triton.jit
def _finish_tile(
    t, normed, eps, x, x_eps, logits, keep, residual, table, out, saved, tile, pitch,
    KEEP_BY_CHANNEL: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """From t to the result. What Wo multiplies passes through `normed`."""
    H: tl.constexpr = P.hidden
    x_norm = moments(x, tile, x_eps, tl.constexpr(P.dim), P) if x is not None else ()
    norm = moments(t, tile, eps, H, P)
    if saved is not None:
        _save_product(saved, table, t, tile, norm[0], pitch, P)
    for first in range(0, H.size, ROWS):
        channels = first + tl.arange(0, ROWS)
        values = normalized(t, tile, norm, table + P.affine_at + 2 * P.dim.padded, channels, H, P)
        if P.gate == "first":
            values *= _output_gate(first, x, x_norm, logits, table, tile, pitch, P)
        store_pairs(normed, tile, tile.valid, channels, values, H.size)
    tl.debug_barrier()
    for first in range(0, P.dim.size, ROWS):
        channels = first + tl.arange(0, ROWS)
        result = linear(table + P.output_copy_at, first, normed, tile, None, None, H, P)
        if P.gate == "last":
            result *= _output_gate(first, x, x_norm, logits, table, tile, pitch, P)
        if keep is not None:
            result *= load_keep(keep, tile, channels, KEEP_BY_CHANNEL, P)
        if residual is not None:
            result += load_channels(residual, tile, channels, P.dim.size).to(tl.float32)
        store_channels(out, tile, channels, result, P.dim.size)


@triton.jit(do_not_specialize=["batch", "n", "incoming"])
def fusepass_trimul_fallback_fwd(
    x, x_eps, t, eps, logits, keep, residual, weights, table, workspace, out, batch, n, pitch, edge, incoming,
    FOLLOWS: tl.constexpr, HAS_BACK: tl.constexpr, KEEP_BY_CHANNEL: tl.constexpr, MASKS: tl.constexpr,
    SELECT: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """Computes the forward again in fp32, if a range check asks for it.

    Without x, t is given. With x, it is None or the planes that the backward reads. Any grid will do.

    If it `FOLLOWS`, it may start before the last kernel has ended.
    """
    H: tl.constexpr = P.hidden.size
    if FOLLOWS:
        gdc_wait()
    status = table + P.status_at
    if tl.load(status + REDO) + tl.load(status + SUSPECT) != 0.0:
        ticket = tl.atomic_add(_counter(table, CLAIMED, P), 1, sem="relaxed")
        finished, judged, projected, contracted = ticket * 0, 0, 0, 0
        if x is not None:
            judged = batch * tl.cdiv(pitch, _SQUARE) * tl.cdiv(pitch, _SQUARE)
            projected = 2 * (edge * pitch // TOKENS)
            contracted = projected + H * tl.cdiv(edge, _SQUARE) * tl.cdiv(edge, _SQUARE)
            while ticket < judged:
                _judge_suspects(table, ticket, batch, n, pitch, incoming != 0, MASKS, P)
                ticket = _finish_and_claim(table, P)
            finished = _await_finished(table, finished, judged, P)

        blocks, per_block = tl.cdiv(pitch, edge), contracted + edge * edge // TOKENS
        end = tl.where(tl.load(status + REDO, volatile=True) != 0.0, judged + batch * blocks * blocks * per_block, 0)
        block_size, side_size = edge.to(tl.int64) * edge * H, edge.to(tl.int64) * pitch * H
        sides = workspace + 2 * block_size
        while ticket < end:
            block, task = (ticket - judged) // per_block, (ticket - judged) % per_block
            item, top, left = block // (blocks * blocks), block // blocks % blocks * edge, block % blocks * edge
            stage_start = tl.where(task < projected, 0, tl.where(task < contracted, projected, contracted))
            finished = _await_finished(table, finished, ticket - task + stage_start, P)
            if task >= contracted:
                places = (task - contracted) * TOKENS + tl.arange(0, TOKENS)
                tile = tile_of(item, top + places // edge, left + places % edge, n)
                product = Pairs(workspace - (top * edge + left), 0, edge, 1, edge * edge)
                normed = Pairs(product.data + block_size, 0, edge, 1, edge * edge)
                if HAS_BACK:
                    _finish_tile(
                        as_pairs(t, H, n) if x is None else product, normed, eps, x, x_eps, logits, keep, residual,
                        table, out, None if x is None else t, tile, pitch, KEEP_BY_CHANNEL, P,
                    )  # fmt: skip
                else:
                    _copy_product(as_pairs(out, H, n), tile.valid, product, tile, 0.0, 1.0, P)
            elif x is not None:
                if ticket == judged:
                    _drop_scales(table, P)
                if task >= projected:
                    _contract_square(sides, sides + side_size, workspace, task - projected, edge, pitch)
                elif (task % 2 == 1) | (left == 0):  # a row of blocks shares its a
                    side, at = task % 2, task // 2 * TOKENS + tl.arange(0, TOKENS)
                    own, k = tl.where(side == 0, top, left) + at // pitch, at % pitch
                    pairs = tile_of(item, tl.where(incoming != 0, k, own), tl.where(incoming != 0, own, k), n)
                    target = sides + side * side_size + at
                    project_side(
                        target, edge * pitch, x, x_eps, weights, table, pairs, side, batch, pitch, False, MASKS,
                        SELECT, P,
                    )  # fmt: skip
            ticket = _finish_and_claim(table, P)
