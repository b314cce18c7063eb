"""Patterns from outside the package."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers.paths import ROOT, with_helpers
from helpers.support import BF16, DEVICE, check, check_training, forms, rewritten, through_inductor

import fusepass
from fusepass.graph.refusal import FallbackWarning
from fusepass.patterns import PATTERNS

EXAMPLE = ROOT / "examples" / "swiglu.py"


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    before = set(PATTERNS)
    yield
    for name in set(PATTERNS) - before:
        del PATTERNS[name]


def randn(*shape, **settings):
    return torch.randn(*shape, device=DEVICE, **settings)


@pytest.mark.slow
def test_the_example_fuses_llamas_mlp_in_under_60_lines():
    pytest.importorskip("transformers")
    code = """
import swiglu, fusepass, torch
from helpers.support import DEVICE, check, check_training, through_inductor
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

# As in a real Llama, it is too wide for the built-in mlp.
mlp = LlamaMLP(LlamaConfig(hidden_size=264, intermediate_size=200, num_attention_heads=2)).to(DEVICE)
x = torch.randn(2, 5, 264, device=DEVICE, requires_grad=True)
print(*(site.pattern for site in check_training(mlp, x, compiler=through_inductor).fused))
print(*(site.pattern for site in check(lambda x: x[0] * torch.nn.functional.silu(x), x.detach()).fused))
print(*(check.passed for check in fusepass.verify(mlp, x).checks))
"""
    environment = with_helpers(EXAMPLE.parent) | ({"TRITON_INTERPRET": "1"} if DEVICE == "cpu" else {})
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["swiglu", "swiglu", "True"] and len(EXAMPLE.read_text("utf-8").splitlines()) < 60


def linear_relu(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def match_linear_relu(result):
    found = result.arguments("relu", "self")
    layer = found and found[0].linear()
    return layer and (linear_relu, *layer)


SPELLINGS = {
    "linear": linear_relu,
    "in place": lambda x, w, b: F.linear(x, w).add_(b).relu_(),
    "einsum": lambda x, w, b: F.relu(b + torch.einsum("btc,oc->bto", x, w)),
    "transposed": lambda x, w, b: (w @ x.mT).mT.contiguous().relu(),
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_one_match_serves_every_spelling(spelling):
    fusepass.register_pattern("linear_relu", ["relu"], match_linear_relu)
    args = [randn(*shape, requires_grad=True) for shape in ((2, 8, 8), (8, 8), (8,))]
    assert forms(check_training(spelling, *args)) == ["linear_relu"]


@pytest.mark.slow
def test_autocast_and_dynamic_shapes():
    fusepass.register_pattern("linear_relu", "relu", match_linear_relu)
    fast = through_inductor(linear_relu, dynamic=True)
    settings = {"compiler": lambda _: fast, "mode": lambda: torch.autocast(DEVICE, BF16)}
    reports = [check(linear_relu, randn(2, n, 8), randn(4, 8), randn(4), **settings) for n in (3, 5)]
    assert list(map(forms, reports)) == [["linear_relu"], []]


def match_swish(result):
    if factors := result.arguments("mul", "self", "other"):
        x, gate = factors
        if isinstance(gate, fusepass.Expression) and gate.arguments("sigmoid", "self") == (x,):
            result.require(x.size(-1) % 2 == 0, "the width is odd")
            return F.silu, x
    return None


@pytest.mark.parametrize(
    ("model", "outcome"),
    [
        (lambda x: x * x.sigmoid(), "silu"),
        (lambda x: x[1:] * x[1:].clone().sigmoid(), "silu"),
        (lambda x: x * x.T.sigmoid(), None),
        (lambda x: x * x.sigmoid().T, None),
        (lambda x: x * x.detach().sigmoid(), None),
        (lambda x: x * x.int().float().sigmoid(), None),
        (lambda x: x * x.half().float().sigmoid(), None),
        (lambda x: x * x.sigmoid().half().float(), "mixed dtypes"),
        (lambda x: x[:, 1:] * x[:, 1:].sigmoid(), "the width is odd"),
        (lambda x: ((gate := x.sigmoid()), x * gate), "is returned"),
    ],
)
def test_it_passes_the_same_checks_as_ours(model, outcome):
    fusepass.register_pattern("swish", "mul", match_swish)
    report = check_training(model, randn(4, 4, requires_grad=True))
    said = [site.reason or site.detail for site in report.fused + report.declined]
    assert len(said) == bool(outcome) and all(outcome in words for words in said)


def test_disable_knows_its_name():
    fusepass.register_pattern("swish", "mul", match_swish)
    fast = torch.compile(lambda x: x * x.sigmoid(), backend=fusepass.make_backend(disable=["swish"]))
    assert "fusepass.disable" in fusepass.explain(fast, randn(4)).declined[0].reason


@torch.library.custom_op("test::without_backward", mutates_args=())
def without_backward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y


without_backward.register_fake(lambda x, y: torch.empty_like(x))


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda x, y: (torch.neg, x), "does not pass to its function"),
        (lambda x, y: (without_backward, x, y), "lacks a gradient"),
        (lambda x, y: (lambda x, y: x + y.detach(), x, y), "lacks a gradient"),
        (lambda x, y: (lambda x, y: x.view_as(y), x, y), "must give a new tensor"),
        (lambda x, y: (lambda x, y: (x + y).double(), x, y), "float64 [4, 3], unlike eager"),
        (lambda x, y: (lambda x, y: (x + y)[0], x, y), "float32 [3], unlike eager"),
    ],
)
def test_a_function_that_cannot_stand_in_is_declined(answer, reason):
    fusepass.register_pattern("sum", "add", lambda result: answer(*result.arguments("add", "self", "other")))
    report = check_training(lambda x, y: x + y, *(randn(4, 3, requires_grad=True) for _ in range(2)))
    assert not report.fused and reason in report.declined[0].reason


@torch.library.custom_op("test::faulty_sum", mutates_args=())
def faulty_sum(x: torch.Tensor, y: torch.Tensor, fault: str) -> torch.Tensor:
    if fault == "raises":
        raise KeyError(fault)
    return x.add_(y).clone() if fault == "overwritten" else (x + y).nan_to_num()


faulty_sum.register_fake(lambda x, y, fault: torch.empty_like(x))


@pytest.mark.parametrize("fault", ["raises", "overwritten", "finite where"])
def test_verify_catches_a_faulty_kernel(fault):
    fusepass.register_pattern("sum", "add", lambda one: (faulty_sum, *one.arguments("add", "self", "other"), fault))
    (check,) = fusepass.verify(lambda x, y: x + y, randn(4), torch.tensor([1, 2, 3, torch.nan], device=DEVICE)).checks
    assert check.passed is False and fault in check.note


def test_an_argument_that_the_pattern_does_not_name_must_be_at_its_default():
    seen = []
    fusepass.register_pattern("sum", "add", lambda one: seen.append((one.arguments("add", "self", "other"), str(one))))
    rewritten(lambda x: x.add(x, alpha=2))(randn(3))
    assert seen == [(None, "<torch.float32 [3] from add(self, other, alpha=2)>")]


@pytest.mark.parametrize(
    "match", [lambda result: 1 / 0, lambda result: 3, lambda result: (len, *result.arguments("neg", "self"))]
)
def test_a_failing_pattern_warns_and_spares_the_others(match):
    fusepass.register_pattern("faulty", "neg", match)
    with pytest.warns(FallbackWarning, match="the pattern faulty failed"):
        report = check(lambda x: -((x @ x.mT).softmax(-1) @ x), randn(8, 16))
    assert [site.pattern for site in report.fused + report.declined] == ["attention", "faulty"]


@pytest.mark.slow
def test_registering_again_replaces_and_no_cache_serves_the_old_function():
    for factor in (2, 3):
        function = lambda x, factor=factor: x * factor  # noqa: E731
        fusepass.register_pattern("scale", "neg", lambda result, f=function: (f, *result.arguments("neg", "self")))
        torch.compiler.reset()
        assert through_inductor(lambda x: -x)(torch.ones(2, device=DEVICE)).tolist() == [factor] * 2
    assert not fusepass.verify(lambda x: -x, randn(4))


@pytest.mark.parametrize(
    ("name", "anchors", "match", "words"),
    [
        ("attention", "mul", print, "built-in"),
        ("two words", "mul", print, "identifier"),
        ("mine", "multiplied", print, "ATen op"),
        ("mine", torch.mul, print, "ATen op"),
        ("mine", "linear", print, "as other ops"),
        ("mine", "softmax", print, "as other ops"),
        ("mine", [], print, "at least one"),
        ("mine", "mul", None, "function of an Expression"),
    ],
)
def test_bad_arguments(name, anchors, match, words):
    before = dict(PATTERNS)
    with pytest.raises((ValueError, TypeError), match=words):
        fusepass.register_pattern(name, anchors, match)
    assert before == PATTERNS
