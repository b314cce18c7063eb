"""The launches of those Gluon kernels whose arguments differ from the portable ones'."""

from typing import Any

import triton

from fusepass.kernels.mlp.call import BackwardCall
from fusepass.kernels.mlp.hopper.backward import fusepass_mlp_bwd_sm90
from fusepass.kernels.mlp.hopper.config import CHUNK, SPECIALIZED, TOKENS, Roles, WgradRoles
from fusepass.kernels.mlp.hopper.gate_backward import fusepass_gate_bwd_sm90
from fusepass.kernels.mlp.hopper.gate_forward import fusepass_gate_fwd_sm90
from fusepass.kernels.mlp.hopper.wgrad import fusepass_mlp_wgrad_sm90
from fusepass.kernels.mlp.tokens import as_tokens
from fusepass.kernels.runtime.launch_plan import LaunchPlan
from fusepass.kernels.runtime.launcher import Descriptor


def gate_forward(plan: LaunchPlan, tokens: int, *args: Any) -> None:
    """Two programs fit on a multiprocessor."""
    programs = min(2 * plan.processors, triton.cdiv(tokens, TOKENS))
    plan.launch(fusepass_gate_fwd_sm90, (programs,), *args, num_warps=4, launch_pdl=True)


def gate_backward(call: BackwardCall) -> None:
    programs = min(call.plan.processors, triton.cdiv(call.count, TOKENS))
    inputs = (call.x, call.eps, call.value, call.keep, as_tokens(call.incoming[0]), call.weights, call.table)
    results = (call.dx, call.d_value, call.new_shares(programs, ["norm", *call.layers, "down"]))
    args = (*inputs, *results, call.count, call.spec.adds_dy, call.config)
    call.plan.launch(fusepass_gate_bwd_sm90, (programs,), *args, num_warps=8, launch_pdl=True)


def mlp_backward(call: BackwardCall, roles: Roles) -> None:
    """One kernel for x's gradient, and one for the weights'. Between them lie only z and perhaps d_update."""
    plan, config, (dy,) = call.plan, call.config, call.incoming
    layers, weights = [*call.layers, "down"], roles.descriptor(call.weights, config)
    z = call.new_input(call.count, config.dim) if call.wanted(layers) else None
    reads_dy = call.dy_is_d_update and plan.is_aligned(dy)
    d_update = call.new_input(call.count, config.dim) if z and not reads_dy else None
    inputs = (call.x, call.eps, call.keep, as_tokens(dy), weights, call.table)
    results = (call.dx, z, d_update, call.new_norm_sums(roles.norm_sums(plan, call.count)))
    roles.launch(plan, fusepass_mlp_bwd_sm90, call.count, *inputs, *results, call.count, call.spec.adds_dy, config)
    if z:
        chunks = config.padded_hidden // CHUNK
        shares = min(max(1, plan.processors // chunks), triton.cdiv(call.count, TOKENS))
        tiles = (Descriptor(matrix, z.shape, z.strides, [TOKENS, config.dim]) for matrix in (z, d_update or dy))
        args = (weights, call.table, *tiles, call.new_shares(shares, layers), call.count, config, WgradRoles())
        plan.launch(fusepass_mlp_wgrad_sm90, (chunks, shares), *args, **SPECIALIZED)
