"""The nodes of Dynamo's graph that one site replaces, and the same site as two small graphs: eager and fused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fusepass._torch import dynamo_graph, pytree
from fusepass.graph.match.equivalence import REPEATABLE
from fusepass.graph.match.terms import MOVES
from fusepass.graph.rewrite.legality import Legal
from fusepass.graph.trace.ir import Op, Trace, Value

Autocast = torch.dtype | None


class Region:
    def __init__(self, legal: Legal, trace: Trace) -> None:
        self.legal, self.root = legal, legal.fusion.root.value
        results = [legal.replacement.target] if legal.replacement.target else legal.fusion.roots
        self.results = [term.value.handles[0] for term in results]
        self._ops: dict[fx.Node, list[Op]] = defaultdict(list)
        for op in trace.ops:
            if not op.rereads:
                self._ops[op.node].append(op)
        working = {op.node for op in self._widened() if not op.rereads and op.node.op.startswith("call_")}
        reached = set(working)
        for node in trace.position:  # such as `contiguous`, which may give back its argument without running an op
            if not self._ops[node] and not reached.isdisjoint(node.all_input_nodes) and _holds_tensors(node):
                reached.add(node)
        self.nodes = sorted(_with_ancestors([*working, *self.results], reached), key=trace.position.__getitem__)
        sources = legal.replacement.sources.items()
        self.sources = {own: (s.handles[0], None) if isinstance(s, Value) else s for own, s in sources}

    def _widened(self) -> set[Op]:
        """Inputs become separate tensors. So where writes or gradients meet in one, go back to that one."""
        ops = set(self.legal.covered)
        written = {value.storage for op in ops for value in op.outputs if op in value.storage.writes}
        repeats = any(term.value.requires_grad for term in self.legal.fusion.deduced)
        pending = [value for op in ops for value in op.inputs]
        while pending:
            value = pending.pop()
            through = REPEATABLE if repeats and value.requires_grad else MOVES if value.storage in written else ()
            own = self._ops[value.op.node]
            repeatable = all(op.name in through and op.grad_enabled == self.root.op.grad_enabled for op in own)
            if value.op in own and value.op not in ops and repeatable:
                ops.update(own)
                pending += (source for op in own for source in op.inputs)
        return ops

    def eager(self, given: Mapping[fx.Node, Any], count: int, modes: Mapping[fx.Node, Autocast]) -> fx.GraphModule:
        """A function of `count` tensors. `given` has what each outside node gave, with a `Slot` for each tensor."""
        builder = _Builder(given, count, self.root.device.type)
        for node in self.nodes:
            builder.copy(node, modes[node])
        return builder.finish([builder.value(node) for node in self.results])

    def fused(self, given: Mapping[fx.Node, Any], count: int, modes: Mapping[fx.Node, Autocast]) -> fx.GraphModule:
        builder, replacement = _Builder(given, count, self.root.device.type), self.legal.replacement
        for node in filter(self._behind_the_operands().__contains__, self.nodes):
            builder.copy(node, modes[node])
        for node in replacement.graph.nodes:
            if node in self.sources:
                source, axis = self.sources[node]
                value = builder.value(source)
                builder.copies[node] = value if axis is None else builder.graph.call_method("size", (value, axis))
            else:
                builder.copy(node, modes[self.root.op.node])
        return builder.finish(list(map(builder.value, self.results if replacement.target else replacement.results)))

    def _behind_the_operands(self) -> set[fx.Node]:
        """The nodes that still run when it is fused. Writes are no edges of the graph, but are edges of the trace."""
        inside, ops = set(self.nodes), set()
        pending = [leaf.value.op for leaf in self.legal.replacement.leaves]
        while pending:
            if (op := pending.pop()) not in ops and (op.rereads or op.node in inside):
                ops.add(op)
                pending += (value.op for value in op.inputs)
        operands = [source for source, _ in self.sources.values()]
        return _with_ancestors([*operands, *(op.node for op in ops if not op.rereads)], inside)


def _holds_tensors(node: fx.Node) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(dynamo_graph.example_value(node)))


def _with_ancestors(nodes: Iterable[fx.Node], within: Collection[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) in within and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


class Slot(int):
    """The position of a tensor among a small graph's arguments."""


class _Builder:
    def __init__(self, given: Mapping[fx.Node, Any], count: int, device_type: str) -> None:
        self.graph = fx.Graph()
        inputs = [self.graph.placeholder(f"input_{at}") for at in range(count)]
        place: Callable[[Any], Any] = lambda leaf: inputs[leaf] if isinstance(leaf, Slot) else leaf  # noqa: E731
        self.copies = {node: pytree.tree_map(place, value) for node, value in given.items()}
        self._device_type = device_type
        self._mode: Autocast = None

    def value(self, node: fx.Node) -> Any:
        return self.copies[node]

    def copy(self, node: fx.Node, mode: Autocast) -> None:
        self._switch(mode)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)
        self.copies[node] = self.graph.create_node(node.op, node.target, args, kwargs)

    def _switch(self, mode: Autocast) -> None:
        if mode != self._mode:
            self._mode = mode
            self.graph.call_function(
                set_autocast, (self._device_type, mode, torch.get_autocast_dtype(self._device_type))
            )

    def finish(self, results: list[fx.Node]) -> fx.GraphModule:
        self._switch(None)
        self.graph.output(tuple(results))
        return fx.GraphModule({}, self.graph)


def set_autocast(device_type: str, mode: Autocast, default: torch.dtype) -> None:
    torch.set_autocast_enabled(device_type, mode is not None)
    torch.set_autocast_dtype(device_type, mode or default)
