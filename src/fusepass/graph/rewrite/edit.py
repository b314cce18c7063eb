"""Splices replacements into Dynamo's graph.

Each goes right after its root and reads only earlier nodes, so the graph cannot become cyclic. Only the
root's later uses change: whatever else still needs a matched node keeps it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fusepass._torch import dynamo_graph
from fusepass.graph.rewrite.legality import Legal
from fusepass.graph.trace.ir import PROVENANCE, Op, Storage, Trace, Value
from fusepass.graph.trace.sharding import unwrapped, wrapped


def rewrite(trace: Trace, chosen: list[Legal], concealed: list[Op]) -> None:
    """`chosen` is in the order of its roots. Call it outside `fake_tensor.faking`, since it adds guards."""
    graph = trace.module.graph
    replaced: dict[fx.Node, fx.Node] = {}
    prepared: dict[Any, fx.Node] = {}
    for match in chosen:
        match.fusion.root.sizes.guard()
        results, target = _splice(match, graph, replaced, prepared), match.replacement.target
        for root, result in () if target else zip(match.fusion.roots, results, strict=True):
            _redirect(root.value, result, trace, replaced)
        for write in match.fusion.writes or [match.fusion.root.op] * bool(target):
            # An in-place op gives its first argument, and an assignment gives nothing.
            write.node.replace_all_uses_with(write.node.args[0])  # type: ignore[arg-type]
            graph.erase_node(write.node)
    _drop_unused(trace, chosen)
    remaining = set(graph.nodes)
    for op in {op.node: op for op in concealed if op.node in remaining}.values():
        _conceal(op)
    graph.lint()
    trace.module.recompile()


def _redirect(root: Value, result: fx.Node, trace: Trace, replaced: dict[fx.Node, fx.Node]) -> None:
    """After `x.mul_(y)`, later nodes may name the result as `x`, or as what an earlier fusion put in x's place."""
    end = max(trace.position[root.op.node], trace.position[root.handles[0]])
    for handle in root.handles:
        if trace.position[handle] <= end:
            for name in {handle, replaced.get(handle, handle)} - {result}:
                name.replace_all_uses_with(result, lambda user: trace.position.get(user, -1) > end)
            replaced[handle] = result


def _splice(
    match: Legal, graph: fx.Graph, replaced: dict[fx.Node, fx.Node], prepared: dict[Any, fx.Node]
) -> list[fx.Node]:
    """Layers that make the same copy of one tensor share it: inductor does not do that in inference."""
    replacement, root = match.replacement, match.fusion.root.value
    provenance = {key: root.op.node.meta[key] for key in PROVENANCE if key in root.op.node.meta}
    copies: dict[fx.Node, fx.Node] = {}
    tensors = []
    with graph.inserting_before(root.op.node.next):
        for node in replacement.graph.nodes:
            source = replacement.sources.get(node)
            if source is None:
                recipe = replacement.recipe(node)
                if recipe is None or recipe not in prepared:
                    # `node_copy` would keep a numbered name, and try every higher number until one is free.
                    args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                    prepared[recipe] = graph.create_node(node.op, node.target, args, kwargs)
                    prepared[recipe].meta.update(node.meta | provenance)
                copies[node] = prepared[recipe]
            elif isinstance(source, Value):
                tensors.append(replaced.get(source.handles[0], source.handles[0]))
                copies[node] = unwrapped(tensors[-1], source, root)
            else:
                handle, axis = source
                copies[node] = replaced.get(handle, handle)
                if axis is not None:
                    copies[node] = graph.call_method("size", (copies[node], axis))
                    dynamo_graph.set_example_value(copies[node], dynamo_graph.example_value(node))
        results = zip(replacement.results, match.fusion.roots, strict=True)
        return [wrapped(copies[result], term.value, tensors) for result, term in results]


def _conceal(op: Op) -> None:
    """Adds an axis to what it reads and drops it again. No pattern of inductor's expects that, and it needs no code."""
    node = op.node
    written = node.args[0] if op in op.outputs[0].storage.writes else None
    for source in node.all_input_nodes:
        example = dynamo_graph.example_value(source)
        if isinstance(example, torch.Tensor) and source is not written and source is not node.kwargs.get("out"):
            with node.graph.inserting_before(node):
                wider = node.graph.call_method("unsqueeze", (source, 0))
                same = node.graph.call_method("squeeze", (wider, 0))
            dynamo_graph.set_example_value(wider, example.detach().unsqueeze(0))
            dynamo_graph.set_example_value(same, example)
            node.replace_input_with(source, same)


def _writes_for_others(op: Op, storage: Storage) -> bool:
    """A call such as `rms_norm` writes only a temporary of its own."""
    if op not in storage.writes:
        return False
    return storage.external or {value.op.node for value in storage.states[0]} != {op.node}


def _drop_unused(trace: Trace, chosen: list[Legal]) -> None:
    """Saves AOTAutograd from tracing them. Dead writes stay here, and go once it has made them functional."""
    writers = {op.node for op in trace.ops for value in op.outputs if _writes_for_others(op, value.storage)}
    values = [value for match in chosen for op in match.covered for value in op.outputs]
    matched = {node for value in values for node in (value.op.node, *value.handles)}
    made = {node for op in trace.ops for value in op.outputs for node in (op.node, *value.handles)}
    pure = {node for node in made if node.op.startswith("call_")} - {op.node for op in trace.opaque} - writers
    for node in reversed(trace.position):
        if node in matched and node in pure and not node.users:
            matched.update(node.all_input_nodes)  # whatever only built a mask that the match has deduced
            trace.module.graph.erase_node(node)
