"""Where each lane works, and its loads and stores: of whole runs, and of single steps for data that is not finite.

A run is a tuple with one vector of lanes for each step. Its steps lie one dilation apart.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Row(NamedTuple):
    """Each lane's sequence in a tensor of [B, C, L]."""

    batch: Any
    channel: Any
    live: Any  # whether the channel exists


@triton.jit
def multiple(number, OF: tl.constexpr):
    """The same number, known to divide by `OF`. Of an argument, Triton only learns whether it divides by 16."""
    return number // OF * OF


@triton.jit
def lanes(block, config: tl.constexpr):
    """Each lane's channel, and its place among the program's runs."""
    lane = tl.arange(0, config.channel_lanes * config.time_lanes)
    if config.time_lanes == 1:
        channel, place = lane, 0
    elif config.channel_lanes == 1:
        channel, place = 0, lane
    elif config.along_time:
        channel, place = lane // config.time_lanes, lane % config.time_lanes
    else:
        channel, place = lane % config.channel_lanes, lane // config.channel_lanes
    return block * config.channel_lanes + channel, place


@triton.jit
def per_lane(value, config: tl.constexpr):
    return tl.broadcast_to(value, [tl.constexpr(config.channel_lanes * config.time_lanes)])


@triton.jit
def repeated(value, COUNT: tl.constexpr):
    run = ()
    for _ in tl.static_range(COUNT):
        run += (value,)
    return run


@triton.jit
def first_step(stretch, place, config: tl.constexpr):
    """The time at which a lane's run starts. With a dilation of d, d runs interleave."""
    if config.long:
        stretch = stretch.to(tl.int64)
    run = stretch * config.time_lanes + place
    return run // config.dilation * (config.dilation * config.steps) + run % config.dilation


@triton.jit
def within(time, length):
    return (time >= 0) & (time < length)


