"""Whether a site is large enough to pay, and the one guard that keeps that decided under dynamic shapes.

A guard for each site would compile a graph again at every threshold. So the guard only asks whether any site with
symbolic sizes pays. That leaves two versions: in one none is fused, and in the other each is decided by the sizes that
it was compiled with.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Fusion
from fusepass.graph.refusal import Refusal


class TooSmall(Refusal):
    """A refusal for a site below its threshold. No lesser match at the same anchor would pay either."""


class Rule(NamedTuple):
    """One threshold that a site must reach in order to pay."""

    met: Any  # a bool or a SymBool
    text: str  # what the site needs, and what it has at the present sizes


def at_least(size: Any, least: Any, unit: str) -> Rule:
    """The rule that `size` is at least `least`. The report says that the site needs so many `unit`."""
    return Rule(size >= least, f"{symbolic.hint(least):,} {unit}, and there are {symbolic.hint(size):,}")


def threshold_fields(subject: str, rules: Sequence[Rule], saves_memory: Any = False) -> dict[str, Any]:
    """The keywords for a `Fusion` that pays if it meets all the rules, or if it `saves_memory` that few GPUs have."""
    if not rules:
        return {}
    missed = next((rule for rule in rules if not symbolic.hint(rule.met)), rules[0])
    pays = functools.reduce(operator.and_, (rule.met for rule in rules)) | saves_memory
    return {"too_small": f"{subject} needs {missed.text}", "pays": pays, "saves_memory": saves_memory}


@dataclass
class Profitability:
    """Declines the sites of one graph that would not pay, and gathers their conditions for the one guard."""

    _pays: list[Any] = field(default_factory=list)  # the symbolic `Fusion.pays` of all sites
    _memory: list[Any] = field(default_factory=list)  # the symbolic `Fusion.saves_memory` of declined sites

    def require_gain(self, fusion: Fusion) -> None:
        """Raises `TooSmall` if the fusion does not pay at the present sizes, and cannot be needed for its memory."""
        if not fusion.too_small:
            return
        if guarded := symbolic.may_be_guarded(fusion.pays):
            self._pays.append(fusion.pays)
        if symbolic.hint(fusion.pays):
            return
        if not symbolic.is_settled(fusion.saves_memory):
            if not (guarded and symbolic.may_be_guarded(fusion.saves_memory)):
                return  # a later call could run out of memory
            self._memory.append(fusion.saves_memory)
        raise TooSmall(f"too small to pay: {fusion.too_small}")

    def guard(self) -> None:
        """Guards whether any site pays. Call it outside `fake_tensor.faking`.

        If one does, it also guards whether a declined site comes to need its memory, which is worth another
        compilation.
        """
        if functools.reduce(operator.or_, self._pays, False):  # taking a SymBool's truth is what guards it
            bool(functools.reduce(operator.or_, self._memory, False))
