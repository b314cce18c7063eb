"""What a pattern is to the driver (`Pattern`), what it is told (`Context`), and what it gives back (`Fusion`)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import dynamo_graph
from fusepass.graph.match.indices import Axis, indices
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op, Value


@dataclass(frozen=True)
class Operand:
    """A tensor for the replacement: `term`, viewed with these `axes`. Every tensor that a match reads is one.

    The pattern only says which axes it wants. If the term is labelled [b, n, (h, d)] and the axes are [b, h, n, d],
    the replacement splits the last axis and permutes.
    """

    term: Term
    axes: Sequence[Axis]
    broadcasts: bool = False  # whether an axis along which it is constant may have size 1
    written: bool = False  # the function writes it, in place of the fusion's `writes` or of an in-place root
    as_is: bool = False  # no cast or copy behind it is skipped

    def is_filled_by(self, term: Term) -> bool:
        """Whether `term` has all the indices of each axis, or, if the operand broadcasts, none of them."""
        held = set(term.indices)
        axes = (set(indices(axis)) for axis in self.axes)
        return all(axis <= held or (self.broadcasts and not axis & held) for axis in axes)


@dataclass(frozen=True, eq=False)
class Stage:
    """An earlier call of a replacement that makes several. It runs once, and later calls read it by `Intermediate`s."""

    function: Callable[..., Any]  # as a fusion's
    operands: Any


@dataclass(frozen=True)
class Intermediate:
    """An operand that a `stage` computes: its result, which has the `labels`, viewed with these `axes`."""

    stage: Stage
    labels: Sequence[Axis]
    axes: Sequence[Axis]
    position: int | None = None  # among its results, if it gives a list


@dataclass(frozen=True)
class Fusion:
    """A match: the claim that `root` equals `function(operands)`, whose result has the given `axes`.

    `function` gets `operands` with a proxy in place of each `Operand`, and calls the fused op. The driver checks that
    the swap is legal, and gives the result the root's shape and strides. In outline:

        Fusion(
            root=y, axes=[rows, columns],
            function=lambda tensors: fused_op(*tensors),
            operands=[Operand(x, [rows, summed]), Operand(w, [summed, columns])],
            dtype=y.value.dtype, replaces=[product.op], detail="with a bias",
        )
    """

    root: Term
    axes: Sequence[Axis]
    function: Callable[..., Any]  # torch calls, traced into Dynamo's graph
    operands: Any  # `Operand`s, `Intermediate`s and numbers, in any dicts, lists and tuples
    dtype: torch.dtype  # the working precision: nothing in the match may be coarser
    replaces: Sequence[Op]  # the costly ops; if one must still run, the fusion is pointless
    detail: str  # for the report
    deduced: Sequence[Term] = ()  # tensors that the model reads and the replacement does not, since it knows them
    partial: bool = False  # it is only a part of the pattern, and another part may fuse beside it
    any_strides: bool = False  # `layout.later_uses` has shown that the result need not have the root's
    too_small: str = ""  # the threshold below which it would not pay, if it has one
    pays: Any = False  # whether its sizes reach that: a bool or a SymBool
    saves_memory: Any = False  # likewise, whether inductor's version could run out of it. It then counts as paying
    beside: Sequence[Term] = ()  # further results, none computed before the root. `function` then gives a tuple
    writes: Sequence[Op] = ()  # in-place ops that it takes the place of. The root is `Value.after` them
    copies_back: bool = False  # the root is written in place, by a `copy_` once `function` has read all operands
    swaps: Sequence[tuple[Op, Any]] = ()  # calls behind the operands, each with a faster op that takes its tensors

    @property
    def roots(self) -> tuple[Term, ...]:
        return self.root, *self.beside

    @property
    def before(self) -> Value | None:
        """The root's tensor before the `writes`."""
        return self.root.op.inputs[0] if self.writes else None


def example(tensor: Any) -> torch.Tensor:
    """The fake tensor behind an operand, inside a fusion's `function`."""
    return dynamo_graph.example_value(tensor.node)


@dataclass(frozen=True)
class Context:
    """What a pattern is told of the compilation. There is one for each trace."""

    precision: str  # of fp32 products
    force_always: bool  # the option `force`: no threshold applies, nor a rule that declines a site at every size
    fallback_random: bool  # random numbers must be eager's
    counts_sites: bool  # the graph is a block that runs unchunked only if enough of them fuse
    memo: dict[Any, Any] = field(default_factory=dict)  # for what a pattern works out once in a trace

    @property
    def force(self) -> bool:
        """Whether thresholds do not apply. A block that counts its sites needs them at every size."""
        return self.force_always or self.counts_sites


@dataclass(frozen=True)
class Pattern:
    """A kind of computation to look for: where its matches start, and how to try them."""

    name: str
    needs: tuple[frozenset[str], ...]  # a graph is traced only if it calls one name out of each set
    anchors: frozenset[str]  # the ATen ops from which matches start
    attempts: Callable[[Op, Context], Iterable[Callable[[], Fusion]]]
    """The matches to try at an anchor, largest first. Each may raise `Refusal`.

    An anchor that does not even resemble the pattern has none, and is not reported.
    """
    needs_call: Callable[[Node], bool] = lambda node: True  # a graph is traced only if one of its calls passes this
    has_hopper_kernels: bool = False  # in Gluon, which needs a tested release of Triton
    find_pattern_barrier: Callable[[Op], Op | None] = lambda anchor: None
    """For a declined anchor, the op to put a pattern barrier before, if inductor's own patterns must not match it."""
