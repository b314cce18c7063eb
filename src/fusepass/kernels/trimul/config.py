"""Launch parameters: the kernels' compile-time `Config`, their tiles, and the `Shapes` of what they allocate.

No tile depends on N or on the batch. The forward's were measured on an H100 at N = 384 to 1024, and the backward's at
N = 384 to 768; other chips get small tiles that fit, untuned. The ops' fakes read this file, so it needs no Triton.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusepass.kernels.constants import SMALL_TILE, Constant, Kind, MatmulTile, round_up, three_parts_tile
from fusepass.kernels.trimul.spec import SIDES, BackwardSpec, Spec, is_of_the_front

ROWS = 64  # weight rows in one product: the height of a warpgroup's matrix instruction
BIAS_COLUMNS = 4  # after each row of the weights' fp32 copy; the first holds its bias
STATUS_WORDS = 32  # for the range checks
AMAX_PARTS = 128  # programs that share the search for a mask's largest magnitude
PITCH_STEP = 16  # planes are padded to this, which keeps rows aligned and lets every tile be whole
LONG = 2048  # above this N, inference works in pieces. The contraction then dwarfs the second read of x
SHORT = 512  # up to this N, training calls no cuBLAS: the host would take longer over that than the GPU


@dataclass(eq=False, repr=False)
class Width(Constant):
    """A summed axis (C or H), cut into equal chunks. Kernels take one as `W`."""

    size: int
    chunk: int
    chunks: int
    padded: int
    block: int  # the power of two that covers it
    ahead: int  # weight chunks fetched before they are needed


def _width(size: int, parts: int) -> Width:
    chunk = next((c for c in (128, 64) if round_up(size, c) <= 1.2 * size), 32)
    chunks = -(-size // chunk)
    ahead = max(n for n in range(1, 384 // (chunk * parts) + 1) if chunks % n == 0)
    return Width(size, chunk, chunks, chunk * chunks, 1 << (chunk * chunks - 1).bit_length(), ahead)


def _tokens(most: int, width: Width, parts: int, capability: int) -> int:
    """The tokens in a tile. Its norm stays on chip: in shared memory from sm_90 on, in registers before."""
    budget = (96 if capability == 90 else 16) * 1024
    return next((n for n in (128, 64, 32) if n <= most and 2 * n * width.padded * parts <= budget), 16)


class Config(Constant):
    """The compile-time constants that the kernels share, as `CFG`. `input_bytes` is the size of an element of x."""

    def __init__(self, spec: Spec, dim: int, hidden: int, input_bytes: int, capability: int) -> None:
        self.has_front, self.has_back, self.gate, self.select = spec.has_front, spec.has_back, spec.gate, spec.select
        self.masks = len(spec.masks)  # 1 where a and b share theirs
        self.scaled = spec.arithmetic != "bf16"  # operands are fp16, scaled to use its range; otherwise bf16
        self.parts = parts = 2 if spec.arithmetic == "fp32" else 1  # 2 for split-fp16: a high and a low half
        self.plain_parts = {"fp32": 3, "tf32": 2}.get(spec.arithmetic, 1)  # bf16 parts in the backward's layers
        self.dt_parts = parts + self.scaled  # of t's gradient. A model in fp16 may contract in fp32, and need its range
        self.dim = c = _width(dim, parts)
        self.hidden = h = _width(hidden, parts)

        # The output gate's logits are given as "rows", "recomputed" from x, or stored in "planes" beside a and b.
        light = parts == 1 and c.padded <= 128
        if "logits" in spec.names:
            self.gate_from = "rows"
        elif spec.gate == "none":
            self.gate_from = "none"
        else:
            self.gate_from = "recomputed" if spec.gate == "last" and light else "planes"

        # Whether a tile of x stays in registers for its norm. A second read of fp32 would miss L2.
        self.hold_input = c.padded <= (384 if input_bytes == 4 else 128)
        self.pack_channels = min(32, max(8, 2048 // max(c.block, h.block)))
        self.in_tokens = _tokens(128 if light else 64, c, parts, capability)
        self.out_tokens = _tokens(64, h, parts, capability)

        # Packed rows: left and right (eight projection rows, then their eight gate rows), the gate, the output.
        self.gate_width = {"first": hidden, "last": dim, "none": 0}[spec.gate]
        self.side_rows = round_up(2 * hidden, ROWS)
        self.gate_rows = 0 if self.gate_from == "rows" else round_up(self.gate_width, ROWS)
        self.output_rows = round_up(dim, ROWS)
        self.gate_row = 2 * self.side_rows
        self.output_row = self.gate_row + self.gate_rows
        spare = ROWS * 384  # fetching ahead reads this far past the last row
        self.part_size = self.output_row * c.padded + self.output_rows * h.padded + spare  # of the packed weights

        # Offsets into the fp32 table, which opens with each packed row's scale and then its bias.
        self.bias_at = self.output_row + self.output_rows
        self.unit_at = 2 * self.bias_at  # [2, H]: what 1.0 in a plane of a or b stands for, before the mask's share
        self.unscale_at = self.unit_at + self.side_rows  # [H]: what 1.0 in a plane of t stands for
        self.norm_at = self.unscale_at + h.padded  # [2, H]: t's γ and β, where the gate keeps them out of Wo
        self.affine_at = self.norm_at + 2 * h.padded  # [2, C] and [2, H]: both norms' γ and β as they are
        self.amax_at = self.affine_at + 2 * (c.padded + h.padded)  # [2, AMAX_PARTS]
        self.status_at = self.amax_at + 2 * AMAX_PARTS
        # Where scaled, the fallback has the gate's layer and the output layer in fp32, as they are given.
        self.gate_copy_at = self.status_at + STATUS_WORDS
        self.output_copy_at = self.gate_copy_at + self.scaled * self.gate_rows * (c.padded + BIAS_COLUMNS)
        # Planes: where scaled, one of the tokens' scales; then the masks.
        self.planes_at = self.output_copy_at + self.scaled * self.output_rows * (h.padded + BIAS_COLUMNS)

    def for_fallback(self) -> "Config":
        """A copy with short chunks of C. The tensor cores' truncation grows with one; a closed gate magnifies it."""
        config = copy.copy(self)
        config.dim, config.hold_input = replace(self.dim, chunk=32, chunks=self.dim.padded // 32, ahead=1), False
        return config


# Register limits on sm_90: 128 lets four programs share a multiprocessor, and 168 three. Wider tiles would spill.
def in_fwd_registers(config: Config) -> int | None:
    width = config.dim.padded * config.parts
    if width > 256:
        return None
    return 128 if width * config.in_tokens <= 128 * 64 else 168


def in_bwd_registers(config: Config) -> int | None:
    return 168 if config.parts == 1 and config.dim.padded <= 256 else None


def out_registers(config: Config) -> int | None:
    return 168 if config.parts == 1 and config.hidden.chunks == 1 else None


def bmm_fwd_tile(config: Config, capability: int) -> MatmulTile:
    return MatmulTile(128, 128, 64, 4 * config.parts, 3) if capability == 90 else MatmulTile(64, 64, 32, 4, 3)


def bmm_bwd_tile(config: Config, capability: int) -> MatmulTile:
    by_parts = {1: MatmulTile(128, 128, 64, 4, 3), 2: MatmulTile(128, 128, 32, 8, 3, 128), 3: three_parts_tile()}
    return by_parts[config.dt_parts] if capability == 90 else SMALL_TILE


def layer_norm_bwd_tile(width: Width, config: Config, capability: int) -> MatmulTile:
    """The tile of `fusepass_trimul_layer_norm_bwd`, whose rows are tokens. A token that fits it is written once."""
    one_part = MatmulTile(64, 256, 64, 8, 3) if 128 < width.size <= 256 else MatmulTile(64, 128, 32, 4, 5)
    by_parts = {1: one_part, 2: MatmulTile(64, 128, 32, 4, 4), 3: MatmulTile(64, 128, 16, 4, 5)}
    tile = by_parts[config.plain_parts] if capability == 90 else SMALL_TILE
    return tile._replace(columns=min(tile.columns, width.block))


class Sizes(NamedTuple):
    """The sizes of one call. The leading ones and N may be symbolic."""

    leading: Sequence[Any]
    n: Any
    dim: int
    hidden: int


def sizes_of(spec: Spec, tensors: Sequence[Any]) -> Sizes:
    """Reads the sizes from an op's tensors. The first is [..., N, N, C] or [..., H, N, N]."""
    first = tensors[0].shape
    if isinstance(spec, BackwardSpec):
        dim, hidden = spec.dim, spec.hidden
    elif spec.has_front:
        dim, hidden = first[-1], tensors[spec.names.index("left_weight")].shape[0]
    else:
        dim, hidden = tensors[spec.names.index("out_weight")].shape[0], first[-3]
    return Sizes(first[:-3], first[-2], int(dim), int(hidden))


class Shapes:
    """The shapes and dtypes of what one call allocates. None depends on `input_bytes` or on the chip."""

    def __init__(self, spec: Spec, sizes: Sizes, input_bytes: int = 0, capability: int = 90) -> None:
        self.spec = spec
        self.leading, self.n, self.dim, self.hidden = sizes
        self.config = Config(spec, self.dim, self.hidden, input_bytes, capability)
        self.batch = math.prod(self.leading)
        self.pitch = round_up(self.n, PITCH_STEP) if spec.has_front else self.n
        self.area = self.pitch * self.pitch
        self.operand_dtype = torch.float16 if self.config.scaled else torch.bfloat16
        self.product_dtype = torch.float32 if self.config.parts == 2 else self.operand_dtype
        self.plain_dtype = torch.float16 if spec.working == torch.float16 else torch.bfloat16

    def pairs_shape(self, width: int) -> tuple[Any, ...]:
        return (*self.leading, self.n, self.n, width)

    def planes_shape(self, count: int) -> tuple[Any, ...]:
        return (self.batch * count, self.pitch, self.pitch)

    def result_kind(self) -> Kind:
        shape = self.pairs_shape(self.dim) if self.spec.has_back else (*self.leading, self.hidden, self.n, self.n)
        return shape, self.spec.dtype

    def saved_kinds(self) -> dict[str, Kind]:
        """What the forward leaves for the backward."""
        config = self.config
        planes = config.has_front * (config.scaled + config.masks) * self.batch * self.area
        kinds: dict[str, Kind] = {
            "weights": ((config.parts * config.part_size,), self.operand_dtype),
            "table": ((config.planes_at + planes,), torch.float32),
            "plain": ((config.plain_parts * config.part_size,), self.plain_dtype),
        }
        if config.has_front:
            kinds["a"] = kinds["b"] = self.planes_shape(config.parts * self.hidden), self.operand_dtype
        if config.has_front and config.has_back:
            kinds["t"] = self.planes_shape(self.hidden), self.product_dtype
        if config.gate_from == "planes":
            kinds["logits"] = self.planes_shape(config.gate_width), self.product_dtype
        return kinds

    def gradient_kinds(self, half: BackwardSpec) -> dict[str, Kind]:
        """What this half of the backward gives: the wanted gradients, and from the first what the second needs."""
        dim, hidden, gate_width = self.dim, self.hidden, self.config.gate_width
        shapes = {"x": self.pairs_shape(dim), "t": (*self.leading, hidden, self.n, self.n)}
        layers = dict.fromkeys(SIDES, (hidden, dim)) | {"gate": (gate_width, dim), "out": (dim, hidden)}
        for name, shape in (layers | {"norm": (dim,), "out_norm": (hidden,)}).items():
            shapes |= {f"{name}_weight": shape, f"{name}_bias": shape[:1]}
        wanted = dict(half.wanted)
        ours = [name for name in wanted if name in shapes and is_of_the_front(name) != half.is_first]
        kinds = {name: (shapes[name], wanted[name]) for name in ours}
        goes_on = half.is_first and any(map(is_of_the_front, wanted))
        if goes_on:
            kinds["a"] = kinds["b"] = self.planes_shape(hidden), torch.float32 if self.config.scaled else torch.bfloat16
        if gate_width and (goes_on or (half.is_first and "logits" in wanted)):
            kinds["logits"] = self.pairs_shape(gate_width), self.spec.working
        return kinds
