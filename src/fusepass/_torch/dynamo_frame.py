"""The frame that Dynamo is compiling: its modules, the calls that Dynamo cannot look into, its start and its end."""

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from fusepass._torch.dynamo import current_tracer
from fusepass._torch.dynamo_graph import CUSTOM_FUNCTION, TRITON_LAUNCH

# Dynamo's words for a graph break at a function under `torch.compiler.disable`, or at one of an extension.
_UNTRACEABLE = ("torch.compiler.disable", "function marked as skipped")
_OWN_NAMESPACES = frozenset({"aten", "prims", "fusepass"})


def modules() -> list[nn.Module]:
    """The modules that the frame names, as arguments, in its closure or as globals."""
    if not (tracer := current_tracer()):
        return []
    frame = tracer.output.root_tx
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    owners: Iterator[Any] = (value.__self__ if type(value) is MethodType else value for value in values)
    return [owner for owner in owners if issubclass(type(owner), nn.Module) and "_modules" in vars(owner)]


def module_calls(node: torch.fx.Node) -> list[tuple[str, type]]:
    """The calls of modules that lead to a node, outermost first: a name for each call, and the module's class."""
    own = type(current_tracer().output.root_tx.f_locals.get("self"))
    return [("self", own), *((call, cls) for call, (_, cls) in node.meta.get("nn_module_stack", {}).items())]


def foreign_kernel(node: torch.fx.Node) -> str | None:
    """The name of the library op or Triton kernel that a node calls, itself or in a custom function's forward."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None if str(target).partition(".")[0] in _OWN_NAMESPACES else str(target).removesuffix(".default")
    name = getattr(target, "__name__", "")
    if name == TRITON_LAUNCH:
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

        kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])  # type: ignore[arg-type]
        return getattr(getattr(kernel, "fn", kernel), "__name__", name)
    if name == CUSTOM_FUNCTION:
        forward = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))
        return next(filter(None, map(foreign_kernel, forward.graph.nodes)), None)
    return None


def stack_of_untraceable_call() -> list[tuple[str, int]]:
    """If the graph ends at such a call, the files and lines that lead to it, outermost first."""
    ending = current_tracer().output.compile_subgraph_reason
    if not (ending and ending.graph_break and any(words in ending.reason for words in _UNTRACEABLE)):
        return []
    return [(frame.filename, frame.lineno) for frame in ending.user_stack]


def call_around_compilations(start: Callable[[Any], None], end: Callable[[Any], None]) -> Callable[[], None]:
    """Has Dynamo call these around each compilation, until a `torch.compiler.reset()` or a call of the result."""
    from torch._dynamo.callback import callback_handler as handler

    def remove() -> None:
        if start in handler.start_callbacks:
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)

    remove()
    handler.register_start_callback(start)
    handler.register_end_callback(end)
    return remove
