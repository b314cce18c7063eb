"""`fusepass run`: which models it compiles, what it leaves to the command, and how the command ends."""

import copy
import os
import pickle
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fusepass
from fusepass._torch import first_calls
from fusepass.graph.refusal import FallbackWarning
from fusepass.report import BLOCK, Site, publish
from fusepass.tools import autocompile
from fusepass.tools.journal import Journal
from fusepass.tools.run import summary
from fusepass.tools.workers import watching_all


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return (q @ k.mT).softmax(-1) @ v


class OwnCall(Layer):
    def __call__(self, x):  # as transformers' layers have
        return super().__call__(x)


class Model(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


X = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, module, inputs: module.forward)


@contextmanager
def watched(explains=False, **options):
    """What `run` does around a command. Its `report` and `summary` are there afterwards."""
    journal, outcome = Journal(), SimpleNamespace()
    with watching_all(journal, options, explains):
        yield outcome
    events = journal.close()
    outcome.report, outcome.summary = events.report(), summary(events)


def compiled(model):
    return [first_calls.compiled_call(layer) is not None for layer in model.layers]


def counting(graphs):
    return lambda module, inputs: graphs.append(module) or module.forward


def test_a_model_is_compiled_at_its_first_call(capsys):
    expected = (plain := Model())(X)
    with watched(interpret=True, force=True) as outcome:
        model = copy.deepcopy(plain)
        assert not any(compiled(model))
        torch.testing.assert_close(model(X), expected)
        nn.MSELoss()(nn.Sequential(nn.Linear(16, 16))(X), X)
    assert re.fullmatch(r"fusepass: compiling Layer \.\.\. [\d.]+ s\n", capsys.readouterr().err)
    assert outcome.summary == "fusepass: Model ran block by block\n  fused  attention"


