"""Allocates the workspace and launches the stages. Pair tensors are [B, N, N, width] and masks [B, N, N]."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fusepass.kernels.launch import chip_of, launch
from fusepass.kernels.trimul import pack
from fusepass.kernels.trimul.contract import contract
from fusepass.kernels.trimul.output import output
from fusepass.kernels.trimul.plan import PITCH_STEP, Plan, make_plan, round_up
from fusepass.kernels.trimul.project import project
from fusepass.kernels.trimul.tokens import Pairs

Workspace = tuple[Tensor, Tensor]  # the packed weights, and the table of fp32 values that `Plan` lays out
GateSource = tuple[Pairs | None, float, Tensor | Pairs | None]  # x and its eps, or else the logits


class Front(NamedTuple):
    """Everything from x to t."""

    x: Tensor
    norm: pack.Norm
    eps: float
    sides: tuple[pack.Linear, ...]  # a's value and gate, then b's
    masks: tuple[Tensor | None, ...]  # one for both, or a's and b's
    select: bool
    incoming: bool


class Back(NamedTuple):
    """Everything from t to the result."""

    norm: pack.Norm
    eps: float
    layer: pack.Linear
    gate: str  # "first", "last" or "none"
    residual: Tensor | None
    dtype: torch.dtype


def linear(weight: Tensor, bias: Tensor | None) -> pack.Linear:
    row_stride, column_stride = weight.stride()
    return pack.Linear(weight, row_stride, column_stride, None if bias is None else bias.contiguous())


def norm(weight: Tensor | None, bias: Tensor | None) -> pack.Norm:
    return pack.Norm(None if weight is None else weight.contiguous(), None if bias is None else bias.contiguous())


def whole(front: Front, back: Back, gate: pack.Linear | None, arithmetic: str, shape: tuple[int, ...]) -> Tensor:
    """The result is given `shape`, which may have other leading dimensions than x."""
    x = front.x
    plan = make_plan(x.shape[3], back.layer.weight.shape[1], arithmetic, back.gate, False, chip_of(x.device))
    workspace, t, logits = _front(front, back, gate, plan)
    recomputed = _pairs(x) if plan.gate_from == "recomputed" else None
    return _back(t, back, (recomputed, front.eps, logits), workspace, shape, True, plan)


def front_only(front: Front, arithmetic: str, out: Tensor) -> None:
    """Writes t into a contiguous `out` of shape [..., H, N, N]."""
    (batch, n, _, dim), hidden = front.x.shape, out.shape[-3]
    plan = make_plan(dim, hidden, arithmetic, "none", False, chip_of(out.device))
    (_, table), t, _ = _front(front, None, None, plan)
    unscale = table[plan.unscale_at : plan.unscale_at + hidden, None, None]
    torch.mul(t.unflatten(0, (batch, hidden))[..., :n, :n], unscale, out=out.view(batch, hidden, n, n))


def back_only(t: Tensor, back: Back, logits: Tensor | None, arithmetic: str, shape: tuple[int, ...]) -> Tensor:
    """From a contiguous t of shape [B, H, N, N], and the gate's logits."""
    plan = make_plan(shape[-1], t.shape[1], arithmetic, back.gate, logits is not None, chip_of(t.device))
    workspace = _workspace(t, 0, plan)
    layers = (None, None, None, None, back.layer, back.norm)
    launch(pack.pack, pack.grid(0, plan), t.device, *layers, *workspace, 0, 0, 0, plan)
    return _back(t, back, (None, 0.0, _pairs(logits)), workspace, shape, False, plan)


def _options(registers: int | None) -> dict[str, int | None]:
    """One warpgroup, as the weights are packed for. The kernels fetch ahead themselves, so Triton need not."""
    return {"num_warps": 4, "num_stages": 1, "maxnreg": registers}


def _pairs(tensor: Tensor | None) -> Pairs | None:
    return None if tensor is None else Pairs(tensor, *tensor.stride())


def _mask(mask: Tensor | None) -> pack.Mask:
    return pack.Mask(None, 0, 0, 0) if mask is None else pack.Mask(mask, *mask.stride())


def _workspace(like: Tensor, mask_elements: int, plan: Plan) -> Workspace:
    weights = like.new_empty(plan.parts * plan.part_size, dtype=torch.float16 if plan.scaled else torch.bfloat16)
    return weights, like.new_empty(plan.mask_at + mask_elements, dtype=torch.float32)


def _front(
    front: Front, back: Back | None, gate: pack.Linear | None, plan: Plan
) -> tuple[Workspace, Tensor, Tensor | None]:
    """Gives t and any stored logits. The planes of a and b are freed on return, before the result is allocated."""
    x, device = front.x, front.x.device
    batch, n = x.shape[:2]
    pitch = round_up(n, PITCH_STEP)
    places = batch * pitch * pitch
    weights, table = _workspace(x, len(front.masks) * places, plan)
    masks = tuple(map(_mask, front.masks))
    layers = (front.sides, front.norm, masks, gate, back and back.layer, back and back.norm)
    launch(pack.pack, pack.grid(places, plan), device, *layers, weights, table, batch, n, pitch, plan)

    planes = weights.new_empty((2, plan.parts, batch * plan.hidden.size, pitch, pitch))
    logits = None
    if plan.gate_from == "planes":
        logits = (table if plan.parts == 2 else weights).new_empty(plan.gate_width * places)
    args = (_pairs(x), front.eps, weights, table, planes, logits, batch, n, pitch, len(masks), front.select, plan)
    launch(project, (places // plan.project_tokens,), device, *args, **_options(plan.project_registers))
    return (weights, table), contract(planes, front.incoming, chip_of(device)), logits


def _back(
    t: Tensor, back: Back, gate: GateSource, workspace: Workspace, shape: tuple[int, ...], ours: bool, plan: Plan
) -> Tensor:
    n, pitch = shape[-2], t.shape[-1]
    area = pitch * pitch
    out = t.new_empty(shape, dtype=back.dtype)
    grid = (t.numel() // (plan.hidden.size * area) * -(-area // plan.output_tokens),)
    args = (t, back.eps, *gate, _pairs(back.residual), *workspace, out, n, pitch, area, ours, plan)
    launch(output, grid, t.device, *args, **_options(plan.output_registers))
    return out
