"""Starts a kernel's first wave of programs at different times.

Programs that load, then compute, then store tend to stay in step, so that memory and the tensor cores take turns
being idle. A head start for some lasts through the whole grid.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.runtime.launch_plan import LaunchPlan


class Stagger(NamedTuple):
    wave: int  # programs that are on the chip at once; 0 for no delay
    spread_ns: int


def plan_stagger(plan: LaunchPlan, grid: int, registers: int | None, spread_ns: int) -> Stagger:
    """The delays for programs of four warps. A grid of under two waves gets none: it would only start late."""
    wave = plan.processors * (512 // (registers or 256))
    pays = spread_ns > 0 and grid >= 2 * wave
    return Stagger(wave // 16 * 16 if pays else 0, spread_ns)  # Triton builds anew for a number not divisible by 16


@triton.jit
def stagger(delays):
    """Sleeps for this program's share of the spread, if it is in the first wave."""
    index = tl.program_id(0)
    if index < delays.wave:
        delay = index * 37 % delays.wave * delays.spread_ns // delays.wave  # neighbours get distant turns
        tl.inline_asm_elementwise("nanosleep.u32 $1; mov.u32 $0, 0;", "=r,r", [delay], tl.int32, False, 1)
