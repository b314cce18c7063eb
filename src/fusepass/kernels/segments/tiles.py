"""What the forward and the backward share: tiles of rows, their norm, and the table rows that they choose."""

import triton
import triton.language as tl

GROUP = tl.constexpr(2 + 4 * 3)  # numbers, as `config.chooser` lays them out


@triton.jit
def apply_steps(value, STEPS: tl.constexpr):
    """Rounds a value and adds ones to it, as a string of the spec's steps says."""
    for at in tl.static_range(len(STEPS.value)):
        if STEPS.value[at] == "1":
            value += 1.0
        elif STEPS.value[at] == "b":
            value = value.to(tl.bfloat16).to(tl.float32)
        else:
            value = value.to(tl.float16).to(tl.float32)
    return value


@triton.jit
def chunk_columns(block, chunk: tl.constexpr, config: tl.constexpr):
    return ((block * config.chunks + chunk) * config.columns + tl.arange(0, config.columns))[None, :]


@triton.jit
def addresses(tensor, batch, row, columns):
    start = batch.to(tl.int64) * tensor.batch_stride + row.to(tl.int64) * tensor.row_stride
    return tensor.pointer + start[:, None] + columns.to(tl.int64) * tensor.column_stride


@triton.jit
def load_rows(tensor, batch, row, live, block, config: tl.constexpr):
    """Loads a tile of rows, with zeros outside the tensor. The tables are what should stay in L1."""
    chunks = ()
    for chunk in tl.static_range(tl.constexpr(config.chunks)):
        columns = chunk_columns(block, chunk, config)
        inside = live[:, None] & (columns < config.width)
        chunks += (tl.load(addresses(tensor, batch, row, columns), inside, 0.0, cache_modifier=".cg").to(tl.float32),)
    return chunks


@triton.jit
def load_vector(vector, columns, config: tl.constexpr):
    return tl.load(vector.pointer + columns.to(tl.int64) * vector.column_stride, columns < config.width, 0.0).to(
        tl.float32
    )


@triton.jit
def load_table(tables, batch, chosen, columns, STEPS: tl.constexpr, config: tl.constexpr):
    """Loads a table's entries for a tile.

    `chosen` is one valid table row, or a column of them. The hint keeps it cached until a later segment's turn.
    """
    row_stride, column_stride, pointer, batch_stride = tables[0], tables[1], tables[2], tables[3]
    start = pointer + (batch.to(tl.int64) * batch_stride + chosen.to(tl.int64) * row_stride)
    for at in tl.static_range(4, len(tables), 2):  # the vectors of further table rows
        start = tl.where(chosen == at // 2 - 1, tables[at] + batch.to(tl.int64) * tables[at + 1], start)
    pointers = start + columns.to(tl.int64) * column_stride
    values = tl.load(pointers, columns < config.width, 0.0, eviction_policy="evict_last")
    return apply_steps(values.to(tl.float32), STEPS)


@triton.jit
def table_row_of(chooser, batch, first, live, count, spec: tl.constexpr):
    """The table row of each row from the `first` on, or −1. Of two segments that hold a row, the later counts."""
    row = first + tl.arange(0, live.shape[0])
    if spec.choice == "bounds":
        coded, chosen = 2 * row + 3, tl.full(row.shape, 1, tl.int32)
        start, stop = 2 * first + 3, 2 * (first + live.shape[0]) + 3
        for group in tl.static_range(0, len(chooser), GROUP):
            if len(chooser) == GROUP or (chooser[group] < stop) & (start < chooser[group + 1]):
                for at in tl.static_range(group + 2, group + GROUP, 3):
                    chosen = tl.where((chooser[at] <= coded) & (coded < chooser[at + 1]), chooser[at + 2], chosen)
        return (chosen - 3) >> 1
    else:
        where = chooser.pointer + batch.to(tl.int64) * chooser.batch_stride + row.to(tl.int64) * chooser.row_stride
        index = tl.load(where, live, 0).to(tl.int64)
        if spec.choice == "wrapping":
            index = tl.where(index < 0, index + count, index)
        valid = (index >= 0) & (index < count)
        tl.device_assert(valid, "an index is outside the table's rows")
        return tl.where(valid, index, -1).to(tl.int32)


@triton.jit
def mean_of(chunks, config: tl.constexpr):
    total = chunks[0]
    for chunk in tl.static_range(1, tl.constexpr(config.chunks)):
        total += chunks[chunk]
    return tl.sum(total, 1, keep_dims=True) * (1.0 / config.width)


@triton.jit
def mean_of_products(left, right, config: tl.constexpr):
    total = left[0] * right[0]
    for chunk in tl.static_range(1, tl.constexpr(config.chunks)):
        total = tl.fma(left[chunk], right[chunk], total)
    return tl.sum(total, 1, keep_dims=True) * (1.0 / config.width)


@triton.jit
def normalised(chunks, spec: tl.constexpr, config: tl.constexpr):
    """The norm of whole rows, without its weight and its bias, and the reciprocals of their deviations."""
    if spec.norm == "layer":
        mean, centred = mean_of(chunks, config), ()
        for chunk in tl.static_range(tl.constexpr(config.chunks)):
            centred += (tl.where(chunk_columns(0, chunk, config) < config.width, chunks[chunk] - mean, 0.0),)
        chunks = centred
    reciprocal, scaled = tl.rsqrt(mean_of_products(chunks, chunks, config) + spec.eps), ()
    for chunk in tl.static_range(tl.constexpr(config.chunks)):
        scaled += (chunks[chunk] * reciprocal,)
    return scaled, reciprocal
