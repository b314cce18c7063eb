"""What the forward's and the backward's host sides share: an op's tensors as kernel arguments, and launch options."""

from collections.abc import Sequence
from typing import Any

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.machine_code import WITHOUT_DESCRIPTORS
from fusepass.kernels.stagger import Stagger, plan_stagger
from fusepass.kernels.trimul.config import Shapes, sizes_of
from fusepass.kernels.trimul.spec import BackwardSpec, Spec
from fusepass.kernels.trimul.tiles import Pairs

_STAGGER_NS = 12_000  # on an H100, about half the life of one program of `in_proj`. `out_proj` gains nothing from it


class Call(Shapes):
    """One call of an op: its shapes, the tensors that it is `given` by name, and the plan that it fills."""

    def __init__(self, plan: LaunchPlan, buffers: list[Buffer], spec: Spec, eps: float, out_eps: float) -> None:
        self.plan, self.eps, self.out_eps = plan, eps, out_eps
        self.given = dict(zip(spec.given if isinstance(spec, BackwardSpec) else spec.names, buffers, strict=True))
        input_bytes = self.given["x"].meta.element_size() if "x" in self.given else 0
        super().__init__(spec, sizes_of(spec, buffers), input_bytes, plan.capability)

    def batched(self, name: str, trailing: Sequence[int]) -> Buffer:
        return self.plan.batched(self.given[name], [*self.leading, *trailing], len(trailing))

    def pairs(self, name: str, width: int) -> Pairs | None:
        """The tensor of this name, broadcast to [B, N, N, width], if it is given."""
        if name not in self.given:
            return None
        buffer = self.batched(name, [self.n, self.n, width])
        return Pairs(buffer, *buffer.strides)

    def keep(self) -> tuple[Pairs | None, bool]:
        """The `keep` tensor as a kernel argument, and whether it varies by channel."""
        keep = self.pairs("keep", self.dim)
        return keep, keep is not None and keep.channel_stride != 0

    def tiles(self, tokens: int, area: int | None = None) -> int:
        """The number of tiles of this many tokens in the batch's planes, or in an `area` of each."""
        return self.batch * -(-(area or self.area) // tokens)

    def stagger(self, tiles: int, registers: int | None) -> Stagger:
        return plan_stagger(self.plan, tiles, registers, _STAGGER_NS if self.plan.capability == 90 else 0)

    def launch_tiles(self, kernel: Any, tiles: int, registers: int | None, *args: Any) -> None:
        """Launches a program for each tile. The weights are packed for four warps, which fetch ahead themselves."""
        limit = registers if self.plan.capability == 90 else None
        self.plan.launch(kernel, (tiles,), *args, self.config, num_warps=4, num_stages=1, maxnreg=limit)

    def launch_fallback(self, kernel: Any, *args: Any, **options: Any) -> None:
        """Launches a fallback kernel. Its programs loop over their tasks, so that few start where there are none.

        It gets the older matrix instruction: Hopper's would be `is_at_risk`, and sm_100's run out of tensor memory.
        """
        options |= {"num_warps": 4, "num_stages": 1, "maxnreg": 168} | WITHOUT_DESCRIPTORS
        self.plan.launch(kernel, (max(1, 3 * self.plan.processors),), *args, self.config.for_fallback(), **options)
