"""The backward's launch rules. They do not depend on N or on the batch.

Tile sizes were measured on an H100 at N = 384 to 768; other chips get small tiles that fit, untuned.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton

from fusepass.kernels.trimul.plan import Plan, Tile, Width


@dataclass(frozen=True)
class Norm:
    """A compile-time constant of `fusepass_trimul_layer_norm_bwd`."""

    to_input: bool  # otherwise to t
    ours: bool  # t comes from `contract`
    result_parts: int
    size: int
    padded: int
    tokens: int
    chunk: int
    depth: int

    def __repr__(self) -> str:
        return "_".join(str(int(value)) for value in vars(self).values())


_SMALL = Tile(64, 64, 32, 4, 2)
# Triton 3.8 gives the fp32 operand one more buffer than 3.6 does, and then a depth of 64 overflows shared memory.
_THREE_PARTS = Tile(128, 128, 64 if triton.__version__.startswith("3.6.") else 32, 8, 3)


def out_gate_bwd(plan: Plan, capability: int) -> tuple[int, int | None]:
    """That kernel's tokens per tile and its register limit. 168 lets three programs share a multiprocessor."""
    light = plan.parts == 1 and plan.hidden.chunks == 1
    return plan.output_tokens, 168 if capability == 90 and light else None


def in_gate_bwd(plan: Plan, capability: int) -> tuple[int, int | None]:
    light = plan.parts == 1 and plan.dim.padded <= 256
    return min(plan.project_tokens, 64), 168 if capability == 90 and light else None


def layer_norm_bwd(width: Width, plan: Plan, capability: int) -> Tile:
    """That kernel's tile, whose rows are tokens. A token that fits one tile is written once."""
    if capability != 90:
        tile = _SMALL
    elif plan.plain_parts > 1:
        tile = Tile(64, 128, 32, 4, 4) if plan.plain_parts == 2 else Tile(64, 128, 16, 4, 5)
    else:
        tile = Tile(64, 256, 64, 8, 3) if 128 < width.size <= 256 else Tile(64, 128, 32, 4, 5)
    return tile._replace(columns=min(tile.columns, width.block))


def wgrad(width: Width, plan: Plan, capability: int) -> Tile:
    if capability != 90:
        tile = _SMALL
    else:
        tile = [Tile(128, 128, 64, 4, 4), Tile(128, 128, 64, 8, 3), _THREE_PARTS][plan.plain_parts - 1]
    return tile._replace(columns=min(tile.columns, width.block))


def bmm_bwd(parts: int, capability: int) -> Tile:
    if capability != 90:
        return _SMALL
    return [Tile(128, 128, 64, 4, 3), Tile(128, 128, 32, 8, 3, 128), _THREE_PARTS][parts - 1]
