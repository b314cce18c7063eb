"""Times whole models on a GPU, and writes bench/models.json, the docs' table and the README's chart.

Each compilation has a new process and empty caches. Several compile at once, and then take turns on the GPU.
"""

import argparse
import copy
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import table
import torch
from model_cases import MODELS, with_flex
from run import WrongResult, earlier_rows, gpu_ms, peak_mib, provenance
from workers import worker_count
from workloads import Workload

import fusepass
from fusepass.tools.measure import median_ms, relative_error

_FLOOR = 2e-3  # of the numerics contract, for bf16


class Job(NamedTuple):
    """One compilation, which has a process of its own."""

    model: str
    mode: str
    backend: str  # "flex" is inductor, with the model switched to FlexAttention


def _results(workload: Workload, function: Callable[..., Any]) -> list[torch.Tensor]:
    """A step's flat results and gradients. The parameters' count as one, since some are zero but for rounding."""
    results = [tensor.detach().flatten() for tensor in workload.step(function)()]
    count = len(list(workload.model.parameters())) * workload.trains_parameters
    return [*results[:-count], torch.cat(results[-count:])] if count else results


def _check(job: Job, workload: Workload, fast: Callable[..., Any]) -> dict[str, float]:
    """The largest errors against the same model in float32. A peer's is only recorded."""
    args = (
        arg.detach().float().requires_grad_(arg.requires_grad) if arg.is_floating_point() else arg
        for arg in workload.args
    )
    wide = replace(workload, model=copy.deepcopy(workload.model).float(), args=tuple(args))
    truths = _results(wide, wide.model)
    ours, eager = (list(map(relative_error, _results(workload, f), truths)) for f in (fast, workload.model))
    if job.backend != "flex" and not all(error <= 2 * bound + _FLOOR for error, bound in zip(ours, eager, strict=True)):
        raise WrongResult(f"{' '.join(job)} is {ours} away from float32, and eager is {eager}")
    return {job.backend: max(ours), "eager": max(eager)}


def _kernels(call: Callable[[], object]) -> str:
    """A profile of one call: its kernels of 10 µs or more."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    rows = (k for k in kernels if k.device_time_total >= 10)
    return "\n".join(f"{k.device_time_total / 1000:8.3f} ms {k.count:3} × {k.key[:140]}" for k in rows)


def measure(job: Job, compiled: Any, turn: Any, profiles: bool) -> dict[str, Any]:
    """Compiles a job, waits at the barrier `compiled`, and then checks and times it under the lock `turn`."""
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches, TORCHINDUCTOR_COMPILE_THREADS="1")
        try:
            torch.manual_seed(0)
            with torch.device("cuda"):
                workload = getattr(MODELS[job.model], job.mode)()
            model, backend = (
                (with_flex(workload), "inductor") if job.backend == "flex" else (workload.model, job.backend)
            )
            fast, start = torch.compile(model, backend=backend, dynamic=False), time.perf_counter()
            with fusepass.record() as report:
                workload.step(fast)()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            torch.cuda.empty_cache()
        finally:
            compiled.wait()
        with turn:
            errors, row = _check(job, workload, fast), {}
            timed = {job.backend: fast} | ({"eager": workload.model} if job.backend == "inductor" else {})
            for name, function in timed.items():
                call = workload.step(function)
                call()
                row[name] = {"ms": round(median_ms(call), 3), "gpu_ms": round(gpu_ms(call), 3)}
                row[name] |= {"peak_mib": peak_mib(call), "error": float(f"{errors[name]:.2g}")}
            row[job.backend]["compile_s"] = round(seconds, 1)
            if job.backend == "fusepass":
                row["fused"] = dict(Counter(site.pattern for site in report.fused))
            if profiles:
                print(f"\n{' '.join(job)}\n{report}\n{_kernels(workload.step(fast))}", flush=True)
            del call
            torch.cuda.empty_cache()
    return row


def measure_all(jobs: list[Job], workers: int, profiles: bool) -> Iterator[tuple[Job, dict[str, Any]]]:
    """Each job with its row, run in waves of `workers` processes."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        for first in range(0, len(jobs), workers):
            wave = jobs[first : first + workers]
            shared = manager.Barrier(len(wave)), manager.Lock(), profiles
            with ProcessPoolExecutor(len(wave), mp_context=context) as pool:
                futures = [pool.submit(measure, job, *shared) for job in wave]
            yield from ((job, future.result()) for job, future in zip(wave, futures, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default all of {', '.join(MODELS)}")
    parser.add_argument("--out", type=Path, default=table.MODELS, help="any other file leaves the docs alone")
    parser.add_argument("--profile", action="store_true", help="also print each step's sites and kernels")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}; the models are {', '.join(MODELS)}")
    names = [name for name in MODELS if name in args.models or not args.models]
    setup = provenance(parser, args.out)
    rows = earlier_rows(parser, args.out, setup, "models") if len(names) < len(MODELS) else {}
    rows |= {name: {"title": MODELS[name].title, "inference": {}, "training": {}} for name in names}
    backends = {name: ("inductor", "fusepass", *["flex"] * MODELS[name].takes_flex) for name in names}
    jobs = [Job(name, mode, backend) for mode in table.MODES for name in names for backend in backends[name]]
    try:
        for job, row in measure_all(jobs, worker_count(), args.profile):
            rows[job.model][job.mode] |= row
            print(f"{' '.join(job)}: {row[job.backend]['ms']:.3f} ms", flush=True)
    except (WrongResult, torch.OutOfMemoryError) as error:
        print(f"{error}\nNothing was written.", file=sys.stderr)
        return 1
    results = {**setup, "models": {name: rows[name] for name in MODELS if name in rows}}
    table.publish(args.out, json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
