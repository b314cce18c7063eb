"""The gradients of layers and of the norm before them, from sums over the tokens that leave out its γ and β.

With v̂ the normalised input, G = gradientᵀ · v̂ and s = Σ gradient, and with sums over all the layers' rows:

    dW = G ⊙ γ + s βᵀ        db = s        dγ = Σ W ⊙ G        dβ = Σ W ⊙ s

So the kernels that pass over the tokens need no sums of their own, and one copy of the weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.trimul.hopper.layouts import indices, spread

_AT_ONCE = gl.constexpr(32)  # shares
_SHARES = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))


@gluon.jit(do_not_specialize=["count"])
def fusepass_trimul_unfold_sm90(
    shares, count, plain, table, results, sums, WANTED: gl.constexpr, PITCH: gl.constexpr, CFG: gl.constexpr
):
    """One packed row of the gradients, from `count` shares of [rows, PITCH] that hold G and then s.

    `shares` has Wo's, or those of `d_sides` and of the output gate. `results` has each layer's dW and db, of which some
    are `WANTED`. `sums` gets the row's share of dγ and dβ.
    """
    TO_INPUT: gl.constexpr = len(shares) == 2
    WIDTH: gl.constexpr = CFG.dim.size if TO_INPUT else CFG.hidden.size
    row = gl.program_id(0)
    if TO_INPUT:
        of_sides = row < CFG.gate_row
        source = gl.where(of_sides, shares[0] + spread(row, 8) * PITCH, shares[1] + (row - CFG.gate_row) * PITCH)
        stride = gl.where(of_sides, CFG.gate_row, CFG.gate_rows) * PITCH
        layer = gl.where(of_sides, row // CFG.side_rows * 2 + row // 8 % 2, 4)
        channel = gl.where(of_sides, row % CFG.side_rows // 16 * 8 + row % 8, row - CFG.gate_row)
    else:
        source, stride, layer, channel = shares[0] + row * PITCH, CFG.output_rows * PITCH, gl.to_tensor(0), row
    some, columns = indices(_AT_ONCE, WIDTH, _SHARES)
    affine = table + CFG.affine_at + (0 if TO_INPUT else 2 * CFG.dim.size) + columns
    gamma, beta = gl.load(affine), gl.load(affine + WIDTH)
    weight = gl.load(plain + (0 if TO_INPUT else CFG.output_row * CFG.dim.size) + row * WIDTH + columns).to(gl.float32)

    products, totals = gl.full((_AT_ONCE, WIDTH), 0.0, gl.float32, _SHARES), gl.zeros_like(some).to(gl.float32)
    for first in range(0, count, _AT_ONCE):
        starts, inside = source + (first + some) * stride, first + some < count
        products += gl.load(starts[:, None] + columns[None, :], inside[:, None], 0.0)
        totals += gl.load(starts + WIDTH, inside, 0.0)
    product, total = gl.sum(products, 0), gl.sum(totals, 0)

    for at in gl.static_range(len(results) // 2):
        if WANTED[2 * at]:
            gl.store(results[2 * at] + channel * WIDTH + columns, product * gamma + total * beta, layer == at)
        if WANTED[2 * at + 1]:
            gl.store(results[2 * at + 1] + channel, total, layer == at)
    if sums is not None:
        gl.store(sums + 2 * row * WIDTH + columns, weight * product)
        gl.store(sums + (2 * row + 1) * WIDTH + columns, weight * total)
