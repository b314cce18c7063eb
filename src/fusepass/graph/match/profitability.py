"""Whether a site is large enough to pay, and the one guard that keeps that decided under dynamic shapes.

A guard for each site would compile a graph again at every threshold. So the guard only asks whether any site with
symbolic sizes pays. That leaves two versions: in one none is fused, and in the other each is decided by the sizes that
it was compiled with.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Fusion
from fusepass.graph.refusal import Refusal


class TooSmall(Refusal):
    """No lesser match at the same anchor would pay either."""


class Rule(NamedTuple):
    met: Any  # a bool or a SymBool
    text: str  # what the site needs, and what it has at the present sizes


def at_least(size: Any, least: Any, unit: str) -> Rule:
    return Rule(size >= least, f"{symbolic.hint(least):,} {unit}, and there are {symbolic.hint(size):,}")


def fields(subject: str, rules: Sequence[Rule], saves_memory: Any = False) -> dict[str, Any]:
    """Those of a `Fusion` that pays if it meets all the rules, or if it `saves_memory` that few GPUs have."""
    if not rules:
        return {}
    missed = next((rule for rule in rules if not symbolic.hint(rule.met)), rules[0])
    pays = functools.reduce(operator.and_, (rule.met for rule in rules)) | saves_memory
    return {"too_small": f"{subject} needs {missed.text}", "pays": pays, "saves_memory": saves_memory}


@dataclass
class Payoff:
    """Of one graph's sites."""

    _pays: list[Any] = field(default_factory=list)
    _memory: list[Any] = field(default_factory=list)  # of declined sites

    def require_a_gain(self, fusion: Fusion) -> None:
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
        """Call it outside `fake_tensor.faking`. Beside a site that pays, memory alone is worth another compilation."""
        if functools.reduce(operator.or_, self._pays, False):
            bool(functools.reduce(operator.or_, self._memory, False))
