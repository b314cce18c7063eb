import gc
import time
from collections import OrderedDict
from contextlib import ExitStack, suppress

import pytest
import torch
from filelock import FileLock, Timeout
from helpers.cases import attention, trimul
from helpers.memory import poisoning

from fusepass.kernels.runtime import hopper, launch_plan
from fusepass.kernels.runtime.launch_plan import LaunchPlan


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def forget_plans(monkeypatch):
    """So that no call replays a launch plan that was made under other patches."""
    monkeypatch.setattr(launch_plan, "_plans", OrderedDict())


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    for name in ("DISABLE", "PRECISION", "FORCE", "INTERPRET"):
        monkeypatch.delenv(f"FUSEPASS_{name}", raising=False)
    forget_plans(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # eager's convolutions are the yardstick
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad(), poisoning():
        yield


@pytest.fixture(autouse=True)
def share_of_the_gpu(request, tmp_path_factory):
    """Workers take turns with the tests that are marked as needing many gigabytes."""
    with ExitStack() as held:
        if (marker := request.node.get_closest_marker("gigabytes")) and torch.cuda.is_available():
            folder, slots = tmp_path_factory.getbasetemp().parent, int(torch.cuda.mem_get_info()[1] * 0.75e-10)
            if slots < (needed := -(-marker.args[0] // 10)):
                pytest.skip(f"needs {marker.args[0]} GB of GPU memory to spare")
            free = [FileLock(folder / f"gpu {slot}", timeout=0) for slot in range(slots)]
            with FileLock(folder / "gpu queue"):
                while slots - len(free) < needed:
                    free.append(lock := free.pop(0))
                    with suppress(Timeout):
                        held.enter_context(lock)
                        free.pop()
                    time.sleep(0.01)
        yield
        if torch.cuda.is_initialized():
            if marker:
                gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture
def large_tiles(monkeypatch):
    """The interpreter's time goes by the number of programs. For tests of the engine, not of the kernels."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(*trimul.LARGE_TILES)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small attention takes the paths that are meant for large: block masks, aligned copies, split-fp16, unshifted."""
    for patch in attention.AS_IF_LARGE:
        monkeypatch.setattr(*patch)


@pytest.fixture
def portably():
    """`portably(call)` runs it without the Gluon kernels."""

    def run(call):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hopper, "runs_on", lambda *device: False)
            forget_plans(patch)
            return call()

    return run


@pytest.fixture
def launches(monkeypatch):
    """The names of our kernels, as they are launched."""
    names, launch = [], LaunchPlan.launch

    def noting(program, kernel, *args, **options):
        program.call(lambda: names.append(kernel.__name__))
        launch(program, kernel, *args, **options)

    monkeypatch.setattr(LaunchPlan, "launch", noting)
    return names
