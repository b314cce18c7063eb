"""`fusepass explain COMMAND`, and how both tools read a command."""

import json
import os
import subprocess
import sys

import pytest
import torch

import fusepass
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


def state():
    module = vars(torch.nn.Module)
    watched = module["_compiled_call_impl"], module["__setstate__"], torch.compile, fusepass.compile_blocks
    return *watched, sys.argv, list(sys.path), sys.modules["__main__"], os.environ.get("PYTHONPATH")


@pytest.fixture
def explain(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(ending, *options):
        (tmp_path / "train.py").write_text(MODEL + ending)
        before = state()
        status = cli.main(["explain", "train.py", *options])
        assert state() == before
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


def test_without_torch_compile_it_reports_what_run_would_do(explain, monkeypatch):
    monkeypatch.setattr("fusepass.backend.blocks.switches.REGISTERED", registered := {})
    monkeypatch.setattr("fusepass.backend.blocks.discovery.REGISTERED", registered)
    ending = """
import fusepass
Layer.tag = "own"
fusepass.register_block(Layer, attributes={"tag": "plain"}, needs={"attention": 1})
nn.Linear(16, 1)(model(x))
"""
    status, out, _ = explain(ending, "--json", "--require", "attention")
    report = json.loads(out)
    assert (status, report["graphs"], report["declined"]) == (0, 1, [])
    assert [site["count"] for site in report["fused"]] == [1] and "tag='plain'" in report["switched"][0]["detail"]


@pytest.mark.slow
def test_an_eager_run_before_the_scripts_own_compilation_does_not_count(explain):
    status, out, _ = explain("y = model(x); assert torch.allclose(torch.compile(model)(x), y); model(x[:1])")
    assert status == 0 and out.splitlines()[-1] == "12 fused, 0 declined; graphs: 1"


def test_a_librarys_compiled_helper_is_not_the_scripts_own_compilation(explain):
    library = "exec(compile('torch.compile(near_miss)', '/site-packages/a.py', 'exec'), dict(globals(), __name__='a'))"
    assert explain(f"{library}; model(x)", "--require", "attention")[0] == 0


def test_it_says_why_a_model_gave_nothing(explain):
    assert "Layer is as it was, since it has no blocks" in explain("Layer()(x)")[2]


SHOW = "import json, sys\nprint(json.dumps([__name__, __spec__ and __spec__.name, sys.argv[1:]]))\n"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A working directory with files and modules, and a folder of commands on PATH."""
    (commands := tmp_path / "bin").mkdir()
    scripts = {
        "tool": f"#!{sys.executable}\n{SHOW}",
        "long": f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''\n{SHOW}",
        "foreign": f"#!{tmp_path}/env/bin/python3\n{SHOW}",
        "shell": "#!/bin/sh\npython show.py",
        "binary": "\x7fELF\0\0",
    }
    for name, text in scripts.items():
        (commands / name).write_text(text)
        (commands / name).chmod(0o755)
    (tmp_path / "env/bin").mkdir(parents=True)
    (tmp_path / "env/pyvenv.cfg").write_text(f"home = {os.path.dirname(os.path.realpath(sys.executable))}")
    (tmp_path / "env/bin/python3").symlink_to(sys.executable)
    (tmp_path / "show.py").write_text(SHOW)
    (tmp_path / "marked.py").write_text(SHOW, encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{commands}{os.pathsep}{os.path.dirname(sys.executable)}")


@pytest.mark.parametrize(
    ("words", "module", "arguments"),
    [
        ("tool predict --help -- --json", None, "predict --help -- --json"),
        ("--mode default --force long -x", None, "-x"),
        ("marked.py --epochs 3", None, "--epochs 3"),
        ("show.py --require=attention -- --json", None, "--json"),
        ("-- show.py --json", None, "--json"),
        ("-m show -m 1", "show", "-m 1"),
        ("python show.py 1", None, "1"),
        ("python -m show 1", "show", "1"),
        ("python bin/foreign 1", None, "1"),
    ],
)
def test_every_kind_of_command_gets_its_own_arguments(programs, capsys, words, module, arguments):
    cli.main(["explain", *words.split()])
    assert json.loads(capsys.readouterr().out.splitlines()[0]) == ["__main__", module, arguments.split()]


@pytest.mark.parametrize("tool", ["run", "explain"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give a console script"),
        ("absent.py", "no file"),
        ("python absent.py", "cannot read"),
        ("-m", "needs a module"),
        ("--requre show.py", "unrecognized arguments: --requre"),
        ("--mode fastest show.py", "fastest"),
        ("--disable atention show.py", "--disable: unknown pattern"),
        ("shell", "no Python program"),
        ("binary", "no Python program"),
        ("foreign", "env/bin/python3 -m fusepass"),
        ("env/bin/python3 show.py", "env/bin/python3 -m fusepass"),
        ("python -u show.py", "Python's own options"),
    ],
)
def test_bad_arguments(programs, capsys, tool, words, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main([tool, *words.split()])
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
