"""The backward of mlp and of projections, from x and the packed parameters. z and the hidden channels are recomputed.

One kernel goes from the results' gradients to x's. It leaves each layer's input and its result's gradient in a
workspace, from which `wgrad` sums the parameters' gradients. An mlp's workspace is many times as large as x, so it
holds one piece of the tokens at a time. All sums are in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.constants import round_up
from fusepass.kernels.mlp import config
from fusepass.kernels.mlp.call import BackwardCall
from fusepass.kernels.mlp.hopper import config as hopper
from fusepass.kernels.mlp.layers import (
    as_operand,
    down_rows,
    hidden_backward,
    kept,
    layer_rows,
    linear,
    times_transposed,
)
from fusepass.kernels.mlp.norm import affine, load_normed, load_standardized, norm_parameters, store_sums, through_norm
from fusepass.kernels.mlp.spec import BackwardSpec
from fusepass.kernels.mlp.tokens import as_tokens, load_tile, store_parts, store_rows, store_tile
from fusepass.kernels.parts import add_product
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.wgrad import LayerSums, add_up, matrix_at

_STEP = tl.constexpr(config.STEP)


class Workspace(NamedTuple):
    """What the parameters' gradients need of one piece of the tokens. Each is None if none of those is wanted."""

    z: Buffer | None
    d_layers: Buffer | None  # du, then dv
    h: Buffer | None
    d_update: Buffer | None  # also None where it is dy


@triton.jit
def _norm_backward(dz, x, eps, added, table, dx, zs, sums, tile, tokens, valid, CFG: tl.constexpr):
    """Stores a tile of x's gradient plus `added`, of z, and of the norm's `sums`. Each of the four may be None."""
    channels = tl.arange(0, CFG.padded)
    normed, factor = load_standardized(x, tokens, valid, channels, eps, CFG)
    parameters = norm_parameters(table, channels, CFG)
    if zs is not None:
        store_parts(zs, tokens, valid, channels, as_operand(affine(normed, parameters, CFG), zs, CFG), CFG.padded)
    if sums is not None:
        store_sums(sums, tile, channels, dz * normed, dz, CFG)
    if dx is not None:
        dz = through_norm(dz, normed, factor, parameters, CFG)
        if added is not None:
            dz += load_tile(added, tokens, valid, channels, CFG.dim, CFG.padded)
        store_tile(dx, tokens, valid, channels, dz, CFG.dim, CFG.padded)


