"""What follows a block's update: root = residual + keep · scale · update, through any views and casts.

`scale` is all that is the same for every token, such as a layer scale. `keep` is the other factors: padding masks, the
masks of row-wise dropout and DropPath, and that of a dropout of the update itself. The sum may be `+=`.

A pattern tries the values that `TAIL_OPS` lead to as roots, looks for its update among the `read_tails` of each, and
passes its fusion through `with_tail`. A choice such as `where` is no factor: it would hide a NaN.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fusepass._torch import pytree
from fusepass.graph.match.fusion import Fusion, Operand
from fusepass.graph.match.indices import Axis, extent, indices, is_whole
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.queries import dropout, needs_gradient, product, summands, written_back
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Superseded
from fusepass.graph.trace.ir import Op, Value

TAIL_OPS = frozenset({"mul", "div", "add", "native_dropout", "copy", ""})  # for `downstream`
LONGEST_TAIL = 7  # scale, mask, dropout, DropPath's two, or an assignment's two; and the residual


@dataclass(frozen=True)
class Tail:
    """root = residual + factors · number · dropout(update)."""

    root: Term
    update: Term
    residual: Term | None = None
    factors: tuple[Term, ...] = ()
    number: float = 1
    dropped: Term | None = None  # the result of a live dropout
    rate: float = 0.0

    @property
    def is_scaled(self) -> bool:
        return bool(self.factors) or self.number != 1

    @property
    def adds_in_place(self) -> bool:
        """Whether the root is `residual += ...`."""
        return self.residual is not None and self.residual.value.handles is self.root.value.handles

    @property
    def detail(self) -> str:
        """Its part of a site's text in the report."""
        return ", scaled" * self.is_scaled + ", dropout" * bool(self.dropped) + ", residual" * bool(self.residual)

    def token_axes(self, channels: Axis) -> list[Axis]:
        """An axis for each of the root's other indices, in its memory order. Axes of size 1 stay, which saves a view.

        Raises `Superseded` if the channels are not innermost, and a shorter tail exists.
        """
        root, channels = self.root, indices(channels)
        every = [axis for own in root.axes for axis in _one_for_each_index(own)]
        ordered = [every[at] for at in memory_order(root, every)]
        if ordered[-1][0] not in channels and self.update is not root:
            raise Superseded("inductor's kernel for the tail also does the transposing copy")
        if list(filter(None, ordered)) == list(filter(None, every)):
            ordered = every
        return [axis for axis in ordered if not (axis and axis[0] in channels)]


def _one_for_each_index(axis: Axis) -> list[Axis]:
    return [(index,) for index in indices(axis)] if indices(axis) else [()]


def read_tails(root: Term, after: Op) -> Iterator[Tail]:
    """Each way to read `root` as the tail of an update that `after` or a later op computes, the shortest first."""
    yield from _with_factors(Tail(root, root), after)
    if pair := summands(root):
        for update, residual in (pair, pair[::-1]):
            yield from _with_factors(Tail(root, update, residual), after)


def _with_factors(tail: Tail, after: Op, depth: int = LONGEST_TAIL) -> Iterator[Tail]:
    """The tail itself, and those that also take in the steps before its update."""
    core = tail.update.core()
    if core.op.index >= after.index:
        yield tail
        for longer in _one_step_longer(tail, core) if depth else ():
            yield from _with_factors(longer, after, depth - 1)


def _one_step_longer(tail: Tail, core: Term) -> Iterator[Tail]:
    name = core.op.name
    if source := written_back(core):
        yield replace(tail, update=source)
    elif (live := dropout(core)) and not (name == "mul" and core.op.args["other"].visible):  # a named mask is a factor
        if not tail.dropped and live[1] < 1:
            yield replace(tail, update=live[0], dropped=core, rate=live[1])
    elif name in ("mul", "div") and (bound := core.op.bind("self", "other")):
        left, right = bound
        if isinstance(right, int | float) and right:
            number = tail.number * right if name == "mul" else tail.number / right
            yield replace(tail, update=core.operand(left), number=number)
        elif name == "mul" and isinstance(right, Value):
            for update, factor in (map(core.operand, pair) for pair in (bound, bound[::-1])):
                if not product(factor).gates:
                    yield replace(tail, update=update, factors=(*tail.factors, factor))


