import pytest
import torch

from fusepass.kernels.attention import backward as attention_backward
from fusepass.kernels.attention import forward as attention_forward
from fusepass.kernels.attention import tuning
from fusepass.kernels.conv1d import backward as conv1d_backward
from fusepass.kernels.conv1d import forward as conv1d_forward
from fusepass.kernels.program import programmed
from fusepass.kernels.trimul import forward, plan
from fusepass.ops import _attention, _conv1d, _trimul


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    for name in ("DISABLE", "PRECISION", "FORCE", "INTERPRET"):
        monkeypatch.delenv(f"FUSEPASS_{name}", raising=False)
    unused = programmed(forward.forward.__wrapped__)  # so that no test runs a program built under another's patches
    monkeypatch.setattr(_trimul, "_forward", lambda: unused)
    programs = programmed(attention_forward.forward.__wrapped__), programmed(attention_backward.backward.__wrapped__)
    monkeypatch.setattr(_attention, "_programs", lambda: programs)
    builders = conv1d_forward.forward, conv1d_forward.forward_into, conv1d_backward.backward
    convolutions = _conv1d._Programs(*(programmed(builder.__wrapped__) for builder in builders))
    monkeypatch.setattr(_conv1d, "_programs", lambda: convolutions)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # eager's convolutions are the yardstick
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture
def large_tiles(monkeypatch):
    """The interpreter's time goes by the number of programs. For tests of the engine, not of the kernels."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(plan, "_tokens", lambda *args: 256)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small attention takes the paths that are meant for large: surveys, aligned copies, the quick and unshifted."""
    for name in ("SURVEY_FROM_KEYS", "PREPARE_FROM_SCORES", "QUICK_FROM_QUERIES"):
        monkeypatch.setattr(tuning, name, 0)
    monkeypatch.setattr(tuning, "unshifted_pays", lambda *sizes: True)
    monkeypatch.setattr(tuning, "KEYS_IN_A_PIECE", 1 << 20)
