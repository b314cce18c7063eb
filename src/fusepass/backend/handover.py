"""Hands a rewritten graph to inductor, or runs it as it is where inductor would have nothing to compile."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from fusepass._torch import compiler, dispatcher, distributed, dynamo_graph, symbolic
from fusepass._torch.strides import relocated
from fusepass.graph.trace.ir import call_name, calls
from fusepass.graph.trace.sharding import is_distributed
from fusepass.ops._first_order import first_order_graph
from fusepass.ops._library import skip_dispatch_in, skip_dispatch_in_inductor
from fusepass.options import Options

_VIEWS = {"getitem", "squeeze", "unsqueeze", "permute", "size"}
_SDPA = "scaled_dot_product_attention"
_DRAW = {"new_empty", "randint_like", "narrow"}  # of the keys for attention's dropout
_BARE = _VIEWS | {"transpose", "expand", "view", "reshape", "getattr", _SDPA} | _DRAW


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
    others = _other_calls(module)
    if not split and _is_bare(others, inputs) and compiler.has_default_settings(inductor):
        if all(type(value) in (Tensor, Parameter) for value in inputs if isinstance(value, Tensor)):
            skip_dispatch_in(module)
        return _with_aligned_inputs(module.forward) if _SDPA in others else module.forward
    skip_dispatch_in_inductor()
    compiler.add_to_cache_key(inductor, "fusepass", f"{source_hash()} {options}")
    if options.fallback_random:
        # In torch 2.11 this pass moves each draw down to its first user, and a fused op can swap two of them.
        inductor.config.setdefault("reorder_for_locality", False)
    if others <= _VIEWS:
        # Inductor's asserts protect the code that it generates. There is none, and our ops read real strides.
        inductor.config.setdefault("size_asserts", False)
    trains = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    trains = trains or any(_has_history(dynamo_graph.example_value(node)) for node in calls(module))
    with compiler.keeping_what_our_ops_save():
        compiled = split(inductor, module, inputs) if split else inductor(module, inputs)
    return first_order_graph(compiled) if trains else compiled


def _has_history(value: Any) -> bool:
    return getattr(value, "grad_fn", None) is not None


def _other_calls(module: GraphModule) -> set[str]:
    """The names of the calls that are neither our ops nor arithmetic on sizes."""

    def is_other(node: Node) -> bool:
        ours = isinstance(node.target, dispatcher.OpOverload) and node.target.namespace == "fusepass"
        return not ours and not isinstance(dynamo_graph.example_value(node), SymInt)

    return {call_name(node) for node in calls(module) if is_other(node)}


def _is_bare(others: set[str], example_inputs: Sequence[Any]) -> bool:
    """Inductor would have nothing to compile, and its wrappers would cost the host more than many kernels take."""
    on_gpu = all(value.is_cuda for value in example_inputs if isinstance(value, Tensor) and value.ndim)
    return on_gpu and others <= _BARE


def _with_aligned_inputs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """cuDNN needs them, and Dynamo does not guard an address. Inductor's wrapper would copy such an input too."""

    def aligned(value: Any) -> Any:
        return relocated(value) if isinstance(value, Tensor) and value.data_ptr() & 15 else value

    return lambda *inputs: forward(*map(aligned, inputs))


@functools.cache
def source_hash() -> str:
    """Of the whole package, so that no cache outlives an upgrade or an edit."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
