"""What the forward and the backward share: tiles of rows, their norm, and the table rows that they choose."""

from __future__ import annotations

import triton
import triton.language as tl

GROUP = tl.constexpr(2 + 4 * 3)  # numbers, as `plan.chooser` lays them out


@triton.jit
def stepped(value, STEPS: tl.constexpr):
    for at in tl.static_range(len(STEPS.value)):
        if STEPS.value[at] == "1":
            value += 1.0
        elif STEPS.value[at] == "b":
            value = value.to(tl.bfloat16).to(tl.float32)
        else:
            value = value.to(tl.float16).to(tl.float32)
    return value


@triton.jit
def chunk_columns(block, chunk: tl.constexpr, P: tl.constexpr):
    return ((block * P.chunks + chunk) * P.columns + tl.arange(0, P.columns))[None, :]


@triton.jit
def places(tensor, batch, row, columns):
    start = batch.to(tl.int64) * tensor[1] + row.to(tl.int64) * tensor[2]
    return tensor[0] + start[:, None] + columns.to(tl.int64) * tensor[3]


@triton.jit
def read_rows(tensor, batch, row, live, block, P: tl.constexpr):
    """Loads a tile of rows, with zeros outside the tensor. The tables are what should stay in L1."""
    chunks = ()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        columns = chunk_columns(block, chunk, P)
        inside = live[:, None] & (columns < P.width)
        chunks += (tl.load(places(tensor, batch, row, columns), inside, 0.0, cache_modifier=".cg").to(tl.float32),)
    return chunks


@triton.jit
def read_vector(vector, columns, P: tl.constexpr):
    return tl.load(vector[0] + columns.to(tl.int64) * vector[1], columns < P.width, 0.0).to(tl.float32)


@triton.jit
def read_table(tables, batch, chosen, columns, STEPS: tl.constexpr, P: tl.constexpr):
    """Loads a table's entries for a tile.

    `chosen` is one valid table row, or a column of them. The hint keeps it cached until a later segment's turn.
    """
    start = tables[2] + (batch.to(tl.int64) * tables[3] + chosen.to(tl.int64) * tables[0])
    for at in tl.static_range(4, len(tables), 2):
        start = tl.where(chosen == at // 2 - 1, tables[at] + batch.to(tl.int64) * tables[at + 1], start)
    values = tl.load(start + columns.to(tl.int64) * tables[1], columns < P.width, 0.0, eviction_policy="evict_last")
    return stepped(values.to(tl.float32), STEPS)


@triton.jit
def choose(chooser, batch, first, live, count, F: tl.constexpr):
    """The table row of each row from the `first` on, or −1. Of two segments that hold a row, the later counts."""
    row = first + tl.arange(0, live.shape[0])
    if F.choice == "bounds":
        coded, chosen = 2 * row + 3, tl.full(row.shape, 1, tl.int32)
        start, stop = 2 * first + 3, 2 * (first + live.shape[0]) + 3
        for group in tl.static_range(0, len(chooser), GROUP):
            if len(chooser) == GROUP or (chooser[group] < stop) & (start < chooser[group + 1]):
                for at in tl.static_range(group + 2, group + GROUP, 3):
                    chosen = tl.where((chooser[at] <= coded) & (coded < chooser[at + 1]), chooser[at + 2], chosen)
        return (chosen - 3) >> 1
    else:
        where = chooser[0] + batch.to(tl.int64) * chooser[1] + row.to(tl.int64) * chooser[2]
        index = tl.load(where, live, 0).to(tl.int64)
        if F.choice == "wrapping":
            index = tl.where(index < 0, index + count, index)
        valid = (index >= 0) & (index < count)
        tl.device_assert(valid, "an index is outside the table's rows")
        return tl.where(valid, index, -1).to(tl.int32)


@triton.jit
def mean_of(chunks, P: tl.constexpr):
    total = chunks[0]
    for chunk in tl.static_range(1, tl.constexpr(P.chunks)):
        total += chunks[chunk]
    return tl.sum(total, 1, keep_dims=True) * (1.0 / P.width)


@triton.jit
def mean_of_products(left, right, P: tl.constexpr):
    total = left[0] * right[0]
    for chunk in tl.static_range(1, tl.constexpr(P.chunks)):
        total = tl.fma(left[chunk], right[chunk], total)
    return tl.sum(total, 1, keep_dims=True) * (1.0 / P.width)


@triton.jit
def normalised(chunks, F: tl.constexpr, P: tl.constexpr):
    """Whole rows without the weight and the bias, and the reciprocals of their deviations."""
    if F.norm == "layer":
        mean, centred = mean_of(chunks, P), ()
        for chunk in tl.static_range(tl.constexpr(P.chunks)):
            centred += (tl.where(chunk_columns(0, chunk, P) < P.width, chunks[chunk] - mean, 0.0),)
        chunks = centred
    reciprocal, scaled = tl.rsqrt(mean_of_products(chunks, chunks, P) + F.eps), ()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        scaled += (chunks[chunk] * reciprocal,)
    return scaled, reciprocal
