"""Stage 2: t_ij = Σk a_ik b_jk (outgoing) or Σk a_ki b_kj (incoming), for each of the B · H planes.

Half-precision planes go to cuBLAS, which runs at the tensor cores' ceiling. The kernel here serves fp32 accuracy,
as high · high + (high · low + low · high).
"""

import torch
import triton
import triton.language as tl

from fusepass.kernels.program import Buffer, Program


@triton.jit(do_not_specialize=["count"])
def _contract(
    left, right, t, count, pitch, INCOMING: tl.constexpr, PARTS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr
):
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
    tl.store(t + plane * area + i * pitch + j, (total + small).to(t.dtype.element_ty), (i < pitch) & (j < pitch))


def _tiles(capability: int, parts: int) -> tuple[int, int, int, int]:
    """Tile, depth, warps and stages."""
    return (128, 64, 4 * parts, 3) if capability == 90 else (64, 32, 4, 3)


def allocate_planes(program: Program, count: int, pitch: int, dtype: torch.dtype, incoming: bool) -> list[Buffer]:
    """a and b, both row-major in memory, but each transposed or not as `bmm` will want it."""
    plain, transposed = (pitch * pitch, pitch, 1), (pitch * pitch, 1, pitch)
    layouts = (transposed, plain) if incoming else (plain, transposed)
    return [program.empty((count, pitch, pitch), dtype, strides) for strides in layouts]


def contract(program: Program, a: Buffer, b: Buffer, parts: int, incoming: bool, cublas: bool) -> Buffer:
    """[parts · B · H, pitch, pitch] twice, to [B · H, pitch, pitch]: in fp32 where there are two parts."""
    count, pitch = a.shape[0] // parts, a.shape[1]
    t = program.empty((count, pitch, pitch), torch.float32 if parts == 2 else a.meta.dtype)
    if parts == 1 and cublas:
        program.call(lambda a, b, t: torch.bmm(a, b, out=t), a, b, t)
        return t
    tile, depth, warps, stages = _tiles(program.capability, parts)
    grid = (count * triton.cdiv(pitch, tile) ** 2,)
    args = (a, b, t, count, pitch, incoming, parts, tile, depth)
    program.launch(_contract, grid, *args, num_warps=warps, num_stages=stages)
    return t
