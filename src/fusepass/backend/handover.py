"""Hands a rewritten graph to inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fusepass._torch import compiler, distributed, dynamo_graph, symbolic
from fusepass.backend.scope import current_block
from fusepass.graph.trace.ir import calls
from fusepass.graph.trace.sharding import is_distributed
from fusepass.ops._first_order import first_order_graph
from fusepass.ops._library import building_ahead, introduce_to_inductor
from fusepass.options import Options
from fusepass.source import source_hash


def with_cache_keys(inductor: Any, module: GraphModule, earlier_guards: int) -> Any:
    """Gives `inductor`, with whatever else sets this compilation apart added to the keys of its caches."""
    if distributed.dtensor_type() and any(map(is_distributed, calls(module))):
        # Ranks trace DTensors differently, and on a warm start torch's cache would give one another's graph.
        compiler.add_to_cache_key(inductor, "fusepass rank", str(torch.distributed.get_rank()))
    if added := symbolic.size_guards()[earlier_guards:]:
        # torch's caches would hand them on to a compilation that cannot take them, even to plain inductor's.
        compiler.add_to_cache_key(inductor, "fusepass guards", str([guard.expr for guard in added]))
    if current_block.get():
        compiler.add_to_cache_key(inductor, "block", "without donated buffers")
    return inductor


def compile_fused(
    module: GraphModule, inputs: Sequence[Any], inductor: Any, options: Options, split: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph that calls our ops. It changes `inductor`'s settings, so that is of no further use.

    `split` is what `join_graph` gave: it cuts the graph for DDP, and has inductor compile each piece.
    """
    introduce_to_inductor()
    compiler.add_to_cache_key(inductor, "fusepass", f"{source_hash()} {options}")
    if options.fallback_random:
        # In torch 2.11 this pass moves each draw down to its first user, and a fused op can swap two of them.
        inductor.config.setdefault("reorder_for_locality", False)
    trains = needs_gradients(module, inputs)
    with compiler.keeping_what_our_ops_save(), compiler.freeing_large_buffers(), building_ahead():
        compiled = split(inductor, module, inputs) if split else inductor(module, inputs)
    return first_order_graph(compiled) if trains else compiled


def needs_gradients(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether autograd may record a call of the graph, which can also turn the grad mode on by itself."""
    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs):
        return True
    return any(getattr(dynamo_graph.example_value(node), "grad_fn", None) is not None for node in calls(module))
