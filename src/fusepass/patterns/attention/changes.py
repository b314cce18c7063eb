"""Turns the model's edits of the scores into the op's changes, using what the graph proves about them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusepass.graph.match.fusion import Operand, example
from fusepass.graph.match.indices import Axis, indices
from fusepass.graph.match.masks import Region, two_valued
from fusepass.graph.match.queries import summands
from fusepass.graph.match.terms import Term
from fusepass.kernels.attention.spec import UNLIMITED, Step
from fusepass.patterns.attention.scores import Edit

_MOST_TERMS = 4  # into which one bias is taken apart


@dataclass
class Changes:
    """A change's tensor is still a recipe here: how to make it, and the operands that go in."""

    axes: Sequence[Axis]  # of the scores
    proves: bool  # whether to look behind the tensors that the model hands to its steps
    items: list[Step] = field(default_factory=list)
    deduced: list[Term] = field(default_factory=list)

    def add(self, edit: Edit) -> None:
        if edit.kind == "cap":
            self.items.append(Step(edit.kind, edit.number))
        elif edit.term is None:
            self.items.append(Step("times", 1.0, ("number", edit.number, edit.kind)))
        elif edit.kind == "add":
            self._add_bias(edit.term, edit.number)
        elif edit.kind == "keep":
            self._add_mask(edit, edit.term)
        else:
            self.items.append(Step("times", 1.0, (edit.kind, self._operand(edit.term))))

    def _operand(self, term: Term) -> Operand:
        return Operand(term, self.axes, broadcasts=True)

    def _add_mask(self, edit: Edit, condition: Term) -> None:
        known = two_valued(condition, *self.axes[-2:]) if self.proves and edit.other is None else None
        region = known and known.where(not edit.inverted)
        if region and (region.banded or not region.conditions):
            self._add_region("fill", edit.number, region, condition)
            return
        mask = self._operand(condition)
        self.items.append(Step("fill", 0.0 if edit.other else edit.number, ("plain", mask), edit.inverted))
        if edit.other:
            self.items.append(Step("add", edit.number, ("rest", mask, edit.inverted, self._operand(edit.other))))

    def _add_region(self, kind: str, number: float, region: Region, term: Term) -> None:
        self.deduced.append(term)
        lower, upper = (
            (-UNLIMITED if region.lower is None else region.lower),
            (UNLIMITED if region.upper is None else region.upper),
        )
        conditions = [(self._operand(condition), inverted) for condition, inverted in region.conditions]
        change = Step(kind, number, band=(lower, upper) if region.banded else None)
        if len(conditions) == 1:
            self.items.append(change._replace(tensor=("plain", conditions[0][0]), inverted=conditions[0][1]))
        elif conditions or region.banded:
            self.items.append(change._replace(tensor=("all", *conditions) if conditions else None))

    def _add_bias(self, bias: Term, number: float) -> None:
        tensors = []
        for term in self._summands(bias, _MOST_TERMS) if self.proves else [bias]:
            if penalty := self._penalty(term):
                self._add_region("penalty", number * penalty[0], penalty[1], term)
            else:
                tensors.append(term)
        for n, term in enumerate(tensors, 1):
            self.items.append(Step("add" if n == len(tensors) else "hold", number, ("plain", self._operand(term))))

    def _penalty(self, term: Term) -> tuple[float, Region] | None:
        """A bias that is zero in a region and one number elsewhere, if the region is cheaper to read than it."""
        known = two_valued(term, *self.axes[-2:]) if self.proves else None
        region = known and known.where(0)
        if not known or not region:
            return None
        whole = set(indices((*self.axes[-2], *self.axes[-1])))
        if not region.banded and any(whole <= set(condition.core().indices) for condition, _ in region.conditions):
            return None
        return float(known.inside or known.outside), region

    def _summands(self, term: Term, most: int) -> Iterator[Term]:
        """Takes a sum apart where it is larger than its terms, or hides a mask."""
        pair = summands(term) if most > 1 else None
        if pair and all(
            part.value.dtype == term.value.dtype and self._operand(part).is_filled_by(part) for part in pair
        ):
            smaller = all(set(part.core().indices) < set(term.core().indices) for part in pair)
            if term.value.dtype.is_floating_point and (smaller or any(map(self._penalty, pair))):
                yield from self._summands(pair[0], most - 1)
                yield pair[1]
                return
        yield term


def made(change: Step, query: Any) -> Step:
    """With its recipe carried out on the graph's tensors."""
    if change.tensor is None:
        return change
    how, *parts = change.tensor
    tensor: Any = parts[0]
    if how == "number":
        one = query.new_ones([1] * example(query).ndim, dtype=torch.float32)
        tensor = one * tensor if parts[1] == "times" else one / tensor
    elif how == "over":
        tensor = tensor.float().reciprocal()
    elif how == "rest":
        mask, inverted, other = parts
        tensor = torch.where(mask, other, 0.0) if inverted else torch.where(mask, 0.0, other)
    elif how == "all":
        tensor, *others = (~condition if inverted else condition for condition, inverted in parts)
        for other in others:
            tensor = tensor & other
    return change._replace(tensor=tensor)
