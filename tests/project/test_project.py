"""The demo, the benchmarks and the package's shape."""

import ast
import pickle
import re
import sys
from pathlib import Path

import pytest
import sweep
import sweep_table
import torch
from cases import CASES
from helpers.paths import ROOT
from sweep_cases import FITTED, HELD_OUT, Shape

import fusepass
from fusepass.patterns import FUSIONS
from fusepass.tools import cli

SPEC = re.compile(r"fusepass\.kernels\.\w+\.spec\b")
PACKAGE = Path(fusepass.__file__).parent


@pytest.mark.slow
def test_demo(capsys):
    assert cli.main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" fused ") >= printed.count("error against eager") >= len(FUSIONS)
    assert all(f"\n{name} " in printed for name in FUSIONS)
    assert (" ms, inductor " if torch.cuda.is_available() else "in Triton's interpreter") in printed


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert re.match(r"fusepass \d.*torch \d", capsys.readouterr().out)


def test_every_benchmark_case_can_go_to_a_worker_process():
    assert [case.name for case in pickle.loads(pickle.dumps(CASES))] == [case.name for case in CASES]


def test_every_shape_of_the_sweep_can_be_built():
    assert len(FITTED) >= 120 and len(HELD_OUT) == 36
    with torch.device("meta"):
        assert all(Shape.named(name).build().args for name in FITTED + HELD_OUT)


@pytest.mark.parametrize(("us", "noise", "fails"), [(105, 0.0, False), (106, 0.0, True), (108, 0.02, False)])
def test_the_sweep_allows_a_twentieth_beyond_the_noise(us, noise, fails):
    level = {"inductor": {"us": 100, "noise": noise}, "fusepass": {"us": 100, "noise": noise}}
    row = {"calls": level, "graph": level | {"fusepass": {"us": us, "noise": noise}}}
    assert sweep_table.fails(row) == fails


@pytest.mark.parametrize(("us", "status", "words"), [(100, 0, "No case"), (120, 1, "slower: "), (None, 1, "not timed")])
def test_the_sweep_fails_for_a_case_that_is_slower_or_missing(us, status, words, monkeypatch, tmp_path, capsys):
    def row(us):
        times = {"inductor": {"us": 100, "noise": 0}, "fusepass": {"us": us, "noise": 0}}
        return {"fused": True, "calls": times, "graph": times}

    name = "conv1d/1x16x64x4x1"
    monkeypatch.setattr(sys, "argv", ["sweep.py", name, "--out", str(tmp_path / "sweep.json")])
    monkeypatch.setattr(sweep, "provenance", lambda *args: {})
    monkeypatch.setattr(sweep, "earlier_rows", lambda *args: {name: row(100)})  # must not stand in for a missing one
    monkeypatch.setattr(sweep, "run", lambda *args: {name: row(us)} if us else {})
    monkeypatch.setattr(sweep, "measure_afresh", lambda *args: row(us))
    assert sweep.main() == status and words in "".join(capsys.readouterr())
    sys.argv.insert(1, "conv2d/")
    with pytest.raises(SystemExit, match="2"):
        sweep.main()


def test_the_public_names():
    types = {"Check", "Expression", "Report", "Site", "Verification"}
    blocks = {"compile_blocks", "register_block"}
    functions = {"explain", "make_backend", "record", "register_pattern", "verify", *blocks}
    assert set(fusepass.__all__) == {"ops", *functions, *types}
    segments = {"fused_gate_add_", "fused_modulate_", "segment_index"}
    assert set(fusepass.ops.__all__) == {"attention", "conv1d", "mlp", "trimul", "var_mean", *segments}


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        ("kernels", ("fusepass.graph", "fusepass.ops", "fusepass.patterns", "torch.fx")),
        ("ops", ("fusepass.graph", "fusepass.patterns")),
        ("graph", ("fusepass.kernels", "fusepass.ops", "fusepass.patterns", "triton")),
        ("patterns", ("fusepass.kernels", "fusepass.backend", "triton")),
        ("backend", ("fusepass.tools", "triton")),
        ("graph/trace", ("fusepass.graph.match", "fusepass.graph.rewrite")),
        ("graph/match", ("fusepass.graph.rewrite",)),
        ("_torch", ("fusepass.backend", "fusepass.graph", "fusepass.kernels", "fusepass.ops", "fusepass.patterns")),
    ],
)
def test_imports_run_one_way(layer, forbidden):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                assert not any(name.startswith(forbidden) and not SPEC.match(name) for name in names), path


def test_private_torch_names_stay_in_their_package():
    users = [
        path.parent.name
        for path in PACKAGE.rglob("*.py")
        if re.search(r"\btorch(\.\w+)*\._[A-Za-z]", path.read_text("utf-8"))
    ]
    assert set(users) == {"_torch"}


def test_the_specs_import_no_triton():
    specs = list(PACKAGE.glob("kernels/*/spec.py"))
    assert {path.parent.name for path in specs} == set(FUSIONS)
    for path in specs:
        for module in (path, path.with_name("__init__.py")):
            assert not re.search(r"^\s*(import|from) (triton|fusepass\.kernels)", module.read_text("utf-8"), re.M), (
                module
            )


def test_no_test_file_imports_another():
    tests = (ROOT / "tests").rglob("*.py")
    assert not [path.name for path in tests if re.search(r"^\s*(from|import) test_", path.read_text("utf-8"), re.M)]
