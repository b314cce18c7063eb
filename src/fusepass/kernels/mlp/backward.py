"""The backward of mlp and of projections, from x and the packed parameters. z and the hidden channels are recomputed.

One kernel goes from the results' gradients to x's. It leaves each layer's input and its result's gradient in a
workspace, from which `wgrad` sums the parameters' gradients. An mlp's workspace is many times as large as x, so it
holds one piece of the tokens at a time. All sums are in a fixed order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusepass.kernels.constants import round_up
from fusepass.kernels.mlp import config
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
from fusepass.kernels.mlp.tokens import Tokens, as_tokens, load_tile, store_parts, store_rows, store_tile
from fusepass.kernels.parts import add_product
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.wgrad import Group, LayerSums, Total, add_up, matrix_at, tile_sums

_STEP = tl.constexpr(config.STEP)


class Workspace(NamedTuple):
    """What the parameters' gradients need of one piece of the tokens. Each is None if none of those is wanted."""

    z: Buffer | None
    d_layers: Buffer | None  # du, then dv
    h: Buffer | None
    d_update: Buffer | None  # also None where it is dy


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
    normed, factor = load_standardized(x, tokens, valid, channels, eps, CFG)
    if sums is not None:
        store_sums(sums, start // TOKENS + tl.program_id(0), channels, dz * normed, dz, CFG)
    if dx is not None:
        dz = through_norm(dz, normed, factor, norm_parameters(table, channels, CFG), CFG)
        if ADDS_DY:
            dz += load_tile(dy, tokens, valid, channels, CFG.dim, CFG.padded)
        store_tile(dx, tokens, valid, channels, dz, CFG.dim, CFG.padded)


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
    channels = tl.arange(0, CFG.padded)
    normed, factor = load_standardized(x, tokens, valid, channels, eps, CFG)
    parameters = norm_parameters(table, channels, CFG)
    if zs is not None:
        store_parts(zs, tokens, valid, channels, as_operand(affine(normed, parameters, CFG), weights, CFG), CFG.padded)
    if sums is not None:
        store_sums(sums, tl.program_id(0), channels, dz * normed, dz, CFG)
    if dx is not None:
        dz = through_norm(dz, normed, factor, parameters, CFG)
        if added is not None:
            dz += load_tile(added, tokens, valid, channels, CFG.dim, CFG.padded)
        store_tile(dx, tokens, valid, channels, dz, CFG.dim, CFG.padded)


@planned
def backward(plan: LaunchPlan, buffers: list[Buffer], spec: BackwardSpec, eps: float) -> list[Buffer]:
    """Gives the `gradient_layouts`."""
    call = _Backward(plan, buffers, spec, eps)
    if spec.out:
        call.mlp()
    else:
        call.projections()
    add_up(plan, {call.results[name]: total for name, total in call.totals.items()})
    return list(call.results.values())


class _Backward:
    """One call of a backward op."""

    def __init__(self, plan: LaunchPlan, buffers: list[Buffer], spec: BackwardSpec, eps: float) -> None:
        self.plan, self.spec, self.eps, self.config = plan, spec, eps, config.Config(spec)
        self.given, self.incoming = dict(zip(spec.given, buffers, strict=False)), buffers[len(spec.given) :]
        self.x, self.leading = as_tokens(self.given["x"]), self.given["x"].shape[:-1]
        self.count = math.prod(self.leading)
        layouts = config.gradient_layouts(spec, {name: buffer.meta for name, buffer in self.given.items()})
        self.results = {name: plan.empty(*layout) for name, layout in layouts.items()}
        self.dx, self.d_value = (as_tokens(self.results[name]) if name in layouts else None for name in ("x", "value"))
        self.totals: dict[str, Total] = {}  # where each parameter's partial sums lie
        self.layers = tuple(layer.name for layer in spec.layers)

    def projections(self) -> None:
        gradients = tuple(map(self.plan.contiguous, self.incoming[: len(self.layers)]))
        added = as_tokens(self.incoming[-1]) if self.spec.adds_dy else None
        tile: config.Tile | hopper.Roles = config.projections_backward_tile(self.config, self.plan.capability)
        kernel, weights = fusepass_projections_bwd, self.given["weights"]
        if roles := hopper.projections_backward_roles(self.plan, self.config, gradients):
            from fusepass.kernels.mlp.hopper.backward import fusepass_projections_bwd_sm90

            kernel, tile, weights = fusepass_projections_bwd_sm90, roles, roles.descriptor(weights, self.config)
        z = self._new_input(self.count, self.config.padded) if self._wanted(self.layers) else None
        results = (self.dx, z, self._norm_sums(tile.tokens))
        args = (self.x, self.eps, gradients, added, weights, self.given["table"], *results, self.count)
        heights = tuple(gradient.shape[-1] for gradient in gradients)
        tile.launch(self.plan, kernel, self.count, *args, heights, self.config)
        if z:
            sums = LayerSums(self.plan, [self._group(self.layers, gradients, z)], self.config.parts, self.count)
            self._note_totals(sums, 0, self.layers, sums.first_rows())
            sums.launch(self.count)

    def mlp(self) -> None:
        tile: config.Tile | hopper.Roles = config.backward_tile(self.config, self.plan.capability)
        kernel, weights, (dy,) = fusepass_mlp_bwd, self.given["weights"], self.incoming
        if roles := hopper.backward_roles(self.plan, self.config):
            from fusepass.kernels.mlp.hopper.backward import fusepass_mlp_bwd_sm90

            kernel, tile, weights = fusepass_mlp_bwd_sm90, roles, roles.descriptor(weights, self.config)
        piece = self._piece()
        workspace = self._new_workspace(piece, dy)
        sums, reads_dy = self._new_layer_sums(workspace, dy, piece)
        inputs = (self.x, self.eps, self._tokens("value", self.config.hidden), self._tokens("keep", self.spec.out))
        matrices = roles.matrices(*workspace) if roles else workspace
        results = (self.dx, self.d_value, *matrices, self._norm_sums(tile.tokens))
        for start in range(0, self.count, piece):
            count = min(piece, self.count - start)
            args = (*inputs, as_tokens(dy), weights, self.given["table"], *results, start, start + count)
            tile.launch(self.plan, kernel, count, *args, self.spec.adds_dy, self.config)
            if sums:
                sums.launch(count, [start * reads for reads in reads_dy])

    def _piece(self) -> int:
        """The tokens that the workspace holds: all of them, or else whole waves of tiles."""
        width = self.config.rows + self.config.padded_hidden
        allowed = max(
            config.WORKSPACE * self.count * self.spec.dim, config.LEAST_WORKSPACE // self.spec.working.itemsize
        )
        pieces = triton.cdiv(self.count * width, allowed) if self._wanted([*self.layers, "down"]) else 1
        return min(self.count, round_up(triton.cdiv(self.count, pieces), config.WAVE * max(1, self.plan.processors)))

    def _new_workspace(self, tokens: int, dy: Buffer) -> Workspace:
        z = d_layers = h = d_update = None
        if self._wanted(self.layers):
            z = self._new_input(tokens, self.config.padded)
            d_layers = self.plan.empty([tokens, self.config.rows], self.spec.working)
        if self._wanted(["down"]):
            h = self._new_input(tokens, self.config.padded_hidden)
            is_changed = "keep" in self.given or self.config.has_scale or dy.meta.dtype != self.spec.working
            if is_changed or not dy.meta.is_contiguous():
                d_update = self.plan.empty([tokens, self.config.padded_out], self.spec.working)
        return Workspace(z, d_layers, h, d_update)

    def _new_input(self, tokens: int, width: int) -> Buffer:
        return self.plan.empty([tokens, self.config.parts * width], config.operand_dtype(self.spec))

    def _tokens(self, name: str, width: int) -> Tokens | None:
        return as_tokens(self.given[name], [*self.leading, width]) if name in self.given else None

    def _wanted(self, layers: Sequence[str]) -> list[str]:
        """Those parameters of these layers that need a gradient."""
        return [name for layer in layers for name in (f"{layer}_weight", f"{layer}_bias") if name in self.results]

    def _norm_sums(self, tile: int) -> Buffer | None:
        """Allocates each tile's sums for the norm's parameters, if they need a gradient."""
        if not (wanted := self._wanted(["norm"])):
            return None
        sums = self.plan.empty([triton.cdiv(self.count, tile), 2, self.config.padded], torch.float32)
        self.totals |= {name: tile_sums(sums, name == "norm_bias", self.spec.dim) for name in wanted}
        return sums

    def _new_layer_sums(self, workspace: Workspace, dy: Buffer, tokens: int) -> tuple[LayerSums | None, list[bool]]:
        """Allocates an mlp's partial sums, and says of each group whether its gradient is dy itself."""
        groups = {}
        if workspace.z and workspace.d_layers:
            groups[self.layers] = self._group(self.layers, (workspace.d_layers,), workspace.z)
        if workspace.h:
            groups["down",] = self._group(("down",), (workspace.d_update or dy,), workspace.h)
        if not groups:
            return None, []
        sums = LayerSums(self.plan, list(groups.values()), self.config.parts, tokens)
        for group, layers in enumerate(groups):
            self._note_totals(sums, group, layers, config.first_rows(self.spec))
        return sums, [group.gradients[0] is dy for group in groups.values()]

    def _group(self, layers: Sequence[str], gradients: tuple[Buffer, ...], inputs: Buffer) -> Group:
        return Group(gradients, inputs, any(name.endswith("bias") for name in self._wanted(layers)))

    def _note_totals(self, sums: LayerSums, group: int, layers: Sequence[str], first_rows: Sequence[int]) -> None:
        for layer, row in zip(layers, first_rows, strict=False):
            self.totals |= {name: sums.total(row, self.results[name].shape, group) for name in self._wanted([layer])}
