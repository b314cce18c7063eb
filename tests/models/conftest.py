import functools
from collections import Counter

import pytest
import torch
from helpers.support import DEVICE

from fusepass import backend
from fusepass._torch import dynamo


@pytest.fixture(autouse=True)
def models_settings(large_tiles):
    """Boltz's and Protenix's constructors change these for the whole process."""
    precision, limits = torch.get_float32_matmul_precision(), ["recompile_limit", "accumulated_recompile_limit"]
    with torch._dynamo.config.patch({name: getattr(torch._dynamo.config, name) for name in limits}):
        yield
    torch.set_float32_matmul_precision(precision)


@pytest.fixture(autouse=True)
def interpreter_without_copies(monkeypatch):
    """Its copies keep each argument's memory in a cycle, and OpenFold3 asserts that its tensors are freed."""
    if DEVICE == "cpu":
        executor = "triton.runtime.interpreter.GridExecutor"
        monkeypatch.setattr(f"{executor}._init_args_hst", lambda self, args, kwargs: (args, kwargs))
        monkeypatch.setattr(f"{executor}._restore_args_dev", lambda *args: None)


@pytest.fixture
def graphs(request, monkeypatch):
    """For each graph that `compile_blocks` compiles: its block's class, and how many trimul and attention sites fused.

    On a CPU the rewritten graphs run without inductor, unless the fixture's parameter is "inductor".
    """
    compiled, fuse = [], backend.fuse

    def noting(module, options):
        sites = fuse(module, options)
        counts = Counter(site.pattern for site in sites if site.reason is None)
        compiled.append((dynamo.frame_code().co_name, counts["trimul"], counts["attention"]))
        return sites

    monkeypatch.setattr(backend, "fuse", noting)
    for option in ("FUSEPASS_FORCE", "FUSEPASS_INTERPRET"):
        monkeypatch.setenv(option, "1")
    if DEVICE == "cpu" and getattr(request, "param", None) != "inductor":
        monkeypatch.setattr(backend, "compile_fused", lambda module, *rest: module.forward)
    return compiled


@pytest.fixture
def any_device_autocast(monkeypatch):
    """The models leave autocast by naming CUDA. Without a GPU, this has them leave the CPU's."""
    construct = torch.autocast.__init__

    @functools.wraps(construct)
    def on_this_device(self, device_type, *args, **kwargs):
        construct(self, DEVICE, *args, **kwargs)

    monkeypatch.setattr(torch.autocast, "__init__", on_this_device)
