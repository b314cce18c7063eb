"""Runs a small model of each architecture through fusepass, and holds it to eager.

It prints what fuses, what is declined and what is missed. The status is 1 if a result differs or fusepass fails.
"""

import argparse
import fnmatch
import json
import multiprocessing
import os
import sys
import time
import warnings
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

START = time.monotonic()  # `--seconds` includes the imports
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # any other check leaves forked workers without CUDA

import architecture_cases  # noqa: E402
import torch  # noqa: E402
from architecture_check import FLOORS, compare, describe, references  # noqa: E402

Row = dict[str, Any]
WRONG = ("differs", "fails")
UNCHECKED = ("not built", "eager fails", "torch.compile fails", "out of time", "not reached")
OUTCOMES = ("fuses", "declines", "no attention site", *UNCHECKED, *WRONG)
_FAILURE_IN = {"building": "not built", "eager": "eager fails", "fusepass": "fails"}
_PARTS = ("_text", "_vision", "_audio", "_encoder", "_model")  # these come last, as their whole models run them too
_WORKER_BYTES = 4 << 30  # of the GPU


def _draw(name: str) -> int:
    """A fixed random number, so that the sample is the same in every run, and a short run is a fair one."""
    return zlib.crc32(name.encode())


def _check(name: str, args: argparse.Namespace, pipe: Connection) -> Row:
    """One model's row. The parent hears of each stage, in case the process does not survive it."""
    gradients = bool(args.gradients) and _draw(name) % args.gradients == 0
    setting, stage = (args.device, args.dtype, gradients), "building"
    try:
        case = architecture_cases.build(name, args.attention, layers=2 if gradients else 1)
        pipe.send(stage := "eager")
        expected = references(case, *setting)
        pipe.send(stage := "fusepass")
        return compare(case, expected, *setting, args.inductor) | {"gradients": gradients}
    except Exception as error:
        return {"outcome": _FAILURE_IN[stage], "detail": describe(error)}


def _serve(pipe: Connection, args: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if args.device == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, _WORKER_BYTES / torch.cuda.mem_get_info()[1]))
    pipe.send("ready")
    with suppress(EOFError):
        while True:
            pipe.send(_check(pipe.recv(), args, pipe))
            torch.ones(1, device=args.device).item()  # after a CUDA error this raises, and the worker is replaced
            pipe.send("ready")


class Worker:
    """A process that checks one model after another."""

    def __init__(self, method: str, args: argparse.Namespace) -> None:
        context = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, args), daemon=True)
        self.process.start()
        theirs.close()
        self.method, self.name, self.stage, self.since = method, "", "starting", time.monotonic()

    def give(self, name: str) -> None:
        self.pipe.send(name)
        self.name, self.stage, self.since = name, "building", time.monotonic()

    def finish(self, row: Row) -> tuple[str, Row]:
        name, self.name = self.name, ""
        return name, row | {"seconds": round(time.monotonic() - self.since, 1)}

    def receive(self, limit: float) -> str | Row | None:
        """The next message, if there is one. It is "late" after the time limit, and "died" if the process has."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, OSError):
            return "died"
        return "late" if self.name and time.monotonic() - self.since > limit else None

    def stop(self) -> None:
        self.process.kill()
        self.pipe.close()


def check_all(names: list[str], args: argparse.Namespace, deadline: float) -> Iterator[tuple[str, Row]]:
    """Each model that is reached before the deadline, with its row."""
    pending, method = deque(names), "spawn" if torch.cuda.is_initialized() else "fork"
    workers = [Worker(method, args) for _ in names[: args.workers]]
    try:
        while (pending or any(worker.name for worker in workers)) and time.monotonic() < deadline:
            wait([worker.pipe for worker in workers], timeout=0.2)
            for index, worker in enumerate(workers):
                message = worker.receive(args.limit)
                if isinstance(message, dict):
                    yield worker.finish(message)
                elif message == "ready" and pending:
                    worker.give(pending.popleft())
                elif message in ("late", "died"):
                    worker.stop()
                    if worker.name:
                        outcome = "out of time" if message == "late" else _FAILURE_IN[worker.stage]
                        yield worker.finish({"outcome": outcome, "detail": f"the worker ended in: {worker.stage}"})
                    elif worker.stage == "starting" and worker.method == "spawn":
                        raise RuntimeError("a worker could not start")
                    elif worker.stage == "starting":
                        method = "spawn"  # an import has initialised CUDA
                    workers[index] = Worker(method, args)
                elif message:
                    worker.stage = message
    finally:
        for worker in workers:
            worker.stop()


def summary(rows: dict[str, Row]) -> str:
    """The count of each outcome, the reasons for declines, and every model that is wrong or has missed attention."""
    lines, reasons = [], defaultdict(set)
    for outcome in OUTCOMES:
        names = [name for name, row in rows.items() if row["outcome"] == outcome]
        lines.append(f"{len(names):4} {outcome}")
        if outcome in (*WRONG, "torch.compile fails"):
            lines += [f"       {name}: {rows[name]['detail']}" for name in names]
    for name, row in rows.items():
        for site in row.get("sites", ()):
            if site["reason"] and site["pattern"] == "attention":
                reasons[site["reason"]].add(name)
    missed = [name for name, row in rows.items() if row.get("missed")]
    lines.append(f"\n{len(missed):4} with attention that has no row in the report: {' '.join(missed)}")
    for reason, models in sorted(reasons.items(), key=lambda item: -len(item[1])):
        lines.append(f"{len(models):4} declined, as {reason}: {' '.join(sorted(models))}")
    return "\n".join(lines)


def main(argv: list[str] | None = None, start: float | None = None) -> int:
    start = start or time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["*"], help="model types or patterns, such as t5 'timm/*', in order"
    )
    parser.add_argument("--attention", choices=("eager", "sdpa"), help="by default each model's own")
    parser.add_argument("--dtype", choices=FLOORS, default="float32")
    parser.add_argument("--gradients", type=int, default=5, metavar="N", help="for one model in N; 0 for none")
    parser.add_argument("--inductor", action="store_true", help="compile the rewritten graphs too")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--limit", type=float, default=120, help="seconds for each model")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="for the whole run")
    parser.add_argument("--out", type=Path, help="a JSON file for each model's outcome and sites")
    args = parser.parse_args(argv)
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    args.device = "cuda" if torch.cuda.is_available() else "cpu"
    known, rows = sorted(architecture_cases.names(), key=lambda name: (name.endswith(_PARTS), _draw(name))), {}
    for pattern in args.names:
        if not (matches := fnmatch.filter(known, pattern)):
            parser.error(f"no installed library has an architecture {pattern}")
        rows |= {name: {"outcome": "not reached", "detail": ""} for name in matches}
    try:
        for name, row in check_all(list(rows), args, start + args.seconds):
            rows[name] = row
            print(f"{name}: {row['outcome']} ({row['seconds']} s) {row['detail'][:160]}", file=sys.stderr, flush=True)
    finally:
        print(summary(rows), flush=True)
        if args.out:
            setup = {key: getattr(args, key) for key in ("device", "dtype", "attention", "inductor")}
            setup |= {"torch": torch.__version__, "transformers": sys.modules["transformers"].__version__}
            args.out.write_text(json.dumps({**setup, "architectures": rows}, indent=1) + "\n")
    return int(any(row["outcome"] in WRONG for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main(start=START))
