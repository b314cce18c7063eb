"""Times fusepass against inductor from tiny shapes to large, and writes bench/sweep.json and the docs' tables.

Workers compile and check the cases side by side. Then each times its own while the others wait. The exit status is 1 if
a case could not be timed, or is slower than inductor.
"""

import argparse
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sweep_table
import table
import torch
from run import WrongResult, earlier_rows, provenance
from sweep_cases import FITTED, HELD_OUT, Shape
from timing import Call, captured, in_turns
from torch._inductor.utils import fresh_cache
from workers import compiled_apart, side_by_side

import fusepass
from fusepass.tools.measure import allowed_error, matmul_precision, relative_error


class Loaded(NamedTuple):
    """A compiled case: each contender's step, and fusepass's report."""

    calls: dict[str, Call]
    report: fusepass.Report


def load(name: str, contenders: set[str], checks: bool = False) -> Loaded:
    """Compiles a case, and perhaps `checks` it against eager. `forced` is left out unless the case was declined."""
    shape, calls, reports = Shape.named(name), {}, {}
    torch.manual_seed(0)
    with torch.device("cuda"):
        workload = shape.build()
    backends = {"fusepass": "fusepass", "inductor": "inductor", "forced": fusepass.make_backend(force=True)}
    for contender in filter(contenders.__contains__, backends):
        if contender == "forced" and reports["fusepass"].fused:
            continue
        calls[contender] = workload.step(compiled_apart(workload.model, backends[contender]))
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
    """Raises unless the result and the gradients are near eager's. Those count as one, as some are only rounding."""
    for part in (slice(1), slice(1, None))[: len(results)]:
        ours, theirs = (torch.cat([t.detach().float().flatten() for t in own[part]]) for own in (results, expected))
        if not (error := relative_error(ours, theirs)) <= allowed_error(expected[0].dtype, precision):
            raise WrongResult(f"{label} is {error} away from eager")


def _load_and_check(jobs: dict[str, set[str]], name: str) -> Loaded:
    with _side_stream():
        return load(name, jobs[name], checks=True)


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _side_stream() -> Any:
    """A graph cannot be captured on the default stream, and a backward runs on its forward's."""
    return torch.cuda.stream(_stream())


def _mixed(names: list[str]) -> Iterator[str]:
    """The workers' order. Neighbours, which share kernels, are parted. Slow cases come first, but not all at once."""
    slow, quick = ([name for name in names if ("train" in name) == trains] for trains in (True, False))
    slow, quick = (own[::3] + own[1::3] + own[2::3] for own in (slow, quick))
    while slow or quick:
        yield from (own.pop(0) for own in (slow, quick) if own)


def measure(name: str, case: Loaded) -> dict[str, Any]:
    """A case's row in the results file."""
    sites = case.report.fused or case.report.declined
    with _side_stream(), matmul_precision(Shape.named(name).precision):
        times = {"calls": in_turns(case.calls)}
        times["graph"] = in_turns({contender: captured(call) for contender, call in case.calls.items()})
    return {
        "held_out": name in HELD_OUT,
        "fused": bool(case.report.fused),
        "site": sites[0].reason or sites[0].detail,
    } | times


def run(jobs: dict[str, set[str]], kept: dict[str, Any]) -> dict[str, Any]:
    """The new rows of the cases that compile. They have inductor's `kept` times unless it is a contender."""
    rows = side_by_side(list(_mixed(list(jobs))), functools.partial(_load_and_check, jobs), measure)
    for name, row in rows.items():
        for mode in sweep_table.MODES if "inductor" not in jobs[name] else ():
            row[mode]["inductor"] = kept[name][mode]["inductor"]
        print(sweep_table.describe(name, row), flush=True)
    return rows


def measure_afresh(name: str, contenders: set[str]) -> dict[str, Any]:
    """A case's row from a compilation with empty caches, alone and beside inductor.

    Kept times are from another state of the host, and inductor tunes by timing, which busy workers disturb.
    """
    torch.compiler.reset()
    with fresh_cache(), _side_stream():
        row = measure(name, load(name, contenders))
    torch.cuda.empty_cache()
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
    for prefix in args.prefixes:
        if not any(name.startswith(prefix) for name in chosen):
            parser.error(f"no case's name starts with {prefix}; bench/sweep_cases.py lists them")
    names = [name for name in chosen if name.startswith(tuple(args.prefixes))]
    setup = provenance(parser, args.out)
    kept = {} if args.inductor and names == FITTED + HELD_OUT else earlier_rows(parser, args.out, setup, "cases")
    ours = {"fusepass", "forced"} if args.forced else {"fusepass"}
    jobs = {name: ours if name in kept and not args.inductor else ours | {"inductor"} for name in names}
    timed = run(jobs, kept)

    def publish() -> None:
        rows = kept | timed
        cases = {name: rows[name] for name in FITTED + HELD_OUT if name in rows}
        table.publish(args.out, sweep_table.as_json({**setup, "cases": cases}))

    publish()
    for name in [name for name, row in timed.items() if sweep_table.fails(row)]:
        timed[name] = measure_afresh(name, ours | {"inductor"}) | {"second_look": True}
        publish()
    failures = [f"not timed: {name}" for name in names if name not in timed]
    failures += [f"slower: {sweep_table.describe(n, row)}" for n, row in timed.items() if sweep_table.fails(row)]
    print("\n".join(failures) or "No case is slower than inductor.", file=sys.stderr if failures else sys.stdout)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
