"""The shapes and dtypes of what the forward saves and the backward gives. The ops' fakes read them too."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusepass.kernels.trimul.plan import PITCH_STEP, make_plan
from fusepass.kernels.trimul.spec import SIDES, BackwardSpec, Spec, is_of_the_front

Kind = tuple[tuple[Any, ...], torch.dtype]


class Layout:
    """The sizes of one call, and the shapes of what it allocates.

    N and the leading sizes may be symbolic. No shape depends on `input_bytes` or on the chip.
    """

    def __init__(
        self, spec: Spec, leading: Sequence[Any], n: Any, dim: int, hidden: int, input_bytes: int, capability: int
    ) -> None:
        self.spec, self.leading, self.n, self.dim, self.hidden = spec, tuple(leading), n, dim, hidden
        self.batch = math.prod(leading)
        self.pitch = (n + PITCH_STEP - 1) // PITCH_STEP * PITCH_STEP if spec.has_front else n
        self.area = self.pitch * self.pitch
        self.masks = ["left_mask", "right_mask"] if {"left_mask", "right_mask"} & set(spec.names) else ["mask"]
        self.plan = make_plan(dim, hidden, input_bytes, spec.arithmetic, spec.gate, "logits" in spec.names, capability)
        self.working = spec.working
        self.operand_dtype = torch.float16 if self.plan.scaled else torch.bfloat16
        self.product_dtype = torch.float32 if self.plan.parts == 2 else self.operand_dtype
        self.plain_dtype = torch.float16 if self.working == torch.float16 else torch.bfloat16

    @staticmethod
    def of_forward(spec: Spec, operands: Mapping[str, Any], input_bytes: int = 0, capability: int = 90) -> Layout:
        if spec.has_front:
            (*leading, _, n, dim), hidden = operands["x"].shape, operands["left_weight"].shape[0]
        else:
            (*leading, hidden, _, n), dim = operands["t"].shape, operands["out_weight"].shape[0]
        return Layout(spec, leading, n, int(dim), int(hidden), input_bytes, capability)

    @staticmethod
    def of_backward(half: BackwardSpec, first: Any, input_bytes: int = 0, capability: int = 90) -> Layout:
        return Layout(half, first.shape[:-3], first.shape[-2], half.dim, half.hidden, input_bytes, capability)

    def pairs(self, width: int) -> tuple[Any, ...]:
        return (*self.leading, self.n, self.n, width)

    def planes(self, count: int) -> tuple[Any, ...]:
        return (self.batch * count, self.pitch, self.pitch)

    def result(self) -> Kind:
        shape = self.pairs(self.dim) if self.spec.has_back else (*self.leading, self.hidden, self.n, self.n)
        return shape, self.spec.dtype

    def packed(self) -> dict[str, Kind]:
        planes = self.spec.has_front * (self.plan.scaled + len(self.masks)) * self.batch * self.area
        return {
            "weights": ((self.plan.parts * self.plan.part_size,), self.operand_dtype),
            "table": ((self.plan.planes_at + planes,), torch.float32),
        }

    def saved(self) -> dict[str, Kind]:
        """What the forward leaves for the backward."""
        plan = self.plan
        kinds = self.packed() | {"plain": ((plan.plain_parts * plan.part_size,), self.plain_dtype)}
        if self.spec.has_front:
            kinds["a"] = kinds["b"] = self.planes(plan.parts * self.hidden), self.operand_dtype
        if self.spec.has_front and self.spec.has_back:
            kinds["t"] = self.planes(self.hidden), self.product_dtype
        if plan.gate_from == "planes":
            kinds["logits"] = self.planes(plan.gate_width), self.product_dtype
        return kinds

    def gradients(self, half: BackwardSpec) -> dict[str, Kind]:
        """What this half gives: the wanted gradients, and from the first half what the second needs."""
        dim, hidden, gate_width = self.dim, self.hidden, self.plan.gate_width
        shapes = {"x": self.pairs(dim), "t": (*self.leading, hidden, self.n, self.n)}
        layers = dict.fromkeys(SIDES, (hidden, dim)) | {"gate": (gate_width, dim), "out": (dim, hidden)}
        for name, shape in (layers | {"norm": (dim,), "out_norm": (hidden,)}).items():
            shapes |= {f"{name}_weight": shape, f"{name}_bias": shape[:1]}
        wanted = dict(half.wanted)
        kinds = {
            name: (shapes[name], dtype)
            for name, dtype in wanted.items()
            if name in shapes and is_of_the_front(name) != half.is_first
        }
        goes_on = half.is_first and any(map(is_of_the_front, wanted))
        if goes_on:
            kinds["a"] = kinds["b"] = self.planes(hidden), torch.float32 if self.plan.scaled else torch.bfloat16
        if gate_width and (goes_on or (half.is_first and "logits" in wanted)):
            kinds["logits"] = self.pairs(gate_width), self.working
        return kinds
