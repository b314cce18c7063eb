"""Cuts one site out of Dynamo's graph, as two small graphs of the same inputs: the eager one and the fused one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fusepass._torch import dynamo_graph, pytree
from fusepass.graph.match.equivalence import REPEATABLE
from fusepass.graph.match.terms import MOVES
from fusepass.graph.rewrite.legality import Legal
from fusepass.graph.trace.ir import Op, Trace, Value
from fusepass.tools.verify.comparison import Input

Autocast = torch.dtype | None  # None if it is off


class Subgraph:
    """The `nodes` of Dynamo's graph that a fusion replaces, in their order, and those that give its `results`."""

    def __init__(self, legal: Legal, trace: Trace) -> None:
        self.legal, self.root = legal, legal.fusion.root.value
        results = [legal.replacement.target] if legal.replacement.target else legal.fusion.roots
        self.results = [term.value.handles[0] for term in results]
        self._ops: dict[fx.Node, list[Op]] = defaultdict(list)
        for op in trace.ops:
            if not op.rereads:
                self._ops[op.node].append(op)
        working = {op.node for op in self._covered_ops() if not op.rereads and op.node.op.startswith("call_")}
        reached = set(working)
        for node in trace.position:  # such as `contiguous`, which may give back its argument without running an op
            if not self._ops[node] and not reached.isdisjoint(node.all_input_nodes) and _holds_tensors(node):
                reached.add(node)
        self.nodes = sorted(_with_ancestors([*working, *self.results], reached), key=trace.position.__getitem__)
        # Each placeholder of the replacement is a node's value, or its size along an axis.
        sources = legal.replacement.sources.items()
        self._sources = {own: (s.handles[0], None) if isinstance(s, Value) else s for own, s in sources}
        self.operands = [node for node, _ in self._sources.values()]

    def _covered_ops(self) -> set[Op]:
        """The fusion's ops, and those back to a tensor in which writes or gradients meet: inputs will not alias."""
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

    def eager(self, given: Mapping[fx.Node, Any], modes: Mapping[fx.Node, Autocast]) -> fx.GraphModule:
        """The site as the model wrote it. `given` has each outside node's value, with an `Input` for each tensor."""
        builder = _Builder(given, self.root.device.type)
        for node in self.nodes:
            builder.copy(node, modes[node])
        return builder.finish(self.results)

    def fused(self, given: Mapping[fx.Node, Any], modes: Mapping[fx.Node, Autocast]) -> fx.GraphModule:
        """The site's replacement, after those of its nodes that still run."""
        builder, replacement = _Builder(given, self.root.device.type), self.legal.replacement
        for node in filter(self._behind_the_operands().__contains__, self.nodes):
            builder.copy(node, modes[node])
        for node in replacement.graph.nodes:
            if node in self._sources:
                source, axis = self._sources[node]
                value = builder.copies[source]
                builder.copies[node] = value if axis is None else builder.graph.call_method("size", (value, axis))
            else:
                builder.copy(node, modes[self.root.op.node])
        return builder.finish(self.results if replacement.target else replacement.results)

    def _behind_the_operands(self) -> set[fx.Node]:
        """The nodes that still run when it is fused. Writes are no edges of the graph, but are edges of the trace."""
        inside, ops = set(self.nodes), set()
        pending = [leaf.value.op for leaf in self.legal.replacement.leaves]
        while pending:
            if (op := pending.pop()) not in ops and (op.rereads or op.node in inside):
                ops.add(op)
                pending += (value.op for value in op.inputs)
        return _with_ancestors([*self.operands, *(op.node for op in ops if not op.rereads)], inside)


def _holds_tensors(node: fx.Node) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(dynamo_graph.example_value(node)))


def _with_ancestors(nodes: Iterable[fx.Node], within: Collection[fx.Node]) -> set[fx.Node]:
    """`nodes` and all that they read, as far as that stays `within` these."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) in within and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


class _Builder:
    """Copies nodes into a new graph, which takes the `Input`s in `given` and sets autocast as each node had it."""

    def __init__(self, given: Mapping[fx.Node, Any], device_type: str) -> None:
        self.graph = fx.Graph()
        inputs = {leaf.position for leaf in pytree.tree_leaves([*given.values()]) if isinstance(leaf, Input)}
        placeholders = [self.graph.placeholder(f"input_{position}") for position in sorted(inputs)]
        self.copies = {
            node: pytree.tree_map(lambda leaf: placeholders[leaf.position] if isinstance(leaf, Input) else leaf, value)
            for node, value in given.items()
        }
        self._device_type = device_type
        self._mode: Autocast = None

    def copy(self, node: fx.Node, mode: Autocast) -> None:
        """`node_copy` would keep the node's name, and equal layers would not have equal code."""
        self._switch(mode)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.copies.__getitem__)
        self.copies[node] = self.graph.create_node(node.op, node.target, args, kwargs)

    def _switch(self, mode: Autocast) -> None:
        if mode != self._mode:
            self._mode, default = mode, torch.get_autocast_dtype(self._device_type)
            self.graph.call_function(set_autocast, (self._device_type, mode, default))

    def finish(self, results: Iterable[fx.Node]) -> fx.GraphModule:
        self._switch(None)
        self.graph.output(tuple(self.copies[node] for node in results))
        return fx.GraphModule({}, self.graph)


def set_autocast(device_type: str, mode: Autocast, default: torch.dtype) -> None:
    torch.set_autocast_enabled(device_type, mode is not None)
    torch.set_autocast_dtype(device_type, mode or default)
