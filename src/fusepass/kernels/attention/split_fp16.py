"""Readies fp32 operands for split-fp16, in which each is two fp16 halves and a product takes three terms.

Three bf16 components hold any fp32 number, but take six terms. fp16 halves have a narrow range, so this pass also looks
for values outside it. If it finds one, the split-fp16 launch does nothing and the other does the work.
"""

import triton
import triton.language as tl

from fusepass.kernels.attention import tiles
from fusepass.kernels.attention.tiles import coordinates, load_rows, matrix, positions

LARGEST = tl.constexpr(500.0)  # times SPLIT_FP16_SCALE, it fits fp16
_FAINT = tl.constexpr(2.0**-11)  # halves are exact to 2⁻³², which leaves a value of this size 21 bits


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _faint(largest):
    """Whether any of these magnitudes is too small for fp16 halves, and yet not zero."""
    return _any((largest < _FAINT) & (largest != 0))


@triton.jit
def _store_halves(target, rows, count, tile, C: tl.constexpr):
    halves = tiles.split_scaled(tile, C)
    for n in tl.static_range(len(halves)):
        tiles.store_rows(tiles.from_column(target, n * tile.shape[1]), rows, count, halves[n], tile.shape[1], C)


@triton.jit
def fusepass_attention_split_fp16(
    q, k, v, k_halves, v_halves, out_of_range, sizes, queries, keys, shared, bound, C: tl.constexpr
):
    """Splits one block of K and V, and checks it with a share of the queries. `bound` is for q and k.

    A faint q or k only moves a score by a faint amount. A faint row or channel of V may be all that a result holds.
    """
    blocks = tl.cdiv(keys, C.block_k)
    own, first = tl.program_id(0) % blocks, tl.program_id(0) // blocks * shared
    at = coordinates(first, sizes, C)
    j = positions(own, C.block_k, C)
    if C.ragged_k:  # a few rows alone could be faint by chance
        j -= tl.maximum((own + 1) * C.block_k - tl.maximum(keys, C.block_k), 0)
    k_tile = load_rows(matrix(k, at, C.unit), j, keys, C.dim, C.ragged_k, C)
    v_tile = load_rows(matrix(v, at, C.unit), j, keys, C.value_dim, C.ragged_k, C)
    _store_halves(matrix(k_halves, at, C.unit), j, keys, k_tile, C)
    _store_halves(matrix(v_halves, at, C.unit), j, keys, v_tile, C)
    beyond = ~(tl.abs(k_tile) < bound)
    query_blocks = tl.cdiv(queries, C.block_k)
    for n in range(own, shared * query_blocks, blocks):
        q_rows = matrix(q, coordinates(first + n // query_blocks, sizes, C), C.unit)
        q_tile = load_rows(q_rows, positions(n % query_blocks, C.block_k, C), queries, C.dim, True, C)
        beyond = beyond | ~(tl.abs(q_tile) < bound)
    v_tile = tl.abs(v_tile)
    if _any(beyond) | _any(~(v_tile < LARGEST)) | _faint(tl.max(v_tile, 0)) | _faint(tl.max(v_tile, 1)):
        tl.store(out_of_range, 1)
