"""`fusepass explain`: runs a command, and reports on the graphs that it compiles, or that `fusepass run` would."""

import atexit
import functools
import json
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict
from typing import Any
from unittest import mock

from fusepass.patterns import PATTERNS
from fusepass.report import Report, counted, short, site_table, table
from fusepass.tools.command import Command, own_frames
from fusepass.tools.journal import Events, Journal
from fusepass.tools.run import models_left_alone, report_of
from fusepass.tools.workers import watching_all

_INTERRUPTED = 130  # a shell's exit status for Ctrl-C


def explain_command(command: Command, options: Mapping[str, Any], required: list[str], as_json: bool) -> int:
    """Runs the command and prints its report, also if it fails or is interrupted. Gives the exit status."""
    journal, owner = Journal(), os.getpid()
    with watching_all(journal, options, explains=True), _stdout_to_stderr() if as_json else nullcontext():
        status = _status_of(command)
    if os.getpid() != owner:  # the command has forked
        return status
    events = journal.close()
    report = report_of(events)
    missing = [name for name in dict.fromkeys(required) if all(site.pattern != name for site in report.fused)]
    print(_as_json(report, events, missing) if as_json else _as_text(report, events), flush=True)
    if as_json:
        atexit.register(os.dup2, 2, 1)  # runs before the command's own handlers
    complain = functools.partial(print, "fusepass:", file=sys.stderr)
    if not events.of("graph"):
        complain("nothing was compiled: the command must call a model that has blocks, or what torch.compile gives")
        for note in models_left_alone(events):
            complain(note)
    if status:
        complain(f"the command ended with status {status}, so the report may be incomplete")
    unknown = [name for name in missing if name not in PATTERNS]  # only now, since the command may register some
    for name in missing:
        known = f"there is no pattern {name!r}; the patterns are {', '.join(PATTERNS)}"
        complain(known if name in unknown else f"{name} is required, and no site of it fused")
    return status or (2 if unknown else 1 if missing else 0)


def _status_of(command: Command) -> int:
    """Runs it, with none of our frames in a traceback, and gives its exit status."""
    main = sys.modules["__main__"]
    try:
        with mock.patch.multiple(sys, argv=sys.argv, path=list(sys.path)):
            command.execute()
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        traceback.print_exception(type(error), error, own_frames(error))
        return 1
    finally:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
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


def _as_text(report: Report, events: Events) -> str:
    parts = [site_table(report, short)]
    if breaks := [(counted(short(source), n), reason) for (source, reason), n in Counter(events.of("break")).items()]:
        parts.append(table([("graph break", "reason"), *breaks]))
    totals = f"{len(report.fused)} fused, {len(report.declined)} declined; graphs: {len(events.of('graph'))}"
    return "\n\n".join([*parts, totals])


def _as_json(report: Report, events: Events, missing: list[str]) -> str:
    sites = {"fused": report.fused, "declined": report.declined, "switched": report.switched}
    rows = {key: [{**asdict(site), "count": n} for site, n in Counter(own).items()] for key, own in sites.items()}
    breaks = [{"source": at, "reason": reason, "count": n} for (at, reason), n in Counter(events.of("break")).items()]
    return json.dumps({**rows, "graph_breaks": breaks, "graphs": len(events.of("graph")), "missing": missing}, indent=2)
