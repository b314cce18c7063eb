"""What a node may overwrite, for the nodes that the shadow trace cannot run."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from fusepass import compat
from fusepass.graph.ir import call_name


def written_by(node: Node, module: GraphModule) -> set[int]:
    """The storage keys, among Dynamo's example values. A custom function's backward counts too."""
    bodies = [getattr(module, str(source.target), None) for source in node.all_input_nodes if source.op == "get_attr"]
    if graphs := [body for body in bodies if isinstance(body, GraphModule)]:
        inner = ((call, graph) for graph in graphs for call in graph.graph.nodes if call.op.startswith("call_"))
        return {key for call, graph in inner for key in written_by(call, graph)}
    return {compat.storage_key(compat.local_shard(tensor)) for tensor in _tensors(_targets(node))}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _targets(node: Node) -> Any:
    arguments: Any = map_arg((node.args, node.kwargs), compat.example_value)
    args, kwargs = arguments
    if schemas := compat.schemas(node.target):
        return [
            args[at] if at < len(args) else kwargs.get(parameter.name)
            for schema in schemas
            for at, parameter in enumerate(schema.arguments)
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ]
    if call_name(node) == compat.TRITON_LAUNCH:
        return compat.written_by_kernel(kwargs)
    if node.op == "call_module" or (inspect.isfunction(node.target) and _package(node.target) != "torch"):
        return arguments
    # Dynamo has run the whole graph on these, so a version of 0 shows that none of torch's calls writes one.
    return [tensor for tensor in _tensors(arguments) if tensor.is_inference() or compat.version(tensor)]


def _package(function: Any) -> str:
    return str(function.__module__).partition(".")[0]
