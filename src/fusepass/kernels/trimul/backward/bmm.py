"""da = dt b and db = dtᵀ a (outgoing), or da = b dtᵀ and db = a dt (incoming), for each of the B · H planes.

bf16 planes go to cuBLAS, or to `fusepass_trimul_bmm_bwd_bf16` if they are short. `fusepass_trimul_bmm_bwd` takes the
forward's scaled fp16 parts and dt in bf16 parts, and gives fp32. After a forward that fell back, it runs again on a and
b in fp32.
"""

import torch
import triton
import triton.language as tl

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.trimul import plan
from fusepass.kernels.trimul.backward import tiles
from fusepass.kernels.trimul.backward.products import add_product, load_parts
from fusepass.kernels.trimul.contract import multiply_tile
from fusepass.kernels.trimul.layout import Layout
from fusepass.kernels.trimul.operands import LOW_SCALE
from fusepass.kernels.trimul.ranges import REDO


@triton.jit(do_not_specialize=["count"])
def fusepass_trimul_bmm_bwd(
    other, dt, result, table, count, pitch, OF_LEFT: tl.constexpr, INCOMING: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STATUS_AT: tl.constexpr,
):  # fmt: skip
    """result[k, own] = Σ over `theirs` of other[k, theirs] · dt[own, theirs], each in its own orientation.

    With a `table`, it runs only if the forward fell back.
    """
    OTHER_PARTS: tl.constexpr = PARTS - 1 if table is None else 1
    if table is not None:
        if tl.load(table + STATUS_AT + REDO) == 0.0:
            return
    down, across = tl.cdiv(pitch, ROWS), tl.cdiv(pitch, COLUMNS)
    area = (pitch * pitch).to(tl.int64)
    plane, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    k = (tile // across * ROWS + tl.arange(0, ROWS))[:, None]
    own = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    theirs = tl.arange(0, DEPTH)
    left = other + plane * area + (k * pitch + theirs[None, :] if INCOMING else theirs[None, :] * pitch + k)
    right = dt + plane * area + (own * pitch + theirs[:, None] if OF_LEFT else theirs[:, None] * pitch + own)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, pitch, DEPTH):
        halves = load_parts(left, count * area, (k < pitch) & (theirs[None, :] < pitch - first), OTHER_PARTS)
        values = halves[0].to(tl.float32)
        if OTHER_PARTS == 2:
            values += halves[1].to(tl.float32) * (1.0 / LOW_SCALE)
        parts = load_parts(right, count * area, (own < pitch) & (theirs[:, None] < pitch - first), PARTS)
        total = add_product(total, values, parts, PARTS)
        left += DEPTH if INCOMING else DEPTH * pitch
        right += DEPTH if OF_LEFT else DEPTH * pitch
    places = k * pitch + own if INCOMING else own * pitch + k
    tl.store(result + plane * area + places, total, (k < pitch) & (own < pitch))


@triton.jit
def fusepass_trimul_bmm_bwd_bf16(
    a, b, dt, da, db, pitch, INCOMING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """da and db from dt, for bf16 planes.

    A plane's two products run side by side, so that dt comes from memory once.
    """
    count = tl.cdiv(pitch, ROWS) * tl.cdiv(pitch, COLUMNS)
    at, tile = (tl.program_id(0) // (2 * count)).to(tl.int64) * (pitch * pitch), tl.program_id(0) % (2 * count)
    if tile < count:
        left, right = (b, dt) if INCOMING else (dt, b)
        multiply_tile(left + at, right + at, da + at, tile, pitch, 0, 1.0, False, INCOMING, 1, ROWS, COLUMNS, DEPTH)
    else:
        left, right = (a, dt) if INCOMING else (dt, a)
        tile -= count
        multiply_tile(left + at, right + at, db + at, tile, pitch, 0, 1.0, not INCOMING, False, 1, ROWS, COLUMNS, DEPTH)


def product_parts(layout: Layout) -> int:
    """The number of parts into which dt is split.

    A model in fp16 may contract in fp32, so dt needs that range even there.
    """
    return layout.plan.parts + layout.plan.scaled


def bmm_bwd(
    program: LaunchPlan, a: Buffer, b: Buffer, dt: Buffer, da: Buffer, db: Buffer, layout: Layout, table: Buffer | None
) -> None:
    """Launches the products that give da and db from dt.

    The fallback passes the `table`, and a and b in fp32. Its b may lie in db, which is written last.
    """
    incoming, parts = layout.spec.incoming, product_parts(layout)

    def multiply(a: torch.Tensor, b: torch.Tensor, dt: torch.Tensor, da: torch.Tensor, db: torch.Tensor) -> None:
        torch.bmm(*((b, dt.mT) if incoming else (dt, b)), out=da)
        torch.bmm(*((a, dt) if incoming else (dt.mT, a)), out=db)

    if parts == 1 and layout.n > plan.SHORT:
        program.call(multiply, a, b, dt, da, db)
        return
    tile, count, pitch = tiles.bmm_bwd(parts, program.capability), da.shape[0], layout.pitch
    programs = count * tile.in_plane(pitch)
    if parts == 1:
        program.launch(
            fusepass_trimul_bmm_bwd_bf16, (2 * programs,), a, b, dt, da, db, pitch, incoming, *tile[:3], **tile.options
        )
        return
    for other, result in ((b, da), (a, db)):
        constants = (result is da, incoming, parts, *tile[:3], table and layout.plan.status_at)
        program.launch(
            fusepass_trimul_bmm_bwd, (programs,), other, dt, result, table, count, pitch, *constants, **tile.options
        )
