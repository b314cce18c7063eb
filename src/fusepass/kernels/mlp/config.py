"""Launch parameters: the kernels' compile-time `Config`, their tiles, and the shapes of what they allocate.

No tile depends on the number of tokens. The ops' fakes read this file, so it needs no Triton.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fusepass._torch import symbolic
from fusepass._torch.strides import dense_strides, order_of
from fusepass.kernels.constants import Constant, Kind, round_up
from fusepass.kernels.mlp.spec import BackwardSpec, Spec

STEP = 64  # each layer's rows are padded to a multiple of this, which every chunk divides
WAVE = 128  # tokens that a multiprocessor works on at a time in the backward. Every tile divides it
WORKSPACE = 5  # the backward's hidden tensors take at most this many times x's elements,
LEAST_WORKSPACE = 64 << 20  # or this many bytes


def _block(size: int) -> int:
    """The power of two that covers a width, and is wide enough for the tensor cores."""
    return max(16, 1 << (size - 1).bit_length())


def first_rows(spec: Spec) -> list[int]:
    """Where each layer starts among the packed rows, and where the last one ends."""
    return list(itertools.accumulate((round_up(layer.height, STEP) for layer in spec.layers), initial=0))


class Config(Constant):
    """The compile-time constants that the kernels share, as `CFG`.

    The packed weights hold the layers' rows as [rows, padded], and then Wdᵀ as [padded_hidden, padded_out], once for
    each part. The fp32 table holds the vectors.
    """

    def __init__(self, spec: Spec) -> None:
        self.norm, self.activation = spec.norm, spec.activation
        self.parts = 1 if spec.working != torch.float32 else 3 if spec.precision == "highest" else 2
        self.dim, self.padded = spec.dim, _block(spec.dim)
        self.rows = first_rows(spec)[-1]
        self.biases = any(f"{layer.name}_bias" in spec.names for layer in spec.layers)

        self.v_from = "layer" if "value_weight" in spec.names else "tensor" if "value" in spec.names else "none"
        self.hidden = spec.layers[0].height if spec.out else 0
        self.padded_hidden = round_up(self.hidden, STEP)
        self.out, self.padded_out = spec.out, _block(spec.out)
        self.has_down_bias, self.has_scale = "down_bias" in spec.names, "scale" in spec.names
        self.keeps_tokens = spec.keeps_tokens
        self.down_at = self.rows * self.padded
        self.part_size = self.down_at + self.padded_hidden * self.padded_out

        # The table opens with the norm's weight and its bias.
        self.biases_at = 2 * self.padded  # one for each packed row
        self.down_bias_at = self.biases_at + self.rows
        self.scale_at = self.down_bias_at + self.padded_out

        # A Gluon kernel's sums for the gradients lie like the weights, with Wd for Wdᵀ, and then like the table.
        self.share_size = self.part_size + self.scale_at


def operand_dtype(spec: Spec) -> torch.dtype:
    """The dtype of the parts that the tensor cores multiply."""
    return torch.float16 if spec.working == torch.float16 else torch.bfloat16


def packed_kinds(spec: Spec) -> list[Kind]:
    """The packed weights and the table."""
    config = Config(spec)
    weights = (config.parts * config.part_size,), operand_dtype(spec)
    return [weights, ((config.scale_at + config.padded_out,), torch.float32)]


class Layout(NamedTuple):
    """A tensor to allocate. Its sizes may be symbolic."""

    shape: Sequence[Any]
    dtype: torch.dtype
    strides: Sequence[Any]


def _layout(shape: Sequence[Any], dtype: torch.dtype, order: Sequence[int] = ()) -> Layout:
    return Layout(shape, dtype, dense_strides(shape, order or range(len(shape))))


def result_layouts(spec: Spec, leading: Sequence[Any]) -> list[Layout]:
    if spec.out:
        return [_layout((*leading, spec.out), spec.dtype)]
    by_channel = len(leading), *range(len(leading))
    return [_layout((*leading, layer.height), spec.dtype, by_channel * layer.is_narrow) for layer in spec.layers]


def gradient_layouts(spec: BackwardSpec, given: Mapping[str, Any]) -> dict[str, Layout]:
    """What the backward gives. The tokens of x's and the value's gradients are in the order of their own in memory."""
    shapes: dict[str, tuple[int, ...]] = {"norm_weight": (spec.dim,), "norm_bias": (spec.dim,)}
    shapes |= {"down_weight": (spec.out, spec.layers[0].height), "down_bias": (spec.out,)}
    for name, height in spec.layers:
        shapes |= {f"{name}_weight": (height, spec.dim), f"{name}_bias": (height,)}

    def like(tensor: Any, dtype: torch.dtype) -> Layout:
        *leading, _ = map(symbolic.hint, tensor.stride())
        return _layout(tensor.shape, dtype, [*order_of(leading), len(leading)])

    return {
        name: like(given[name], dtype) if name in given else _layout(shapes[name], dtype) for name, dtype in spec.wanted
    }


class Tile(NamedTuple):
    """The tokens of one program, the packed rows that it takes at a time, and its launch options."""

    tokens: int
    chunk: int
    warps: int
    stages: int
    registers: int | None = None

    def norm_sums(self, plan: Any, tokens: int) -> int:
        """How many partial sums a backward gives for the norm's parameters."""
        return -(-tokens // self.tokens)

    def launch(self, plan: Any, kernel: Any, tokens: int, *args: Any) -> None:
        """Adds a launch with a program for each tile of so many `tokens`. The kernel takes the tile's sizes last."""
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        plan.launch(kernel, (-(-tokens // self.tokens),), *args, self.tokens, self.chunk, **options)


def _tile(config: Config, capability: int, light: Tile, double: Tile) -> Tile:
    """The tile for sm_90, measured on an H200, by how many 16-bit numbers a token is: up to 128, or up to 256.

    Heavier tokens, and other chips, get small tiles that fit.
    """
    load = max(config.padded, config.padded_out) * config.parts
    if capability == 90 and load <= 384:
        return light if load <= 128 and config.parts == 1 else double if load <= 256 else Tile(64, 32, 4, 2)
    if load <= 256:
        return Tile(64, 32, 4, 2) if load <= 128 else Tile(32, 16, 4, 2)
    return Tile(16, 16, 4, 1)


def forward_tile(config: Config, capability: int) -> Tile:
    return _tile(config, capability, Tile(64, 32, 4, 2, 168), Tile(128, 32, 8, 3))


def backward_tile(config: Config, capability: int) -> Tile:
    double = Tile(128, 16, 8, 3) if config.parts == 1 else Tile(64, 32, 4, 2)
    tile = _tile(config, capability, Tile(64, 32, 4, 3), double)
    return tile._replace(chunk=16) if config.parts == 3 else tile  # it holds three layers' chunks at once


def projections_tile(config: Config, capability: int) -> Tile:
    return _tile(config, capability, Tile(64, 64, 4, 2, 128), Tile(64, 32, 4, 2))


def projections_backward_tile(config: Config, capability: int) -> Tile:
    return _tile(config, capability, Tile(64, 32, 4, 4, 168), Tile(64, 32, 4, 2))
