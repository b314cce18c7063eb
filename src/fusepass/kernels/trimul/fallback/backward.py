"""What the backward does again after a forward that fell back. Any grid will do for these kernels."""

import triton
import triton.language as tl

from fusepass.kernels.trimul.backward.gate import in_gate_bwd_tile
from fusepass.kernels.trimul.fallback.layers import TOKENS, project_side, tile_of
from fusepass.kernels.trimul.ranges import fell_back
from fusepass.kernels.trimul.tokens import locate


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_fallback_in(
    x, eps, weights, table, a, b, batch, n, pitch, MASKS: tl.constexpr, SELECT: tl.constexpr, P: tl.constexpr
):
    """a and b as fp32 planes of [B · H, pitch, pitch], for `bmm_bwd` to use in place of the saved ones."""
    if fell_back(table, P):
        area = pitch * pitch
        tiles = area // TOKENS
        for task in range(tl.program_id(0), 2 * batch * tiles, tl.num_programs(0)):
            side, places = task % 2, task // 2 % tiles * TOKENS + tl.arange(0, TOKENS)
            tile = tile_of(task // (2 * tiles), places // pitch, places % pitch, n)
            target = tl.where(side == 0, a, b) + tile.batch * P.hidden.size * area + places
            project_side(target, area, x, eps, weights, table, tile, side, batch, pitch, True, MASKS, SELECT, P)


@triton.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_fallback_in_gate_bwd(
    da, db, x, eps, weights, table, d_sides, batch, n, pitch,
    MASKS: tl.constexpr, SELECT: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """Overwrites `fusepass_trimul_in_gate_bwd`'s result.

    It reads the same values and gates that the fallback made a and b of.
    """
    if fell_back(table, P):
        for index in range(tl.program_id(0), batch * (pitch * pitch // TOKENS), tl.num_programs(0)):
            tile = locate(index, n, pitch, None, TOKENS)
            in_gate_bwd_tile(da, db, x, eps, weights, table, None, d_sides, tile, batch, pitch, True, MASKS, SELECT, P)
