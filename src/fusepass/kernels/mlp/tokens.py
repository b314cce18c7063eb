"""Tensors of [..., channels] with any strides, as the kernels read and write them: in tiles of [tokens, channels]."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.runtime.launcher import Unspecialized, unspecialized


class Tokens(NamedTuple):
    """A kernel's argument. Leading axes that follow each other in memory count as one."""

    data: Buffer
    sizes: tuple[int, ...]  # the innermost first
    strides: tuple[int, ...]
    channel_stride: int


def as_tokens(buffer: Buffer, shape: Sequence[int] | None = None) -> Tokens:
    """The buffer, broadcast to `shape`."""
    meta = buffer.meta.expand(shape or buffer.shape)
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(meta.shape[-2::-1], meta.stride()[-2::-1], strict=True):
        if sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size != 1:
            sizes.append(size)
            strides.append(stride)
    sizes, strides, channel_stride = sizes or [1], strides or [0], meta.stride(-1)
    # Only aligned rows can be read in vectors. Any other stride would just multiply the builds.
    aligned = channel_stride == 1 and not any(stride % 16 for stride in strides)
    steps = tuple(strides) if aligned else unspecialized(strides)
    return Tokens(buffer, unspecialized(sizes), steps, 1 if channel_stride == 1 else Unspecialized(channel_stride))


@triton.jit
def token_pointers(tensor, tokens):
    """Where each of these tokens starts."""
    LAST: tl.constexpr = len(tensor.sizes) - 1
    pointers = tensor.data
    for axis in tl.static_range(LAST):
        outer = tokens // tensor.sizes[axis]
        pointers += (tokens - outer * tensor.sizes[axis]).to(tl.int64) * tensor.strides[axis]
        tokens = outer
    return pointers + tokens.to(tl.int64) * tensor.strides[LAST]


@triton.jit
def _pointers(tensor, tokens, channels):
    return token_pointers(tensor, tokens)[:, None] + channels.to(tl.int64)[None, :] * tensor.channel_stride


@triton.jit
def _inside(valid, channels, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    return valid[:, None] if WIDTH == PADDED else valid[:, None] & (channels < WIDTH)[None, :]


@triton.jit
def load_tile(tensor, tokens, valid, channels, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """[tokens, channels], with zeros past the edges. No channel reaches `PADDED`."""
    return tl.load(_pointers(tensor, tokens, channels), _inside(valid, channels, WIDTH, PADDED), 0.0)


@triton.jit
def store_tile(tensor, tokens, valid, channels, values, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    pointers = _pointers(tensor, tokens, channels)
    tl.store(pointers, values.to(tensor.data.dtype.element_ty), _inside(valid, channels, WIDTH, PADDED))


@triton.jit
def store_rows(matrix, rows, valid, channels, values, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Stores a tile into a contiguous [tokens, WIDTH]."""
    pointers = matrix + rows.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    tl.store(pointers, values.to(matrix.dtype.element_ty), _inside(valid, channels, WIDTH, PADDED))


@triton.jit
def store_parts(matrix, rows, valid, channels, parts, WIDTH: tl.constexpr):
    """Stores an operand's parts into a contiguous [tokens, parts, WIDTH], as `fusepass_wgrad` reads an input."""
    for part in tl.static_range(tl.constexpr(len(parts))):
        store_rows(matrix, rows, valid, part * WIDTH + channels, parts[part], len(parts) * WIDTH, len(parts) * WIDTH)
