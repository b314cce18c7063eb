"""Times eager, inductor, fusepass and any hand-called peer on a GPU, and writes the results file and the docs' tables.

A result is checked against eager before it is timed. With prefixes, the other cases in the file are kept,
provided that they come from the same GPU and versions.
"""

import argparse
import datetime
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import table
import torch
from cases import CASES, Case
from workloads import Workload

import fusepass
from fusepass.tools.cli import versions
from fusepass.tools.measure import allowed_error, matmul_precision, median_ms, relative_error

_WORKER_BYTES = 16 << 30  # what compiling and running the largest case can take


class WrongResult(Exception):
    """A case has a wrong result, or did not fuse as expected, so its time would mean nothing."""


def contenders(case: Case) -> tuple[Workload, dict[str, Callable[..., torch.Tensor]]]:
    """The case's workload, and the functions that are timed in its model's place."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device("cuda"):
        workload = case.build()
    backends = {"inductor": "inductor", "fusepass": "fusepass", "forced": fusepass.make_backend(force=True)}
    compiled = {
        name: torch.compile(workload.model, backend=backend, dynamic=False) for name, backend in backends.items()
    }
    return workload, {"eager": workload.model, **workload.peers, **compiled}


def force_matters(report: fusepass.Report) -> bool:
    """Whether `force` would run other kernels than those of this report."""
    return not report.fused or any(site.detail.startswith("SDPA") for site in report.fused)


def fill_caches(case: Case) -> str:
    """A worker's job: compiles a case, and gives its name."""
    workload, functions = contenders(case)
    with matmul_precision(case.precision), fusepass.record() as report:
        for name, function in functions.items():
            if name != "eager" and (name != "forced" or force_matters(report)):
                workload.step(function)()
    del workload, functions, function
    torch.cuda.empty_cache()
    return case.name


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
    torch.cuda._sleep(50_000_000)
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def measure(case: Case, limits: dict[str, float]) -> dict[str, Any]:
    """A case's row in the results file. `limits` are the card's `ceilings`."""
    workload, functions = contenders(case)
    floor = max(workload.least_bytes / limits["bytes_per_ms"], workload.flops / limits["flops_per_ms"])
    row: dict[str, Any] = {"group": case.group, "floor_ms": float(f"{floor:.4g}")}
    with matmul_precision("highest"):
        expected = [tensor.detach().clone() for tensor in workload.step(workload.model)()]
    with matmul_precision(case.precision), fusepass.record() as report:
        for name, function in functions.items():
            if name == "forced" and not force_matters(report):
                continue
            call = workload.step(function)
            errors = [relative_error(ours.detach(), theirs) for ours, theirs in zip(call(), expected, strict=True)]
            allowed = allowed_error(workload.autocast or expected[0].dtype, case.precision)
            if name not in workload.peers and not all(error <= allowed for error in errors):
                raise WrongResult(f"{case.name}: {name} is {errors} away from eager")
            if name == "fusepass" and bool(report.fused) == (case.group == table.DECLINED):
                raise WrongResult(f"{case.name}: the decision is not the expected one\n{report}")
            row[name] = {"ms": round(median_ms(call), 4), "gpu_ms": round(gpu_ms(call), 4), "peak_mib": peak_mib(call)}
            row[name]["error"] = float(f"{max(errors):.2g}")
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

    workers = max(1, min((os.cpu_count() or 2) // 2, torch.cuda.mem_get_info()[0] // _WORKER_BYTES, len(cases)))
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        for done, name in enumerate(pool.map(fill_caches, cases), 1):
            print(f"[{done}/{len(cases)}] compiled {name}", flush=True)
    limits = ceilings()
    for done, case in enumerate(cases, 1):
        try:
            rows[case.name] = row = measure(case, limits)
        except WrongResult as error:
            print(f"{error}\nNothing was written.", file=sys.stderr)
            return 1
        times = ", ".join(f"{name} {row[name]['ms']:.3f}" for name in table.CONTENDERS)
        print(f"[{done}/{len(cases)}] {case.name}: {times}, floor {row['floor_ms']:.3f} ms", flush=True)
        torch.cuda.empty_cache()

    rows = {case.name: rows[case.name] for case in CASES if case.name in rows}
    results = {**setup, **limits, "cases": rows}
    table.publish(args.out, json.dumps(results, indent=1) + "\n")
    print(table.render(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
