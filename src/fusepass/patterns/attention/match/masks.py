"""Makes the steps cheaper by what the graph proves about their tensors.

A mask that is a band of diagonals becomes that band, and a sum of biases is taken apart, so that neither is built.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, indices
from fusepass.graph.match.masks import Region, two_valued
from fusepass.graph.match.queries import summands
from fusepass.graph.match.terms import Term
from fusepass.kernels.attention.spec import UNLIMITED, Step
from fusepass.patterns.attention.match import Attention, Computed

_MOST_TERMS = 4  # into which one bias is taken apart


def with_proved_masks(attention: Attention) -> Attention:
    prover = _Prover(attention.axes)
    steps = [simpler for step in attention.steps for simpler in prover.simplified(step)]
    return replace(attention, steps=steps, deduced=[*attention.deduced, *prover.deduced])


@dataclass
class _Prover:
    axes: Sequence[Axis]  # of the scores
    deduced: list[Term] = field(default_factory=list)  # the tensors that regions have replaced

    def simplified(self, step: Step) -> Iterator[Step]:
        if isinstance(step.tensor, Term) and step.kind == "add":
            yield from self._bias(step)
        elif isinstance(step.tensor, Term) and step.kind == "fill":
            known = two_valued(step.tensor, *self.axes[-2:])
            region = known and known.where(not step.inverted)
            is_simpler = region and (region.banded or not region.conditions)
            yield from self._mask("fill", step.number, region, step.tensor) if region and is_simpler else [step]
        else:
            yield step

    def _mask(self, kind: str, number: float, region: Region, replaced: Term) -> Iterator[Step]:
        """The step that keeps the keys in `region`, unless that is all of them."""
        self.deduced.append(replaced)
        lower = -UNLIMITED if region.lower is None else region.lower
        upper = UNLIMITED if region.upper is None else region.upper
        band = (lower, upper) if region.banded else None
        if len(region.conditions) == 1:
            yield Step(kind, number, *region.conditions[0], band)
        elif region.conditions or band:
            yield Step(kind, number, Computed(_all_of, region.conditions) if region.conditions else None, band=band)

    def _bias(self, step: Step) -> Iterator[Step]:
        biases = []
        for term in self._summands(step.tensor, _MOST_TERMS):
            if penalty := self._penalty(term):
                number, region = penalty
                yield from self._mask("penalty", step.number * number, region, term)
            else:
                biases.append(term)
        for term in biases:
            yield Step("add" if term is biases[-1] else "hold", step.number, term)

    def _penalty(self, term: Term) -> tuple[float, Region] | None:
        """A bias that is zero in a region and one number elsewhere, if the region is cheaper to read than it."""
        known = two_valued(term, *self.axes[-2:])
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
        if pair and all(part.value.dtype == term.value.dtype and self._is_readable(part) for part in pair):
            smaller = all(set(part.core().indices) < set(term.core().indices) for part in pair)
            if term.value.dtype.is_floating_point and (smaller or any(map(self._penalty, pair))):
                yield from self._summands(pair[0], most - 1)
                yield pair[1]
                return
        yield term

    def _is_readable(self, term: Term) -> bool:
        return Operand(term, self.axes, broadcasts=True).is_filled_by(term)


def _all_of(q: Any, *conditions: tuple[Any, bool]) -> Any:
    return functools.reduce(operator.and_, (~mask if inverted else mask for mask, inverted in conditions))
