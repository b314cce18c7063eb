"""Makes the steps cheaper by what the graph proves about their tensors.

A mask that is a band of diagonals becomes that band, and a sum of biases is taken apart, so that neither is built.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, indices
from fusepass.graph.match.masks import Condition, Region, constant, two_valued
from fusepass.graph.match.queries import summands
from fusepass.graph.match.terms import Term
from fusepass.kernels.attention.spec import BELOW_ANY_PRODUCT, UNLIMITED, Band, Step
from fusepass.patterns.attention.match import Attention, Computed
from fusepass.patterns.attention.match.scores import selections

_MOST_TERMS = 4  # into which one bias is taken apart


def with_proved_masks(attention: Attention) -> Attention:
    """The same attention in cheaper steps."""
    prover, steps = _Prover(attention.axes), attention.steps
    if len(steps) == 1:
        steps = prover.unmerged(steps[0], attention.trains)
    steps = [simpler for step in steps for simpler in prover.simplified(step)]
    return replace(attention, steps=steps, deduced=[*attention.deduced, *prover.deduced])


@dataclass
class _Prover:
    axes: Sequence[Axis]  # of the scores
    deduced: list[Term] = field(default_factory=list)  # the tensors that regions have replaced

    def unmerged(self, step: Step, trains: bool) -> list[Step]:
        """Takes `where(mask, bias, lowest)` apart, as T5 builds it, if no other step changes the scores.

        The number swallows the score that it is added to, so a fill does the same. Unless it is −inf, a wholly masked
        row still hands Q and K a gradient, which a fill would not.
        """
        if step.kind != "add" or step.number != 1 or not isinstance(step.tensor, Term):
            return [step]
        *moves, core = step.tensor.history()
        same_dtype = all(term.value.dtype == core.value.dtype for term in moves)
        for bias, filling, mask, inverted in selections(core) if same_dtype else ():
            number = constant(filling, core.sizes)
            swallows = number is not None and number <= (-math.inf if trains else BELOW_ANY_PRODUCT)
            if swallows and isinstance(bias, Term) and set(bias.core().indices) < set(core.indices):
                self.deduced += [filling] * isinstance(filling, Term)
                return [Step("add", 1.0, bias), Step("fill", number, mask, inverted)]
        return [step]

    def simplified(self, step: Step) -> Iterator[Step]:
        if isinstance(step.tensor, Term) and step.kind == "add":
            yield from self._bias(step)
        elif isinstance(step.tensor, Term) and step.kind == "fill":
            known = two_valued(step.tensor, *self.axes[-2:])
            region = known and known.where(not step.inverted)
            is_simpler = region and (self._is_cheaper(region) or _is_smaller(region, step.tensor))
            yield from self._mask("fill", step.number, region, step.tensor) if region and is_simpler else [step]
        else:
            yield step

    def _mask(self, kind: str, number: float, region: Region, replaced: Term) -> Iterator[Step]:
        """The step that keeps the keys in `region`, unless that is all of them."""
        self.deduced.append(replaced)
        lower = -UNLIMITED if region.lower is None else region.lower
        upper = UNLIMITED if region.upper is None else region.upper
        band = Band(lower, upper) if region.banded else None
        if len(region.conditions) == 1:
            (only,) = region.conditions
            yield Step(kind, number, only.tensor, only.inverted, band)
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
        return (float(known.inside or known.outside), region) if known and region and self._is_cheaper(region) else None

    def _is_cheaper(self, region: Region) -> bool:
        """Whether it has a band, or no condition with an element for each query and key."""
        whole = set(indices((*self.axes[-2], *self.axes[-1])))
        return region.banded or not any(whole <= set(one.tensor.core().indices) for one in region.conditions)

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


def _is_smaller(region: Region, mask: Term) -> bool:
    """Whether the region's conditions together lack an axis that the mask has."""
    return {index for one in region.conditions for index in one.tensor.core().indices} < set(mask.core().indices)


def _all_of(q: Any, *conditions: Condition) -> Any:
    return functools.reduce(operator.and_, (~one.tensor if one.inverted else one.tensor for one in conditions))
