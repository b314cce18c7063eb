"""The backward's launch rules. They do not depend on N or on the batch.

Tile sizes were measured on an H100 at N = 384 and 768; other chips get small tiles that fit, untuned.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fusepass.kernels.trimul.plan import Plan, Width


class Tile(NamedTuple):
    """Of a matrix product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


@dataclass(frozen=True)
class Norm:
    """A compile-time constant of `unnormalize`."""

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


def ungate_output(plan: Plan, capability: int) -> tuple[int, int | None]:
    """Tokens and registers."""
    return plan.output_tokens, None


def ungate_sides(plan: Plan, capability: int) -> tuple[int, int | None]:
    return min(plan.project_tokens, 64), None


def unnormalize(width: Width, to_input: bool, plan: Plan, capability: int) -> Tile:
    """Its rows are tokens."""
    tile = Tile(64, 128, 64 if plan.plain_parts == 1 else 32, 4, 3) if capability == 90 else _SMALL
    return tile._replace(columns=min(tile.columns, width.block))


def weigh(width: Width, plan: Plan, capability: int) -> tuple[Tile, int]:
    """Also the programs to aim for on one multiprocessor."""
    tile = Tile(128, 128, 64 if plan.plain_parts == 1 else 32, 8, 4) if capability == 90 else _SMALL
    return tile._replace(columns=min(tile.columns, width.block)), 1


def uncontract(parts: int, capability: int) -> Tile:
    return Tile(128, 128, 32, 8, 3) if capability == 90 else _SMALL
