"""Allocates the workspace and launches the stages. Operands are named as in `fusepass.ops._trimul`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusepass.kernels.program import Buffer, Program, programmed
from fusepass.kernels.stagger import plan_stagger
from fusepass.kernels.trimul import pack
from fusepass.kernels.trimul.contract import allocate_planes, contract
from fusepass.kernels.trimul.output import output
from fusepass.kernels.trimul.plan import PITCH_STEP, make_plan, round_up
from fusepass.kernels.trimul.project import project
from fusepass.kernels.trimul.tokens import Pairs


class _Settings(NamedTuple):
    eps: float
    out_eps: float
    incoming: bool
    select: bool
    gate: str
    arithmetic: str
    cublas: bool  # whether it may take the contraction
    dtype: torch.dtype


@programmed
def forward(program: Program, buffers: list[Buffer], names: tuple[str, ...], *settings: Any) -> Buffer:
    stages = _Stages(program, dict(zip(names, buffers, strict=True)), _Settings(*settings))
    stages.pack_parameters()
    if "t" in names:
        return stages.output(program.contiguous(buffers[0]), stages.pairs("logits", stages.plan.gate_width))
    t, logits = stages.project_and_contract()
    return stages.output(t, logits) if "out_weight" in names else stages.crop_and_unscale(t)


class _Stages:
    def __init__(self, program: Program, operands: dict[str, Buffer], settings: _Settings) -> None:
        self.program, self.operands, self.settings = program, operands, settings
        self.from_x = "x" in operands
        if self.from_x:
            (*leading, _, n, dim), hidden = operands["x"].shape, operands["left_weight"].shape[0]
        else:
            (*leading, hidden, _, n), dim = operands["t"].shape, operands["out_weight"].shape[0]
        self.leading, self.n, self.batch = leading, n, torch.Size(leading).numel()
        self.pitch = round_up(n, PITCH_STEP) if self.from_x else n
        self.places = self.batch * self.pitch**2
        self.masks = ["left_mask", "right_mask"] if {"left_mask", "right_mask"} & set(operands) else ["mask"]
        input_bytes = operands["x"].meta.element_size() if self.from_x else 0
        form = settings.arithmetic, settings.gate, "logits" in operands
        self.plan = plan = make_plan(dim, hidden, input_bytes, *form, program.capability)
        self.operand_dtype = torch.float16 if plan.scaled else torch.bfloat16
        self.weights, self.table, self.logits = program.vectors(
            (plan.parts * plan.part_size, self.operand_dtype),
            (plan.mask_at + self.from_x * len(self.masks) * self.places, torch.float32),
            (
                plan.gate_width * self.places * (plan.gate_from == "planes"),
                torch.float32 if plan.parts == 2 else self.operand_dtype,
            ),
        )
        self.x = self.pairs("x", dim)

    def pack_parameters(self) -> None:
        layers = map(self._linear, ("left", "left_gate", "right", "right_gate", "gate", "out"))
        masks = [self._mask(name) for name in self.masks if self.from_x] + [None, None]
        args = (*layers, self._norm("norm"), self._norm("out_norm"), *masks[:2], self.weights, self.table)
        sizes = (self.batch, self.n, round_up(self.n, PITCH_STEP))
        self.program.launch(pack.pack, pack.grid(self.from_x * self.places, self.plan), *args, *sizes, self.plan)

    def project_and_contract(self) -> tuple[Buffer, Buffer | None]:
        """Gives t, and the gate's logits where they are stored."""
        program, plan, settings = self.program, self.plan, self.settings
        count = plan.parts * self.batch * plan.hidden.size
        a, b = allocate_planes(program, count, self.pitch, self.operand_dtype, settings.incoming)
        logits = self.logits if plan.gate_from == "planes" else None
        args = (self.x, settings.eps, self.weights, self.table, a, b, logits, self.batch, self.n, self.pitch)
        grid, constants = [self.places // plan.project_tokens], (len(self.masks), settings.select, plan)
        delays = plan_stagger(program, grid[0], plan.project_registers, plan.stagger_ns)
        program.launch(project, grid, *args, delays, *constants, **_options(plan.project_registers))
        t = contract(program, a, b, plan.parts, settings.incoming, settings.cublas)
        program.free(a, b)
        return t, logits

    def output(self, t: Buffer, logits: Buffer | Pairs | None) -> Buffer:
        plan, settings, area = self.plan, self.settings, self.pitch**2
        x, residual = self.x if plan.gate_from == "recomputed" else None, self.pairs("residual", plan.dim.size)
        out = self.program.empty([*self.leading, self.n, self.n, plan.dim.size], settings.dtype)
        args = (t, settings.out_eps, x, settings.eps, logits, residual, self.weights, self.table, out)
        grid, sizes = [self.batch * -(-area // plan.output_tokens)], (self.n, self.pitch, area)
        self.program.launch(output, grid, *args, *sizes, self.from_x, plan, **_options(plan.output_registers))
        return out

    def crop_and_unscale(self, t: Buffer) -> Buffer:
        n, hidden, start = self.n, self.plan.hidden.size, self.plan.unscale_at

        def step(planes: torch.Tensor, table: torch.Tensor, out: torch.Tensor) -> None:
            cropped = planes.unflatten(0, out.shape[:-2])[..., :n, :n]
            torch.mul(cropped, table[start : start + hidden, None, None], out=out)

        result = self.program.empty([*self.leading, hidden, n, n], self.settings.dtype)
        self.program.call(step, t, self.table, result)
        return result

    def pairs(self, name: str, width: int) -> Pairs | None:
        if name not in self.operands:
            return None
        buffer = self._batched(name, [self.n, self.n, width])
        return Pairs(buffer, *buffer.strides)

    def _batched(self, name: str, trailing: Sequence[int]) -> Buffer:
        return self.program.batched(self.operands[name], [*self.leading, *trailing], len(trailing))

    def _mask(self, name: str) -> pack.Mask:
        if name not in self.operands:
            return pack.Mask(self.table, 0, 0, 0, 0)
        mask = self._batched(name, [self.n, self.n])
        return pack.Mask(mask, mask.strides[0], mask.strides[1], mask.strides[2], 1)

    def _vector(self, name: str) -> tuple[Buffer, int, int]:
        vector = self.operands.get(name)
        return (self.table, 0, 0) if vector is None else (vector, vector.strides[0], vector.shape[0])

    def _linear(self, name: str) -> pack.Linear | None:
        weight = self.operands.get(f"{name}_weight")
        if weight is None:
            return None
        return pack.Linear(weight, weight.strides[0], weight.strides[1], *self._vector(f"{name}_bias"))

    def _norm(self, name: str) -> pack.Norm:
        return pack.Norm(*self._vector(f"{name}_weight"), *self._vector(f"{name}_bias"))


def _options(registers: int | None) -> dict[str, int | None]:
    """One warpgroup, as the weights are packed for. The kernels fetch ahead themselves, so Triton need not."""
    return {"num_warps": 4, "num_stages": 1, "maxnreg": registers}
