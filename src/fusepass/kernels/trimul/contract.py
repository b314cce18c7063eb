"""Stage 2: t_ij = Σk a_ik b_jk (outgoing) or Σk a_ki b_kj (incoming), for each of the B · H planes.

Half-precision planes go to cuBLAS, which runs at the tensor cores' ceiling, except in a short training step. The
kernel here also serves fp32 accuracy, as high · high + (high · low + low · high).
Scaled planes fill fp16's range, so their sums are shrunk until t fits it too.
"""

import torch
import triton
import triton.language as tl

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.trimul.layout import Layout
from fusepass.kernels.trimul.operands import LOW_SCALE, TOP
from fusepass.kernels.trimul.plan import PRODUCT_TOP, contraction_tile


@triton.jit
def multiply_tile(
    left, right, result, tile, pitch, part, alpha, LEFT_T: tl.constexpr, RIGHT_T: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of alpha times the product of two planes, each transposed or not. Low parts lie `part` further on."""
    across = tl.cdiv(pitch, COLUMNS)
    i = (tile // across * ROWS + tl.arange(0, ROWS))[:, None]
    j = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    k = tl.arange(0, DEPTH)
    a = left + k[None, :] * pitch + i if LEFT_T else left + i * pitch + k[None, :]
    b = right + j * pitch + k[:, None] if RIGHT_T else right + k[:, None] * pitch + j
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    small = total
    for first in range(0, pitch, DEPTH):
        in_a, in_b = (i < pitch) & (k[None, :] < pitch - first), (j < pitch) & (k[:, None] < pitch - first)
        a_high, b_high = tl.load(a, in_a, 0.0), tl.load(b, in_b, 0.0)
        total = tl.dot(a_high, b_high, total)
        if PARTS == 2:
            small = tl.dot(a_high, tl.load(b + part, in_b, 0.0), small)
            small = tl.dot(tl.load(a + part, in_a, 0.0), b_high, small)
        a += DEPTH * pitch if LEFT_T else DEPTH
        b += DEPTH if RIGHT_T else DEPTH * pitch
    if PARTS == 2:
        total += small * (1.0 / LOW_SCALE)
    tl.store(result + i * pitch + j, (total * alpha).to(result.dtype.element_ty), (i < pitch) & (j < pitch))


@triton.jit(do_not_specialize=["count", "first_channel", "channels", "hidden"])
def fusepass_trimul_bmm_fwd(
    a, b, t, count, pitch, first_channel, channels, hidden, alpha,
    INCOMING: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of one plane of t, the product of a's plane and b's."""
    tiles = tl.cdiv(pitch, ROWS) * tl.cdiv(pitch, COLUMNS)
    area = (pitch * pitch).to(tl.int64)
    plane, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    t += (plane // channels * hidden + first_channel + plane % channels) * area
    a, b = a + plane * area, b + plane * area
    multiply_tile(a, b, t, tile, pitch, count * area, alpha, INCOMING, not INCOMING, PARTS, ROWS, COLUMNS, DEPTH)


def contract(
    program: LaunchPlan, a: Buffer, b: Buffer, t: Buffer, channels: range, layout: Layout, cublas: bool
) -> None:
    """Writes these `channels` of t, from a and b that hold them alone."""
    parts, incoming, hidden, pitch = layout.plan.parts, layout.spec.incoming, layout.hidden, layout.pitch
    alpha = PRODUCT_TOP / (layout.n * TOP.value**2) if layout.plan.scaled else 1.0

    def multiply(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> None:
        t.baddbmm_(a.mT if incoming else a, b if incoming else b.mT, beta=0, alpha=alpha)

    def multiply_some(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> None:
        for left, right, whole in zip(a.split(len(channels)), b.split(len(channels)), t.split(hidden), strict=True):
            multiply(left, right, whole[channels.start : channels.stop])

    if parts == 1 and cublas:
        program.call(multiply if len(channels) == hidden else multiply_some, a, b, t)
        return
    tile = contraction_tile(parts, program.capability)
    count = layout.batch * len(channels)
    args = (a, b, t, count, pitch, channels.start, len(channels), hidden, alpha, incoming, parts, *tile[:3])
    program.launch(fusepass_trimul_bmm_fwd, (count * tile.in_plane(pitch),), *args, **tile.options)
