"""`fusepass explain`: runs a script with `torch.compile` watched, and reports on every graph that it compiles."""

from __future__ import annotations

import atexit
import functools
import json
import os
import runpy
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from fusepass._torch import dynamo
from fusepass.backend import Backend, default_backend, options_for
from fusepass.backend.driver import survey
from fusepass.patterns import PATTERNS
from fusepass.report import Report, counted, record, short, site_table, table
from fusepass.tools.explanation import inspecting

_INTERRUPTED = 130


@dataclass
class _Watch:
    graphs: int = 0
    breaks: Counter[tuple[str, str]] = field(default_factory=Counter)  # where and why
    _backends: dict[Backend | None, Callable[..., Any]] = field(default_factory=dict)

    def backend(self, asked: Any) -> Callable[..., Any]:
        """One object for each kind, or equal blocks would not share a compilation."""
        ours = default_backend if asked == "fusepass" else asked if isinstance(asked, Backend) else None

        def watched(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
            on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs)
            chosen = ours if ours and on_gpu else inspecting(survey, options_for(ours, settings.get("options")))
            compiled = chosen(module, inputs, **settings)
            self.graphs += 1
            if ending := dynamo.graph_break():
                self.breaks[ending[0], ending[1].strip().partition("\n")[0]] += 1
            return compiled

        return self._backends.setdefault(ours, watched)

    def patch(self) -> Any:
        original = torch.compile

        @functools.wraps(original)
        def compile(model: Any = None, **settings: Any) -> Any:
            caller = sys._getframe(1)
            inside_torch = caller.f_globals.get("__name__", "").startswith("torch.")
            if inside_torch and caller.f_code.co_name != "compile":  # as in torch.cond, and unlike Module.compile
                return original(model, **settings)
            return original(model, **{**settings, "backend": self.backend(settings.get("backend"))})

        return mock.patch.object(torch, "compile", compile)


def explain_script(path: Path, arguments: list[str], required: list[str], as_json: bool) -> int:
    """Gives the exit status. The report is printed also if the script fails or is interrupted."""
    watch = _Watch()
    with record() as report, watch.patch(), _stdout_to_stderr() if as_json else nullcontext():
        status = _run(path, arguments)
    missing = [name for name in dict.fromkeys(required) if all(site.pattern != name for site in report.fused)]
    print(_as_json(report, watch, missing) if as_json else _as_text(report, watch), flush=True)
    if as_json:
        atexit.register(os.dup2, 2, 1)  # runs before the script's own handlers
    if not watch.graphs:
        _complain("nothing was compiled: the script must call torch.compile, and then what that gives, in this process")
    if status:
        _complain(f"the script ended with status {status}, so the report may be incomplete")
    unknown = [name for name in missing if name not in PATTERNS]  # the script may have registered some
    for name in missing:
        known = f"there is no pattern {name!r}; the patterns are {', '.join(PATTERNS)}"
        _complain(known if name in unknown else f"{name} is required, and no site of it fused")
    return status or (2 if unknown else 1 if missing else 0)


def _complain(message: str) -> None:
    print(f"fusepass: {message}", file=sys.stderr)


def _run(path: Path, arguments: list[str]) -> int:
    """As `python script.py` would."""
    search_path = [str(path.resolve().parent), *sys.path]
    try:
        with mock.patch.object(sys, "argv", [str(path), *arguments]), mock.patch.object(sys, "path", search_path):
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
    """Also what compiled code and child processes print."""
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
    breaks = [(counted(short(source), count), reason) for (source, reason), count in watch.breaks.items()]
    parts = [site_table(report, short), *[table([("graph break", "reason"), *breaks])] * bool(breaks)]
    return "\n\n".join([*parts, f"{len(report.fused)} fused, {len(report.declined)} declined; graphs: {watch.graphs}"])


def _as_json(report: Report, watch: _Watch, missing: list[str]) -> str:
    sites = {"fused": report.fused, "declined": report.declined}
    rows = {key: [{**asdict(site), "count": n} for site, n in Counter(own).items()] for key, own in sites.items()}
    breaks = [{"source": source, "reason": reason, "count": n} for (source, reason), n in watch.breaks.items()]
    return json.dumps({**rows, "graph_breaks": breaks, "graphs": watch.graphs, "missing": missing}, indent=2)
