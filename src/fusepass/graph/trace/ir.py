"""The shadow trace's records: ATen ops and their values, each tied to a node of Dynamo's graph.

Values are in single-assignment form. An in-place op makes a new value, and a view that is read after a write to
its storage is a new value too, made by a nameless op that no query sees through.
"""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

Size = Any  # an int or a SymInt

PROVENANCE = ("stack_trace", "nn_module_stack")  # in a node's meta

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = Path(torch.__file__).parent


@dataclass(eq=False)
class Storage:
    external: bool = False  # the caller can see it
    exposed: bool = False  # an opaque node gets it, and might write to it
    returned: bool = False
    shifted: bool = False  # an input of the graph lies in it, and does not start at its start
    writes: list[Op] = field(default_factory=list)
    states: dict[int, list[Value]] = field(default_factory=lambda: defaultdict(list))  # its values, by writes seen


@dataclass(eq=False, repr=False)
class Value:
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype
    device: torch.device
    plain: bool  # a strided tensor of no subclass
    storage: Storage
    op: Op
    writes_seen: int  # how many of its storage's writes came before it
    handles: list[Node]  # the nodes whose result is this tensor object, in any of its versions
    visible: bool = False  # Dynamo's graph can name it; other values live inside one node
    requires_grad: bool = False
    users: list[Op] = field(default_factory=list)

    @property
    def is_host_scalar(self) -> bool:
        """Such as a numpy number. torch lets it mix with tensors on any device."""
        return not self.shape and self.device.type == "cpu" and self.dtype.is_floating_point

    @property
    def maker(self) -> Op:
        """Its op, or the one before a `detach`, which a trace has after every factory."""
        return self.op.inputs[0].op if self.op.name == "detach" else self.op

    @property
    def earlier(self) -> Value | None:
        """The same tensor object, before a write to it or to another view of its storage."""
        return next((value for value in self.op.inputs[:1] if value.handles is self.handles), None)

    def after(self, writes: Sequence[Op]) -> Value:
        """What this tensor holds after these writes into it. The trace has no such value until something reads it."""
        last, written = writes[-1], [write.outputs[0] for write in writes]
        op = Op(last.index, last.node, inputs=[self, *written], grad_enabled=last.grad_enabled, live=True)
        requires_grad = last.grad_enabled and written[-1].requires_grad
        op.outputs.append(replace(self, op=op, writes_seen=written[-1].writes_seen, requires_grad=requires_grad))
        return op.outputs[0]


@dataclass(eq=False, repr=False)
class Op:
    index: int
    node: Node
    name: str = ""  # the ATen name, without an in-place op's underscore; empty for any other op
    args: dict[str, Any] = field(default_factory=dict)  # by the schema's names, with values for tensors
    defaults: dict[str, Any] = field(default_factory=dict)
    inputs: list[Value] = field(default_factory=list)  # whose contents it reads
    outputs: list[Value] = field(default_factory=list)
    grad_enabled: bool = False
    opaque: bool = False  # it may do anything
    rereads: bool = False  # it stands for its first input as seen after the writes that made the others
    live: bool = False
    communicates: bool = False  # with other ranks

    def bind(self, *names: str) -> tuple[Any, ...] | None:
        """The named arguments, provided that every other one is at its default."""
        for name, value in self.args.items():
            if name not in names and (name not in self.defaults or not _same(value, self.defaults[name])):
                return None
        return tuple(self.args[name] for name in names) if all(name in self.args for name in names) else None

    @property
    def source(self) -> str:
        """The innermost line of the model, as file:line."""
        frames = _FRAME.findall(self.node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if not Path(frame[0]).is_relative_to(_TORCH) and "/einops/" not in frame[0]]
        return ":".join((own or frames)[-1]) if frames else "unknown"


def calls(module: GraphModule) -> list[Node]:
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]


def call_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _same(value: Any, default: Any) -> bool:
    return not isinstance(value, torch.SymInt | torch.SymFloat) and value == default


@dataclass(eq=False)
class Trace:
    module: GraphModule
    ops: list[Op] = field(default_factory=list)
    position: dict[Node, int] = field(default_factory=dict)
    numbers: dict[Any, tuple[Node, int | None]] = field(default_factory=dict)  # expression: first node, and its axis
    opaque: list[Op] = field(default_factory=list)
    saved: dict[Node, list[Value]] = field(default_factory=dict)  # what eager's backward of each node reads
    is_recomputed: bool = False  # it is a checkpoint's body, which eager's backward runs again from its inputs
    sizes_hold: bool = True  # Dynamo guards all that the symbolic sizes say
    forward_mode: bool = False  # tensors may carry tangents

    def opaque_between(self, first: Op, last: Op) -> Op | None:
        after = bisect.bisect_left(self.opaque, first.index, key=lambda op: op.index)
        return next((op for op in self.opaque[after : after + 1] if op.index < last.index), None)

    def overwrite(self, value: Value, result: Value) -> Op | None:
        """The first write that changes `value` while `result` needs it: until its node ends, or until its backward."""
        later = value.storage.writes[value.writes_seen :]
        in_time = later and (result.requires_grad or self.position[later[0].node] <= self.position[result.op.node])
        return later[0] if in_time else None
