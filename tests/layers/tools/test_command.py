"""`fusepass explain script.py`."""

import json
import subprocess
import sys

import pytest
import torch

from fusepass.tools import cli

MODEL = """
import sys, torch
from torch import nn

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return (q @ k.mT).softmax(-1) @ v

def near_miss(x):
    return (x @ x.mT).softmax(-2) @ x

model, x = nn.Sequential(*(Layer() for _ in range(12))), torch.randn(2, 8, 16)
"""


@pytest.fixture
def explain(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(ending, *options):
        (tmp_path / "train.py").write_text(MODEL + ending)
        original, argv, path = torch.compile, sys.argv, list(sys.path)
        status = cli.main(["explain", "train.py", *options])
        assert (torch.compile, sys.argv, sys.path) == (original, argv, path)
        return status, *capfd.readouterr()

    return run


def test_it_folds_layers_and_gives_places_and_reasons(explain):
    status, out, err = explain("print('hello'); torch.compile(lambda x: near_miss(model(x)))(x)")
    hello, _, fused, declined, _, summary = out.splitlines()
    assert (status, hello, err, summary) == (0, "hello", "", "12 fused, 1 declined; graphs: 1")
    assert fused.split()[:4] == ["attention", "fused", "x12", "train.py:12"]
    assert declined.split()[:3] == ["attention", "declined", "train.py:15"] and "softmax" in declined


@pytest.mark.parametrize(
    "ending",
    [
        "model[0].compile(mode='max-autotune', fullgraph=True); model(x)",
        "torch.compiler.compile(model, backend='fusepass')(x)",
        "@torch.compile(dynamic=True)\ndef f(x): return model[0](x)\nif __name__ == '__main__': f(x)",
        "for layer in model: layer.compile(backend='fusepass')\nmodel(x).sum()",
        "from torch import compile\ncompile(model[0], options={'epilogue_fusion': False})(x); sys.exit(0)",
    ],
)
def test_every_way_to_compile_is_seen(explain, ending):
    status, out, _ = explain(ending, "--require", "attention", "--json")
    assert status == 0 and json.loads(out)["graphs"] == 1


def test_json_is_all_that_reaches_stdout(explain):
    ending = """
import os
print(sys.argv[1:]); os.system("echo child")
def broken(x):
    q = model[0](x)
    weights = (q @ x.mT).softmax(-1)
    print(weights.shape, end="")
    return near_miss(weights @ x)
torch.compile(broken)(x)
"""
    status, out, err = explain(ending, "--json", "--", "--json", "3")
    report = json.loads(out)
    assert status == 0 and "['--json', '3']" in err and "child" in err
    assert [(site["pattern"], site["count"], site["reason"]) for site in report["fused"]] == [("attention", 1, None)]
    assert report["fused"][0]["source"].endswith("train.py:12") and report["declined"][0]["reason"]
    assert report["graph_breaks"][0]["source"].endswith("train.py:24") and report["missing"] == []


@pytest.mark.parametrize(
    ("ending", "required", "status", "words"),
    [
        ("torch.compile(model[0])(x)", "attention,trimul", 1, "trimul is required"),
        ("torch.compile(near_miss)(x)", "attention", 1, "attention is required"),
        ("torch.compile(model[0], options={'fusepass.disable': ['attention']})(x)", "attention", 1, "is required"),
        ("torch.compile(model)", "attention", 1, "nothing was compiled"),
        ("torch.compile(model[0])(x)", "atention", 2, "the patterns are trimul"),
        ("torch.compile(model[0])(x); 1 / 0", "attention", 1, "ZeroDivisionError"),
        ("torch.compile(model[0])(x); sys.exit(7)", "attention", 7, "status 7"),
        ("torch.compile(model[0])(x); raise KeyboardInterrupt", "attention", 130, "may be incomplete"),
        ("def", "attention", 1, "SyntaxError"),
    ],
)
def test_failures_set_the_status_and_still_report(explain, ending, required, status, words):
    code, out, err = explain(ending, "--require", required)
    assert code == status and words in err and "runpy" not in err and " declined; graphs: " in out


@pytest.mark.parametrize(("words", "message"), [(["absent.py"], "no file"), ([__file__, "--requre"], "go after --")])
def test_bad_arguments(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["explain", *words])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_finds_the_scripts_own_modules(tmp_path):
    (tmp_path / "layers.py").write_text(MODEL + "import atexit; atexit.register(print, 'bye')")
    (tmp_path / "main.py").write_text("from layers import *\ntorch.compile(model[0])(x).sum().backward()")
    command = [sys.executable, "-m", "fusepass", "explain", tmp_path / "main.py", "--require", "attention", "--json"]
    assert json.loads(subprocess.check_output(command))["fused"][0]["source"].endswith("layers.py:12")


@pytest.mark.gpu
def test_a_script_that_asks_for_fusepass_gets_it_on_a_gpu(explain, launches):
    assert explain("torch.compile(model[0].cuda(), backend='fusepass')(x.cuda())", "--require", "attention")[0] == 0
    assert "fusepass_attention_fwd" in launches
