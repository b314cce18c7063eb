"""The shadow trace's records: ATen ops and their values, each tied to a node of Dynamo's graph.

Values are in single-assignment form. An in-place op makes a new value, and a view that is read after a write to its
storage is a new value too, made by a nameless op that no query sees through:

    y = x[:2]      y0 = slice(x0)
    x.mul_(2)      x1 = mul(x0, 2)           the first write to the storage that x and y share
    y.sin()        y1 = (rereads y0, x1)     y0 and y1 have the same `handles`
                   z0 = sin(y1)
"""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

Size = Any  # an int or a SymInt

PROVENANCE = ("stack_trace", "nn_module_stack")  # in a node's meta

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = Path(torch.__file__).parent


@dataclass(eq=False)
class Storage:
    """The memory that a tensor and all its views share: who can see it, and which ops write it."""

    external: bool = False  # the caller can see it
    exposed: bool = False  # an opaque node gets it, and might write to it
    returned: bool = False  # a result of the graph lies in it
    shifted: bool = False  # an input of the graph lies in it, and does not start at its start
    writes: list[Op] = field(default_factory=list)  # in order
    states: dict[int, list[Value]] = field(default_factory=lambda: defaultdict(list))  # its values, by writes seen


@dataclass(eq=False, repr=False)
class Value:
    """A tensor between two writes to its storage: its layout, the op that made it, and the ops that read it."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype
    device: torch.device
    plain: bool  # a strided tensor of no subclass
    storage: Storage
    op: Op  # that made it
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
        """The op that made it, or the one before a `detach`, which a trace has after every factory."""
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
    """One ATen call in the trace. A node of Dynamo's graph may run several: `F.linear` is a `t` and an `addmm`.

    The graph's inputs and output, and nodes that cannot be looked into, are ops too. They have no `name`.
    """

    index: int  # in `Trace.ops`
    node: Node  # of Dynamo's graph, which ran it
    name: str = ""  # the ATen name, without an in-place op's underscore; empty for any other op
    args: dict[str, Any] = field(default_factory=dict)  # by the schema's names, with values for tensors
    defaults: dict[str, Any] = field(default_factory=dict)  # the schema's
    inputs: list[Value] = field(default_factory=list)  # whose contents it reads
    outputs: list[Value] = field(default_factory=list)
    grad_enabled: bool = False
    opaque: bool = False  # it may do anything
    rereads: bool = False  # it stands for its first input as seen after the writes that made the others
    live: bool = False  # a result or a side effect of the graph depends on it
    communicates: bool = False  # with other ranks

    def bind(self, *names: str) -> tuple[Any, ...] | None:
        """The named arguments, or None unless every other one is at its default.

        So `bind("self", "other")` accepts `a + b`, and not `torch.add(a, b, alpha=2)`.
        """
        for name, value in self.args.items():
            if name not in names and (name not in self.defaults or not _is_default(value, self.defaults[name])):
                return None
        return tuple(self.args[name] for name in names) if all(name in self.args for name in names) else None

    @property
    def source(self) -> str:
        """The innermost line of the model that led to it, as file:line."""
        frames = _FRAME.findall(self.node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if not Path(frame[0]).is_relative_to(_TORCH) and "/einops/" not in frame[0]]
        return ":".join((own or frames)[-1]) if frames else "unknown"


class NumberSource(NamedTuple):
    """Where Dynamo's graph has a symbolic number: as a node's result, or as the size of an axis of that."""

    node: Node
    axis: int | None = None


@dataclass(eq=False)
class Trace:
    """The shadow trace of one graph: its ATen ops in the order in which they ran.

    Patterns match on the trace, where all spellings of a computation look alike. The edit is then made to `module`,
    which Dynamo gave us, through each op's `node`.
    """

    module: GraphModule
    ops: list[Op] = field(default_factory=list)
    position: dict[Node, int] = field(default_factory=dict)  # in the graph, before any edit
    numbers: dict[Any, NumberSource] = field(default_factory=dict)  # the first for each sympy expression
    opaque: list[Op] = field(default_factory=list)
    saved: dict[Node, list[Value]] = field(default_factory=dict)  # what eager's backward of each node reads
    is_recomputed: bool = False  # it is a checkpoint's body, which eager's backward runs again from its inputs
    sizes_hold: bool = True  # Dynamo guards all that the symbolic sizes say
    forward_mode: bool = False  # tensors may carry tangents

    def opaque_between(self, first: Op, last: Op) -> Op | None:
        """The first opaque op from `first` on, if it comes before `last`."""
        after = bisect.bisect_left(self.opaque, first.index, key=lambda op: op.index)
        return next((op for op in self.opaque[after : after + 1] if op.index < last.index), None)

    def overwrite(self, value: Value, result: Value) -> Op | None:
        """The first write that changes `value` while `result` needs it: until its node ends, or until its backward."""
        later = value.storage.writes[value.writes_seen :]
        in_time = later and (result.requires_grad or self.position[later[0].node] <= self.position[result.op.node])
        return later[0] if in_time else None


def calls(module: GraphModule) -> list[Node]:
    """The nodes that call something, also in the module's bodies, such as checkpointed regions."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]


def call_name(node: Node) -> str:
    """The name of the function, method or op that a node calls, without an op's overload."""
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _is_default(value: Any, default: Any) -> bool:
    """A symbolic number never counts as a default, since it may change."""
    return not isinstance(value, torch.SymInt | torch.SymFloat) and value == default
