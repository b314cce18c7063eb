"""Makes `create_graph=True` raise in a compiled graph, as it does in our ops.

torch raises at the second backward, but only on a path through a saved input. Where the graph saved none, its share of
the second derivative would silently be zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fusepass import compat

_DEPTH = 4  # views and copies between a result and the graph's own autograd node


def first_order_only(compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        results = compiled(*inputs)
        if node := _own_node(results) or _own_node(inputs):  # it may only have written them
            node.register_prehook(_refuse)
        return results

    return run


def _own_node(values: Iterable[Any]) -> Any:
    nodes = [getattr(value, "grad_fn", None) for value in values]
    for _ in range(_DEPTH):
        if own := next(filter(compat.is_compiled_backward, nodes), None):
            return own
        nodes = [before for node in nodes if node for before, _ in node.next_functions]
    return None


def _refuse(gradients: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("a graph with fused sites has no second derivative, so it cannot take create_graph=True")
