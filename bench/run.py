"""Times eager, inductor, fusepass and any hand-called peer on a GPU, and writes the results file and the docs' tables.

A result is checked against eager before it is timed. With prefixes, the other cases in the file are kept,
provided that they come from the same GPU and versions.
"""

import argparse
import datetime
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import table
import torch
from cases import CASES, Case
from workers import compiled_apart, side_by_side
from workloads import Workload

import fusepass
from fusepass.tools.cli import versions
from fusepass.tools.measure import allowed_error, matmul_precision, median_ms, relative_error

_BY_NAME = {case.name: case for case in CASES}
_CYCLES_PER_SECOND = 2e9  # of the GPU, at most


class WrongResult(Exception):
    """A case has a wrong result, or did not fuse as expected, so its time would mean nothing."""


class Loaded(NamedTuple):
    """A compiled case. Its workload has no arguments, since those of all cases together would fill the GPU."""

    workload: Workload
    functions: dict[str, Callable[..., Any]]  # that are timed in the model's place


def _built(case: Case) -> Workload:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return case.build()


def load(name: str) -> Loaded:
    """Compiles a case. `forced` is among its functions only if it would run other kernels."""
    case = _BY_NAME[name]
    workload = _built(case)
    functions = workload.peers | {backend: compiled_apart(workload.model, backend) for backend in table.CONTENDERS[1:]}
    with matmul_precision(case.precision), fusepass.record() as report:
        for function in functions.values():
            workload.step(function)()
            torch.cuda.empty_cache()  # the other workers need the room while this one compiles
        if bool(report.fused) == (case.group == table.DECLINED):
            raise WrongResult(f"the decision is not the expected one\n{report}")
        if not report.fused or any(site.detail.startswith("SDPA") for site in report.fused):
            functions["forced"] = compiled_apart(workload.model, fusepass.make_backend(force=True))
            workload.step(functions["forced"])()
    return Loaded(replace(workload, args=()), {"eager": workload.model} | functions)


def ceilings() -> dict[str, float]:
    """What this card delivers now, in a large copy and a large bf16 product."""
    source = torch.randn(2**28, device="cuda")
    target, matrix = torch.empty_like(source), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return {
        "bytes_per_ms": 2 * source.nbytes / median_ms(lambda: target.copy_(source)),
        "flops_per_ms": 2 * 8192**3 / median_ms(lambda: matrix @ matrix),
    }


def peak_mib(call: Callable[[], object]) -> int:
    """The most GPU memory that a call adds."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def gpu_ms(call: Callable[[], object]) -> float:
    """The time without the host's share: the calls are queued while the GPU sleeps."""
    flush = torch.empty(2**26, dtype=torch.int8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(9)]
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda._sleep(int((2 * len(events) * (time.perf_counter() - began) + 0.01) * _CYCLES_PER_SECOND))
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def measure(limits: dict[str, float], name: str, loaded: Loaded) -> dict[str, Any]:
    """A case's row in the results file. Its floor comes from the card's `ceilings`."""
    case = _BY_NAME[name]
    workload = replace(loaded.workload, args=_built(case).args)
    floor = max(workload.least_bytes / limits["bytes_per_ms"], workload.flops / limits["flops_per_ms"])
    row: dict[str, Any] = {"group": case.group, "floor_ms": float(f"{floor:.4g}")}
    with matmul_precision("highest"):
        expected = [tensor.detach().clone() for tensor in workload.step(workload.model)()]
    allowed = allowed_error(workload.autocast or expected[0].dtype, case.precision)
    with matmul_precision(case.precision):
        for who, function in loaded.functions.items():
            call = workload.step(function)
            errors = [relative_error(ours.detach(), theirs) for ours, theirs in zip(call(), expected, strict=True)]
            if who not in workload.peers and not all(error <= allowed for error in errors):
                raise WrongResult(f"{who} is {errors} away from eager")
            row[who] = {"ms": round(median_ms(call), 4), "gpu_ms": round(gpu_ms(call), 4), "peak_mib": peak_mib(call)}
            row[who]["error"] = float(f"{max(errors):.2g}")
    print(f"{name}, ms:", ", ".join(f"{who} {row[who]['ms']:.3f}" for who in loaded.functions), flush=True)
    return row


def provenance(parser: argparse.ArgumentParser, out: Path) -> dict[str, Any]:
    """What a results file starts with. It exits unless the run can go ahead."""
    if not out.parent.is_dir():
        parser.error(f"there is no folder {out.parent}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")
    return {"gpu": torch.cuda.get_device_name(), "versions": versions(), "date": datetime.date.today().isoformat()}


def earlier_rows(parser: argparse.ArgumentParser, out: Path, setup: dict[str, Any], key: str) -> dict[str, Any]:
    """The file's rows, which a run of only some cases keeps. It exits if they are from another set-up."""
    earlier = json.loads(out.read_text()) if out.exists() else {**setup, key: {}}
    if any(earlier[name] != setup[name] for name in ("gpu", "versions")):
        parser.error(f"{out} is from another GPU or other versions: run every case, or choose another --out")
    return earlier[key]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="run only the cases whose names start with these")
    parser.add_argument("--out", type=Path, default=table.RESULTS, help="any other file leaves the docs alone")
    args = parser.parse_args()
    cases = [case for case in CASES if case.name.startswith(tuple(args.prefixes))]
    if not cases:
        parser.error("no case has such a name; the cases are " + ", ".join(case.name for case in CASES))
    setup = provenance(parser, args.out)
    rows = earlier_rows(parser, args.out, setup, "cases") if len(cases) < len(CASES) else {}

    names = sorted((case.name for case in cases), key=lambda name: ("train" not in name, not name.startswith("pair")))
    limits = ceilings()
    torch.cuda.empty_cache()
    timed = side_by_side(names, load, partial(measure, limits))  # the slowest to compile go first
    if missing := [name for name in names if name not in timed]:
        print(f"Not timed: {', '.join(missing)}\nNothing was written.", file=sys.stderr)
        return 1
    rows |= timed
    rows = {case.name: rows[case.name] for case in CASES if case.name in rows}
    results = {**setup, **limits, "cases": rows}
    table.publish(args.out, json.dumps(results, indent=1) + "\n")
    print(table.render(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
