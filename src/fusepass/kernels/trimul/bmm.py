"""The contraction and its backward, for each of the B · H planes of [pitch, pitch]:

    outgoing    t = a bᵀ    da = dt b     db = dtᵀ a
    incoming    t = aᵀ b    da = b dtᵀ    db = a dt

Planes of one part go to cuBLAS, which runs at the tensor cores' ceiling, except in a short training step. fp32
accuracy is high · high + (high · low + low · high). Scaled planes fill fp16's range, so t is shrunk until it fits.
"""

import torch
import triton
import triton.language as tl

from fusepass.kernels.parts import add_product, load_parts
from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.runtime.launcher import Descriptor
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.call import Call
from fusepass.kernels.trimul.hopper import config as hopper
from fusepass.kernels.trimul.mma import HIGH, LOW, LOW_SCALE, PRODUCT_TOP, TOP
from fusepass.kernels.trimul.range_checks import REDO


@triton.jit
def _matmul_tile(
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
    _matmul_tile(a, b, t, tile, pitch, count * area, alpha, INCOMING, not INCOMING, PARTS, ROWS, COLUMNS, DEPTH)


def bmm_fwd(call: Call, a: Buffer, b: Buffer, t: Buffer, channels: range, cublas: bool) -> None:
    """Writes these `channels` of t, from a and b that hold them alone."""
    parts, incoming, hidden, pitch = call.config.parts, call.spec.incoming, call.hidden, call.pitch
    alpha = PRODUCT_TOP.value / (call.n * TOP.value**2) if call.config.scaled else 1.0

    def multiply(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> None:
        t.baddbmm_(a.mT if incoming else a, b if incoming else b.mT, beta=0, alpha=alpha)

    def multiply_some(a: torch.Tensor, b: torch.Tensor, t: torch.Tensor) -> None:
        for left, right, whole in zip(a.split(len(channels)), b.split(len(channels)), t.split(hidden), strict=True):
            multiply(left, right, whole[channels.start : channels.stop])

    if parts == 1 and cublas:
        call.plan.call(multiply if len(channels) == hidden else multiply_some, a, b, t)
        return
    count = call.batch * len(channels)
    sizes = (count, pitch, channels.start, len(channels), hidden, alpha)
    if hopper.is_large(call):
        _bmm_fwd_sm90(call, a, b, t, *sizes)
        return
    tile = config.bmm_fwd_tile(call.config, call.plan.capability)
    args = (a, b, t, *sizes, incoming, parts, *tile.shape)
    call.plan.launch(fusepass_trimul_bmm_fwd, (count * tile.in_plane(pitch),), *args, **tile.options)


def _bmm_fwd_sm90(call: Call, a: Buffer, b: Buffer, t: Buffer, count: int, *sizes: float) -> None:
    """Launches the Gluon kernel. It is imported here, since an untested Triton may be unable to import it."""
    from fusepass.kernels.trimul.hopper.bmm import fusepass_trimul_bmm_fwd_sm90

    product = hopper.Product(call.spec.incoming, call.config.parts)
    operand = (product.depth, product.edge) if product.incoming else (product.edge, product.depth)
    blocks = zip((a, b, t), (operand, operand, (product.edge, product.piece)), strict=True)
    descriptors = [Descriptor(planes, planes.shape, planes.strides, (1, *block)) for planes, block in blocks]
    tiles = count * triton.cdiv(call.pitch, product.edge) ** 2
    grid, args = (min(tiles, 2 // product.parts * call.plan.processors),), (*descriptors, tiles, count, *sizes, product)
    call.plan.launch(fusepass_trimul_bmm_fwd_sm90, grid, *args, num_warps=4 * product.parts, launch_pdl=True)


@triton.jit(do_not_specialize=["count"])
def fusepass_trimul_bmm_bwd(
    other, dt, result, table, count, pitch, OF_LEFT: tl.constexpr, INCOMING: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STATUS_AT: tl.constexpr,
):  # fmt: skip
    """One tile of da or db in fp32, from the `other` side in scaled fp16 parts and from dt in bf16 parts.

    result[k, own] = Σ over `theirs` of other[k, theirs] · dt[own, theirs], each in its own orientation.
    With a `table`, `other` is in fp32, and it runs only if the forward fell back.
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
        values = halves[HIGH].to(tl.float32)
        if OTHER_PARTS == 2:
            values += halves[LOW].to(tl.float32) * (1.0 / LOW_SCALE)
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
    """da and db for bf16 planes. A plane's two products run side by side, so that dt comes from memory once."""
    count = tl.cdiv(pitch, ROWS) * tl.cdiv(pitch, COLUMNS)
    at, tile = (tl.program_id(0) // (2 * count)).to(tl.int64) * (pitch * pitch), tl.program_id(0) % (2 * count)
    if tile < count:
        left, right = (b, dt) if INCOMING else (dt, b)
        _matmul_tile(left + at, right + at, da + at, tile, pitch, 0, 1.0, False, INCOMING, 1, ROWS, COLUMNS, DEPTH)
    else:
        left, right = (a, dt) if INCOMING else (dt, a)
        tile -= count
        _matmul_tile(left + at, right + at, db + at, tile, pitch, 0, 1.0, not INCOMING, False, 1, ROWS, COLUMNS, DEPTH)


def bmm_bwd(call: Call, a: Buffer, b: Buffer, dt: Buffer, da: Buffer, db: Buffer, table: Buffer | None = None) -> None:
    """Writes da and db. The fallback passes the `table`, and a and b in fp32; b may lie in db, which comes last."""
    plan, incoming, parts, pitch = call.plan, call.spec.incoming, call.config.dt_parts, call.pitch

    def multiply(a: torch.Tensor, b: torch.Tensor, dt: torch.Tensor, da: torch.Tensor, db: torch.Tensor) -> None:
        torch.bmm(*((b, dt.mT) if incoming else (dt, b)), out=da)
        torch.bmm(*((a, dt) if incoming else (dt.mT, a)), out=db)

    tile, count = config.bmm_bwd_tile(call.config, plan.capability), da.shape[0]
    programs = count * tile.in_plane(pitch)
    if parts == 1 and call.n > config.SHORT:
        plan.call(multiply, a, b, dt, da, db)
    elif parts == 1:
        args = (a, b, dt, da, db, pitch, incoming, *tile.shape)
        plan.launch(fusepass_trimul_bmm_bwd_bf16, (2 * programs,), *args, **tile.options)
    else:
        for other, result in ((b, da), (a, db)):
            inputs = (other, dt, result, table, count, pitch)
            constants = (result is da, incoming, parts, *tile.shape, table and call.config.status_at)
            plan.launch(fusepass_trimul_bmm_bwd, (programs,), *inputs, *constants, **tile.options)
