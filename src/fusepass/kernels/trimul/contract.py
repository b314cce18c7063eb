"""Stage 2: t_ij = Σk a_ik b_jk (outgoing) or Σk a_ki b_kj (incoming), for each of the B · H planes.

Half-precision planes go to cuBLAS, which runs at the tensor cores' ceiling. The kernel here serves fp32 accuracy,
as high · high + (high · low + low · high).
"""

import torch
import triton
import triton.language as tl

from fusepass.kernels.program import Buffer, Program
from fusepass.kernels.trimul.layout import Layout


@triton.jit(do_not_specialize=["count", "first_channel", "channels", "hidden"])
def _contract(
    left, right, t, count, pitch, first_channel, channels, hidden,
    INCOMING: tl.constexpr, PARTS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(pitch, TILE)
    area = (pitch * pitch).to(tl.int64)
    plane, tile = tl.program_id(0) // (tiles * tiles), tl.program_id(0) % (tiles * tiles)
    i = (tile // tiles * TILE + tl.arange(0, TILE))[:, None]
    j = (tile % tiles * TILE + tl.arange(0, TILE))[None, :]
    k = tl.arange(0, DEPTH)
    part = count * area
    if INCOMING:
        a = left + plane * area + k[None, :] * pitch + i
        b = right + plane * area + k[:, None] * pitch + j
    else:
        a = left + plane * area + i * pitch + k[None, :]
        b = right + plane * area + j * pitch + k[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    small = total
    for first in range(0, pitch, DEPTH):
        in_a, in_b = (i < pitch) & (k[None, :] < pitch - first), (j < pitch) & (k[:, None] < pitch - first)
        a_high, b_high = tl.load(a, in_a, 0.0), tl.load(b, in_b, 0.0)
        total = tl.dot(a_high, b_high, total)
        if PARTS == 2:
            small = tl.dot(a_high, tl.load(b + part, in_b, 0.0), small)
            small = tl.dot(tl.load(a + part, in_a, 0.0), b_high, small)
        a += DEPTH * pitch if INCOMING else DEPTH
        b += DEPTH * pitch if INCOMING else DEPTH
    t += (plane // channels * hidden + first_channel + plane % channels) * area
    tl.store(t + i * pitch + j, (total + small).to(t.dtype.element_ty), (i < pitch) & (j < pitch))


def _tiles(capability: int, parts: int) -> tuple[int, int, int, int]:
    """Tile, depth, warps and stages."""
    return (128, 64, 4 * parts, 3) if capability == 90 else (64, 32, 4, 3)


def contract(program: Program, a: Buffer, b: Buffer, t: Buffer, channels: range, layout: Layout, cublas: bool) -> None:
    """Writes these `channels` of t, from a and b that hold them alone."""
    parts, incoming, hidden, pitch = layout.plan.parts, layout.form.incoming, layout.hidden, layout.pitch

    def multiply(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> None:
        torch.bmm(a.mT if incoming else a, b if incoming else b.mT, out=t)

    def multiply_some(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> None:
        for left, right, whole in zip(a.split(len(channels)), b.split(len(channels)), t.split(hidden), strict=True):
            multiply(left, right, whole[channels.start : channels.stop])

    if parts == 1 and cublas:
        program.call(multiply if len(channels) == hidden else multiply_some, a, b, t)
        return
    tile, depth, warps, stages = _tiles(program.capability, parts)
    count = layout.batch * len(channels)
    args = (a, b, t, count, pitch, channels.start, len(channels), hidden, incoming, parts, tile, depth)
    program.launch(_contract, (count * triton.cdiv(pitch, tile) ** 2,), *args, num_warps=warps, num_stages=stages)
