"""Stage 2: t_ij = Σk a_ik b_jk (outgoing) or Σk a_ki b_kj (incoming), for each of the B · H planes.

Half-precision planes go to cuBLAS, which runs at the tensor cores' ceiling. The kernel here serves fp32 accuracy,
as high · high + (high · low + low · high).
"""

import torch
import triton
import triton.language as tl

from fusepass.kernels.launch import Chip, launch


@triton.jit(do_not_specialize=["count"])
def _contract(planes, t, count, pitch, INCOMING: tl.constexpr, PARTS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    tiles = tl.cdiv(pitch, TILE)
    area = (pitch * pitch).to(tl.int64)
    plane, tile = tl.program_id(0) // (tiles * tiles), tl.program_id(0) % (tiles * tiles)
    i = (tile // tiles * TILE + tl.arange(0, TILE))[:, None]
    j = (tile % tiles * TILE + tl.arange(0, TILE))[None, :]
    k = tl.arange(0, DEPTH)
    part = count * area
    if INCOMING:
        a = planes + plane * area + k[None, :] * pitch + i
        b = planes + PARTS * part + plane * area + k[:, None] * pitch + j
    else:
        a = planes + plane * area + i * pitch + k[None, :]
        b = planes + PARTS * part + plane * area + j * pitch + k[:, None]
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


def _tiles(chip: Chip) -> tuple[int, int, int, int]:
    """Tile, depth, warps and stages."""
    return (128, 64, 8, 3) if chip.capability == 90 else (64, 32, 4, 3)


def contract(planes: torch.Tensor, incoming: bool, chip: Chip) -> torch.Tensor:
    """[2, parts, B · H, pitch, pitch] to [B · H, pitch, pitch], in fp32 where there are two parts."""
    _, parts, count, pitch, _ = planes.shape
    t = planes.new_empty((count, pitch, pitch), dtype=torch.float32 if parts == 2 else planes.dtype)
    # This switch would make cuBLAS add in fp16. It is meant for a model's fp16 layers, not for our fp32 ones.
    if parts == 1 and not (planes.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation):
        a, b = planes.view(2, count, pitch, pitch).unbind()
        return torch.bmm(a.mT, b, out=t) if incoming else torch.bmm(a, b.mT, out=t)
    tile, depth, warps, stages = _tiles(chip)
    grid = (count * triton.cdiv(pitch, tile) ** 2,)
    launch(_contract, grid, t.device, planes, t, count, pitch, incoming, parts, tile, depth, num_warps=warps, num_stages=stages)
    return t
