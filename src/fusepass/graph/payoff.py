"""Whether a site is large enough to pay, and the one guard that keeps that decided under dynamic shapes.

A guard for each site would compile a graph again at every threshold. So the guard only asks whether any site with
symbolic sizes pays. That leaves two versions: in one none is fused, and in the other each is decided by the sizes that
it was compiled with.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusepass import compat
from fusepass.graph.fusion import Fusion
from fusepass.graph.refusal import Refusal


class TooSmall(Refusal):
    """No lesser match at the same anchor would pay either."""


class Rule(NamedTuple):
    met: Any  # a bool or a SymBool
    text: str  # what the site needs, and what it has at the present sizes


def at_least(size: Any, least: Any, unit: str) -> Rule:
    return Rule(size >= least, f"{compat.hint(least):,} {unit}, and there are {compat.hint(size):,}")


def fields(subject: str, rules: Sequence[Rule]) -> dict[str, Any]:
    """Those of a `Fusion` that pays if it meets all the rules."""
    if not rules:
        return {}
    missed = next((rule for rule in rules if not compat.hint(rule.met)), rules[0])
    pays = functools.reduce(operator.and_, (rule.met for rule in rules))
    return {"pays": pays, "too_small": f"{subject} needs {missed.text}"}


def require_a_gain(fusion: Fusion, conditions: list[Any]) -> None:
    """Adds to the `conditions` that the graph is to guard."""
    if not fusion.too_small:
        return
    if isinstance(fusion.pays, torch.SymBool) and compat.may_be_guarded(fusion.pays):
        conditions.append(fusion.pays)
    if not compat.hint(fusion.pays):
        raise TooSmall(f"too small to pay: {fusion.too_small}")


def guard(conditions: Sequence[Any]) -> None:
    """Call it outside `compat.faking`."""
    bool(functools.reduce(operator.or_, conditions, False))