@triton.constexpr_function
def _tile_edges(first, count, access):
    """The steps between which lie the tiles that cover a run. Each is a power of two, and a whole number of units."""
    edges, end = [first // access.unit * access.unit], -(-(first + count) // access.unit) * access.unit
    while edges[-1] < end:
        edges.append(edges[-1] + min(access.tile, 1 << (end - edges[-1]).bit_length() - 1))
    return edges


@triton.constexpr_function
def _tile_count(first, count, access):
    return len(_tile_edges(first, count, access)) - 1


@triton.constexpr_function
def _tile_edge(first, count, access, number):
    return _tile_edges(first, count, access)[number]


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
    """`WIDTH` steps of a run as the columns of one tile."""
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
def _tile(tensor, row, start, length, AT: tl.constexpr, END: tl.constexpr, access: tl.constexpr, config: tl.constexpr):
    """The pointers and the mask of a run's steps [AT, END). Threads take a lane each, unless steps are contiguous."""
    apart = access.time_stride if access.time_stride else multiple(tensor.time_stride, access.across)
    offset = row.batch.to(tl.int64) * tensor.batch_stride + row.channel.to(tl.int64) * tensor.channel_stride
    offset = tl.multiple_of(per_lane(offset, config) + start.to(tl.int64) * apart, access.unit * access.across)
    steps = (AT + tl.arange(0, END - AT)[None, :]) * config.dilation
    live = per_lane(row.live, config)[:, None]
    inside = live & within(per_lane(start, config)[:, None] + steps, multiple(length, access.unit))
    return (tensor.pointer + offset)[:, None] + steps.to(tl.int64) * apart, inside


@triton.jit
def load_run(
    tensor, row, start, length, FIRST: tl.constexpr, COUNT: tl.constexpr, access: tl.constexpr, config: tl.constexpr
):
    """`COUNT` steps in fp32, from step `FIRST` on. They are zero outside the tensor, and in lanes that are not live."""
    run = ()
    for n in tl.static_range(_tile_count(FIRST, COUNT, access)):
        pointers, inside = _tile(
            tensor, row, start, length, _tile_edge(FIRST, COUNT, access, n), _tile_edge(FIRST, COUNT, access, n + 1),
            access, config,
        )  # fmt: skip
        run += _columns(tl.load(pointers, inside, 0.0))
    return run[FIRST % access.unit : FIRST % access.unit + COUNT]


@triton.jit
def store_run(tensor, row, start, length, run, access: tl.constexpr, config: tl.constexpr):
    WIDTH: tl.constexpr = min(access.tile, config.steps)
    for first in tl.static_range(0, len(run), WIDTH):
        pointers, inside = _tile(tensor, row, start, length, first, first + WIDTH, access, config)
        tl.store(pointers, joined(run, first, WIDTH, tensor.pointer.dtype.element_ty), inside)


@triton.jit
def load_taps(weight, channel, member, live, config: tl.constexpr):
    """The weights between each lane's channel and one member of its group, in the order of time."""
    pointers = weight + channel.to(tl.int64) * config.weight_strides[0]
    pointers += tl.cast(member, tl.int64) * config.weight_strides[1]
    if len(pointers.shape):
        k = tl.arange(0, triton.next_power_of_2(config.taps))[None, :]
        pointers = pointers[:, None] + k.to(tl.int64) * config.weight_strides[2]
        taps = _columns(tl.load(pointers, live[:, None] & (k < config.taps), 0.0))
    else:  # all the lanes have one channel
        taps = ()
        for k in tl.static_range(tl.constexpr(config.taps)):
            taps += (per_lane(tl.load(pointers + k * config.weight_strides[2]).to(tl.float32), config),)
    ordered = ()
    for k in tl.static_range(tl.constexpr(config.taps)):
        ordered += (taps[config.taps - 1 - k if config.flipped else k],)
    return ordered


@triton.jit
def load_bias(bias, channel, live, config: tl.constexpr):
    if config.biased:
        value = tl.load(bias + channel.to(tl.int64) * config.bias_stride, live, 0.0).to(tl.float32)
    else:
        value = tl.zeros([], tl.float32)
    return per_lane(value, config)


@triton.jit
def filtered(total, taps, run, FIRST: tl.constexpr, DIRECTION: tl.constexpr):
    """total + Σk taps[k] · run[FIRST + DIRECTION · k]"""
    for k in tl.static_range(len(taps)):
        total = tl.fma(taps[k], run[FIRST + DIRECTION * k], total)
    return total


@triton.jit
def any_not_finite(values):
    finite = (tl.abs(values) < float("inf")).to(tl.int32)
    if len(finite.shape):
        finite = tl.min(finite)
    return finite == 0


@triton.jit
def _step(tensor, row, time, length, config: tl.constexpr):
    """The pointers and the mask of one step."""
    inside = per_lane(row.live & within(time, length), config)
    offset = row.batch.to(tl.int64) * tensor.batch_stride + row.channel.to(tl.int64) * tensor.channel_stride
    return tensor.pointer + per_lane(offset + time.to(tl.int64) * tensor.time_stride, config), inside


@triton.jit
def load_step(tensor, row, time, length, config: tl.constexpr):
    pointers, inside = _step(tensor, row, time, length, config)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def store_step(tensor, row, time, length, value, config: tl.constexpr):
    pointers, inside = _step(tensor, row, time, length, config)
    tl.store(pointers, value.to(tensor.pointer.dtype.element_ty), inside)


@triton.jit
def load_tap(weight, channel, member, live, k, config: tl.constexpr):
    """Tap `k` of each lane's filter, in fp32. It is one number if all the lanes have one channel."""
    offset = channel.to(tl.int64) * config.weight_strides[0] + tl.cast(member, tl.int64) * config.weight_strides[1]
    offset += tl.cast(config.taps - 1 - k if config.flipped else k, tl.int64) * config.weight_strides[2]
    return tl.load(weight + offset, live, 0.0).to(tl.float32)


@triton.jit
def add_product(total, a, b, time, length, config: tl.constexpr):
    """total + a · b, unless x's step at this time is padding that the convolution leaves out."""
    more = tl.fma(per_lane(a, config), b, total)
    return tl.where(within(time, length), more, total) if config.skips_padding else more
