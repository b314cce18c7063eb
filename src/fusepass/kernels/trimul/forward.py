"""Allocates the workspace and launches the stages. The arguments are those of the ops in `fusepass.ops._trimul`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusepass.kernels.program import Buffer, Program, programmed
from fusepass.kernels.trimul import pack
from fusepass.kernels.trimul.contract import allocate_planes, contract
from fusepass.kernels.trimul.output import output
from fusepass.kernels.trimul.plan import PITCH_STEP, Plan, make_plan, round_up
from fusepass.kernels.trimul.project import project
from fusepass.kernels.trimul.tokens import Pairs


class _Front(NamedTuple):
    x: Buffer
    parameters: list[Any]
    masks: list[Buffer | None]
    eps: float
    select: bool
    incoming: bool


class _Back(NamedTuple):
    parameters: list[Any]
    eps: float
    gate: str
    residual: Buffer | None


class _Workspace(NamedTuple):
    weights: Buffer
    table: Buffer  # fp32 values, laid out by the plan


@programmed
def whole(program: Program, *args: Any) -> Buffer:
    front, back, (arithmetic, cublas, dtype) = _Front(*args[:6]), _Back(*args[6:10]), args[10:]
    x, hidden = front.x, front.parameters[2].shape[0]
    plan = make_plan(x.shape[-1], hidden, x.meta.element_size(), arithmetic, back.gate, False, program.capability)
    workspace, t, logits = _run_front(program, front, back, cublas, plan)
    recomputed = _pairs(program, x, x.shape) if plan.gate_from == "recomputed" else None
    return _run_back(program, t, back, (recomputed, front.eps, logits), workspace, x.shape, dtype, True, plan)


@programmed
def front_only(program: Program, *args: Any) -> Buffer:
    front, (arithmetic, cublas, dtype) = _Front(*args[:6]), args[6:]
    (*leading, n, _, dim), hidden = front.x.shape, front.parameters[2].shape[0]
    plan = make_plan(dim, hidden, front.x.meta.element_size(), arithmetic, "none", False, program.capability)
    workspace, t, _ = _run_front(program, front, None, cublas, plan)

    def crop_and_unscale(planes: torch.Tensor, table: torch.Tensor, out: torch.Tensor) -> None:
        unscale = table[plan.unscale_at : plan.unscale_at + hidden, None, None]
        torch.mul(planes.unflatten(0, (*leading, hidden))[..., :n, :n], unscale, out=out)

    result = program.empty((*leading, hidden, n, n), dtype)
    program.call(crop_and_unscale, t, workspace.table, result)
    return result


@programmed
def back_only(program: Program, t: Buffer, logits: Buffer | None, *args: Any) -> Buffer:
    back, (arithmetic, _, dtype) = _Back(*args[:4]), args[4:]
    (*leading, hidden, n, _), dim = t.shape, back.parameters[2].shape[0]
    plan = make_plan(dim, hidden, 0, arithmetic, back.gate, logits is not None, program.capability)
    workspace = _allocate_workspace(program, 0, plan)
    layers = (None, None, None, *_back_layers(back, workspace))
    program.launch(pack.pack, pack.grid(0, plan), *layers, *workspace, 0, 0, 0, plan)
    gate = (None, 0.0, _pairs(program, logits, (*leading, n, n, plan.gate_width)))
    return _run_back(program, program.contiguous(t), back, gate, workspace, (*leading, n, n, dim), dtype, False, plan)


def _run_front(
    program: Program, front: _Front, back: _Back | None, cublas: bool, plan: Plan
) -> tuple[_Workspace, Buffer, Buffer | None]:
    """Gives t, and the gate's logits where they are stored."""
    x = program.batched(front.x, front.x.shape, 3)
    batch, n = x.shape[:2]
    pitch = round_up(n, PITCH_STEP)
    places = batch * pitch * pitch
    workspace = _allocate_workspace(program, len(front.masks) * places, plan)
    masks = tuple(_mask(program, mask, front.x.shape[:-1], workspace) for mask in front.masks)
    sides = tuple(_linear(*front.parameters[at : at + 2]) for at in (2, 4, 6, 8))
    layers = (sides, _norm(front.parameters, workspace), masks, *_back_layers(back, workspace))
    program.launch(pack.pack, pack.grid(places, plan), *layers, *workspace, batch, n, pitch, plan)

    operand = workspace.weights.meta.dtype
    a, b = allocate_planes(program, plan.parts * batch * plan.hidden.size, pitch, operand, front.incoming)
    logits = None
    if plan.gate_from == "planes":
        logits = program.empty((plan.gate_width * places,), torch.float32 if plan.parts == 2 else operand)
    args = (Pairs(x, *x.strides), front.eps, *workspace, a, b, logits, batch, n, pitch, len(masks), front.select, plan)
    program.launch(project, (places // plan.project_tokens,), *args, **_options(plan.project_registers))
    t = contract(program, a, b, plan.parts, front.incoming, cublas)
    program.free(a)
    program.free(b)
    return workspace, t, logits


def _run_back(
    program: Program,
    t: Buffer,
    back: _Back,
    gate: tuple[Pairs | None, float, Buffer | Pairs | None],  # x and its eps, or else the logits
    workspace: _Workspace,
    shape: Sequence[int],
    dtype: torch.dtype,
    ours: bool,
    plan: Plan,
) -> Buffer:
    n, pitch = shape[-2], t.shape[-1]
    area = pitch * pitch
    residual, out = _pairs(program, back.residual, shape), program.empty(shape, dtype)
    grid = (t.meta.numel() // (plan.hidden.size * area) * -(-area // plan.output_tokens),)
    args = (t, back.eps, *gate, residual, *workspace, out, n, pitch, area, ours, plan)
    program.launch(output, grid, *args, **_options(plan.output_registers))
    return out


def _options(registers: int | None) -> dict[str, int | None]:
    """One warpgroup, as the weights are packed for. The kernels fetch ahead themselves, so Triton need not."""
    return {"num_warps": 4, "num_stages": 1, "maxnreg": registers}


def _allocate_workspace(program: Program, mask_elements: int, plan: Plan) -> _Workspace:
    weights = program.empty((plan.parts * plan.part_size,), torch.float16 if plan.scaled else torch.bfloat16)
    return _Workspace(weights, program.empty((plan.mask_at + mask_elements,), torch.float32))


def _pairs(program: Program, buffer: Buffer | None, shape: Sequence[int]) -> Pairs | None:
    if buffer is None:
        return None
    buffer = program.batched(buffer, shape, 3)
    return Pairs(buffer, *buffer.strides)


def _mask(program: Program, mask: Buffer | None, shape: Sequence[int], workspace: _Workspace) -> pack.Mask:
    if mask is None:
        return pack.Mask(workspace.table, 0, 0, 0, 0)
    mask = program.batched(mask, shape, 2)
    return pack.Mask(mask, mask.strides[0], mask.strides[1], mask.strides[2], 1)


def _vector(vector: Buffer | None, stand_in: Buffer) -> pack.Vector:
    return pack.Vector(stand_in, 0, 0) if vector is None else pack.Vector(vector, vector.strides[0], vector.shape[0])


def _linear(weight: Buffer, bias: Buffer | None) -> pack.Linear:
    return pack.Linear(weight, weight.strides[0], weight.strides[1], _vector(bias, weight))


def _norm(parameters: list[Any], workspace: _Workspace) -> pack.Norm:
    return pack.Norm(_vector(parameters[0], workspace.table), _vector(parameters[1], workspace.table))


def _back_layers(back: _Back | None, workspace: _Workspace) -> tuple[Any, ...]:
    """The gate, the output layer and the output norm."""
    if back is None:
        return None, None, None
    gate = _linear(*back.parameters[4:]) if back.parameters[4:] else None
    return gate, _linear(*back.parameters[2:4]), _norm(back.parameters, workspace)
