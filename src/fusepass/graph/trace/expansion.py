"""Writes out the modules that are one node in Dynamo's graph, so that a match can end inside them.

Those are `nn.MultiheadAttention`, as in SigLIP's pooling head and Mask2Former's decoder, and the fast path of
`nn.TransformerEncoderLayer`. The node stays in the graph, unused, until it is known whether anything in its expansion
fuses.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fusepass._torch import dispatcher, dynamo_graph, fake_tensor, pytree
from fusepass._torch.precision import autocast_dtype
from fusepass.graph.trace.effects import reshaped_in_place
from fusepass.graph.trace.ir import PROVENANCE, call_name, calls

EXPANDED = ("multi_head_attention_forward", dynamo_graph.ENCODER_LAYER)  # the names of those calls
UNEVALUATED = "fusepass_unevaluated"  # in a node's meta: the shadow has to work out its example value


@dataclass
class Expansion:
    """One such call, and the nodes that compute the same step by step."""

    original: fx.Node
    nodes: list[fx.Node]
    results: dict[fx.Node, fx.Node]  # for the original, or each `getitem` of it, what stands for that


def keep_where_fused(expansions: list[Expansion], fused: Collection[fx.Node]) -> None:
    """Keeps each expansion that has a fused node, and the original of every other."""
    for expansion in reversed(expansions):
        keeps = any(node in fused for node in expansion.nodes)
        if not keeps:
            for old, new in expansion.results.items():
                new.replace_all_uses_with(old)
        for node in reversed(list({expansion.original: None} | expansion.results) if keeps else expansion.nodes):
            node.graph.erase_node(node)
    for module in {expansion.original.graph.owning_module for expansion in expansions}:
        module.recompile()  # type: ignore[union-attr]


def expand(module: fx.GraphModule) -> list[Expansion]:
    """Writes out each such call that has plain tensors, and plain values where they steer it."""
    expansions, reshaped = [], reshaped_in_place(module)
    for node in (node for node in calls(module) if call_name(node) in EXPANDED):
        result, *_ = pytree.tree_leaves(dynamo_graph.example_value(node))
        neighbours = *node.all_input_nodes, *node.users
        if not fake_tensor.is_plain(result) or any(id(dynamo_graph.example_value(n)) in reshaped for n in neighbours):
            continue
        if node.target is F.multi_head_attention_forward:
            bound = inspect.signature(F.multi_head_attention_forward).bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            given, write_out = bound.arguments, _multi_head_attention
            steering = "embed_dim_to_check", "num_heads", "need_weights", "is_causal"
            unpacked = all(user.target is operator.getitem for user in node.users)
        elif dynamo_graph.is_aten_call(node, dynamo_graph.ENCODER_LAYER) and not _may_autocast(module, result):
            given = dispatcher.named_arguments(getattr(torch.ops.aten, call_name(node)).default, node.args, node.kwargs)
            write_out, steering, unpacked = _encoder_layer, ("embed_dim", "num_heads", "use_gelu", "norm_first"), True
        else:
            continue
        if unpacked and all(isinstance(given[name], int) for name in steering):
            expansions.append(_expansion(node, write_out, given))
    return expansions


def _may_autocast(module: fx.GraphModule, result: torch.Tensor) -> bool:
    """Whether autocast may reach into the fast path and change its dtypes. On a GPU the layer then avoids that path."""
    switches = not dynamo_graph.AUTOCAST_SWITCHES.isdisjoint(map(call_name, calls(module)))
    return bool(autocast_dtype(result.device)) or (switches and not result.is_cuda)


def _expansion(node: fx.Node, write_out: Callable[[Any], Any], given: dict[str, Any]) -> Expansion:
    """Inserts the written-out nodes after the call, and moves the call's users over to them."""
    graph, following = node.graph, node.next
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies: dict[fx.Node, Any] = {source: fx.Proxy(source, tracer) for source in node.all_input_nodes}
    with graph.inserting_before(following):
        outputs = write_out(SimpleNamespace(**fx.map_arg(given, proxies.__getitem__)))
    nodes, new = [], node.next
    while new is not following:
        new.meta = {key: node.meta[key] for key in PROVENANCE if key in node.meta} | {UNEVALUATED: True}
        nodes.append(new)
        new = new.next
    if isinstance(outputs, tuple):
        results = {user: outputs[user.args[1]].node for user in node.users}  # type: ignore[index]
    else:
        results = {node: outputs.node}
    for old, new in results.items():
        dynamo_graph.set_example_value(new, dynamo_graph.example_value(old))  # the next expansion may ask for its rank
        old.replace_all_uses_with(new)
    return Expansion(node, nodes, results)


