"""When fp32 takes split-fp16, in which each operand is two fp16 halves and a product has three terms.

Three bf16 components hold any fp32 number, but take six terms. fp16 halves have a narrow range, so the GPU looks for
values outside it, and sets a flag. Every kernel is launched in both forms, and the flag decides which does the work.
"""

import math

import torch
import triton
import triton.language as tl

from fusepass.kernels.attention import tiles
from fusepass.kernels.attention.call import Call, View
from fusepass.kernels.attention.config import split_fp16_pays
from fusepass.kernels.attention.launch import prepare_launch
from fusepass.kernels.attention.tiles import coordinates, load_rows, matrix, positions

_LARGEST = tl.constexpr(500.0)  # times SPLIT_FP16_SCALE, it fits fp16
_FAINT = tl.constexpr(2.0**-11)  # halves are exact to 2⁻³², which leaves a value of this size 21 bits
FAINT_RESULT = tl.constexpr(2.0**-17)  # weights are exact to 2⁻⁴⁰ of a row's largest, which a smaller mean would show


def may_split_fp16(call: Call, trains: bool) -> bool:
    """Whether this call is fp32, and large enough for split-fp16. A tensor scale could magnify faint values' error.

    Training at "high" has three terms anyway, and with a single one δ would not match the rounded dO Vᵀ. Nor does
    training check its result, which a sink can make as faint as it likes.
    """
    if call.dtype != torch.float32 or (trains and (call.spec.precision != "highest" or call.spec.sinks)):
        return False
    readers = call.queries * math.prod(call.outer[axis] for axis in call.groups)
    has_fixed_gain = abs(call.scale) > 2**-40 and all(step.kind != "times" for step in call.steps)
    return has_fixed_gain and split_fp16_pays(readers, call.scores, trains)


def new_flag(call: Call) -> None:
    """Allocates and clears the flag, which the call's later launches obey."""
    call.out_of_range = call.plan.empty((1,), torch.int32)
    call.plan.call(torch.Tensor.zero_, call.out_of_range)


def launch_range_check(call: Call, trains: bool, gradient: tuple[View, View] | None = None) -> None:
    """Checks q, k and v. The backward's `gradient` is dO, which is checked too, and a vector for its rows' units."""
    gain = abs(call.scale) * math.prod(abs(step.number) for step in call.steps if step.kind == "cap")
    d_out, units = gradient or (call.q, call.q)
    matrices = call.q, call.k, call.v, d_out
    launch = prepare_launch(call, "check_range", matrices, [units], split_fp16=True)
    axes, config = launch.axes, launch.config.without_loop()
    blocks = triton.cdiv(call.keys, config.block_k), axes.shared * triton.cdiv(call.queries, config.block_q)
    args = *launch.matrices(*matrices), axes.argument(units), call.out_of_range
    settings = axes.sizes, call.queries, call.keys, axes.shared, _LARGEST.value / max(1.0, gain), trains, bool(gradient)
    grid = (axes.count // axes.shared * sum(blocks),)
    call.plan.launch(fusepass_attention_check_range, grid, *args, *settings, config, **launch.options)


@triton.jit
def is_faint(largest):
    """Which of these magnitudes are too small for fp16 halves, and yet not zero."""
    return (largest < _FAINT) & (largest != 0)


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _is_beyond(tile, bound, IS_SUMMED: tl.constexpr, MAY_BE_ZERO: tl.constexpr):
    """Whether a tile is out of range. If a result `IS_SUMMED` from its rows, a faint row or channel may be all of it.

    A faint q or k only moves a score by a faint amount.
    """
    sizes = tl.abs(tile)
    beyond = _any(~(sizes < bound))
    if IS_SUMMED:
        rows = tl.max(sizes, 1)
        beyond |= _any(is_faint(tl.max(sizes, 0))) | _any(is_faint(rows) if MAY_BE_ZERO else rows < _FAINT)
    return beyond


@triton.jit
def _whole_block(block, count, SIZE: tl.constexpr, C: tl.constexpr):
    """A block's rows. The last block ends with the last row, since a few rows alone could be faint by chance."""
    return tl.minimum(
        positions(block, SIZE, C) - tl.maximum((block + 1) * SIZE - tl.maximum(count, SIZE), 0), count - 1
    )


@triton.jit(do_not_specialize=["queries", "keys"])
def fusepass_attention_check_range(
    q, k, v, d_out, units, out_of_range, sizes, queries, keys, shared, bound,
    TRAINS: tl.constexpr, BACKWARD: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Checks one block of K and V, or one of Q and dO in the `shared` heads that read them.

    The `bound` is for q and k. In training, a row of zeros in Q, K or V is out of range too: the factor that it
    gets in a product adds nothing, but may be so large that the other rows' factors lose their bits.
    """
    key_blocks, query_blocks = tl.cdiv(keys, C.block_k), tl.cdiv(queries, C.block_q)
    blocks = key_blocks + shared * query_blocks
    own, first = tl.program_id(0) % blocks, tl.program_id(0) // blocks * shared
    if own < key_blocks:
        at, j = coordinates(first, sizes, C), _whole_block(own, keys, C.block_k, C)
        k_tile = load_rows(matrix(k, at, C.unit), j, keys, C.dim, False, C)
        v_tile = load_rows(matrix(v, at, C.unit), j, keys, C.value_dim, False, C)
        beyond = _is_beyond(k_tile, bound, TRAINS, False) | _is_beyond(v_tile, _LARGEST, True, not TRAINS)
    else:
        head = coordinates(first + (own - key_blocks) // query_blocks, sizes, C)
        i = _whole_block((own - key_blocks) % query_blocks, queries, C.block_q, C)
        beyond = _is_beyond(load_rows(matrix(q, head, C.unit), i, queries, C.dim, False, C), bound, TRAINS, False)
        if BACKWARD:
            d_rows = load_rows(matrix(d_out, head, C.unit), i, queries, C.value_dim, False, C)
            unit = tiles.row_units(d_rows)
            tl.store(matrix(units, head, 1).base + i, unit)
            beyond |= _is_beyond(tiles.in_units(d_rows, unit) / tiles.SPLIT_FP16_SCALE, 512.0, True, True)
    if beyond:
        tl.store(out_of_range, 1)
