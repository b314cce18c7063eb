"""Which calls the Gluon kernels take, and how. The numbers were measured on an H100."""

from __future__ import annotations

from dataclasses import dataclass

from fusepass.kernels.runtime.launch_plan import LaunchPlan
from fusepass.kernels.trimul.layout import Layout
from fusepass.kernels.trimul.tokens import Pairs

PROJECT_TOKENS, OUTPUT_TOKENS = 128, 64
FEWEST_PAIRS = 256 * 256  # at a quarter of this, the portable kernels are as fast


@dataclass(frozen=True)
class Roles:
    group: int  # tokens that are normalised at once
    ahead: int  # groups that wait in shared memory. With none they wait in L2, which leaves more of L1 to the weights
    registers: int  # of a warpgroup that multiplies. The one that normalises gets the rest

    def __repr__(self) -> str:  # as for `Width`
        return f"r{self.group}_{self.ahead}_{self.registers}"


# By C and the operands' parts. The pipeline has room for 384 half-precision channels.
_ROLES = {
    (128, 1): Roles(64, 2, 184),
    (128, 2): Roles(32, 2, 208),
    (256, 1): Roles(32, 2, 200),
    (384, 1): Roles(16, 0, 208),
}


def _takes(program: LaunchPlan, layout: Layout, x: Pairs) -> bool:
    """Whether the Gluon kernels take this x.

    x is read 16 bytes at a time. Triton knows a stride to be even only if it is a multiple of 16.
    """
    aligned = program.is_aligned(x.data) and x.channel_stride == 1 and not any(stride % 16 for stride in x[1:4])
    return program.hopper and aligned and layout.batch * layout.area >= FEWEST_PAIRS


def roles(program: LaunchPlan, layout: Layout, x: Pairs | None) -> Roles | None:
    """The warpgroups' settings for `fusepass_trimul_in_fwd_sm90`, or None where it does not apply."""
    fits = x and layout.hidden in (128, 256) and _takes(program, layout, x)
    return _ROLES.get((layout.dim, layout.plan.parts)) if fits else None


def groups(program: LaunchPlan, layout: Layout, x: Pairs | None) -> int:
    """The warpgroups in a program of `fusepass_trimul_out_fwd_sm90`, or 0.

    Two programs of one are faster, where they fit.
    """
    plan, widths = layout.plan, (layout.dim, layout.hidden)
    fits = widths in ((128, 128), (256, 128), (384, 128)) or (widths == (256, 256) and plan.gate != "first")
    if not (x and fits and plan.parts == 1 and _takes(program, layout, x)):
        return 0
    return 1 if layout.dim == 128 and (plan.gate_from != "recomputed" or x.data.meta.element_size() == 2) else 2
