"""What a call may overwrite, if the shadow trace cannot run it."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from fusepass import compat
from fusepass.graph.ir import call_name


def written_by(node: Node) -> list[Any]:
    """The arguments, as Dynamo's example values."""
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
    tensors = [leaf for leaf in compat.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    if node.op == "call_module" or _is_foreign(node.target) or call_name(node).startswith("_foreach"):
        return tensors
    # Dynamo has run the whole graph on these, and torch's other calls raise the version of what they write.
    return [tensor for tensor in tensors if tensor.is_inference() or compat.version(tensor)]


def _is_foreign(function: Any) -> bool:
    return inspect.isfunction(function) and str(function.__module__).partition(".")[0] != "torch"
