"""Attention as a call of scaled_dot_product_attention, whose softmax gives zeros for a row without a key."""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch

from fusepass._torch import fake_tensor
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Value
from fusepass.kernels.attention.spec import CAUSAL, MASKS, Step
from fusepass.patterns.attention.match import Attention, Computed, outer_axes
from fusepass.patterns.attention.match.masks import with_proved_masks


def read_call(root: Term, proves: bool) -> Attention:
    """Reads the call that gives `root`. Unless it `proves`, the mask is taken as the model hands it over."""
    call = root.core()
    args, sizes, dtype = call.op.args, call.sizes, call.value.dtype
    require("attn_mask" in args, "the result is used only through a view that cannot be followed")
    require(not args["names_backend"], "the model names SDPA's backend with `sdpa_kernel`, and so keeps it")
    mask, is_causal = args["attn_mask"], sizes.fixed(args["is_causal"])
    require(not (mask and is_causal), "it has both a mask and `is_causal`, on which SDPA's backends disagree")
    require(all(sizes.hint(size) for size in args["key"].shape), "the tensors are empty")
    *outer, queries, channels = call.axes
    keys, dim = map(sizes.new_axis, args["key"].shape[-2:])
    require(keys, "there is only one key")
    query = _labelled(call, args["query"], (*outer, queries, dim))
    key = _labelled(call, args["key"], (*outer, keys, dim))
    value = _labelled(call, args["value"], (*outer, keys, channels))
    # Torch has already specialised the graph for a symbolic scale, rate or flag.
    scale = float(sizes.fixed(args["key"].shape[-1]) ** -0.5 if args["scale"] is None else sizes.fixed(args["scale"]))
    require(math.isfinite(scale), f"the scores are multiplied by {scale}")
    steps = []
    if is_causal:
        steps.append(Step("fill", -math.inf, band=CAUSAL))
    elif mask:
        term = _labelled(call, mask, (*outer, queries, keys))
        steps.append(Step("fill", -math.inf, term) if mask.dtype == torch.bool else Step("add", 1.0, term))
    for term in (query, key, value):
        term.core()  # so that the outer indices are split as finely as any of the three needs
    dropout = float(sizes.fixed(args["dropout_p"]))
    shared = set(value.indices) - {*query.indices, *key.indices, *indices(channels)}
    require(not (dropout and shared), "the same dropped weights multiply several values")
    attention = Attention(
        root=root,
        query=query,
        key=key,
        value=value,
        axes=[*outer_axes(outer, ()), queries, keys],
        dim=dim,
        channels=channels,
        scale=scale,
        steps=steps,
        sinks=None,
        dropout=dropout,
        working=dtype,
        computed=dtype,
        rounds=dtype == torch.bfloat16,  # it does not, but only in float16 would that show: see `Config.absorbs`
        replaces=[call.op],
        deduced=(),
        inductor_calls_sdpa=True,
        is_call=True,
    )
    attention = with_proved_masks(attention) if proves else attention
    if not (mask and mask.dtype.is_floating_point):
        return attention
    given = dtype if args["autocast"] else mask.dtype
    return replace(attention, steps=[_rounded(step, given, dtype) for step in attention.steps])


def _labelled(call: Term, value: Value, axes: tuple[Axis, ...]) -> Term:
    """An argument that is broadcast to these axes. With `enable_gqa`, neighbouring heads may share one of its own."""
    own = []
    for axis, size in zip(axes[len(axes) - len(value.shape) :], value.shape, strict=True):
        whole = extent(axis)
        if call.sizes.equal(size, 1):
            axis = ()
        elif not call.sizes.equal(size, whole):
            groups = call.sizes.regroup([axis], (size, whole // size)) if call.op.args["enable_gqa"] else None
            axis, _ = found(groups, "the heads of K and V form different groups")
        own.append(axis)
    return call.labelled(value, own)


def _rounded(step: Step, dtype: torch.dtype, working: torch.dtype) -> Step:
    """A part of an added mask, in the dtype in which SDPA gets that. There float32's lowest number may be −inf.

    The replacement reads a tensor from before its casts to the `working` dtype, so it has to repeat those too.
    """

    def cast(q: Any, bias: Any) -> Any:
        return bias.to(working)

    if step.kind in MASKS:
        with fake_tensor.unfaked():
            return step._replace(number=torch.tensor(step.number, dtype=torch.float64, device="cpu").to(dtype).item())
    terms = step.tensor.history() if isinstance(step.tensor, Term) else ()
    dtypes = [dtype, *(term.value.dtype for term in terms)]  # from the last to the first
    narrows = working != torch.float32 and any(new == working != old for new, old in itertools.pairwise(dtypes))
    return step._replace(tensor=Computed(cast, (step.tensor,))) if narrows else step
