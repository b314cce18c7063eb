"""Every pattern on another stream, in a CUDA graph, in deterministic mode, in two threads and as on an older chip."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.cases.attention import attention
from helpers.cases.trimul import trimul
from helpers.scenarios import SCENARIOS, every_scenario
from helpers.support import BF16, FP16, FP32

from fusepass.kernels.runtime import launch_plan

pytestmark = pytest.mark.gpu


def copies(tensors):
    return [x.clone() for x in tensors]


def assert_equal(results, expected):
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))


@every_scenario
def test_a_side_stream(scenario):
    """The values arrive late, so a launch on any other stream would read zeros."""
    tensors, stream = scenario.tensors(), torch.cuda.Stream()
    with scenario.running() as function:
        expected = scenario.step(function, copies(tensors))
        for _ in range(2):  # the first may allocate, which waits for the GPU
            late = [torch.zeros_like(x) for x in tensors]
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000_000)
                results = scenario.step(function, [x.copy_(value) for x, value in zip(late, tensors, strict=True)])
            stream.synchronize()
            assert_equal(results, expected)


@every_scenario
def test_a_cuda_graph_replays_new_values(scenario):
    static, graph, stream = scenario.tensors(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with scenario.running() as function, torch.cuda.stream(stream):
        scenario.step(function, static)
        with torch.cuda.graph(graph, stream=stream):
            captured = scenario.step(function, static)
        for _ in range(2):
            tensors = scenario.tensors()
            for x, value in zip(static, tensors, strict=True):
                x.copy_(value)
            graph.replay()
            assert_equal(captured, scenario.step(function, tensors))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@every_scenario
def test_deterministic_algorithms(scenario, deterministic):
    tensors = scenario.tensors()
    with scenario.running() as function:
        scenario.check(function, copies(tensors))
        first, *others = (scenario.step(function, copies(tensors)) for _ in range(5))
    for other in others:
        assert_equal(other, first)


@every_scenario
def test_two_threads(scenario):
    """Each has its own stream and values, and they race to build the program as well."""
    inputs, start = [scenario.tensors() for _ in range(2)], threading.Barrier(2, timeout=300)
    torch.cuda.synchronize()

    def work(tensors):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [scenario.step(function, copies(tensors)) for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        return results

    with scenario.running() as function, ThreadPoolExecutor(2) as pool:
        for tensors, runs in zip(inputs, list(pool.map(work, inputs)), strict=True):
            expected = scenario.step(function, copies(tensors))
            for results in runs:
                assert_equal(results, expected)


WIDE = [
    *(attention(f"{d} wide, {t}", t, 150, 333, d, sides=d != 64) for d in (64, 128, 256) for t in (BF16, FP32)),
    trimul("128 wide", BF16, 45, 128, 128),
    trimul("256 wide", FP32, 21, 256, 256, precision="high"),
    trimul("1024 wide", FP16, 19, 1024, 1024, gate="first"),
]


@pytest.mark.parametrize("scenario", SCENARIOS + WIDE, ids=lambda scenario: scenario.name)
def test_the_tiles_and_instructions_of_sm_80(scenario, monkeypatch):
    """Triton writes them for that chip, and assembles them for this one. All chips but sm_90 take these tiles."""
    launch, kernels = launch_plan.launch_through_triton, []

    def as_on_sm_80(*args, options):
        kernels.append(launch(*args, options=options | {"arch": "sm80"}))
        return kernels[-1]

    monkeypatch.setattr(launch_plan, "capability", lambda device: 80)
    monkeypatch.setattr(launch_plan, "launch_through_triton", as_on_sm_80)
    with scenario.running() as function:
        scenario.check(function, scenario.tensors())
    assert kernels and not any("wgmma" in kernel.asm["ptx"] for kernel in kernels)
