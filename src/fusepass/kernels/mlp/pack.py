"""Copies the parameters, in one launch, into the layout that `Config` describes: padded, cast, and split into parts."""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from fusepass.kernels.constants import Constant
from fusepass.kernels.mlp.config import Config, first_rows, packed_kinds
from fusepass.kernels.mlp.spec import Spec
from fusepass.kernels.parts import split
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan

_BLOCK = tl.constexpr(1024)


@dataclass(eq=False, repr=False)
class _Region(Constant):
    """The place of one matrix in the weights, or of one vector, as a single row, in the table."""

    start: int
    padded_rows: int
    padded_columns: int
    in_table: bool = False
    fill: int = 0  # stands for a parameter that is absent
    rows: int = 0  # these four describe the parameter
    columns: int = 0
    row_stride: int = 0
    column_stride: int = 0


@triton.jit
def _copy(source, weights, table, R: tl.constexpr, CFG: tl.constexpr):
    element = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    row, column, inside = (
        element // R.padded_columns,
        element % R.padded_columns,
        element < R.padded_rows * R.padded_columns,
    )
    offsets = row.to(tl.int64) * R.row_stride + column.to(tl.int64) * R.column_stride
    if R.rows == 0:
        values = tl.full((_BLOCK,), R.fill, tl.float32)
    else:
        values = tl.load(source + offsets, (row < R.rows) & (column < R.columns), 0.0).to(tl.float32)
    if R.in_table:
        tl.store(table + R.start + element, values, inside)
    else:
        parts = split(values, weights.dtype.element_ty, CFG.parts, CLAMP=True)
        for part in tl.static_range(tl.constexpr(CFG.parts)):
            tl.store(weights + part * CFG.part_size + R.start + element, parts[part], inside)


@triton.jit
def fusepass_mlp_pack(sources, weights, table, REGIONS: tl.constexpr, CFG: tl.constexpr):
    """Each row of the grid fills one of the regions."""
    for job in tl.static_range(tl.constexpr(len(sources))):
        if tl.program_id(1) == job:
            _copy(sources[job], weights, table, tl.constexpr(REGIONS[job]), CFG)


def _regions(spec: Spec, config: Config) -> dict[str, _Region]:
    regions = {
        "norm_weight": _Region(0, 1, config.padded, True, fill=1),
        "norm_bias": _Region(config.padded, 1, config.padded, True),
    }
    starts = first_rows(spec)
    for layer, start, end in zip(spec.layers, starts, starts[1:], strict=False):
        regions[f"{layer.name}_weight"] = _Region(start * config.padded, end - start, config.padded)
        regions[f"{layer.name}_bias"] = _Region(config.biases_at + start, 1, end - start, True)
    regions["down_weight"] = _Region(config.down_at, config.padded_hidden, config.padded_out)
    regions["down_bias"] = _Region(config.down_bias_at, 1, config.padded_out, True)
    regions["scale"] = _Region(config.scale_at, 1, config.padded_out, True, fill=1)
    return regions


def pack(plan: LaunchPlan, given: Mapping[str, Buffer], spec: Spec, config: Config) -> tuple[Buffer, Buffer]:
    """Gives the packed weights and the table."""
    weights, table = (plan.empty(*kind) for kind in packed_kinds(spec))
    regions = _regions(spec, config)
    for name in regions.keys() & given.keys():
        region, meta = regions[name], given[name].meta
        matrix = meta[None] if region.in_table else meta.T if name == "down_weight" else meta
        (region.rows, region.columns), (region.row_stride, region.column_stride) = matrix.shape, matrix.stride()
    sources = tuple(given.get(name, table) for name in regions)
    blocks = max(triton.cdiv(region.padded_rows * region.padded_columns, _BLOCK.value) for region in regions.values())
    plan.launch(fusepass_mlp_pack, (blocks, len(regions)), sources, weights, table, tuple(regions.values()), config)
    return weights, table
