"""Times fusepass against inductor from tiny shapes to large, and writes bench/sweep.json and the docs' tables.

Other processes compile and check the cases. This one loads them from torch's caches, and times them once those have
ended. It fails if a case is slower than inductor, but for a segments case.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import sweep_table
import table
import torch
from run import WrongResult, earlier_rows, provenance
from sweep_cases import FITTED, HELD_OUT, Shape
from timing import Call, captured, in_turns
from torch._inductor.utils import fresh_cache

import fusepass
from fusepass.tools.measure import allowed_error, matmul_precision, relative_error

_WORKER_BYTES = 4 << 30  # of the GPU, on average


class Loaded(NamedTuple):
    calls: dict[str, Call]
    report: fusepass.Report


def _compiled(model: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """With a code object of its own, so that Dynamo has no other case's guards to go through."""

    def call(*args: Any) -> Any:
        return model(*args)

    own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(own, backend=backend, dynamic=False)


def load(name: str, contenders: set[str], checks: bool = False) -> Loaded:
    """`forced` is left out unless the case was too small to pay."""
    shape, calls, reports = Shape.named(name), {}, {}
    torch.manual_seed(0)
    with torch.device("cuda"):
        workload = shape.build()
    backends = {"fusepass": "fusepass", "inductor": "inductor", "forced": fusepass.make_backend(force=True)}
    for contender in filter(contenders.__contains__, backends):
        if contender == "forced" and reports["fusepass"].fused:
            continue
        calls[contender] = workload.step(_compiled(workload.model, backends[contender]))
        with matmul_precision(shape.precision), fusepass.record() as reports[contender]:
            results = calls[contender]()
        if checks and "dropout" not in shape.words:  # each contender draws its own mask
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                expected = workload.step(workload.model)()
            precision = "high" if shape.pattern == "conv1d" and not reports[contender].fused else shape.precision
            _check(f"{name}: {contender}", results, expected, precision)  # cuDNN takes TF32 by default
    if not (reports["fusepass"].fused or reports["fusepass"].declined):
        raise WrongResult(f"{name}: no site was found")
    return Loaded(calls, reports["fusepass"])


def _check(label: str, results: list[torch.Tensor], expected: list[torch.Tensor], precision: str) -> None:
    """The gradients count as one, since some are zero but for rounding."""
    for part in (slice(1), slice(1, None))[: len(results)]:
        ours, theirs = (torch.cat([t.detach().float().flatten() for t in own[part]]) for own in (results, expected))
        if not (error := relative_error(ours, theirs)) <= allowed_error(expected[0].dtype, precision):
            raise WrongResult(f"{label} is {error} away from eager")


def fill_caches(name: str, contenders: set[str]) -> None:
    try:
        load(name, contenders, checks=True)
    finally:
        torch.compiler.reset()
        torch.cuda.empty_cache()


def compile_all(jobs: dict[str, set[str]], failures: list[str]) -> dict[str, Loaded]:
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    workers = max(1, min((os.cpu_count() or 1) - 2, torch.cuda.mem_get_info()[0] // _WORKER_BYTES, len(jobs)))
    loaded = {}
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(fill_caches, name, jobs[name]): name for name in _mixed(list(jobs))}
        for done, future in enumerate(as_completed(futures), 1):
            name = futures[future]
            if error := future.exception():
                failures.append(f"{name} was not timed: {error!r}")
            else:
                loaded[name] = load(name, jobs[name])
                torch.cuda.empty_cache()
            print(f"[{done}/{len(jobs)}] {failures[-1] if error else f'compiled {name}'}", flush=True)
    return loaded


def _mixed(names: list[str]) -> Iterator[str]:
    """Neighbours share kernels, which two workers would both build. Slow cases come first, but not all at once."""
    slow, quick = ([name for name in names if ("train" in name) == trains] for trains in (True, False))
    slow, quick = (own[::3] + own[1::3] + own[2::3] for own in (slow, quick))
    while slow or quick:
        yield from (own.pop(0) for own in (slow, quick) if own)


def measure(name: str, case: Loaded) -> dict[str, Any]:
    sites = case.report.fused or case.report.declined
    with matmul_precision(Shape.named(name).precision):
        times = {"calls": in_turns(case.calls)}
        times["graph"] = in_turns({contender: captured(call) for contender, call in case.calls.items()})
    torch.cuda.empty_cache()
    return {
        "held_out": name in HELD_OUT,
        "fused": bool(case.report.fused),
        "site": sites[0].reason or sites[0].detail,
    } | times


def run(jobs: dict[str, set[str]], rows: dict[str, Any], failures: list[str]) -> None:
    """Updates `rows`. Inductor's times stay where it is not among a job's contenders."""
    loaded = compile_all(jobs, failures)
    for name in filter(loaded.__contains__, jobs):
        row = measure(name, loaded[name])
        for mode in sweep_table.MODES if "inductor" not in jobs[name] else ():
            row[mode]["inductor"] = rows[name][mode]["inductor"]
        rows[name] = row
        print(sweep_table.describe(name, row), flush=True)


def measure_afresh(name: str, contenders: set[str]) -> dict[str, Any]:
    """Kept times are from another state of the host, and inductor tunes by timing, which busy workers disturb."""
    torch.compiler.reset()
    with fresh_cache():
        row = measure(name, load(name, contenders))
    print("again:", sweep_table.describe(name, row), flush=True)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="run only the cases whose names start with these")
    parser.add_argument("--only", choices=["fitted", "held-out"], help="run only that half")
    parser.add_argument("--inductor", action="store_true", help="time inductor again, though the file has its times")
    parser.add_argument("--forced", action="store_true", help="also time our kernels where a site is declined")
    parser.add_argument("--out", type=Path, default=table.SWEEP, help="any other file leaves the docs alone")
    args = parser.parse_args()
    chosen = {None: FITTED + HELD_OUT, "fitted": FITTED, "held-out": HELD_OUT}[args.only]
    if not (names := [name for name in chosen if name.startswith(tuple(args.prefixes))]):
        parser.error("no case has such a name; bench/sweep_cases.py lists them")
    setup = provenance(parser, args.out)
    rows = {} if args.inductor and names == FITTED + HELD_OUT else earlier_rows(parser, args.out, setup, "cases")
    ours, failures = {"fusepass", *["forced"] * args.forced}, []
    jobs = {name: ours if name in rows and not args.inductor else ours | {"inductor"} for name in names}
    with torch.cuda.stream(torch.cuda.Stream()):  # a graph cannot be captured on the default one
        run(jobs, rows, failures)
        doubtful = [name for name in names if name in rows and sweep_table.fails(name, rows[name])]
        rows |= {name: measure_afresh(name, ours | {"inductor"}) | {"second_look": True} for name in doubtful}
    results = {**setup, "cases": {name: rows[name] for name in FITTED + HELD_OUT if name in rows}}
    table.publish(args.out, sweep_table.as_json(results))
    failures += [
        f"slower: {sweep_table.describe(n, rows[n])}" for n in names if n in rows and sweep_table.fails(n, rows[n])
    ]
    print("\n".join(failures) or "No case is slower than inductor.", file=sys.stderr if failures else sys.stdout)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
