"""When a site gains nothing from the kernels. The thresholds were measured on an H100.

Inductor merges a site into a neighbour's kernel, and launches that in less time than the host takes for our op. A site
without a norm promises eager's bits, so it is written inline instead of being declined.
"""

import math
from typing import Any

from fusepass.graph.match.profitability import at_least, threshold_fields
from fusepass.patterns.segments.match.arithmetic import Formula

# In inference, the kernel's time hides the host's from these sizes on.
_ELEMENTS_WITH_A_NORM = 2**26
_ELEMENTS_IN_PLACE = 2**27
_ELEMENTS_OF_TRAINED_GATHERS = 2**27
_ELEMENTS_OF_TRAINED_SLICES = 2**20
_WIDEST_IN_REGISTERS = 1024  # inductor reads a row of its norm only once
_MOST_INLINE_SEGMENTS = 8  # each row selects among them all


def is_better_inline(formula: Formula, in_place: bool) -> bool:
    """Whether a site without a norm is to be plain ops. With symbolic sizes, only a yes is guarded.

    For a new tensor in inference it is at any size: that is one pass at the rate of memory either way.
    """
    if len(formula.bounds) > _MOST_INLINE_SEGMENTS:
        return False
    elements, least = _size(formula, _ELEMENTS_IN_PLACE)
    return not (in_place or formula.root.value.requires_grad) or formula.root.sizes.holds(elements < least)


def threshold(formula: Formula) -> dict[str, Any]:
    """The `Fusion`'s keywords for a site with a norm. Slices always pay in inference."""
    value, rules = formula.root.value, [at_least(*_size(formula, _ELEMENTS_WITH_A_NORM), "elements")]
    if not value.requires_grad:
        rules = [] if formula.bounds else [*rules, at_least(value.shape[-1], _WIDEST_IN_REGISTERS + 1, "channels")]
    return threshold_fields("a site with a norm", rules)


def _size(formula: Formula, in_inference: int) -> tuple[Any, int]:
    """The site's elements, and the number that the kernels need."""
    value, trained = formula.root.value, _ELEMENTS_OF_TRAINED_SLICES if formula.bounds else _ELEMENTS_OF_TRAINED_GATHERS
    return math.prod(value.shape), trained if value.requires_grad else in_inference
