"""Launch rules: every tile size and workspace offset, from the widths, the arithmetic and the chip.

A plan does not depend on N or on the batch.
Tile sizes were measured on an H100 at N = 384 to 1024; other chips get small tiles that fit, untuned.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

ROWS = 64  # weight rows in one product: the height of a warpgroup's matrix instruction
BIAS_COLUMNS = 4  # after each row of the weights' fp32 copy; the first holds its bias
STATUS_WORDS = 32  # for the range checks
PEAKS = 128  # programs that share the search for a mask's largest magnitude
PITCH_STEP = 16  # planes are padded to this, which keeps rows aligned and lets every tile be whole
PRODUCT_TOP = 60000.0  # where the bound of a scaled t is placed
LONG = 2048  # above this N, inference works in pieces. The contraction then dwarfs the second read of x
SHORT = 512  # up to this N, training calls no cuBLAS: the host would take longer over that than the GPU


class Tile(NamedTuple):
    """The tile of a matrix product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}

    def in_plane(self, pitch: int) -> int:
        return -(-pitch // self.rows) * -(-pitch // self.columns)


def contraction_tile(parts: int, capability: int) -> Tile:
    return Tile(128, 128, 64, 4 * parts, 3) if capability == 90 else Tile(64, 64, 32, 4, 3)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Width:
    """A summed axis (C or H), cut into equal chunks."""

    size: int
    chunk: int
    chunks: int
    padded: int
    block: int  # the power of two that covers it
    ahead: int  # weight chunks fetched before they are needed

    def __repr__(self) -> str:  # Triton puts a constant's repr into symbol names and into its cache key
        return f"w{self.size}_{self.chunk}_{self.ahead}"


@dataclass(frozen=True)
class Plan:
    """A compile-time constant of every trimul kernel."""

    dim: Width  # C
    hidden: Width  # H
    scaled: bool  # operands are fp16, scaled to use its range; otherwise bf16 as they come
    parts: int  # 2 where each fp32 operand is the sum of two fp16 halves
    plain_parts: int  # bf16 parts that stand for an fp32 in the backward's layers; 1 where those are in half precision
    gate: str  # "first", "last" or "none"
    gate_from: str  # its logits: stored in "planes" by project, "recomputed" by output, or given as "rows"
    hold_input: bool  # a tile of x stays in registers for its norm, and is not read a second time
    pack_channels: int
    project_tokens: int
    output_tokens: int
    project_registers: int | None
    output_registers: int | None
    stagger_ns: int  # about half of one project program's life; output gains nothing from it

    # Packed rows: left and right (eight projection rows, then their eight gate rows), the gate, the output.
    side_rows: int
    gate_width: int
    gate_row: int
    output_row: int
    rows: int
    part_size: int  # elements in one part of the packed weights

    # Offsets into the fp32 table, which opens with each packed row's scale.
    bias_at: int
    unit_at: int  # [2, H]: what 1.0 in a plane of a or b stands for, before the mask's share
    unscale_at: int  # [H]: what 1.0 in a plane of t stands for
    norm_at: int  # [2, H]: the output norm's weight and bias, where the gate keeps them out of Wo
    affine_at: int  # [2, C] and [2, H]: both norms' weights and biases as they are
    peak_at: int  # [2, PEAKS]
    status_at: int  # [STATUS_WORDS]
    gate_copy_at: int  # where scaled: the output gate's layer in fp32, as it is given
    output_copy_at: int  # the output layer likewise
    planes_at: int  # padded planes: where scaled, one of the tokens' scales; then the masks

    def for_fallback(self) -> Plan:
        """This plan with short chunks of C.

        The tensor cores' truncation grows with a chunk, and a closed gate magnifies it.
        """
        return replace(self, dim=replace(self.dim, chunk=32, chunks=self.dim.padded // 32, ahead=1), hold_input=False)

    def __repr__(self) -> str:
        return "_".join(str(value) for value in vars(self).values())


def _width(size: int, parts: int) -> Width:
    chunk = next((c for c in (128, 64) if round_up(size, c) <= 1.2 * size), 32)
    chunks = -(-size // chunk)
    ahead = max(n for n in range(1, 384 // (chunk * parts) + 1) if chunks % n == 0)
    return Width(size, chunk, chunks, chunk * chunks, 1 << (chunk * chunks - 1).bit_length(), ahead)


def _tokens(most: int, width: Width, parts: int, capability: int) -> int:
    """The number of tokens in a tile.

    The normalised tile stays on chip: in shared memory from sm_90 on, in registers before.
    """
    budget = (96 if capability == 90 else 16) * 1024
    return next((n for n in (128, 64, 32) if n <= most and 2 * n * width.padded * parts <= budget), 16)


def _project_registers(c: Width, parts: int, tokens: int) -> int | None:
    """The input kernel's register limit.

    128 lets four programs share a multiprocessor and 168 three. Wider tiles would spill.
    """
    if c.padded * parts > 256:
        return None
    return 128 if c.padded * parts * tokens <= 128 * 64 else 168


def make_plan(
    dim: int, hidden: int, input_bytes: int, arithmetic: str, gate: str, gate_given: bool, capability: int
) -> Plan:
    """Chooses the plan for these widths and this chip.

    `input_bytes` is the size of an element of x. `arithmetic` is "bf16", "fp16", "tf32" or "fp32".
    """
    parts = 2 if arithmetic == "fp32" else 1
    c, h = _width(dim, parts), _width(hidden, parts)
    if gate == "none" or gate_given:
        gate_from = "rows" if gate_given else "none"
    else:
        gate_from = "recomputed" if gate == "last" and parts == 1 and c.padded <= 128 else "planes"
    light = parts == 1 and c.padded <= 128
    project_tokens = _tokens(128 if light else 64, c, parts, capability)
    gate_width = {"first": hidden, "last": dim, "none": 0}[gate]
    side_rows = round_up(2 * hidden, ROWS)
    output_row = 2 * side_rows + (0 if gate_given else round_up(gate_width, ROWS))
    rows = output_row + round_up(dim, ROWS)
    spare = ROWS * 384  # fetching ahead reads this far past the last row
    unit_at = 2 * rows
    unscale_at = unit_at + side_rows
    norm_at = unscale_at + h.padded
    affine_at = norm_at + 2 * h.padded
    peak_at = affine_at + 2 * (c.padded + h.padded)
    scaled = arithmetic != "bf16"
    gate_copy_at = peak_at + 2 * PEAKS + STATUS_WORDS
    output_copy_at = gate_copy_at + scaled * (output_row - 2 * side_rows) * (c.padded + BIAS_COLUMNS)
    return Plan(
        dim=c,
        hidden=h,
        scaled=scaled,
        parts=parts,
        plain_parts={"fp32": 3, "tf32": 2}.get(arithmetic, 1),
        gate=gate,
        gate_from=gate_from,
        hold_input=c.padded <= (384 if input_bytes == 4 else 128),  # a second read of fp32 would miss L2
        pack_channels=min(32, max(8, 2048 // max(c.block, h.block))),
        project_tokens=project_tokens,
        output_tokens=_tokens(64, h, parts, capability),
        project_registers=_project_registers(c, parts, project_tokens) if capability == 90 else None,
        output_registers=168 if capability == 90 and gate == "first" and parts == 1 and h.chunks == 1 else None,
        stagger_ns=12_000 if capability == 90 else 0,
        side_rows=side_rows,
        gate_width=gate_width,
        gate_row=2 * side_rows,
        output_row=output_row,
        rows=rows,
        part_size=output_row * c.padded + (rows - output_row) * h.padded + spare,
        bias_at=rows,
        unit_at=unit_at,
        unscale_at=unscale_at,
        norm_at=norm_at,
        affine_at=affine_at,
        peak_at=peak_at,
        status_at=peak_at + 2 * PEAKS,
        gate_copy_at=gate_copy_at,
        output_copy_at=output_copy_at,
        planes_at=output_copy_at + scaled * (rows - output_row) * (h.padded + BIAS_COLUMNS),
    )
