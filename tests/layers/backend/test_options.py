"""The options: their precedence, their spellings and their errors."""

import pytest
import torch

import fusepass
from fusepass.hardware import obstacle
from fusepass.options import Options, parse, resolve
from fusepass.patterns import PATTERNS


def test_defaults():
    assert resolve({}, {}) == (Options(disable=(), precision=None, force=False, interpret=False), {})


def test_options_beat_keywords_and_keywords_beat_variables(monkeypatch):
    variables = {"DISABLE": "trimul, attention", "PRECISION": "high", "FORCE": "true", "INTERPRET": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"FUSEPASS_{name}", value)
    assert resolve({}, {})[0] == Options(("attention", "trimul"), "high", True, True)
    keywords = parse({"force": False, "precision": "highest", "interpret": None})
    given = {"fusepass.force": True, "fusepass.disable": [], "max_autotune": True}
    assert resolve(keywords, given) == (Options((), "highest", True, True), {"max_autotune": True})


def test_values_may_be_in_any_letter_case(monkeypatch):
    expected = Options(disable=("conv1d", "trimul"), precision="high", force=True)
    typed = {"disable": "TriMul, Conv1D", "precision": "HIGH", "force": "TRUE"}
    assert resolve(parse(typed), {})[0] == expected
    assert resolve({}, {f"fusepass.{name}": value for name, value in typed.items()})[0] == expected
    for name, value in typed.items():
        monkeypatch.setenv(f"FUSEPASS_{name.upper()}", value.title())
    assert resolve({}, {})[0] == expected


def test_patterns_that_differ_only_in_case_stay_apart(monkeypatch):
    monkeypatch.setitem(PATTERNS, "TriMul", PATTERNS["trimul"])
    assert [parse({"disable": name})["disable"] for name in ("TriMul", "trimul")] == [("TriMul",), ("trimul",)]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("forse", True, "unknown option.*disable, .*precision, .*force, .*interpret"),
        ("disable", ["trimul", "flash"], "'flash'.*trimul, conv1d, attention, var_mean, segments"),
        ("disable", True, "unknown pattern True"),
        ("precision", "medium", "'highest'.*'high'"),
        ("force", "maybe", "True or False"),
        ("interpret", 2, "True or False"),
    ],
)
def test_bad_options_list_the_valid_ones(name, value, message):
    with pytest.raises(ValueError, match=message):
        fusepass.make_backend(**{name: value})
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=f"ValueError.*{message}"):
        torch.compile(lambda x: x + 1, backend="fusepass", options={f"fusepass.{name}": value})(torch.ones(1))


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("FUSEPASS_PRECISION", "low")
    with pytest.raises(ValueError, match="FUSEPASS_PRECISION must be"):
        resolve({}, {})


def test_unsupported_hardware_has_a_reason(monkeypatch):
    assert "NVIDIA" in obstacle(torch.device("mps"), True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "8.0, and this GPU has 7.5" in obstacle(torch.device("cuda"), False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert obstacle(torch.device("cpu"), True) == "Triton is not installed"
