"""Gives gradients under `create_graph=True`, and raises if one of them is then differentiated.

torch's `once_differentiable` and its compiled graphs hang that error only on the incoming gradients and the saved
inputs. A second derivative for any other input would skip it, and be silently short of our share. Here the error
hangs on every input: on the leaves through the node's own edges, and on the others through an anchor.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, fake_tensor, pytree

_MESSAGE = "fusepass's kernels and compiled blocks have no second derivative: run this part without fusepass"


def anchor(inputs: Iterable[Any]) -> Tensor | None:
    """An empty tensor with an edge to each input that has a history. It keeps none of their memory alive."""
    computed = [tensor for tensor in inputs if isinstance(tensor, Tensor) and tensor.grad_fn is not None]
    return autograd.behind_an_error(_MESSAGE, torch.empty(0, device="cpu"), computed) if computed else None


def anchored(results: Any, inputs: Iterable[Any]) -> Any:
    """Puts an anchor on the node of the `results` of a function whose backward is `first_order`, and gives them."""
    first: Any = results if isinstance(results, Tensor) else results[0]
    if first.grad_fn is not None and fake_tensor.is_real(first):
        first.grad_fn.anchor = anchor(inputs)
    return results


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an `autograd.Function`'s backward, so that differentiating its gradients raises."""

    def run(ctx: Any, *incoming: Any) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, *incoming)
        leaves = (getattr(node, "variable", None) for node, _ in ctx.next_functions)
        given = getattr(ctx, "anchor", None), *leaves, *pytree.tree_leaves(incoming)
        sources = [tensor for tensor in given if isinstance(tensor, Tensor) and tensor.requires_grad]
        with torch.no_grad():
            gradients = backward(ctx, *incoming)
        return tuple(one if one is None else autograd.behind_an_error(_MESSAGE, one, sources) for one in gradients)

    return run


def first_order_graph(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a compiled graph, so that differentiating its gradients raises.

    It has an `autograd.Function` of its own, which only a first call shows, so that call patches it.
    """
    is_done = False

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        nonlocal is_done
        if is_done:
            return compiled(*inputs)
        with torch.enable_grad():
            first_anchor = anchor(inputs)
        start = autograd.next_node_number()
        results = compiled(*inputs)
        # There is one for each piece that DDP made of the graph, among the nodes of its views and writes.
        nodes = list(filter(autograd.is_compiled_backward, autograd.nodes_since(start, (*results, *inputs))))
        for node in nodes:
            node.anchor = first_anchor
        for function in set(map(autograd.function_of, nodes)):
            function.forward = staticmethod(_anchoring(function.forward))
            function.backward = staticmethod(first_order(function.backward))
        is_done = True
        return results

    return run


def _anchoring(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an `autograd.Function`'s forward, so that it leaves an anchor on `ctx`."""

    def run(ctx: Any, *inputs: Any) -> Any:
        with torch.enable_grad():
            ctx.anchor = anchor(inputs)
        return forward(ctx, *inputs)

    return run
