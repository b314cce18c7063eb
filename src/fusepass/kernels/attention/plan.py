"""What a kernel is compiled for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from fusepass.kernels.attention.spec import MASKS

SPLIT_FP16_SCALE = 128.0  # fp16 parts hold this multiple of a value, so that small ones keep their bits


@dataclass(frozen=True)
class Side:
    index: int = -1
    along_queries: bool = False
    along_keys: bool = False


@dataclass(frozen=True)
class PlannedStep:
    kind: str
    index: int  # among the form's steps
    side: Side
    inverted: bool
    has_lower: bool
    has_upper: bool
    scaled: bool  # its number is not 1
    joins: bool  # the step before it is a hold
    narrow: bool = False  # it is one of two terms that are added in half precision

    @property
    def has_side(self) -> bool:
        return self.side.index >= 0

    @property
    def is_mask(self) -> bool:
        return self.kind in MASKS


@dataclass(frozen=True)
class Steps:
    """The planned steps: a tuple in a form that Triton leaves alone."""

    items: tuple[PlannedStep, ...]

    @property
    def count(self) -> int:
        return len(self.items)

    @property
    def first(self) -> int:
        """The index of the first step that touches the scores."""
        return next(n for n, step in enumerate(self.items) if step.kind != "hold")

    @property
    def adds(self) -> bool:
        return any(step.kind in ("add", "penalty") for step in self.items)

    def at(self, n: int) -> PlannedStep:
        return self.items[n]


@dataclass(frozen=True)
class Plan:
    unit: int  # of the outer and row strides of q, k, v and tensors like them
    wide: bool  # offsets within one matrix need 64 bits
    dim: int
    value_dim: int
    block_q: int
    block_k: int
    even_q: bool  # the blocks divide the length
    even_k: bool
    stages: int
    edge_stages: int
    part_name: str
    parts: int
    split_fp16: bool
    sides: int
    steps: Steps
    clear_steps: Steps  # what is left of them in a clear block
    late_scale: bool
    rounds: bool  # the model holds its scores in half precision
    sinks: Side
    row_keys: Side
    column_keys: Side
    banded: bool
    listed: bool
    has_clear: bool
    has_edges: bool
    strands: bool  # stranded rows are possible, and need the removed blocks
    may_lift: bool  # the last of the numbers points to whether masked scores stay low
    rank: int = 1  # of the outer axes, once merged
    shared_axis: bool = False  # the heads that share something differ only along the last outer axis
    heads: int = 1  # for each program
    common_sides: int = 0  # a bit for each side that those share
    gated: bool = False  # it runs only if `fusepass_attention_split_fp16` found the data fit, or unfit, for split-fp16
    split_kv: bool = False  # several programs share a query's keys
    saves: bool = False
    unshifted: bool = False  # it first tries the softmax without a maximum

    def without_loop(self, **changes: Any) -> Plan:
        """The plan for a kernel that loops over no blocks, so that it is not built again for each class of length."""
        loop: Any = dict.fromkeys(("even_q", "even_k", "has_clear", "has_edges", "edge_stages", "unshifted"), False)
        return replace(self, **loop | changes)

    @property
    def part_type(self) -> Any:
        return getattr(tl, self.part_name)

    @property
    def absorbs(self) -> bool:
        """Whether a score that is added to fp16's lowest number must vanish in it, as it does in the model."""
        return self.rounds and self.part_name == "float16"

    @property
    def has_sinks(self) -> bool:
        return self.sinks.index >= 0

    @property
    def dropout(self) -> bool:
        return self.row_keys.index >= 0
