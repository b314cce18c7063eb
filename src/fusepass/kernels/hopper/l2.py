"""Prefetching into the L2 cache, for which Gluon has no function."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def prefetch_line(pointers, wanted=None):
    """Asks L2 for the line at each pointer, or at each `wanted` one."""
    if wanted is None:
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1)
    else:
        ASM: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
        gl.inline_asm_elementwise(ASM, "=r,l,r", [pointers, wanted.to(gl.int32)], gl.int32, False, 1)
