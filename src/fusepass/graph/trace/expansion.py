"""Writes out `nn.MultiheadAttention`, which is one node in Dynamo's graph, so that a match can end inside it.

Without this, the attention of SigLIP's pooling head and the cross-attention of Mask2Former's decoder do not fuse. The
node stays in the graph, unused, until it is known whether anything in its expansion fuses.
"""

import inspect
import math
import operator
from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusepass._torch import dynamo_graph, fake_tensor
from fusepass.graph.trace.effects import reshaped_in_place
from fusepass.graph.trace.ir import PROVENANCE, calls

UNEVALUATED = "fusepass_unevaluated"  # in a node's meta: the shadow has to work out its example value


@dataclass
class Expansion:
    """A call of `multi_head_attention_forward`, and the nodes that compute the same step by step."""

    original: fx.Node
    nodes: list[fx.Node]
    results: dict[fx.Node, fx.Node]  # for each `getitem` of the original, what stands for it


def keep_where_fused(expansions: list[Expansion], fused: Collection[fx.Node]) -> None:
    """Keeps each expansion that has a fused node, and the original of every other."""
    for expansion in reversed(expansions):
        keeps = any(node in fused for node in expansion.nodes)
        if not keeps:
            for old, new in expansion.results.items():
                new.replace_all_uses_with(old)
        for node in reversed([expansion.original, *expansion.results] if keeps else expansion.nodes):
            node.graph.erase_node(node)
    for module in {expansion.original.graph.owning_module for expansion in expansions}:
        module.recompile()  # type: ignore[union-attr]


def expand(module: fx.GraphModule) -> list[Expansion]:
    """Writes out each call that computes its weights. Without `need_weights` it calls SDPA, and is left as it is."""
    expansions, reshaped = [], reshaped_in_place(module)
    for node in (node for node in calls(module) if node.target is F.multi_head_attention_forward):
        bound = inspect.signature(F.multi_head_attention_forward).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = bound.arguments
        sized = all(isinstance(given[name], int) for name in ("embed_dim_to_check", "num_heads"))
        unpacked = all(user.target is operator.getitem for user in node.users)
        plain = fake_tensor.is_plain(dynamo_graph.example_value(node)[0])
        neighbours = *node.all_input_nodes, *node.users
        known = not any(id(dynamo_graph.example_value(near)) in reshaped for near in neighbours)
        if given["need_weights"] is True and sized and unpacked and plain and known:
            expansions.append(_expansion(node, given))
    return expansions


def _expansion(node: fx.Node, given: dict[str, Any]) -> Expansion:
    """Inserts the written-out nodes after the call, and moves the call's users over to them."""
    graph, following = node.graph, node.next
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies: dict[fx.Node, Any] = {source: fx.Proxy(source, tracer) for source in node.all_input_nodes}
    with graph.inserting_before(following):
        outputs = _written_out(SimpleNamespace(**fx.map_arg(given, proxies.__getitem__)))
    nodes, new = [], node.next
    while new is not following:
        new.meta = {key: node.meta[key] for key in PROVENANCE if key in node.meta} | {UNEVALUATED: True}
        nodes.append(new)
        new = new.next
    results = {user: outputs[user.args[1]].node for user in node.users}  # type: ignore[index]
    for old, new in results.items():
        dynamo_graph.set_example_value(new, dynamo_graph.example_value(old))  # the next expansion may ask for its rank
        old.replace_all_uses_with(new)
    return Expansion(node, nodes, results)


def _written_out(call: Any) -> tuple[Any, Any]:
    """The call's result and weights, on proxies. The inputs are [L, B, E] or [L, E], as Dynamo has checked."""
    heads = call.num_heads
    q, k, v = (x.unflatten(-1, (heads, -1)).movedim(0, -2) for x in _projections(call))
    batched = dynamo_graph.example_value(call.query.node).ndim == 3
    by_head = (lambda x: x.unflatten(0, (-1, heads))) if batched else (lambda x: x)
    k, v = (own if static is None else by_head(static) for own, static in ((k, call.static_k), (v, call.static_v)))
    if call.add_zero_attn:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    masks = []
    if (mask := call.attn_mask) is not None:
        has_heads = dynamo_graph.example_value(mask.node).ndim == 3
        masks.append(by_head(_additive(mask, call.query)) if has_heads else _additive(mask, call.query))
    if (mask := call.key_padding_mask) is not None:
        masks.append(_additive(mask, call.query).unsqueeze(-2).unsqueeze(-2))
    scores = (q * math.sqrt(1 / (call.embed_dim_to_check // heads))) @ k.transpose(-1, -2)
    if masks:
        extra_keys = (call.bias_k is not None) + call.add_zero_attn
        bias = masks[0] + masks[1] if len(masks) == 2 else masks[0]
        scores = scores + (F.pad(bias, (0, extra_keys)) if extra_keys else bias).type_as(q)
    weights = scores.softmax(-1)
    if call.training and (isinstance(call.dropout_p, fx.Proxy) or call.dropout_p > 0):
        weights = F.dropout(weights, call.dropout_p)
    mixed = (weights @ v).movedim(-2, 0).contiguous().flatten(-2)
    result = F.linear(mixed, call.out_proj_weight, call.out_proj_bias)
    return result, weights.mean(-3) if call.average_attn_weights else weights


def _projections(call: Any) -> list[Any]:
    """q, k and v, each [L, B, E] or [L, E], with the rows of `bias_k` and `bias_v` appended."""

    def thirds(tensor: Any, dim: int = 0) -> list[Any]:
        return [tensor.narrow(dim, at * call.embed_dim_to_check, call.embed_dim_to_check) for at in range(3)]

    if not call.use_separate_proj_weight and call.query is call.key is call.value:
        q, k, v = thirds(F.linear(call.query, call.in_proj_weight, call.in_proj_bias), -1)
    else:
        separate = [call.q_proj_weight, call.k_proj_weight, call.v_proj_weight]
        weights = separate if call.use_separate_proj_weight else thirds(call.in_proj_weight)
        biases = [None] * 3 if call.in_proj_bias is None else thirds(call.in_proj_bias)
        q, k, v = map(F.linear, (call.query, call.key, call.value), weights, biases)
    if call.bias_k is not None:
        rank = dynamo_graph.example_value(call.query.node).ndim
        rows = (row.view(-1).expand([1, *[q.size(1)] * (rank - 2), -1]) for row in (call.bias_k, call.bias_v))
        k, v = (torch.cat(pair) for pair in zip((k, v), rows, strict=True))
    return [q, k, v]


def _additive(mask: Any, query: Any) -> Any:
    """A mask as a bias of the scores: a boolean one becomes -inf where it is true."""
    if dynamo_graph.example_value(mask.node).is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dynamo_graph.example_value(query.node).dtype).masked_fill(mask, -math.inf)
