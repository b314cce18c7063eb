"""How `output` gets its weights and its tiles into shared memory."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.runtime.triton_compat import async_load
from fusepass.kernels.trimul.hopper import plan
from fusepass.kernels.trimul.hopper.layouts import SWIZZLED, as_weights, indices, load_words, run_of, spread
from fusepass.kernels.trimul.operands import ROWS
from fusepass.kernels.trimul.tokens import locate_some, token_pointers

TOKENS = gl.constexpr(plan.OUTPUT_TOKENS)


@gluon.constexpr_function
def _lines(run: int) -> Any:
    return gl.BlockedLayout([1, run], [4, 8], [4, 1], [1, 0])


@gluon.jit
def keep_weights(layer, weights, GROUP: gl.constexpr, GROUPS: gl.constexpr, RUN: gl.constexpr):
    """One warpgroup's share of a layer of [blocks, ROWS, width], with the rows in `spread` order."""
    WIDTH: gl.constexpr = layer.shape[2]
    for block in gl.static_range(GROUP, gl.constexpr(layer.shape[0]), GROUPS):
        rows = as_weights(load_words(weights + block * ROWS * WIDTH, WIDTH), layer)
        rows = rows.reshape(ROWS // (4 * RUN), 4, RUN // 2, 2, WIDTH).permute(0, 2, 1, 3, 4)
        layer.index(block).store(rows.reshape(ROWS, WIDTH))


@gluon.jit
def new_stage(t, x, P: gl.constexpr):
    """Room for a tile of t, and for what its gate is made from. A last gate's logits come one block at a time."""
    staged = (gl.allocate_shared_memory(t.dtype.element_ty, [P.hidden.size, TOKENS], SWIZZLED),)
    if P.gate_from == "recomputed":
        X: gl.constexpr = x.data.dtype.element_ty
        staged += (gl.allocate_shared_memory(X, [TOKENS, P.dim.size], gl.NVMMASharedLayout(128, X.primitive_bitwidth)),)
    elif P.gate_from == "planes":
        HEIGHT: gl.constexpr = ROWS if P.gate == "last" else P.hidden.size
        staged += (gl.allocate_shared_memory(t.dtype.element_ty, [HEIGHT, TOKENS], SWIZZLED),)
    return staged


@gluon.jit
def copy_planes(target, planes, index, first, area, WIDTH: gl.constexpr, RUN: gl.constexpr):
    """A tile's channels from `first` on. With a `RUN` of over 2 they are in `spread` order."""
    rows, columns = indices(target.shape[0], TOKENS, _lines(8))
    tiles = area // TOKENS
    start = planes + ((index // tiles).to(gl.int64) * WIDTH + first) * area + index % tiles * TOKENS
    rows = spread(rows, RUN) if RUN > 2 else rows
    async_load(target, start + (rows.to(gl.int64) * area)[:, None] + columns[None, :])


@gluon.jit
def copy_tile(staged, t, x, logits, index, n, pitch, area, P: gl.constexpr):
    copy_planes(staged[0], t, index, 0, area, P.hidden.size, 2)
    if P.gate == "first":
        copy_planes(staged[1], logits, index, 0, area, P.hidden.size, 2)
    elif P.gate_from == "recomputed":
        tokens, channels = indices(TOKENS, P.dim.size, _lines(run_of(x.data.dtype)))
        tile = locate_some(index, n, pitch, None, tokens, TOKENS)
        pointers = token_pointers(x, tile)[:, None] + channels[None, :]
        async_load(staged[1], pointers, tile.valid[:, None])
