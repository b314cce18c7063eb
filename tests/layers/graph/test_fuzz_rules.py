"""Without any one legality rule, the fuzzer's oracle fails a program that it otherwise passes.

`make fuzz ARGS=--rules` searches for such programs. These are cut down to what each rule needs.
"""

from typing import NamedTuple

import pytest
from fuzz.oracle import check
from fuzz.program import Program
from fuzz.rules import RULES, refusing, without

from fusepass.graph.refusal import FallbackWarning

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("large_tiles")]


class Witness(NamedTuple):
    program: Program
    behind: tuple = ()  # other rules that decline it too, and are removed throughout


def mutant(pattern, inputs, *lines, behind=(), **settings):
    return Witness(Program(pattern, "B=2 C=4 L=7 T=3 D=5", inputs, "\n".join(lines), edit="one", **settings), behind)


FILTER, GATHER, ROWS = "x: B C L; w: C 1 3", "x: L C; u: L C; s: T C; index: L | index", "x: L C; u: L C; s: T C"
GATES = "x[:3].addcmul_(u[:3], s[0])", "x[3:].addcmul_(u[3:], s[1])"
SUBCLASS = "q: L C; k: L C; v: L C | subclass", "return (q @ k.mT).softmax(-1) @ v"

WITNESSES = {
    "check 1": mutant("conv1d", FILTER, "return F.conv1d(x, w, groups=C)", dtype="float64"),
    "check 2": mutant("attention", *SUBCLASS, behind=("_argument 2", "check 4")),
    "_argument 2": mutant("attention", *SUBCLASS, behind=("check 2", "check 4")),
    "check 4": mutant("attention", *SUBCLASS, behind=("check 2", "_argument 2")),
    "check 3": mutant(
        *("segments", GATHER, "with forward_ad.dual_level():"),
        "    return tuple(forward_ad.unpack_dual(forward_ad.make_dual(x.clone(), u) + u * s[index]))",
    ),
    "_check_values 2": mutant("conv1d", FILTER, "return F.conv1d(x, w.flip(2).int().float(), groups=C)"),
    "_check_window 1": mutant(
        *("segments", GATHER, "with torch.no_grad():", "    y = u * s[index]", "return x + y"), gradients="plain"
    ),
    "_check_window 2": mutant(
        *("segments", GATHER, "y = u * s[index]", "negate_(u)", "return x + y"), behind=("_check_window 4",)
    ),
    "_check_window 4": mutant("segments", GATHER, "y = u * s[index]", "u.neg_()", "return x + y"),
    "_check_fresh 1": mutant(
        *("trimul", "x: L L C; w: 5 C C", "z = F.layer_norm(x, [C])"),
        "a = F.linear(z, w[0]) * F.linear(z, w[1]).sigmoid()",
        "b = F.linear(z, w[2]) * F.linear(z, w[3]).sigmoid()",
        "return x.mul_(F.linear(F.layer_norm(torch.einsum('ikc,jkc->ijc', a, b), [C]), w[4]))",
        behind=("_check_window 4",),
    ),
    "_check_fresh 2": mutant(
        *("segments", ROWS, "x = x.clone()", "a, b = x[:3], x[3:]", "x.neg_()"),
        *("a.addcmul_(u[:3], s[0])", "b.addcmul_(u[3:], s[1])", "return x"),
        behind=("_check_escapes 1",),
    ),
    "_check_escapes 1": mutant("segments", ROWS, "x = x.clone()", "seen = x[1:]", *GATES, "return x, seen"),
    "check_overwrite 1": mutant(
        *("conv1d", f"{FILTER}; out: B L C | spaced", "out[:, 2:] = F.conv1d(x, w, groups=C).mT", "return out * 2"),
        modes="dynamic inductor",
    ),
    "check_overwrite 2": mutant("segments", ROWS, *GATES, "y = x.clone()", "x.neg_()", "return y", modes="inductor"),
    "check_overwrite 3": mutant(
        *("segments", ROWS, "y = x * 2", "u = u + y.sum(-1, keepdim=True)", *GATES, "return x.sin() + y"),
        modes="inductor",
    ),
    "_argument 1": mutant("segments", "x: B L C; u: 1 L C; s: T C; index: L | index", "return x + s[index] * u"),
    "_argument 3": mutant(
        *("segments", "x: B D L C; s: T C", "y = x[:, 1:]"),
        *("y[..., :3, :].mul_(s[0]).add_(s[0])", "y[..., 3:, :].mul_(s[1]).add_(s[1])", "return y"),
    ),
    "_check_values 1": mutant("segments", f"{GATHER} host", "return x + u * s[index]"),
}

# No program is known in which a built-in pattern gets as far as these.
BACKSTOPS = {"_check_window 3", "_arranged 1"}


def test_every_rule_is_accounted_for():
    assert set(RULES) == set(WITNESSES) | BACKSTOPS


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "_check_values 1")) for name in WITNESSES]
)
def test_a_program_fails_without_the_rule(name):
    program, behind = WITNESSES[name]
    with without(*behind), refusing() as names:
        assert check(program) is not None and name in names
    failures = AssertionError, AttributeError, RuntimeError, ValueError, FallbackWarning
    with without(name, *behind), pytest.raises(failures):
        check(program)
