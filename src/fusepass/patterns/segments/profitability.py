"""When a site is too small for the kernels. The thresholds were measured on an H100.

Inductor merges such a site into a neighbour's kernel. One without a norm promises eager's bits, so it is written inline
instead of being declined.
"""

import math
from typing import Any

from fusepass.graph.match.profitability import at_least, threshold_fields
from fusepass.patterns.segments.match.arithmetic import Formula

_ELEMENTS = 2**25
_ELEMENTS_OF_TRAINED_SLICES = 2**20
_WIDEST_IN_REGISTERS = 1024  # inductor reads a row of its norm only once
_MOST_INLINE_GATHERED = 2**22  # elements. Above, the roundings cost more than a launch
_MOST_INLINE_SEGMENTS = 8  # each row selects among them all


def is_better_inline(formula: Formula) -> bool:
    """Whether a site without a norm is to be plain ops. With symbolic sizes, only a yes is guarded."""
    elements, least = _size(formula)
    least = least if formula.bounds else _MOST_INLINE_GATHERED
    return len(formula.bounds) <= _MOST_INLINE_SEGMENTS and formula.root.sizes.holds(elements < least)


def threshold(formula: Formula) -> dict[str, Any]:
    """The `Fusion`'s keywords for a site with a norm. Slices always pay in inference."""
    value, rules = formula.root.value, [at_least(*_size(formula), "elements")]
    if not value.requires_grad:
        rules = [] if formula.bounds else [*rules, at_least(value.shape[-1], _WIDEST_IN_REGISTERS + 1, "channels")]
    return threshold_fields("a site with a norm", rules)


def _size(formula: Formula) -> tuple[Any, int]:
    """The site's elements, and the number that the kernels need."""
    value = formula.root.value
    return math.prod(value.shape), _ELEMENTS_OF_TRAINED_SLICES if formula.bounds and value.requires_grad else _ELEMENTS