def with_tail(fusion: Fusion, tail: Tail, takes_scale: bool = True) -> Fusion:
    """Completes a fusion whose root is the tail's, and whose last axis is the channels.

    Its function is called as `function(operands, ending)`. `ending` holds `keep`, `residual` and, if the op
    `takes_scale`, `scale`, or None for each that is absent. Raises `Superseded` where a shorter tail does better.
    """
    axes, channels = fusion.axes, fusion.axes[-1]
    vectors = [term for term in tail.factors if takes_scale and set(term.core().indices) <= set(indices(channels))]
    masks = [term for term in tail.factors if term not in vectors]
    if tail.root.value.requires_grad and any(map(needs_gradient, tail.factors)):
        raise Superseded("a factor's gradient needs the update, which the ops do not keep")
    count = len(masks) + bool(tail.dropped) + (not takes_scale and tail.number != 1)
    spanned = {index for term in masks for index in term.core().indices}
    is_computed = count > 1 or any(term.value.dtype.is_floating_point and term.core().op.inputs for term in masks)
    if is_computed and (tail.dropped or spanned >= set(tail.root.indices)):
        raise Superseded("storing `keep` would cost as much as storing the update")
    if tail.dropped and not (takes_scale and _draws_alike(tail.dropped, tail.root, axes)):
        raise Superseded("the dropout's mask would not be eager's")
    in_place = tail.adds_in_place
    parts = {
        "masks": [Operand(term, axes, broadcasts=True) for term in masks],
        "vectors": [Operand(term, [channels], broadcasts=True) for term in vectors],
        "residual": tail.residual and Operand(tail.residual, axes, broadcasts=not in_place, written=in_place),
        "shape": [extent(axis) for axis in (axes if tail.dropped else [channels] * takes_scale)],
    }
    return replace(
        fusion,
        function=partial(_call, fusion.function, tail, takes_scale),
        operands=(fusion.operands, parts),
        replaces=[*fusion.replaces, *([tail.dropped.op] if tail.dropped else [])],
        detail=fusion.detail + tail.detail,
        copies_back=in_place,
    )


def _draws_alike(dropped: Term, root: Term, axes: Sequence[Axis]) -> bool:
    """Whether a dropout of ones with these axes, in the root's place, draws this one's mask, and this one goes.

    Eager draws in memory order. No other draw may come between, and nothing may keep the dropout's node.
    """
    result, source = dropped.value, dropped.op.inputs[0]
    by_stride = sorted(zip(result.strides, dropped.axes, strict=True), key=lambda pair: -dropped.sizes.hint(pair[0]))
    digits = [digit for _, axis in by_stride for digit in axis]
    in_order = is_whole(digits) and indices(digits) == indices(digit for axis in axes for digit in axis)
    node = dropped.op.node
    while node is not root.op.node and list(node.users) == [node.next]:
        node = node.next
    is_fresh = all(map(root.sizes.equal, result.strides, source.strides)) and not result.storage.writes
    return in_order and is_fresh and node is root.op.node


def _call(function: Callable[..., Any], tail: Tail, takes_scale: bool, given: tuple[Any, dict[str, Any]]) -> Any:
    """Joins the tail's factors into `keep` and `scale`, and calls the fusion's own function."""
    operands, parts = given
    like: Any = next(leaf for leaf in pytree.tree_leaves(operands) if isinstance(leaf, torch.fx.Proxy))
    masks, number, residual = parts["masks"], tail.number, parts["residual"]
    if tail.dropped:
        masks = [F.dropout(like.new_ones(parts["shape"], dtype=tail.dropped.value.dtype), tail.rate) != 0]
        number = number / (1 - tail.rate)
    ending = {"residual": residual, "keep": _product(masks, 1 if takes_scale else number, like)}
    if takes_scale:
        scale = _product(parts["vectors"], number, like)
        ending["scale"] = scale if scale is None else scale.expand(parts["shape"][-1])
    result = function(operands, ending)
    return residual.copy_(result) if tail.adds_in_place else result


def _product(tensors: list[Any], number: float, like: Any) -> Any:
    """The product in fp32, which inductor fuses into whatever makes the tensors. One tensor alone stays as it is."""
    if number == 1 and len(tensors) <= 1:
        return tensors[0] if tensors else None
    result = like.new_full((1,), number, dtype=torch.float32)
    for tensor in tensors:
        result = result * tensor
    return result
