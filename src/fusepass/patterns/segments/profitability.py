"""When a site is too small for the kernels. The thresholds were measured on an H100.

Inductor merges such a site into a neighbour's kernel. One without a norm promises eager's bits, so it is written inline
instead of being declined.
"""

import math
from typing import Any

from fusepass.graph.match.profitability import at_least, threshold_fields
from fusepass.patterns.segments.match.arithmetic import Formula

_ELEMENTS = 2**24
_ELEMENTS_OF_SLICES = 2**21  # with a norm, for which inductor needs several kernels
_MOST_INLINE_SEGMENTS = 8  # each row selects among them all


def is_better_inline(formula: Formula) -> bool:
    """Whether a site without a norm is to be plain ops. With symbolic sizes, only a yes is guarded."""
    root = formula.root
    return len(formula.bounds) <= _MOST_INLINE_SEGMENTS and root.sizes.holds(math.prod(root.value.shape) < _ELEMENTS)


def threshold(formula: Formula) -> dict[str, Any]:
    """The `Fusion`'s keywords for a site with a norm. Slices always pay in inference."""
    value, least = formula.root.value, _ELEMENTS_OF_SLICES if formula.bounds else _ELEMENTS
    rules = [at_least(math.prod(value.shape), least, "elements")] if value.requires_grad or not formula.bounds else []
    return threshold_fields("a site with a norm", rules)
