"""The forward of mlp and of projections. Each program takes one tile of tokens through all of the layers."""

import math

import triton
import triton.language as tl

from fusepass.kernels.mlp import config
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.mlp.hopper import config as hopper
from fusepass.kernels.mlp.layers import as_operand, down_rows, kept, layer_rows, linear, without_padding
from fusepass.kernels.mlp.norm import load_normed
from fusepass.kernels.mlp.pack import pack
from fusepass.kernels.mlp.spec import Spec
from fusepass.kernels.mlp.tokens import as_tokens, load_tile, store_rows, store_tile
from fusepass.kernels.parts import add_product
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned


@triton.jit(do_not_specialize=["count"])
def fusepass_mlp_fwd(
    x, eps, value, keep, residual, weights, table, out, count,
    CFG: tl.constexpr, TOKENS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Walks over the hidden channels, a chunk at a time, with z and the update in registers."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    valid = tokens < count
    z = as_operand(load_normed(x, tokens, valid, tl.arange(0, CFG.padded), eps, table, CFG), weights, CFG)
    update = tl.zeros((TOKENS, tl.constexpr(CFG.padded_out)), tl.float32)
    for first in range(0, CFG.padded_hidden, CHUNK):
        hidden = first + tl.arange(0, CHUNK)
        u = linear(z, layer_rows(weights, hidden, CFG), table, hidden, CFG)
        v = 1.0
        if CFG.v_from == "layer":
            v = linear(z, layer_rows(weights, CFG.padded_hidden + hidden, CFG), table, CFG.padded_hidden + hidden, CFG)
        elif CFG.v_from == "tensor":
            v = load_tile(value, tokens, valid, hidden, CFG.hidden, CFG.padded_hidden)
        h = without_padding(activated(u, CFG)[0] * v, hidden, CFG)
        update = add_product(update, h, down_rows(weights, hidden, CFG), CFG.parts)

    channels = tl.arange(0, CFG.padded_out)
    if CFG.has_down_bias:
        update += tl.load(table + CFG.down_bias_at + channels)[None, :]
    update = kept(update, keep, tokens, valid, table, channels, CFG)
    if residual is not None:
        update += load_tile(residual, tokens, valid, channels, CFG.out, CFG.padded_out)
    store_rows(out, tokens, valid, channels, update, CFG.out, CFG.padded_out)


@triton.jit
def _project(
    z, weights, table, out, tokens, valid, start, HEIGHT: tl.constexpr, CHUNK: tl.constexpr, CFG: tl.constexpr
):
    """Stores the layer whose packed rows begin at `start`."""
    STEP: tl.constexpr = 16 if HEIGHT <= 16 else CHUNK
    for first in range(0, HEIGHT, STEP):
        channels = first + tl.arange(0, STEP)
        result = linear(z, layer_rows(weights, start + channels, CFG), table, start + channels, CFG)
        store_tile(out, tokens, valid, channels, result, HEIGHT, (HEIGHT + STEP - 1) // STEP * STEP)


@triton.jit(do_not_specialize=["count"])
def fusepass_projections_fwd(
    x, eps, weights, table, outs, count,
    STARTS: tl.constexpr, HEIGHTS: tl.constexpr, CFG: tl.constexpr, TOKENS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    valid = tokens < count
    z = as_operand(load_normed(x, tokens, valid, tl.arange(0, CFG.padded), eps, table, CFG), weights, CFG)
    for n in tl.static_range(tl.constexpr(len(outs))):
        _project(z, weights, table, outs[n], tokens, valid, STARTS[n], tl.constexpr(HEIGHTS[n]), CHUNK, CFG)


@planned
def forward(plan: LaunchPlan, buffers: list[Buffer], spec: Spec, eps: float, saves: bool, adds_x: bool) -> list[Buffer]:
    """Gives the results. If it `saves`, the packed weights and the table follow them. `adds_x`: x is the residual."""
    given, constants = dict(zip(spec.names, buffers, strict=True)), config.Config(spec)
    x, leading = as_tokens(given["x"]), given["x"].shape[:-1]
    count, (weights, table) = math.prod(leading), pack(plan, given, spec, constants)
    results = [plan.empty(*layout) for layout in config.result_layouts(spec, leading)]
    value, keep, residual = (
        as_tokens(given[name], [*leading, width]) if name in given else None
        for name, width in (("value", constants.hidden), ("keep", spec.out), ("residual", spec.out))
    )
    roles = hopper.forward_roles(plan, constants, x)
    if not spec.out:
        layers = tuple(config.first_rows(spec)), tuple(layer.height for layer in spec.layers)
        rest = (table, tuple(map(as_tokens, results)), count, *layers, constants)
        if roles:
            from fusepass.kernels.mlp.hopper.forward import fusepass_projections_fwd_sm90

            packed = roles.descriptor(weights, constants)
            roles.launch(plan, fusepass_projections_fwd_sm90, count, x, eps, packed, *rest)
        else:
            tile = config.projections_tile(constants, plan.capability)
            tile.launch(plan, fusepass_projections_fwd, count, x, eps, weights, *rest)
    elif roles:
        from fusepass.kernels.mlp.hopper.forward import fusepass_mlp_fwd_sm90

        inputs = (x, eps, keep, residual, roles.descriptor(weights, constants), table)
        roles.launch(plan, fusepass_mlp_fwd_sm90, count, *inputs, *results, count, constants)
    else:
        args = (x, eps, value, keep, residual, weights, table, *results, count)
        if hopper.takes_gate(plan, constants, x, value):
            from fusepass.kernels.mlp.hopper.launch import gate_forward

            gate_forward(plan, count, *args, adds_x, constants)
        else:
            config.forward_tile(constants, plan.capability).launch(plan, fusepass_mlp_fwd, count, *args, constants)
    return [*results, weights, table] if saves else results