def _multi_head_attention(call: Any) -> tuple[Any, Any]:
    """The call's result and weights, on proxies. The inputs are [L, B, E] or [L, E], as Dynamo has checked."""
    heads = call.num_heads
    q, k, v = (x.unflatten(-1, (heads, -1)).movedim(0, -2) for x in _projections(call))
    batched = dynamo_graph.example_value(call.query.node).ndim == 3
    by_head = (lambda x: x.unflatten(0, (-1, heads))) if batched else (lambda x: x)
    k, v = (own if static is None else by_head(static) for own, static in ((k, call.static_k), (v, call.static_v)))
    if call.add_zero_attn:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    is_causal = call.is_causal and call.key_padding_mask is None and not call.need_weights  # it then drops the mask
    bias = None if is_causal else _bias(call, by_head)
    drops = call.training and (isinstance(call.dropout_p, fx.Proxy) or call.dropout_p > 0)
    if call.need_weights:
        scores = (q * math.sqrt(1 / (call.embed_dim_to_check // heads))) @ k.transpose(-1, -2)
        weights = (scores if bias is None else scores + bias.type_as(q)).softmax(-1)
        weights = F.dropout(weights, call.dropout_p) if drops else weights
        mixed, weights = weights @ v, weights.mean(-3) if call.average_attn_weights else weights
    else:
        mixed, weights = (
            F.scaled_dot_product_attention(q, k, v, bias, call.dropout_p if drops else 0.0, is_causal),
            None,
        )
    return F.linear(mixed.movedim(-2, 0).contiguous().flatten(-2), call.out_proj_weight, call.out_proj_bias), weights


def _bias(call: Any, by_head: Callable[[Any], Any]) -> Any:
    """The sum of a call's two masks, for all its keys, or None if it has neither."""
    masks = []
    if (mask := call.attn_mask) is not None:
        has_heads = dynamo_graph.example_value(mask.node).ndim == 3
        masks.append(by_head(_additive(mask, call.query)) if has_heads else _additive(mask, call.query))
    if (mask := call.key_padding_mask) is not None:
        masks.append(_additive(mask, call.query).unsqueeze(-2).unsqueeze(-2))
    if not masks:
        return None
    bias, extra_keys = functools.reduce(operator.add, masks), (call.bias_k is not None) + call.add_zero_attn
    return F.pad(bias, (0, extra_keys)) if extra_keys else bias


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


def _encoder_layer(call: Any) -> Any:
    """The fast path's result, on proxies, for x of [B, L, E].

    Unlike the layer's other path, it masks wherever its mask is not zero, gives NaN for a row without a key, and on a
    GPU approximates GELU.
    """

    def attend(x: Any) -> Any:
        qkv = F.linear(x, call.qkv_weight, call.qkv_bias).unflatten(-1, (3, call.num_heads, -1))
        q, k, v = (qkv.select(2, at).transpose(1, 2) for at in range(3))
        if call.mask is None:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            masked = (call.mask.unsqueeze(1).unsqueeze(1) if call.mask_type == 1 else call.mask) != 0
            scores = (q * math.sqrt(call.num_heads / call.embed_dim)) @ k.transpose(-1, -2)
            mixed = scores.masked_fill(masked, -math.inf).softmax(-1) @ v
        return F.linear(mixed.transpose(1, 2).contiguous().flatten(-2), call.proj_weight, call.proj_bias)

    def feed_forward(x: Any) -> Any:
        hidden = F.linear(x, call.ffn_weight_1, call.ffn_bias_1)
        approximate = "tanh" if dynamo_graph.example_value(call.src.node).is_cuda else "none"
        hidden = F.gelu(hidden, approximate=approximate) if call.use_gelu else hidden.relu()
        return F.linear(hidden, call.ffn_weight_2, call.ffn_bias_2)

    x = call.src
    norms = (call.norm_weight_1, call.norm_bias_1), (call.norm_weight_2, call.norm_bias_2)
    for layer, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        norm = functools.partial(
            F.layer_norm, normalized_shape=[call.embed_dim], weight=weight, bias=bias, eps=call.eps
        )
        x = layer(norm(x)) + x if call.norm_first else norm(layer(x) + x)
    return x