@triton.jit(do_not_specialize=["start", "end"])
def fusepass_mlp_bwd(
    x, eps, value, keep, dy, weights, table, dx, d_value, zs, d_layers, hs, d_updates, sums, start, end,
    ADDS_DY: tl.constexpr, CFG: tl.constexpr, TOKENS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Takes the tokens from `start` to `end`, which are the rows of the `Workspace`'s four matrices."""
    H: tl.constexpr = CFG.padded_hidden
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    tokens, channels, outputs = start + rows, tl.arange(0, CFG.padded), tl.arange(0, CFG.padded_out)
    valid = tokens < end
    z = as_operand(load_normed(x, tokens, valid, channels, eps, table, CFG), weights, CFG)
    if zs is not None:
        store_parts(zs, rows, valid, channels, z, CFG.padded)
    d_update = kept(
        load_tile(dy, tokens, valid, outputs, CFG.out, CFG.padded_out), keep, tokens, valid, table, outputs, CFG
    )
    if d_updates is not None:
        store_rows(d_updates, rows, valid, outputs, d_update, CFG.padded_out, CFG.padded_out)
    d_update = as_operand(d_update, weights, CFG)

    dz = tl.zeros((TOKENS, tl.constexpr(CFG.padded)), tl.float32)
    for first in range(0, H, CHUNK):
        hidden = first + tl.arange(0, CHUNK)
        up = layer_rows(weights, hidden, CFG)
        u, v = linear(z, up, table, hidden, CFG), 1.0
        if CFG.v_from == "layer":
            second = layer_rows(weights, H + hidden, CFG)
            v = linear(z, second, table, H + hidden, CFG)
        elif CFG.v_from == "tensor":
            v = load_tile(value, tokens, valid, hidden, CFG.hidden, H)
        h, du, dv = hidden_backward(u, v, times_transposed(d_update, down_rows(weights, hidden, CFG)), hidden, CFG)
        if hs is not None:
            store_parts(hs, rows, valid, hidden, as_operand(h, weights, CFG), H)
        if d_layers is not None:
            store_rows(d_layers, rows, valid, hidden, du, CFG.rows, CFG.rows)
            if CFG.v_from == "layer":
                store_rows(d_layers, rows, valid, H + hidden, dv, CFG.rows, CFG.rows)
        if d_value is not None:
            store_tile(d_value, tokens, valid, hidden, dv, CFG.hidden, H)
        dz = add_product(dz, du, up, CFG.parts)
        if CFG.v_from == "layer":
            dz = add_product(dz, dv, second, CFG.parts)
    added = dy if ADDS_DY else None
    _norm_backward(dz, x, eps, added, table, dx, None, sums, start // TOKENS + tl.program_id(0), tokens, valid, CFG)


@triton.jit(do_not_specialize=["count"])
def fusepass_projections_bwd(
    x, eps, gradients, added, weights, table, dx, zs, sums, count,
    HEIGHTS: tl.constexpr, CFG: tl.constexpr, TOKENS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The `gradients` are contiguous, and `HEIGHTS` wide."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    valid = tokens < count
    dz = tl.zeros((TOKENS, tl.constexpr(CFG.padded)), tl.float32)
    for first in range(0, CFG.rows, CHUNK):
        gradient, height, start = matrix_at(gradients, first, HEIGHTS, _STEP)
        rows = first + tl.arange(0, CHUNK)
        pointers = gradient + tokens.to(tl.int64)[:, None] * height + (rows - start)[None, :]
        values = tl.load(pointers, valid[:, None] & (rows - start < height)[None, :], 0.0)
        dz = add_product(dz, values, layer_rows(weights, rows, CFG), CFG.parts)
    _norm_backward(dz, x, eps, added, table, dx, zs, sums, tl.program_id(0), tokens, valid, CFG)


@planned
def backward(plan: LaunchPlan, buffers: list[Buffer], spec: BackwardSpec, eps: float) -> list[Buffer]:
    """Gives the `gradient_layouts`."""
    call = BackwardCall(plan, buffers, spec, eps)
    if not spec.out:
        _launch_projections(call)
    elif roles := hopper.backward_roles(plan, call.config):
        from fusepass.kernels.mlp.hopper.launch import mlp_backward

        mlp_backward(call, roles)
    elif hopper.takes_gate_backward(call):
        from fusepass.kernels.mlp.hopper.launch import gate_backward

        gate_backward(call)
    else:
        _launch_mlp(call)
    add_up(plan, {call.results[name]: total for name, total in call.totals.items()})
    return list(call.results.values())


def _launch_projections(call: BackwardCall) -> None:
    plan, constants = call.plan, call.config
    gradients = tuple(map(plan.contiguous, call.incoming[: len(call.layers)]))
    added = as_tokens(call.incoming[-1]) if call.spec.adds_dy else None
    tile: config.Tile | hopper.Roles = config.projections_backward_tile(constants, plan.capability)
    kernel, weights = fusepass_projections_bwd, call.weights
    if roles := hopper.projections_backward_roles(plan, constants, gradients):
        from fusepass.kernels.mlp.hopper.projections_backward import fusepass_projections_bwd_sm90

        kernel, tile, weights = fusepass_projections_bwd_sm90, roles, roles.descriptor(weights, constants)
    z = call.new_input(call.count, constants.padded) if call.wanted(call.layers) else None
    results = (call.dx, z, call.new_norm_sums(tile.norm_sums(plan, call.count)))
    args = (call.x, call.eps, gradients, added, weights, call.table, *results, call.count)
    tile.launch(plan, kernel, call.count, *args, tuple(gradient.shape[-1] for gradient in gradients), constants)
    if z:
        sums = LayerSums(plan, [call.group(call.layers, gradients, z)], constants.parts, call.count)
        call.note_totals(sums, 0, call.layers, sums.first_rows())
        sums.launch(call.count)


def _launch_mlp(call: BackwardCall) -> None:
    tile, piece = config.backward_tile(call.config, call.plan.capability), _piece(call)
    workspace = _new_workspace(call, piece)
    sums, reads_dy = _new_layer_sums(call, workspace, piece)
    inputs = (call.x, call.eps, call.value, call.keep, as_tokens(call.incoming[0]), call.weights, call.table)
    results = (call.dx, call.d_value, *workspace, call.new_norm_sums(tile.norm_sums(call.plan, call.count)))
    for start in range(0, call.count, piece):
        count = min(piece, call.count - start)
        args = (*inputs, *results, start, start + count, call.spec.adds_dy, call.config)
        tile.launch(call.plan, fusepass_mlp_bwd, count, *args)
        if sums:
            sums.launch(count, [start * reads for reads in reads_dy])


def _piece(call: BackwardCall) -> int:
    """The tokens that the workspace holds: all of them, or else whole waves of tiles."""
    width = call.config.rows + call.config.padded_hidden
    allowed = max(config.WORKSPACE * call.count * call.spec.dim, config.LEAST_WORKSPACE // call.spec.working.itemsize)
    pieces = triton.cdiv(call.count * width, allowed) if call.wanted([*call.layers, "down"]) else 1
    return min(call.count, round_up(triton.cdiv(call.count, pieces), config.WAVE * max(1, call.plan.processors)))


def _new_workspace(call: BackwardCall, tokens: int) -> Workspace:
    z = d_layers = h = d_update = None
    if call.wanted(call.layers):
        z = call.new_input(tokens, call.config.padded)
        d_layers = call.plan.empty([tokens, call.config.rows], call.spec.working)
    if call.wanted(["down"]):
        h = call.new_input(tokens, call.config.padded_hidden)
        if not call.dy_is_d_update:
            d_update = call.plan.empty([tokens, call.config.padded_out], call.spec.working)
    return Workspace(z, d_layers, h, d_update)


def _new_layer_sums(call: BackwardCall, workspace: Workspace, tokens: int) -> tuple[LayerSums | None, list[bool]]:
    """Allocates an mlp's partial sums, and says of each group whether its gradient is dy itself."""
    groups, dy = {}, call.incoming[0]
    if workspace.z and workspace.d_layers:
        groups[call.layers] = call.group(call.layers, (workspace.d_layers,), workspace.z)
    if workspace.h:
        groups["down",] = call.group(("down",), (workspace.d_update or dy,), workspace.h)
    if not groups:
        return None, []
    sums = LayerSums(call.plan, list(groups.values()), call.config.parts, tokens)
    for group, layers in enumerate(groups):
        call.note_totals(sums, group, layers, config.first_rows(call.spec))
    return sums, [group.gradients[0] is dy for group in groups.values()]
