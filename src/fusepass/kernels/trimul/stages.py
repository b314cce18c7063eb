"""What the forward's and the backward's host sides share: their tensors by name, as kernel arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.machine_code import WITHOUT_DESCRIPTORS
from fusepass.kernels.trimul.layout import Layout
from fusepass.kernels.trimul.tokens import Pairs


class Stages:
    def __init__(
        self, program: LaunchPlan, given: dict[str, Buffer], layout: Layout, eps: float, out_eps: float
    ) -> None:
        self.program, self.given, self.layout, self.eps, self.out_eps = program, given, layout, eps, out_eps
        self.spec, self.plan = layout.spec, layout.plan

    def pairs(self, name: str, width: int) -> Pairs | None:
        if name not in self.given:
            return None
        buffer = self.batched(name, [self.layout.n, self.layout.n, width])
        return Pairs(buffer, *buffer.strides)

    def batched(self, name: str, trailing: Sequence[int]) -> Buffer:
        return self.program.batched(self.given[name], [*self.layout.leading, *trailing], len(trailing))

    def keep(self) -> tuple[Pairs | None, bool]:
        """The `keep` tensor as a kernel argument, and whether it varies by channel."""
        keep = self.pairs("keep", self.layout.dim)
        return keep, keep is not None and keep.channel_stride != 0

    def tiles(self, tokens: int, area: int | None = None) -> tuple[int]:
        return (self.layout.batch * -(-(area or self.layout.area) // tokens),)

    def fallback_grid(self) -> tuple[int]:
        """The grid of a fallback kernel.

        Its programs loop over their tasks, so that few have to start where there are none.
        """
        return (max(1, 3 * self.program.processors),)

    def fallback_options(self) -> dict[str, Any]:
        """The fallback's launch options, which ask for the older matrix instruction.

        Hopper's would be `is_at_risk`, and sm_100's would run out of tensor memory.
        """
        return one_warpgroup(168) | WITHOUT_DESCRIPTORS


def input_bytes(given: dict[str, Buffer]) -> int:
    return given["x"].meta.element_size() if "x" in given else 0


def one_warpgroup(registers: int | None) -> dict[str, int | None]:
    """Launch options for four warps, which the weights are packed for.

    The kernels fetch ahead themselves, so Triton need not.
    """
    return {"num_warps": 4, "num_stages": 1, "maxnreg": registers}
