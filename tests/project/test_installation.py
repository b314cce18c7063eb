"""fusepass as a user gets it: installed, imported, and on machines where it cannot help."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from helpers.paths import ROOT

import fusepass
from fusepass import hardware

ATTENTION = """
import torch, fusepass
def attention(x): return (x @ x.mT).softmax(-1).matmul(x).relu()
x = torch.randn(2, 8, 16, device="cuda" if torch.cuda.is_available() else "cpu")
with fusepass.record() as report:
    result = torch.compile(attention, backend="fusepass", options={"fusepass.interpret": True})(x)
torch.testing.assert_close(result, attention(x), rtol=1e-4, atol=1e-4)
"""


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=environment, text=True)


@pytest.fixture
def sources(tmp_path):
    """A copy of the working tree, so that building leaves nothing in it."""
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(python, sources):
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", ".", cwd=sources)
    (wheel,) = sources.glob("fusepass-*-py3-none-any.whl")
    return wheel


def as_repository(python, sources):
    if not shutil.which("git"):
        pytest.skip("needs git")
    for command in ("init --quiet", "add .", "-c user.name=test -c user.email=test@localhost commit --quiet -m all"):
        run("git", *command.split(), cwd=sources)
    return f"git+{sources.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("packaged", [as_wheel, as_repository])
def test_an_installed_copy_runs_the_demo_outside_the_checkout(tmp_path, sources, packaged):
    """The new environment borrows torch and pip from this one, but not its editable fusepass."""
    venv.create(home := tmp_path / "environment")
    (packages,), python = home.glob("lib/*/site-packages"), home / "bin" / "python"
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    run(python, "-m", "pip", "install", *options, packaged(python, sources))
    shutil.rmtree(sources)
    printed = run(home / "bin" / "fusepass", "demo", cwd=tmp_path)
    *workloads, _ = printed.split("error against eager")
    assert len(workloads) >= 5 and all(" fused " in workload for workload in workloads)
    assert str(packages / "fusepass") in printed and str(ROOT / "src") not in printed
    assert (packages / "fusepass" / "py.typed").exists()


@pytest.mark.slow
def test_importing_and_compiling_change_no_torch_setting():
    code = f"""
import os, torch, torch._dynamo, torch._inductor.compile_fx, torch._functorch.config
def settings():
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return [
        *(repr(config.get_config_copy()) for config in configs), dict(os.environ), torch.compile,
        torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(), torch.get_num_threads(),
        torch.is_autocast_enabled(), torch.is_autocast_cache_enabled(), torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision, cuda.matmul.allow_bf16_reduced_precision_reduction, cuda.cudnn_sdp_enabled(),
        cudnn.allow_tf32, cudnn.benchmark, torch.backends.mha.get_fastpath_enabled(), torch.initial_seed(),
    ]
before, state = settings(), torch.get_rng_state()
import fusepass, fusepass.tools.cli
assert settings() == before and torch.equal(torch.get_rng_state(), state) and not torch.cuda.is_initialized()
torch.compile(torch.neg)(torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu"))
before = settings()
{ATTENTION}
print(len(report.fused), [(old, new) for old, new in zip(before, settings()) if old != new])
"""
    assert run(sys.executable, "-c", code, OMP_NUM_THREADS="2").split() == ["1", "[]"]  # so that a cut to one shows


@pytest.mark.slow
def test_without_triton_it_falls_back_with_a_reason():
    code = f"import sys; sys.modules['triton'] = None\n{ATTENTION}\nprint(report, fusepass.verify(attention, x))"
    assert run(sys.executable, "-c", code, CUDA_VISIBLE_DEVICES="").count("Triton is not installed") == 2


def test_an_old_gpu_is_given_as_the_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "need compute capability 8.0, and this GPU has 7.5" in hardware.obstacle(torch.device("cuda", 0), False)


@pytest.mark.gpu
def test_on_an_old_gpu_the_graph_goes_to_inductor(monkeypatch):
    real = torch.cuda.get_device_capability

    def capability(*device):
        return (7, 5) if sys._getframe(1).f_globals is vars(hardware) else real(*device)

    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    exec(ATTENTION, names := {})
    assert not names["report"].fused and "this GPU has 7.5" in names["report"].declined[0].reason


@pytest.mark.slow
def test_a_new_process_hits_torchs_caches_unless_the_source_has_changed(tmp_path):
    package = shutil.copytree(Path(fusepass.__file__).parent, tmp_path / "fusepass")
    code = f"""{ATTENTION}
from torch._dynamo.utils import counters
print(len(report.fused), counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
"""

    def start():
        return run(sys.executable, "-c", code, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache")).split()

    cold, warm = start(), start()
    with (package / "kernels" / "attention" / "forward.py").open("a") as file:
        file.write("# edited\n")
    assert [cold, warm, start()] == [["1", "0", "0"], ["1", "1", "1"], ["1", "0", "0"]]
