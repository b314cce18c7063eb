"""Compile-time structs and tiles for the fusions' configs. The ops' fakes read those, so this needs no Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Kind = tuple[tuple[Any, ...], torch.dtype]  # a tensor's shape and dtype


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


@dataclass(eq=False)  # the interpreter shows a kernel the attributes of dataclasses only
class Constant:
    """A struct that a kernel takes as a `tl.constexpr`. Triton puts its repr into symbol names and its cache key."""

    def __repr__(self) -> str:
        return "_".join(map(str, vars(self).values()))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class MatmulTile(NamedTuple):
    """The tile of a matrix product, and its launch options."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.depth

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}

    def in_plane(self, pitch: int) -> int:
        return -(-pitch // self.rows) * -(-pitch // self.columns)


SMALL_TILE = MatmulTile(64, 64, 32, 4, 2)


def three_parts_tile() -> MatmulTile:
    """Triton 3.8 gives the fp32 operand one more buffer than 3.6 does, and a depth of 64 overflows shared memory."""
    import triton

    return MatmulTile(128, 128, 64 if triton.__version__.startswith("3.6.") else 32, 8, 3)
