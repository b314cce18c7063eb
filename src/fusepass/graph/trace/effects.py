"""What a call changes in place, where the shadow trace cannot see it by running the call."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, GraphModule, Node, map_arg

from fusepass._torch import autograd, dispatcher, dynamo_graph, fake_tensor, pytree
from fusepass.graph.trace.ir import call_name, calls

RESHAPES = frozenset({
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_", "resize_", "resize_as_",
})  # fmt: skip


def reshaped_in_place(module: GraphModule) -> dict[int, set[Graph]]:
    """The ids of the example values that a call such as `unsqueeze_` reshapes, and the graphs that do it.

    Such an example value shows only its last layout.
    """
    graphs = defaultdict(set)
    for node in calls(module):
        if call_name(node) in RESHAPES and isinstance(example := dynamo_graph.example_value(node), Tensor):
            graphs[id(example)].add(node.graph)
    return dict(graphs)


def written_by(node: Node) -> list[Any]:
    """The arguments that an opaque node may write, as Dynamo's example values."""
    arguments: Any = map_arg((node.args, node.kwargs), dynamo_graph.example_value)
    args, kwargs = arguments
    if schemas := dispatcher.schemas(node.target):
        return _declared_writes(schemas, args, kwargs)
    if call_name(node) == dynamo_graph.TRITON_LAUNCH:
        return dynamo_graph.written_by_kernel(kwargs)
    tensors = _tensors(arguments)
    if node.op == "call_module" or _is_foreign(node.target) or call_name(node).startswith("_foreach"):
        return tensors
    # Dynamo has run the whole graph on these, and torch's other calls raise the version of what they write.
    return [tensor for tensor in tensors if tensor.is_inference() or autograd.version(tensor)]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _declared_writes(schemas: list[Any], args: Any, kwargs: Any) -> list[Any]:
    """The arguments that any of the schemas marks as written."""
    return [
        args[at] if at < len(args) else kwargs.get(parameter.name)
        for schema in schemas
        for at, parameter in enumerate(schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def _is_foreign(function: Any) -> bool:
    """Whether it is a Python function from outside torch."""
    return inspect.isfunction(function) and str(function.__module__).partition(".")[0] != "torch"


def written_in_backward(arguments: Any, result: Any, first: int) -> set[int]:
    """The keys of the storages that a call's custom backwards write. `first` is the number of its first autograd node.

    Dynamo gives no body for the backward of a library op or of a function under `allow_in_graph`, so these are run.
    """
    inputs, results = _tensors(arguments), _tensors(result)
    nodes = [node for node in autograd.nodes_since(first, results) if _is_custom(node)]
    if not nodes or not all(map(fake_tensor.is_plain, inputs + results)):
        return set()
    keys, watcher = set(map(fake_tensor.storage_key, inputs)), _WriteWatcher(inputs)
    try:
        with torch.no_grad(), watcher:
            for node in nodes:
                getattr(node, "apply", node)(*autograd.blank_gradients(node))
    except Exception:
        return keys
    return keys & watcher.written


def _is_custom(node: Any) -> bool:
    """Whether an autograd node is that of a custom function, in Python or in C++."""
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


class _WriteWatcher(dispatcher.TorchDispatchMode):
    """Collects the keys of the storages that the ops inside write."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in RESHAPES and any(args[0] is tensor for tensor in self.inputs):
            raise RuntimeError("the rest of the trace needs this input as it is")
        targets = _tensors(_declared_writes(dispatcher.schemas(func), args, kwargs))
        self.written.update(map(fake_tensor.storage_key, targets))
        return func(*args, **kwargs)
