"""Stage 3 where t is the result: a contiguous [B, H, N, N], without the planes' padding and scale."""

import triton
import triton.language as tl

from fusepass.kernels.trimul.operands import TOP
from fusepass.kernels.trimul.output import token_scales
from fusepass.kernels.trimul.pack import TINY
from fusepass.kernels.trimul.ranges import REDO, check_product, least_deviation, load_limits, raise_flag
from fusepass.kernels.trimul.tokens import as_pairs, load_planes, locate, store_pairs

TOKENS = tl.constexpr(256)
_CHUNK = tl.constexpr(16)


@triton.jit
def _is_live(table, channels, P: tl.constexpr):
    """Whether neither a nor b has only zero weights in these channels."""
    units, inside = table + P.unit_at + channels, channels < P.hidden.size
    return tl.minimum(tl.load(units, inside, 0.0), tl.load(units + P.side_rows // 2, inside, 0.0)) > 2 * TINY / TOP


@triton.jit(do_not_specialize=["n"])
def fusepass_trimul_crop(t, table, out, n, pitch, area, P: tl.constexpr):
    """Copies t to the result, without its padding and its scale.

    The model may go on to magnify any channel, so each one is checked for underflow, and not only each token.
    """
    H: tl.constexpr = P.hidden.size
    tile = locate(tl.program_id(0), n, pitch, None, TOKENS)
    total, squares = tl.zeros((_CHUNK, TOKENS), tl.float32), tl.zeros((_CHUNK, TOKENS), tl.float32)
    underflows = tl.zeros((_CHUNK,), tl.int1)
    for first in range(0, H, _CHUNK):
        channels = first + tl.arange(0, _CHUNK)
        values = load_planes(t, tile, area, channels, H, True).to(tl.float32)
        if P.scaled:
            underflows |= (tl.max(tl.abs(values), 1) < least_deviation(P)) & _is_live(table, channels, P)
            values *= tl.load(table + P.unscale_at + channels)[:, None]
            total += values
            squares += values * values
        store_pairs(as_pairs(out, H, n), tile, tile.valid, channels, values, H)
    if P.scaled:
        mean, squares = tl.sum(total, 0) * (1.0 / H), tl.sum(squares, 0)
        scales = token_scales(table, tile, area, tl.arange(0, TOKENS), P)
        check_product(table, scales, tile, mean, squares - mean * mean * H, 0.0, load_limits(table, P), P)
        # A channel of fewer tokens that are not masked can be small by chance.
        raise_flag(table, REDO, underflows & (tl.sum((squares > 0.0).to(tl.int32), 0) >= 4), P)
