"""Where each lane works, and its runs: tuples with one vector of lanes for each step in time.

A tensor arrives as (pointer, batch stride, channel stride, time stride). The steps of a run lie one dilation apart.
"""

import triton
import triton.language as tl


@triton.jit
def multiple(number, OF: tl.constexpr):
    """The same number. Triton only learns whether an argument divides by 16, but it follows this."""
    return number // OF * OF


@triton.jit
def lanes(block, P: tl.constexpr):
    """Each lane's channel, and its place among the program's runs."""
    lane = tl.arange(0, P.channel_lanes * P.time_lanes)
    if P.time_lanes == 1:
        channel, place = lane, 0
    elif P.channel_lanes == 1:
        channel, place = 0, lane
    elif P.along_time:
        channel, place = lane // P.time_lanes, lane % P.time_lanes
    else:
        channel, place = lane % P.channel_lanes, lane // P.channel_lanes
    return block * P.channel_lanes + channel, place


@triton.jit
def spread(value, P: tl.constexpr):
    return tl.broadcast_to(value, [tl.constexpr(P.channel_lanes * P.time_lanes)])


@triton.jit
def repeated(value, COUNT: tl.constexpr):
    run = ()
    for _ in tl.static_range(COUNT):
        run += (value,)
    return run


@triton.jit
def first_step(stretch, place, P: tl.constexpr):
    """The time at which a lane's run starts. With a dilation of d, d runs interleave."""
    if P.long:
        stretch = stretch.to(tl.int64)
    run = stretch * P.time_lanes + place
    return run // P.dilation * (P.dilation * P.steps) + run % P.dilation


@triton.jit
def within(time, length):
    return (time >= 0) & (time < length)


@triton.constexpr_function
def _pieces(first, count, access):
    """The (first step, steps) of the tiles that cover a run. Each is a power of two, and a whole number of units."""
    at, end = first // access.unit * access.unit, -(-(first + count) // access.unit) * access.unit
    pieces = []
    while at < end:
        pieces.append((at, min(access.tile, 1 << (end - at).bit_length() - 1)))
        at += pieces[-1][1]
    return pieces


@triton.constexpr_function
def _piece_count(first, count, access):
    return len(_pieces(first, count, access))


@triton.constexpr_function
def _piece(first, count, access, number, field):
    return _pieces(first, count, access)[number][field]


@triton.constexpr_function
def _log2(number):
    return number.bit_length() - 1


@triton.jit
def _columns(tile):
    """A tile's columns, as a tuple of fp32 vectors. Splitting moves nothing once each lane's row is in one thread."""
    parts = (tile,)
    for level in tl.static_range(_log2(tile.shape[1])):
        evens, odds = (), ()
        for n in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[n], [tile.shape[0], tile.shape[1] >> level + 1, 2]))
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    columns = ()
    for n in tl.static_range(len(parts)):
        columns += (tl.reshape(parts[n], [tile.shape[0]]).to(tl.float32),)
    return columns


@triton.jit
def joined(run, FIRST: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    parts = ()
    for n in tl.static_range(WIDTH):
        parts += (tl.reshape(run[FIRST + n].to(DTYPE), [run[0].shape[0], 1]),)
    for level in tl.static_range(_log2(WIDTH)):
        wider = ()
        for n in tl.static_range(len(parts) // 2):
            wider += (tl.reshape(tl.join(parts[n], parts[n + len(parts) // 2]), [run[0].shape[0], 2 << level]),)
        parts = wider
    return parts[0]


@triton.jit
def _addresses(
    tensor, batch, channel, live, start, length,
    AT: tl.constexpr, WIDTH: tl.constexpr, A: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """A tile's pointers and mask. Triton spreads its threads over the lanes, unless the steps are contiguous."""
    apart = A.time_stride if A.time_stride else multiple(tensor[3], A.across)
    offset = batch.to(tl.int64) * tensor[1] + channel.to(tl.int64) * tensor[2]
    offset = tl.multiple_of(spread(offset, P) + start.to(tl.int64) * apart, A.unit * A.across)
    steps = (AT + tl.arange(0, WIDTH)[None, :]) * P.dilation
    inside = spread(live, P)[:, None] & within(spread(start, P)[:, None] + steps, multiple(length, A.unit))
    return (tensor[0] + offset)[:, None] + steps.to(tl.int64) * apart, inside


@triton.jit
def read(
    tensor, batch, channel, live, start, length,
    FIRST: tl.constexpr, COUNT: tl.constexpr, A: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """`COUNT` steps in fp32, from step `FIRST` on. They are zero outside the tensor, and in lanes that are not live."""
    run = ()
    for n in tl.static_range(_piece_count(FIRST, COUNT, A)):
        pointers, inside = _addresses(
            tensor, batch, channel, live, start, length,
            _piece(FIRST, COUNT, A, n, 0), _piece(FIRST, COUNT, A, n, 1), A, P,
        )  # fmt: skip
        run += _columns(tl.load(pointers, inside, 0.0))
    return run[FIRST % A.unit : FIRST % A.unit + COUNT]


@triton.jit
def write(tensor, batch, channel, live, start, length, run, A: tl.constexpr, P: tl.constexpr):
    WIDTH: tl.constexpr = min(A.tile, P.steps)
    for first in tl.static_range(0, len(run), WIDTH):
        pointers, inside = _addresses(tensor, batch, channel, live, start, length, first, WIDTH, A, P)
        tl.store(pointers, joined(run, first, WIDTH, tensor[0].dtype.element_ty), inside)


@triton.jit
def read_taps(weight, channel, member, live, P: tl.constexpr):
    """The weights between each lane's channel and one member of its group, in the order of time."""
    pointers = weight + channel.to(tl.int64) * P.weight_strides[0] + tl.cast(member, tl.int64) * P.weight_strides[1]
    if len(pointers.shape):
        k = tl.arange(0, tl.constexpr(P.padded_taps))[None, :]
        taps = _columns(
            tl.load(pointers[:, None] + k.to(tl.int64) * P.weight_strides[2], live[:, None] & (k < P.taps), 0.0)
        )
    else:
        taps = ()
        for k in tl.static_range(tl.constexpr(P.taps)):
            taps += (spread(tl.load(pointers + k * P.weight_strides[2]).to(tl.float32), P),)
    ordered = ()
    for k in tl.static_range(tl.constexpr(P.taps)):
        ordered += (taps[P.taps - 1 - k if P.flipped else k],)
    return ordered


@triton.jit
def read_bias(bias, channel, live, P: tl.constexpr):
    if P.biased:
        value = tl.load(bias + channel.to(tl.int64) * P.bias_stride, live, 0.0).to(tl.float32)
    else:
        value = tl.zeros([], tl.float32)
    return spread(value, P)


@triton.jit
def filtered(total, taps, run, FIRST: tl.constexpr, DIRECTION: tl.constexpr):
    """total + Σk taps[k] · run[FIRST + DIRECTION · k]"""
    for k in tl.static_range(len(taps)):
        total = tl.fma(taps[k], run[FIRST + DIRECTION * k], total)
    return total
