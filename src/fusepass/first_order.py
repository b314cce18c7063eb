"""Makes `create_graph=True` raise in a compiled graph, as it does in our ops.

torch raises at the second backward, but only on a path through a saved input. Where the graph saved none, its share of
the second derivative would silently be zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusepass import compat


def first_order_only(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Each compiled graph has an `autograd.Function` of its own, which only a first call shows."""
    is_done = False

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        nonlocal is_done
        if is_done:
            return compiled(*inputs)
        start = compat.next_node_number()
        results = compiled(*inputs)
        # There is one for each piece that DDP made of the graph, among the nodes of its views and writes.
        nodes = filter(compat.is_compiled_backward, compat.nodes_since(start, (*results, *inputs)))
        for function in set(map(compat.function_of, nodes)):
            function.backward = staticmethod(_refusing(function.backward))
        is_done = True
        return results

    return run


def _refusing(backward: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("a graph with fused sites has no second derivative, so it cannot take create_graph=True")
        return backward(*args)

    return checked
