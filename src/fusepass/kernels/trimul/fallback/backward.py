"""a and b again, as fp32 planes of [B · H, pitch, pitch], for `uncontract` to use in place of the saved ones."""

import triton
import triton.language as tl

from fusepass.kernels.trimul.fallback.layers import TOKENS, project_side, tile_of
from fusepass.kernels.trimul.ranges import fell_back


@triton.jit(do_not_specialize=["batch", "n"])
def project_in_fp32(
    x, eps, weights, table, a, b, batch, n, pitch, MASKS: tl.constexpr, SELECT: tl.constexpr, P: tl.constexpr
):
    """Any grid will do."""
    if fell_back(table, P):
        area = pitch * pitch
        tiles = area // TOKENS
        for task in range(tl.program_id(0), 2 * batch * tiles, tl.num_programs(0)):
            side, places = task % 2, task // 2 % tiles * TOKENS + tl.arange(0, TOKENS)
            tile = tile_of(task // (2 * tiles), places // pitch, places % pitch, n)
            target = tl.where(side == 0, a, b) + tile.batch * P.hidden.size * area + places
            project_side(target, area, x, eps, weights, table, tile, side, batch, pitch, True, MASKS, SELECT, P)
