"""The `fusepass` command. `fusepass explain` runs a script with `torch.compile` patched, and reports on its graphs."""

import argparse
import atexit
import functools
import importlib
import json
import os
import runpy
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from fusepass._torch import dynamo
from fusepass.backend import Backend, default_backend, options_for
from fusepass.backend.driver import sites_on_a_gpu
from fusepass.hardware import has_triton
from fusepass.patterns import PATTERNS
from fusepass.report import Report, counted, record, short, site_table, table
from fusepass.tools import demo
from fusepass.tools.explain import inspecting

_INTERRUPTED = 130  # a shell's exit status for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    args, unknown = parser.parse_known_args(words[:end])
    if args.command == "demo":
        parser.parse_args(words)  # which rejects any further word
        return 0 if demo.run() else 1
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. The script's own go after --")
    if not args.script.is_file():
        parser.error(f"there is no file {args.script}")
    required = [name.strip() for names in args.require for name in names.split(",")]
    return _explain(args.script, words[end + 1 :], required, args.json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusepass", description='Tools for torch.compile(backend="fusepass").')
    parser.add_argument("--version", action="version", version=", ".join(map(" ".join, versions().items())))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile a few workloads; print what fused, the error and, on a GPU, the times")
    purpose = "run a script that calls torch.compile; print what fuses on a GPU, what does not, where and why"
    usage = "%(prog)s [-h] [--json] [--require PATTERN] script [-- the script's arguments]"
    explain = commands.add_parser("explain", help=purpose, description=purpose, usage=usage)
    explain.add_argument("script", type=Path)
    explain.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    explain.add_argument(
        "--require", action="append", default=[], metavar="PATTERN", help="exit with 1 unless it fuses; repeatable"
    )
    return parser


def versions() -> dict[str, str]:
    """The installed versions of fusepass, torch and Triton."""

    def installed(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return "not installed"

    # torch's builds for ROCm and XPU bring Triton under other distribution names.
    triton = importlib.import_module("triton").__version__ if has_triton() else "not installed"
    return {"fusepass": installed("fusepass"), "torch": installed("torch"), "triton": triton}


class _Watch:
    """Stands between a script and `torch.compile`, and counts the graphs and the graph breaks."""

    def __init__(self) -> None:
        self.graphs = 0
        self.breaks: Counter[tuple[str, str]] = Counter()  # by where and why
        self._backends: dict[Backend | None, Callable[..., Any]] = {}

    def _backend_for(self, asked: Any) -> Callable[..., Any]:
        """What replaces the script's backend: the same object each time, so that equal blocks share a compilation."""
        ours = default_backend if asked == "fusepass" else asked if isinstance(asked, Backend) else None

        def watched(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
            on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs)
            chosen = ours if ours and on_gpu else inspecting(sites_on_a_gpu, options_for(ours, settings.get("options")))
            compiled = chosen(module, inputs, **settings)
            self.graphs += 1
            if ending := dynamo.graph_break():
                source, reason = ending
                self.breaks[source, reason.strip().partition("\n")[0]] += 1
            return compiled

        return self._backends.setdefault(ours, watched)

    def patch(self) -> Any:
        """The context in which the script's calls of `torch.compile` are watched."""
        original = torch.compile

        @functools.wraps(original)
        def compile(model: Any = None, **settings: Any) -> Any:
            caller = sys._getframe(1)
            inside_torch = caller.f_globals.get("__name__", "").startswith("torch.")
            if inside_torch and caller.f_code.co_name != "compile":  # as in torch.cond, and unlike Module.compile
                return original(model, **settings)
            return original(model, **{**settings, "backend": self._backend_for(settings.get("backend"))})

        return mock.patch.object(torch, "compile", compile)


def _explain(script: Path, arguments: list[str], required: list[str], as_json: bool) -> int:
    """Runs the script and prints its report, also if it fails or is interrupted. Gives the exit status."""
    watch = _Watch()
    with record() as report, watch.patch(), _stdout_to_stderr() if as_json else nullcontext():
        status = _run_script(script, arguments)
    missing = [name for name in dict.fromkeys(required) if all(site.pattern != name for site in report.fused)]
    print(_as_json(report, watch, missing) if as_json else _as_text(report, watch), flush=True)
    if as_json:
        atexit.register(os.dup2, 2, 1)  # runs before the script's own handlers
    complain = functools.partial(print, "fusepass:", file=sys.stderr)
    if not watch.graphs:
        complain("nothing was compiled: the script must call torch.compile, and then what that gives, in this process")
    if status:
        complain(f"the script ended with status {status}, so the report may be incomplete")
    unknown = [name for name in missing if name not in PATTERNS]  # only now, since the script may register some
    for name in missing:
        known = f"there is no pattern {name!r}; the patterns are {', '.join(PATTERNS)}"
        complain(known if name in unknown else f"{name} is required, and no site of it fused")
    return status or (2 if unknown else 1 if missing else 0)


def _run_script(path: Path, arguments: list[str]) -> int:
    """Runs it as `python script.py` would, with none of our frames in a traceback, and gives its exit status."""
    try:
        with mock.patch.multiple(sys, argv=[str(path), *arguments], path=[str(path.resolve().parent), *sys.path]):
            runpy.run_path(str(path.absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(path.absolute()):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Sends all output to stderr, also that of compiled code and child processes."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _as_text(report: Report, watch: _Watch) -> str:
    parts = [site_table(report, short)]
    if breaks := [(counted(short(source), count), reason) for (source, reason), count in watch.breaks.items()]:
        parts.append(table([("graph break", "reason"), *breaks]))
    return "\n\n".join([*parts, f"{len(report.fused)} fused, {len(report.declined)} declined; graphs: {watch.graphs}"])


def _as_json(report: Report, watch: _Watch, missing: list[str]) -> str:
    sites = {"fused": report.fused, "declined": report.declined}
    rows = {key: [{**asdict(site), "count": n} for site, n in Counter(own).items()] for key, own in sites.items()}
    breaks = [{"source": source, "reason": reason, "count": n} for (source, reason), n in watch.breaks.items()]
    return json.dumps({**rows, "graph_breaks": breaks, "graphs": watch.graphs, "missing": missing}, indent=2)
