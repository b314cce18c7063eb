"""Splices replacements into Dynamo's graph.

Each goes right after its root and reads only earlier nodes, so the graph cannot become cyclic. Only the
root's later uses change: whatever else still needs a matched node keeps it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusepass._torch import dynamo_graph
from fusepass.graph.rewrite.legality import Legal
from fusepass.graph.trace.ir import PROVENANCE, Op, Storage, Trace, Value
from fusepass.graph.trace.sharding import unwrapped, wrapped


def rewrite(trace: Trace, chosen: list[Legal], barriers: list[Op]) -> None:
    """Edits the traced graph: splices in the `chosen` matches, drops what they leave unused, and adds the barriers.

    `chosen` is in the order of its roots. Call it outside `fake_tensor.faking`, since it adds guards.
    """
    graph = trace.module.graph
    replaced: dict[fx.Node, fx.Node] = {}  # for each root's node so far, the fused result
    prepared: dict[Any, fx.Node] = {}  # views and copies of operands, by `Replacement.recipe`
    for match in chosen:
        match.fusion.root.sizes.guard()
        results = _splice(match, graph, replaced, prepared)
        writes = match.fusion.writes
        if match.replacement.target:
            writes = writes or [match.fusion.root.op]  # the root is then in place
        else:
            for root, result in zip(match.fusion.roots, results, strict=True):
                _redirect(root.value, result, trace, replaced)
        for write in writes:
            # An in-place op gives its first argument, and an assignment gives nothing.
            write.node.replace_all_uses_with(write.node.args[0])  # type: ignore[arg-type]
            graph.erase_node(write.node)
    for op, faster in (swap for match in chosen for swap in match.fusion.swaps):
        op.node.target, op.node.args, op.node.kwargs = faster, op.node.args[: len(op.inputs)], {}
    _drop_unused(trace, chosen)
    remaining = set(graph.nodes)
    for op in {op.node: op for op in barriers if op.node in remaining}.values():
        _add_pattern_barrier(op)
    graph.lint()
    trace.module.recompile()


def _redirect(root: Value, result: fx.Node, trace: Trace, replaced: dict[fx.Node, fx.Node]) -> None:
    """Makes the nodes after the root read the fused result.

    After `x.mul_(y)`, later nodes may name the result as `x`, or as what an earlier fusion put in x's place.
    """
    end = max(trace.position[root.op.node], trace.position[root.handles[0]])
    for handle in root.handles:
        if trace.position[handle] <= end:
            for name in {handle, replaced.get(handle, handle)} - {result}:
                name.replace_all_uses_with(result, lambda user: trace.position.get(user, -1) > end)
            replaced[handle] = result


def _splice(
    match: Legal, graph: fx.Graph, replaced: dict[fx.Node, fx.Node], prepared: dict[Any, fx.Node]
) -> list[fx.Node]:
    """Copies a replacement's nodes into the graph, right after its root, and gives those of its results.

    Layers that make the same copy of one tensor share it: inductor does not do that in inference.
    """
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
                copies[node] = replaced.get(source.node, source.node)
                if source.axis is not None:
                    copies[node] = graph.call_method("size", (copies[node], source.axis))
                    dynamo_graph.set_example_value(copies[node], dynamo_graph.example_value(node))
        results = zip(replacement.results, match.fusion.roots, strict=True)
        return [wrapped(copies[result], term.value, tensors) for result, term in results]


def _add_pattern_barrier(op: Op) -> None:
    """Keeps inductor's own patterns from matching across an op's inputs, by adding an axis to each and dropping it.

    No pattern of inductor's expects that, and it needs no code.
    """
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
    """Whether the op writes memory that is seen outside its node. `rms_norm` writes only a temporary of its own."""
    if op not in storage.writes:
        return False
    return storage.external or {value.op.node for value in storage.states[0]} != {op.node}


def _drop_unused(trace: Trace, chosen: list[Legal]) -> None:
    """Erases the matched nodes that nothing uses any more, which saves AOTAutograd from tracing them.

    So goes whatever only built their operands, such as a mask that a match has deduced. A matched write, as in
    `scores += bias`, goes if no node that stays has a tensor in its memory.
    """
    covered = {op for match in chosen for op in match.covered}
    results = {root.value.storage for match in chosen for root in match.fusion.roots}  # new nodes stand for these
    writers: dict[fx.Node, set[fx.Node]] = defaultdict(set)  # for each node, those that write its result's memory
    effects = {op.node for op in trace.opaque}
    for op in trace.ops:
        for value in op.outputs:
            storage = value.storage
            for node in (op.node, *value.handles):
                writers[node].update(write.node for write in storage.writes)
            is_seen = storage.external or storage.exposed or storage in results
            if _writes_for_others(op, storage) and (is_seen or op not in covered):
                effects.add(op.node)
    nodes = set(trace.module.graph.nodes)
    pure = {node for node in writers if node.op.startswith("call_")} - effects
    matched = {node for op in covered for value in op.outputs for node in (value.op.node, *value.handles)}
    candidates = _reached(matched & pure & nodes, lambda node: pure.intersection(node.all_input_nodes))
    needed = _reached(nodes - candidates, lambda node: {*node.all_input_nodes, *writers[node] & nodes})
    for node in reversed(trace.module.graph.nodes):
        if node not in needed:
            trace.module.graph.erase_node(node)


def _reached(nodes: set[fx.Node], neighbours: Callable[[fx.Node], set[fx.Node]]) -> set[fx.Node]:
    """These nodes, their neighbours, and so on."""
    reached, pending = set(nodes), list(nodes)
    while pending:
        new = neighbours(pending.pop()) - reached
        reached |= new
        pending += new
    return reached
