"""Hands a rewritten graph to inductor."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fusepass._torch import compiler, distributed, dynamo_graph, symbolic
from fusepass.graph.trace.ir import calls
from fusepass.graph.trace.sharding import is_distributed
from fusepass.ops._first_order import first_order_graph
from fusepass.ops._library import skip_dispatch_in_inductor
from fusepass.options import Options


def with_cache_keys(inductor: Any, module: GraphModule, earlier_guards: int) -> Any:
    """Gives `inductor`, with whatever else sets this compilation apart added to the keys of its caches."""
    if distributed.dtensor_type() and any(map(is_distributed, calls(module))):
        # Ranks trace DTensors differently, and on a warm start torch's cache would give one another's graph.
        compiler.add_to_cache_key(inductor, "fusepass rank", str(torch.distributed.get_rank()))
    if added := symbolic.size_guards()[earlier_guards:]:
        # torch's caches would hand them on to a compilation that cannot take them, even to plain inductor's.
        compiler.add_to_cache_key(inductor, "fusepass guards", str([guard.expr for guard in added]))
    return inductor


def compile_fused(
    module: GraphModule, inputs: Sequence[Any], inductor: Any, options: Options, split: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Hands over a graph that calls our ops. `inductor` is used up."""
    skip_dispatch_in_inductor()
    compiler.add_to_cache_key(inductor, "fusepass", f"{source_hash()} {options}")
    if options.fallback_random:
        # In torch 2.11 this pass moves each draw down to its first user, and a fused op can swap two of them.
        inductor.config.setdefault("reorder_for_locality", False)
    trains = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    trains = trains or any(_has_history(dynamo_graph.example_value(node)) for node in calls(module))
    with compiler.keeping_what_our_ops_save():
        compiled = split(inductor, module, inputs) if split else inductor(module, inputs)
    return first_order_graph(compiled) if trains else compiled


def _has_history(value: Any) -> bool:
    return getattr(value, "grad_fn", None) is not None


@functools.cache
def source_hash() -> str:
    """Of the whole package, so that no cache outlives an upgrade or an edit."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