@pytest.mark.parametrize("made", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_call_of_a_part_finds_the_model(made):
    seen = []
    with first_calls.watching(seen.append):
        model = made(Model())
        model.layers[:2]
        model.forward(X)
    assert seen == [model]


def test_later_calls_are_not_watched_and_passing_modules_start_no_search(monkeypatch):
    seen = []
    with first_calls.watching(seen.append):
        model = nn.Sequential(Layer(), Layer())
        model(X), model[:1](X), nn.Softmax(-1)(X)
        monkeypatch.setattr(first_calls._Watcher, "__get__", lambda *args: 1 / 0)
        model(X)
        monkeypatch.undo()
    assert seen == [model]


@pytest.mark.slow
def test_tracers_see_nothing_of_it():
    seen = []
    with first_calls.watching(seen.append):
        for traced in (torch.fx.symbolic_trace(nn.Sequential(nn.Linear(16, 2))), torch.export.export(Model(), (X,))):
            assert "linear" in str(traced).lower()
    assert not seen


def in_a_function(model, backend):
    return torch.compile(lambda x: nn.Sequential(nn.Identity())(model(x)), backend=backend, fullgraph=True)


def in_place(model, backend):
    model.compile(backend=backend, fullgraph=True)
    return model


def by_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    return model


def by_layer(model, backend):
    for layer in model.layers:
        layer.compile(backend=backend)
    return model


def wrapped(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


@pytest.mark.parametrize("layer", [pytest.param(Layer, marks=pytest.mark.slow), OwnCall])
@pytest.mark.parametrize("how", [wrapped, in_a_function, in_place, by_forward, by_layer])
def test_the_commands_own_compilation_is_as_without_it(how, layer, capsys):
    def graphs():
        torch.compiler.reset()
        model = how(Model(layer), counting(found := []))
        model(X), model(X)
        return [module.code for module in found]

    expected = graphs()
    with watched() as outcome:
        assert graphs() == expected != []
    assert not outcome.report.declined and not capsys.readouterr().err and "block by block" not in outcome.summary


def test_a_graph_break_does_not_hand_it_the_commands_layers():
    def run(x):
        for layer in model.layers:
            torch._dynamo.graph_break()
            x = layer(x)
        return x

    with watched():
        model = Model()
        torch.compile(run, backend=counting(graphs := []))(X)
    assert len(graphs) == 1 and not any(compiled(model))


@pytest.mark.slow
def test_the_commands_own_compile_blocks_replaces_ours():
    with watched() as outcome:
        (model := Model())(X)
        fusepass.compile_blocks(model, disable=["attention"])(X)
    assert ["disabled" in site.reason for site in outcome.report.declined] == [False, True]


def test_a_failure_is_one_warning(monkeypatch):
    monkeypatch.setattr(autocompile, "compile_blocks", lambda model: 1 / 0)
    with watched() as outcome, pytest.warns(FallbackWarning, match="ZeroDivisionError") as caught:
        model = Model()
        assert torch.equal(model(X), model(X))
    assert len(caught) == 1 and "Model is as it was, since fusepass failed" in outcome.summary


def test_the_summary_is_short_and_has_every_kind_of_row():
    with watched() as outcome:
        Layer()(X)
        publish([Site(BLOCK, "a.py:1", None, "Pair: chunk=None"), Site(BLOCK, "a.py:2", "Pair keeps its own path")] * 2)
        publish(Site("attention", f"a.py:{line}", f"reason {min(line, 9)}") for line in range(12))
    rows = [row.split(maxsplit=1) for row in outcome.summary.splitlines()[1:]]
    assert [row[0] for row in rows] == ["kept", "switched", "kept", *["declined"] * 6]
    assert "Layer is as it was, since it has no blocks" in rows[0][1]
    assert rows[3][1] == "attention x3 at a.py:9: reason 9" and "5 more reasons" in rows[-1][1]


@pytest.mark.slow
@pytest.mark.parametrize("step", ["fit", "predict"])
def test_lightning(step):
    lightning = pytest.importorskip("pytorch_lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = Model().layers

        def predict_step(self, x):
            return Model.forward(self, x)

        def training_step(self, x):
            return self.predict_step(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def result():
        torch.manual_seed(0)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer, task = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet), Task()
        with torch.enable_grad():
            return getattr(trainer, step)(task, torch.utils.data.DataLoader(X, batch_size=1)), task.state_dict()

    expected = result()
    with watched(interpret=True, force=True) as outcome:
        torch.testing.assert_close(result(), expected)
    assert outcome.summary.startswith("fusepass: Task ran block by block\n  fused  attention")


def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))


@pytest.mark.slow
def test_generate():
    prompt = torch.tensor([[5, 6, 7]])
    expected = llama().generate(prompt, max_new_tokens=3)
    with watched(explains=True, force=True) as outcome:
        assert torch.equal(llama().generate(prompt, max_new_tokens=3), expected)
    assert outcome.report.fused and "LlamaForCausalLM ran block by block" in outcome.summary


@pytest.mark.slow
def test_the_trainer_of_transformers(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    def trained():
        settings = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no", optim="sgd")
        data = [dict.fromkeys(["input_ids", "labels"], torch.arange(6))] * 2
        with torch.enable_grad():
            transformers.Trainer(model := llama(), settings, train_dataset=data).train()
        return model.state_dict()

    expected = trained()
    with watched(explains=True, force=True) as outcome:
        torch.testing.assert_close(trained(), expected)
    assert outcome.report.fused and "LlamaForCausalLM ran block by block" in outcome.summary


def start(folder, code, *words, **variables):
    (folder / "main.py").write_text(code)
    path = os.pathsep.join([str(folder / "site"), *(entry for entry in sys.path if os.path.isabs(entry))])
    variables = os.environ | {"PYTHONPATH": path, "TMPDIR": str(folder)} | variables
    return subprocess.run([sys.executable, *words], cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT)],
)
def test_it_ends_as_the_bare_command_does(tmp_path, ending, status):
    code = f"""
import atexit, os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(print, "bye", file=sys.stderr)
print(__file__)
threading.Timer(0.1, lambda: print(sys.argv, sys.path[0], sys.modules["__main__"].time)).start()
{ending}
"""
    words = "main.py", "--help", "--", "--mode"
    bare, ours = start(tmp_path, code, *words), start(tmp_path, code, "-m", "fusepass", "run", *words)
    assert (ours.returncode, ours.stdout) == (bare.returncode, bare.stdout) and bare.returncode == status
    assert ours.stderr.startswith(f"{bare.stderr}fusepass: no model was seen") and not list(tmp_path.glob("fusepass-*"))


WORKERS = """
import multiprocessing, subprocess, sys, torch

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q = torch.nn.Linear(16, 16)

    def forward(self, x):
        return (self.q(x) @ x.mT).softmax(-1) @ x

def work(*_):
    torch._TorchCompileInductorWrapper.__call__ = lambda _, module, inputs: module.forward
    with torch.no_grad():
        model = torch.nn.Sequential(Layer(), Layer())
        model(torch.randn(2, 8, 16))
    return model[0]._compiled_call_impl is not None, "fusepass" in sys.modules

if __name__ == "__main__" and sys.argv[1:]:
    assert work()[0] and sys.has_own_sitecustomize
elif __name__ == "__main__":
    subprocess.run([sys.executable, __file__, "again"], check=True)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(work)[0]
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=work, multiprocessing_context="spawn")
    assert list(loader) == [(False, False)]
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_workers_are_covered_and_a_data_loaders_are_left_alone(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.has_own_sitecustomize = True")
    done = start(tmp_path, WORKERS, "-m", "fusepass", "run", "--interpret", "--force", "main.py")
    assert done.returncode == 0 and done.stderr.count("compiled Layer in") == 3, done.stderr
    assert done.stderr.endswith("fusepass: Sequential ran block by block, in 3 processes\n  fused  attention\n")
