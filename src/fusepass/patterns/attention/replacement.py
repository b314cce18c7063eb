"""The two fusions of an attention site: a call of our op, and one of torch's scaled_dot_product_attention."""

import math
from functools import partial
from typing import Any

import torch

from fusepass._torch import pytree, symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context, Fusion, Operand, example
from fusepass.graph.match.indices import extent
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, require
from fusepass.kernels.attention.spec import LONGEST, UNLIMITED, WIDEST, Step
from fusepass.ops import _attention as ops
from fusepass.ops import _lookup, _sdpa
from fusepass.patterns.attention.match import Attention, Computed
from fusepass.patterns.attention.position_table import lookups_behind
from fusepass.patterns.attention.profitability import precision_of, step_to_summarize, threshold
from fusepass.patterns.attention.sdpa_backends import head_axes

_WORDS = {"add": "bias", "hold": "bias", "times": "tensor scale", "cap": "soft cap"}


def on_our_kernels(attention: Attention, context: Context, unless_ahead: Refusal | None = None) -> Fusion:
    """The fusion that runs our op. Building it raises `unless_ahead`, if the Hopper kernels would not beat cuDNN."""
    sizes, (*outer, queries, keys), dim = attention.root.sizes, attention.axes, attention.dim
    if unless_ahead and (attention.dropout or not all(isinstance(extent(axis), int) for axis in attention.axes)):
        raise unless_ahead
    for axis in (dim, attention.channels):
        require(sizes.at_most(extent(axis), WIDEST), f"a head is wider than {WIDEST} channels")
    require(
        not (attention.dropout and context.fallback_random),
        "inductor's fallback_random asks for eager's dropout mask, which the kernels cannot draw",
    )
    for length in map(symbolic.hint_if_bounded, (extent(queries), extent(keys))):
        require(sizes.at_most(length, LONGEST), f"there are over {LONGEST} queries or keys")

    def as_operand(leaf: Any) -> Any:
        return Operand(leaf, attention.axes, broadcasts=True) if isinstance(leaf, Term) else leaf

    axes = (*outer, queries, attention.channels)
    tensors = [
        Operand(attention.query, (*outer, queries, dim), broadcasts=True),
        Operand(attention.key, (*outer, keys, dim), broadcasts=True),
        Operand(attention.value, (*outer, keys, attention.channels), broadcasts=True),
    ]
    operands = {
        "tensors": tensors,
        "shapes": [[extent(axis) for axis in operand.axes] for operand in tensors],
        "steps": pytree.tree_map(as_operand, list(attention.steps)),
        "sinks": attention.sinks and Operand(attention.sinks, (*outer, queries, ()), broadcasts=True),
    }
    order, precision = memory_order(attention.stored_like or attention.root, axes), precision_of(attention, context)
    function = partial(_call_op, attention, order, precision, unless_ahead)
    return _fusion(attention, "Triton", precision, axes=axes, function=function, operands=operands)


def on_sdpa(attention: Attention) -> Fusion:
    """The fusion that calls SDPA, for a site that `sdpa_backends.as_call` accepts."""
    batch, heads, group = head_axes(attention)
    operands = [
        Operand(attention.query, (batch, heads + group, attention.queries, attention.dim)),
        Operand(attention.key, (batch, heads, attention.keys, attention.dim)),
        Operand(attention.value, (batch, heads, attention.keys, attention.channels)),
    ]
    axes = batch, heads + group, attention.queries, attention.channels
    function = partial(_call_sdpa, attention, bool(group))
    return _fusion(attention, "SDPA", None, axes=axes, function=function, operands=operands)


def _fusion(attention: Attention, runner: str, precision: str | None, **fields: Any) -> Fusion:
    lookups = lookups_behind(attention)
    return Fusion(
        root=attention.root,
        dtype=attention.working,
        replaces=attention.replaces,
        deduced=attention.deduced,
        detail=f"{runner}: {_described(attention)}" + ", position table" * bool(lookups),
        swaps=[(op, _lookup.call) for op in lookups],
        **fields,
        **threshold(attention, precision),
    )


def _described(attention: Attention) -> str:
    words = []
    for step in attention.steps:
        if step.band is not None:
            lower = step.band.lower
            words.append("causal" if isinstance(lower, int) and lower == -UNLIMITED else "window")
        if step.kind in _WORDS or step.tensor is not None:
            words.append(_WORDS.get(step.kind, "mask"))
    words += ["sinks"] * bool(attention.sinks) + ["dropout"] * bool(attention.dropout)
    return ", ".join(words) or "plain"


