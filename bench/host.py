"""What each op costs the host, in µs. Writes bench/host.json and its table.

The tensors are so small that the GPU keeps up, and the clock is read before it has finished.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import table
import torch
from run import provenance

from fusepass import ops
from fusepass._torch import dispatcher

Call = Callable[[], Any]


def _tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=torch.is_grad_enabled())


def _trimul(length: int) -> Call:
    x, layers = _tensor(1, length, length, 32), ("left", "left_gate", "right", "right_gate", "gate", "out")
    weights = {f"{layer}_weight": _tensor(32, 32) for layer in layers}
    weights |= {f"{norm}_{part}": _tensor(32) for norm in ("norm", "out_norm") for part in ("weight", "bias")}
    return lambda: ops.trimul(x, **weights)


def _attention(length: int) -> Call:
    q, k, v = (_tensor(1, 2, length, 64) for _ in "qkv")
    return lambda: ops.attention(q, k, v, causal=True)


def _conv1d(length: int) -> Call:
    x, weight, bias = _tensor(1, length, 64).mT, _tensor(64, 1, 4), _tensor(64)
    return lambda: ops.conv1d(x, weight, bias, padding="causal", activation="silu")


def _segments(length: int) -> Call:
    x, shift, scale = _tensor(length, 64).detach(), _tensor(2, 64), _tensor(2, 64)
    index = ops.segment_index(length, [(0, 8, 0), (8, length, 1)], "cuda")
    return lambda: ops.fused_modulate_(x.detach() if shift.requires_grad else x, shift, scale, index)


def _var_mean(length: int) -> Call:
    x = _tensor(length, 64)
    return lambda: ops.var_mean(x, 1)[0]


CALLS = {"trimul": _trimul, "attention": _attention, "conv1d": _conv1d, "segments": _segments, "var_mean": _var_mean}


class _Dispatched(dispatcher.TorchDispatchMode):
    """Notes our ops with their arguments, to call them again as a compiled graph does."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "fusepass":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})

    def replay(self) -> None:
        for op, args in self.calls:
            op.directly(*args)


def _microseconds(call: Call, count: int) -> float:
    """The host's time for one of `count` calls."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e6


def host_us(call: Call) -> float:
    """The median of the host's time for a call that has run before."""
    call()
    return round(statistics.median(_microseconds(call, 20) for _ in range(51)), 1)


def _launches(call: Call) -> int:
    """The number of kernels and copies that a call runs on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def measure(build: Callable[[int], Call]) -> tuple[dict[str, Any], dict[str, Call]]:
    """A fusion's row, and the calls whose launches are to be counted last, since the profiler slows all later ones."""
    with torch.enable_grad():
        result = build(33)()
        seed = torch.randn_like(result)
        with _Dispatched() as backward:
            result.backward(seed)
    with torch.no_grad():
        with _Dispatched() as forward:
            (direct := build(33))()
        row = {"op": host_us(forward.replay), "direct": host_us(direct), "backward": host_us(backward.replay)}
        row["new_length"] = round(statistics.median(_microseconds(build(length), 1) for length in range(35, 63)))
    return row, {"launches": forward.replay, "backward_launches": backward.replay}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=table.HOST, help="any other file leaves the docs alone")
    args = parser.parse_args()
    setup = provenance(parser, args.out)
    measured = {name: measure(build) for name, build in CALLS.items()}
    x = torch.randn(64, device="cuda")
    setup["torch_add"] = host_us(lambda: x + x)
    with torch.no_grad():
        rows = {name: row | {key: _launches(c) for key, c in calls.items()} for name, (row, calls) in measured.items()}
    results = {**setup, "ops": rows}
    table.publish(args.out, json.dumps(results, indent=1) + "\n")
    print(json.dumps(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
