import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    for name in ("DISABLE", "PRECISION", "FORCE", "INTERPRET"):
        monkeypatch.delenv(f"FUSEPASS_{name}", raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
