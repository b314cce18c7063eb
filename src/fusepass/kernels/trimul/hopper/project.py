"""Stage 1 with one warpgroup for each role: the norm, a, and b."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.trimul.hopper.multiply import multiply
from fusepass.kernels.trimul.hopper.normalize import normalize
from fusepass.kernels.trimul.hopper.pipeline import new_pipeline


@gluon.jit(do_not_specialize=["batch", "n"])
def fusepass_trimul_in_fwd_sm90(
    x, eps, weights, table, a, b, logits, batch, n, pitch,
    MASKS: gl.constexpr, SELECT: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
):  # fmt: skip
    """As `fusepass_trimul_in_fwd`, for all channels."""
    pipeline = new_pipeline(weights, MASKS, P)
    gl.warp_specialize(
        [
            (normalize, (x, eps, table, pipeline, batch, n, pitch, MASKS, P, T)),
            (multiply, (weights, table, a, logits, pipeline, batch, pitch, gl.constexpr(0), MASKS, SELECT, P)),
            (multiply, (weights, table, b, logits, pipeline, batch, pitch, gl.constexpr(1), MASKS, SELECT, P)),
        ],
        [4, 4],
        [T.registers, T.registers],
    )
