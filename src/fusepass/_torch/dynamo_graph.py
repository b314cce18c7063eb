"""The graphs that Dynamo hands over: the names of their special calls, and their example values."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from fusepass._torch.distributed import local_shard

# Calls in Dynamo's graphs, by name.
AUTOCAST_SWITCHES = frozenset({"_enter_autocast", "set_autocast_enabled"})  # those that can turn it on
MODE_SWITCHES = frozenset({
    "_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode", "_enter_autocast", "_exit_autocast",
    "set_autocast_enabled", "set_autocast_dtype", "set_autocast_cache_enabled", "clear_autocast_cache",
    "autocast_increment_nesting", "autocast_decrement_nesting",
})  # fmt: skip
ASSERTIONS = frozenset({
    "_assert", "_assert_scalar", "_check", "_check_is_size", "_log_api_usage_once", "sym_constrain_range",
    "sym_constrain_range_for_size",
})  # fmt: skip
CHECKPOINTS = frozenset({"tag_activation_checkpoint", "wrap_activation_checkpoint"})
CUSTOM_FUNCTION = "autograd_function_apply"
REGION = "invoke_subgraph"  # its arguments are a body, a name, and the body's inputs
SDPA = "scaled_dot_product_attention"
SDPA_SWITCH = "_sdpa_kernel"  # on entering `sdpa_kernel`, and on leaving it
ENCODER_LAYER = "_transformer_encoder_layer_fwd"
MAKE_DUAL = "_make_dual"
TRITON_LAUNCH = "triton_kernel_wrapper_mutation"


def example_value(node: torch.fx.Node) -> Any:
    """The fake tensors or numbers that Dynamo got as the node's result."""
    return node.meta.get("example_value")


def set_example_value(node: torch.fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def run_node(node: torch.fx.Node, result_of: Callable[[torch.fx.Node], Any]) -> Any:
    """Calls a node's target, with `result_of` each of its input nodes."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), result_of)
    return (getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target)(*args, **kwargs)


def evaluated(node: torch.fx.Node) -> Any:
    """The example value of a node that we have made, which is worked out on first use."""
    if example_value(node) is None:
        set_example_value(node, run_node(node, evaluated))
    return example_value(node)


def example_of(tensor: Any) -> torch.Tensor:
    """The fake tensor behind a proxy, as a fusion's function gets it. A tensor stands for itself."""
    return evaluated(tensor.node) if isinstance(tensor, torch.fx.Proxy) else tensor


def is_aten_call(node: torch.fx.Node, name: str) -> bool:
    """Whether a node calls this ATen op, or torch's binding of it. A user's op or function may have the same name."""
    op = getattr(torch.ops.aten, name)
    bindings = (getattr(home, name, op) for home in (torch, torch.nn.functional))
    return any(node.target is target for target in (op, op.default, *bindings))


def sdpa_backends(switch: torch.fx.Node) -> set[str]:
    """The names of the backends that an `SDPA_SWITCH` allows."""
    return {str(backend.args[0]) for backend in switch.all_input_nodes}


def fake_mode_of(graph: torch.fx.Graph) -> Any:
    """The mode of Dynamo's example values. A backend is handed another, which belongs to AOTAutograd."""
    from torch._guards import TracingContext

    values = (local_shard(value) for node in graph.nodes for value in tree_leaves(example_value(node)))
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
    return mode or TracingContext.get().fake_mode


def copied_graphs(module: torch.fx.GraphModule) -> list[tuple[torch.fx.GraphModule, torch.fx.Graph]]:
    """The module and each of its bodies, with a copy of its graph that can be put back in place of an edited one."""
    copies = [(part, copy.deepcopy(part.graph)) for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    for part, graph in copies:
        for node, twin in zip(part.graph.nodes, graph.nodes, strict=True):
            if hasattr(node, "_dynamo_source"):
                twin._dynamo_source = node._dynamo_source
    return copies


def restore_requires_grad(node: torch.fx.Node) -> None:
    """Mends an input's example value.

    After `x.data = y`, torch 2.14 leaves the example of an input x as if it needed no gradient.
    """
    for user in node.users:
        swaps = "shallow_copy_data_" in str(user.target) and user.args[0] is node
        if swaps and example_value(user).requires_grad and not example_value(node).requires_grad:
            example_value(node).requires_grad_()


def has_unguarded_sizes(node: torch.fx.Node) -> bool:
    """Whether an input has symbolic sizes and gets `x.data = y`, after which Dynamo drops the guards on them."""
    names = (getattr(user.target, "__name__", "") for user in node.users if user.args[:1] == (node,))
    swapped = any(name in ("set_", "shallow_copy_data_") for name in names)
    return swapped and any(isinstance(size, torch.SymInt) for size in example_value(node).shape)


def written_by_kernel(launch: dict[str, Any]) -> list[Any]:
    """The tensors that a `TRITON_LAUNCH` with these keywords writes.

    torch reads the kernel's code, and names every tensor if it cannot.
    """
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    given, descriptors = launch["kwargs"], launch["tma_descriptor_metadata"]
    names = get_mutated_tensors(launch["kernel_idx"], launch["constant_args_idx"], given, descriptors)
    return [given[name] for name in names]
