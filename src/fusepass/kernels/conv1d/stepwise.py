"""The convolution one step at a time, for a program that has met an inf or a NaN.

The unrolled runs multiply the zeros that stand for absent steps, and 0 · inf is NaN. Guarding each of their products
took the backward from 140 to 219 µs on an H200, so such a program's work is done again in rolled loops.
"""

import triton
import triton.language as tl

from fusepass.kernels.conv1d.runs import spread, within


@triton.jit
def any_not_finite(values):
    finite = (tl.abs(values) < float("inf")).to(tl.int32)
    if len(finite.shape):
        finite = tl.min(finite)
    return finite == 0


@triton.jit
def _address(tensor, batch, channel, time, P: tl.constexpr):
    offset = batch.to(tl.int64) * tensor[1] + channel.to(tl.int64) * tensor[2] + time.to(tl.int64) * tensor[3]
    return tensor[0] + spread(offset, P)


@triton.jit
def read_step(tensor, batch, channel, live, time, length, P: tl.constexpr):
    inside = spread(live & within(time, length), P)
    return tl.load(_address(tensor, batch, channel, time, P), inside, 0.0).to(tl.float32)


@triton.jit
def write_step(tensor, batch, channel, live, time, length, value, P: tl.constexpr):
    inside = spread(live & within(time, length), P)
    tl.store(_address(tensor, batch, channel, time, P), value.to(tensor[0].dtype.element_ty), inside)


@triton.jit
def read_tap(weight, channel, member, live, k, P: tl.constexpr):
    """Tap `k` of each lane's filter, in fp32. It is one number if all the lanes have one channel."""
    offset = channel.to(tl.int64) * P.weight_strides[0] + tl.cast(member, tl.int64) * P.weight_strides[1]
    offset += tl.cast(P.taps - 1 - k if P.flipped else k, tl.int64) * P.weight_strides[2]
    return tl.load(weight + offset, live, 0.0).to(tl.float32)


@triton.jit
def add_product(total, a, b, time, length, P: tl.constexpr):
    """total + a · b, unless x's step at this time is padding that the convolution leaves out."""
    more = tl.fma(spread(a, P), b, total)
    return tl.where(within(time, length), more, total) if P.skips_padding else more
