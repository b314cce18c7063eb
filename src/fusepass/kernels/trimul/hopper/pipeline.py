"""The normalised tiles between `normalize` and `multiply`: one is written while the other is read."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusepass.kernels.trimul.hopper import plan
from fusepass.kernels.trimul.hopper.layouts import CHUNK, PLAIN, SWIZZLED

TOKENS, STAGES = gl.constexpr(plan.PROJECT_TOKENS), gl.constexpr(2)


class Pipeline(NamedTuple):
    z: tuple  # [STAGES, TOKENS, CHUNK] for each part of each chunk. In one allocation, Triton would fence each store
    masks: gl.shared_memory_descriptor  # [STAGES * masks, TOKENS]
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _barriers(ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def new_pipeline(weights, MASKS: gl.constexpr, P: gl.constexpr):
    z = ()
    for _ in gl.static_range(gl.constexpr(P.parts * P.dim.size // CHUNK)):
        z += (gl.allocate_shared_memory(weights.dtype.element_ty, [STAGES, TOKENS, CHUNK], SWIZZLED),)
    return Pipeline(
        z, gl.allocate_shared_memory(gl.float32, [STAGES * MASKS, TOKENS], PLAIN), _barriers(1), _barriers(2)
    )