def _call_op(
    attention: Attention, order: list[int], precision: str, unless_ahead: Refusal | None, operands: dict[str, Any]
) -> Any:
    tensors, fakes = operands["tensors"], list(map(example, operands["tensors"]))
    lined_up = partial(_lined_up, fakes, operands["shapes"], attention.computed)
    settings: dict[str, Any] = {"scale": attention.scale, "rounds": attention.rounds, "order": order}
    if unless_ahead:
        q, k, v = lined_up(fakes)
        if not ops.is_ahead_of_cudnn(q, k, v, operands["steps"], trains=attention.trains, **settings):
            raise unless_ahead
    q, k, v = lined_up(tensors)
    matrices = math.prod(max(map(symbolic.hint, sizes)) for sizes in zip(*(x.shape[:-2] for x in fakes), strict=True))
    steps = [_with_tensor(step, tensors[0], matrices, attention.trains) for step in operands["steps"]]
    settings |= {"sinks": operands["sinks"], "dropout": attention.dropout, "precision": precision}
    settings |= {"safe_softmax": attention.is_call, "summarized": step_to_summarize(attention)}
    result = ops.call(q, k, v, steps, saves_copy=_needs_a_copy(attention), **settings)
    return result if attention.root.value.dtype == attention.computed else result.to(attention.root.value.dtype)


def _needs_a_copy(attention: Attention) -> bool:
    """Whether the backward reads the result from a copy in fp32. Where eager's reads the rounded result, ours does."""
    root = attention.root.value
    if not attention.is_call or attention.computed == torch.float32:
        return True
    (call,) = attention.replaces
    return attention.trains and not (call.args["saves_result"] and not root.storage.writes[root.writes_seen :])


def _lined_up(fakes: list[torch.Tensor], shapes: list[list[Any]], dtype: torch.dtype, tensors: list[Any]) -> list[Any]:
    """Q, K and V as the op takes them. Only K and V together may be shared by heads: the rest is expanded."""
    held = [[not isinstance(size, int) or size > 1 for size in fake.shape] for fake in fakes]
    _, of_key, of_value = held
    grouped = [not (k or v) for k, v in zip(of_key[:-2], of_value[:-2], strict=True)] + [False, False]
    results = []
    for n, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        tensor = tensor if fakes[n].dtype == dtype else tensor.to(dtype)
        sizes = [-1 if held[n][axis] or (n and grouped[axis]) else size for axis, size in enumerate(shape)]
        results.append(tensor if all(isinstance(size, int) and size <= 1 for size in sizes) else tensor.expand(sizes))
    return results


def _with_tensor(step: Step, q: Any, matrices: int, trains: bool) -> Step:
    """The step with its tensor made. A bias that the `matrices` share gets its keys adjacent, as T5's are not.

    The op would copy such a bias on every call. Inductor writes it in that order at once, and once for all layers.
    Training reads a bias four times, so it does this for an unshared one too, unless its queries are adjacent.
    """
    if isinstance(step.tensor, Computed):
        step = step._replace(tensor=step.tensor.function(q, *step.tensor.arguments))
    if step.tensor is None or (bias := example(step.tensor)) is None:
        return step
    *outer, rows, keys = shape = list(map(symbolic.hint, bias.shape))
    strides = list(map(symbolic.hint, bias.stride()))
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    scattered = min(rows, keys) > 1 and strides[-1] != 1 and not repeats
    is_read_often = matrices > math.prod(outer) or (trains and strides[-2] != 1)
    return step._replace(tensor=step.tensor.contiguous()) if scattered and is_read_often else step


def _call_sdpa(attention: Attention, grouped: bool, operands: list[Any]) -> Any:
    def ready(tensor: Any) -> Any:
        fake = example(tensor)
        *strides, last = fake.stride()
        aligned = same(last, 1) and all(same(stride % 8, 0) and symbolic.hint(stride) for stride in strides)
        tensor = tensor if fake.dtype == attention.computed else tensor.to(attention.computed)
        return tensor if aligned else tensor.contiguous()

    q, k, v = map(ready, operands)
    result = _sdpa.call(q, k, v, attention.dropout, bool(attention.steps), attention.scale, grouped)
    return result if attention.root.value.dtype == attention.computed else result.to(attention.root.value.dtype)
