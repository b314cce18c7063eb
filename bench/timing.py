"""Times whole calls by the wall clock, so that the host counts."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_ROUNDS = 20
_ROUND_SECONDS = 0.003

Call = Callable[[], object]


def _seconds(call: Call, count: int) -> float:
    """The time of one call among `count`, back to back."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def summary(seconds: list[float]) -> dict[str, float]:
    """The median, and as `noise` the half-width of its 95% interval over the median, as a box plot's notch has it."""
    low, median, high = statistics.quantiles(seconds, n=4)
    return {"us": round(median * 1e6, 1), "noise": round(1.58 * (high - low) / len(seconds) ** 0.5 / median, 3)}


def in_turns(calls: dict[str, Call]) -> dict[str, dict[str, float]]:
    """Each call's `summary`. They take turns, so that a drift of the host or of the GPU's clock meets all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    gc.disable()
    try:
        counts = {
            name: 2 + int(_ROUND_SECONDS / min(_seconds(call, 2) for _ in range(2))) for name, call in calls.items()
        }
        for at in range(_ROUNDS):
            for name, call in list(calls.items())[:: -1 if at % 2 else 1]:
                _seconds(call, 2)  # the other's turn has taken the host's caches
                times[name].append(_seconds(call, counts[name]))
    finally:
        gc.enable()
    return {name: summary(seconds) for name, seconds in times.items()}


def captured(call: Call) -> Call:
    """The call as a CUDA graph on the current stream. `torch.cuda.graph` would empty the allocator's cache."""
    graph: Any = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        call()
    finally:
        graph.capture_end()
    return graph.replay
