"""The layer norm of tokens that are whole in registers, as fp32 chunks of [channels, tokens]."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.trimul.layer_norm import norm_factor


@gluon.jit
def _total(chunks):
    total = chunks[0]
    for n in gl.static_range(1, len(chunks)):
        total += chunks[n]
    return gl.sum(total, 0)


@gluon.jit
def normalized(chunks, eps, valid, REFINE: gl.constexpr, W: gl.constexpr, CFG: gl.constexpr):
    """Gives the normalised chunks, the mean and the sum of squared deviations. `REFINE` is as in `merge_moments`."""
    return normalized_about(_total(chunks) * (1.0 / W.size), chunks, eps, valid, REFINE, W, CFG)


@gluon.jit
def normalized_about(centre, chunks, eps, valid, REFINE: gl.constexpr, W: gl.constexpr, CFG: gl.constexpr):
    """`normalized` about a `centre`. With `REFINE` it may be any channel, and then at most log₂ C bits cancel."""
    deviations, results = (), ()
    for n in gl.static_range(len(chunks)):
        deviations += (chunks[n] - centre[None, :],)
    squares = deviations[0] * deviations[0]
    for n in gl.static_range(1, len(chunks)):
        squares += deviations[n] * deviations[n]
    squares = gl.sum(squares, 0)
    if REFINE:
        error = _total(deviations) * (1.0 / W.size)
        squares = gl.maximum(squares - error * error * W.size, 0.0)
    factor = norm_factor(squares, eps, valid, W, CFG)
    for n in gl.static_range(len(chunks)):
        results += (deviations[n] * factor - error[None, :] * factor if REFINE else deviations[n] * factor,)
    return results, centre + error if REFINE else centre, squares


@gluon.jit
def through_norm(gradient, normed, factor):
    """The gradient of a norm's input, from that of its `normed` result. `factor` is the `norm_factor`."""
    SHARE: gl.constexpr = 1.0 / normed.shape[0]
    normed = normed.to(gl.float32)
    mean, along = gl.sum(gradient, 0) * SHARE, gl.sum(gradient * normed, 0) * SHARE
    return (gradient - mean[None, :] - normed * along[None, :]) * factor
