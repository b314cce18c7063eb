"""When a site is too small for the kernels. The thresholds were measured on an H100.

Inductor merges such a site into a neighbour's kernel. One without a norm promises eager's bits, so it is written inline
instead of being declined.
"""

import math
from typing import Any

from fusepass.graph.match.profitability import at_least, threshold_fields
from fusepass.patterns.segments.match.arithmetic import Formula

_ELEMENTS = 2**24
_ELEMENTS_OF_SLICES = 2**21  # inductor needs several kernels for these
_MOST_INLINE_SEGMENTS = 8  # each element selects among them all


def _size(formula: Formula) -> tuple[Any, int]:
    """The site's elements, and the number that the kernels need."""
    return math.prod(formula.root.value.shape), _ELEMENTS_OF_SLICES if formula.bounds else _ELEMENTS


def is_better_inline(formula: Formula) -> bool:
    """Whether a site without a norm is to be plain ops. With symbolic sizes, only a yes is guarded."""
    elements, least = _size(formula)
    return len(formula.bounds) <= _MOST_INLINE_SEGMENTS and formula.root.sizes.holds(elements < least)


def threshold(formula: Formula) -> dict[str, Any]:
    """The `Fusion`'s keywords for a site with a norm. Slices always pay in inference."""
    applies = not formula.bounds or formula.root.value.requires_grad
    return threshold_fields("a site with a norm", [at_least(*_size(formula), "elements")] if applies else [])
