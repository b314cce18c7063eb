"""A warpgroup that makes a or b, and half of the output gate's logits, from the tiles in the pipeline.

As in the portable kernel, each block of weights goes from L2 straight into registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.runtime.triton_compat import barrier
from fusepass.kernels.sigmoid import sigmoid_of_exponent
from fusepass.kernels.trimul.hopper.layouts import (
    CHUNK,
    FLAT,
    accumulator,
    as_weights,
    column,
    in_order,
    in_shared,
    indices,
    left_operand,
    load_words,
    transposed_in_order,
)
from fusepass.kernels.trimul.hopper.pipeline import STAGES, TOKENS
from fusepass.kernels.trimul.logits import encode_exponents
from fusepass.kernels.trimul.operands import ROWS, scale_and_bias, split_side

_GATED = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_MASK = gl.constexpr(gl.SliceLayout(0, _GATED.value))
_PRODUCT = gl.constexpr(accumulator(TOKENS.value))


@gluon.jit
def _fetch(weights, block, P: gl.constexpr):
    words = ()
    for step in gl.static_range(gl.constexpr(P.dim.size // CHUNK)):
        for part in gl.static_range(gl.constexpr(P.parts)):
            words += (load_words(weights + part * P.part_size + (block * P.dim.size + step * CHUNK) * ROWS, CHUNK),)
    return words


@gluon.jit
def _start_product(words, z, stage, P: gl.constexpr):
    total, left, right = gl.full((ROWS, TOKENS), 0.0, gl.float32, _PRODUCT), (), ()
    for n in gl.static_range(len(z)):
        left += (gl.convert_layout(as_weights(words[n], z[n]), left_operand(TOKENS), assert_trivial=True),)
        right += (z[n].index(stage).permute((1, 0)),)
    if P.parts == 2:  # the small terms come first, since tensor cores truncate what they add to a large sum
        for n in gl.static_range(len(z)):
            total = warpgroup_mma(left[n ^ 1], right[n], total, use_acc=n > 0, is_async=True)
    for n in gl.static_range(0, len(z), gl.constexpr(P.parts)):
        total = warpgroup_mma(left[n], right[n], total, use_acc=n > 0 or P.parts == 2, is_async=True)
    return total


@gluon.jit
def _store(first, area, values):
    rows, columns = indices(values.shape[0], TOKENS, gl.constexpr(values.type.layout))
    gl.store(first + (rows.to(gl.int64) * area)[:, None] + columns[None, :], values.to(first.dtype.element_ty))


@gluon.jit
def _gated(both, mask, SELECT: gl.constexpr):
    """[ROWS / 2, TOKENS], from a side's layer and its gate's exponent in alternating rows of eight."""
    both = in_order(both, 8).reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
    value, exponent = both.reshape(ROWS // 2, TOKENS, 2).split()
    gate = gl.convert_layout(sigmoid_of_exponent(exponent), _GATED, assert_trivial=True)
    value = gl.convert_layout(value, _GATED, assert_trivial=True) * mask[None, :] * gate
    return gl.where(mask[None, :] == 0.0, 0.0, value) if SELECT else value


@gluon.jit
def multiply(
    weights, table, planes, logits, pipeline, batch, pitch,
    SIDE: gl.constexpr, MASKS: gl.constexpr, SELECT: gl.constexpr, P: gl.constexpr,
):  # fmt: skip
    BLOCKS: gl.constexpr = P.side_rows // ROWS
    GATES: gl.constexpr = 0 if logits is None else P.gate_width // ROWS // 2
    FIRST: gl.constexpr = SIDE * BLOCKS
    FIRST_GATE: gl.constexpr = 2 * BLOCKS + SIDE * GATES
    HOLD_MASK: gl.constexpr = len(pipeline.z) <= 4  # more weights leave no registers for it
    # The stage is worked out from `done` for each block. Otherwise all operands' addresses are kept, and spill.
    area, iteration, done = pitch * pitch, 0, 0
    in_plane, part_size = area // TOKENS, batch.to(gl.int64) * P.hidden.size * area
    gdc_wait()
    words = _fetch(weights, FIRST, P)
    scales, biases = scale_and_bias(table, FIRST * ROWS + gl.arange(0, BLOCKS * ROWS, FLAT), P)
    scales, biases = in_shared(scales, ROWS), in_shared(biases, ROWS)
    if GATES > 0:
        rows = gl.minimum(gl.arange(0, 4 * ROWS, FLAT), GATES * ROWS - 1)
        gate_scales, gate_biases = scale_and_bias(table, FIRST_GATE * ROWS + rows, P)
        gate_scales, gate_biases = in_shared(gate_scales, ROWS), in_shared(gate_biases, ROWS)
    barrier()

    for index in range(gl.program_id(0), batch * in_plane, gl.num_programs(0)):
        stage, plane, start = iteration % STAGES, (index // in_plane).to(gl.int64), index % in_plane * TOKENS
        mbarrier.wait(pipeline.full.index(stage), iteration // STAGES % 2)
        mask = pipeline.masks.index(stage * MASKS + SIDE % MASKS)
        if HOLD_MASK:
            mask = mask.load(_MASK)
        for step in range(BLOCKS):
            pending = _start_product(words, pipeline.z, done // (BLOCKS + GATES) % STAGES, P)
            scale, bias = column(scales, step, _PRODUCT), column(biases, step, _PRODUCT)
            raw = warpgroup_mma_wait(0, (pending,))
            words = _fetch(weights, gl.where(step + 1 < BLOCKS, FIRST + step + 1, FIRST_GATE if GATES else FIRST), P)
            values = _gated(raw * scale + bias, mask if HOLD_MASK else mask.load(_MASK), SELECT)
            parts = split_side(values, planes.dtype.element_ty, P.parts)
            target = planes + (plane * P.hidden.size + step * (ROWS // 2)) * area + start
            for part in gl.static_range(len(parts)):
                _store(target + part * part_size, area, parts[part])
            done += 1
        if GATES > 0:
            for step in range(GATES):
                pending = _start_product(words, pipeline.z, done // (BLOCKS + GATES) % STAGES, P)
                scale, bias = column(gate_scales, step, _PRODUCT), column(gate_biases, step, _PRODUCT)
                raw = warpgroup_mma_wait(0, (pending,))
                words = _fetch(weights, gl.where(step + 1 < GATES, FIRST_GATE + step + 1, FIRST), P)
                target = logits + (plane * P.gate_width + (SIDE * GATES + step) * ROWS) * area + start
                stored = encode_exponents(raw, scale, bias, logits.dtype.element_ty)
                _store(target, area, transposed_in_order(stored, 8).permute(1, 0))
                done += 1
        barrier()
        mbarrier.arrive(pipeline.empty.index(stage))
        iteration += 1
