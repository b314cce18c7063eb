"""`fusepass run`: runs a command with its models compiled block by block, and ends with a summary."""

import atexit
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from fusepass.backend.blocks.discovery import NO_BLOCKS
from fusepass.report import BLOCK, Report, Site, counted, short, table
from fusepass.tools.command import Command, own_frames
from fusepass.tools.journal import Events, Journal
from fusepass.tools.workers import watching_all

_MOST_REASONS = 5
_LEFT_ALONE = {
    "own": "the command compiles it itself",
    "failed": "fusepass failed on it",
    "none": "it has no blocks that repeat or that fusepass knows: use torch.compile(model, backend='fusepass')",
}
NO_MODEL = (
    "no model was seen: the command called no nn.Module with parameters outside its own torch.compile. "
    "A process with another Python or a cleared environment is not covered: start it with `fusepass run` too"
)


def run(command: Command, options: Mapping[str, Any]) -> None:
    """Gives the rest of the process's life to the command. Its exit, its error and Ctrl-C pass through to Python."""
    journal, owner, until_exit = Journal(), os.getpid(), ExitStack()
    until_exit.enter_context(watching_all(journal, options, explains=False))

    @atexit.register  # so it comes after the command's threads and exit handlers
    def finish() -> None:
        if os.getpid() == owner:
            until_exit.close()
            with suppress(OSError, ValueError):  # the command may have closed the stream
                print(summary(journal.close()), file=sys.stderr, flush=True)

    try:
        command.execute()
    except (Exception, KeyboardInterrupt) as error:
        show, frames = sys.excepthook, own_frames(error)
        sys.excepthook = lambda kind, value, _: show(kind, value.with_traceback(frames), frames)
        raise


def summary(events: Events) -> str:
    """What was compiled, what fused, and what did not and why."""
    report, models = report_of(events), events.of("model")
    compiled = dict.fromkeys(name for name, outcome in models if outcome == "blocks")
    where = f", in {events.processes} processes" * (events.processes > 1)
    rows = [("kept", note) for note in models_left_alone(events)]
    if compiled or report.fused:
        counts = Counter(site.pattern for site in report.fused)
        rows.append(("fused", ", ".join(counted(*item) for item in counts.items()) or "nothing"))
    rows += [("switched", detail) for detail in dict.fromkeys(site.detail for site in report.switched)]
    rows += [("kept", str(site.reason)) for site in dict.fromkeys(report.declined) if site.pattern == BLOCK]
    rows += _declined([site for site in report.declined if site.pattern != BLOCK])
    title = f"{', '.join(compiled)} ran block by block{where}" if compiled else "no block was compiled"
    lines = [f"fusepass: {title if models else NO_MODEL}", *table(rows).splitlines()]
    return "\n  ".join(lines)


def report_of(events: Events) -> Report:
    """The sites, without a row for each loss or metric."""
    report = events.report()
    report.declined = [site for site in report.declined if NO_BLOCKS not in str(site.reason)]
    return report


def models_left_alone(events: Events) -> list[str]:
    """A sentence for each model of which no block was compiled. One without blocks matters only if all are so."""
    models = dict.fromkeys(events.of("model"))
    shown = {"own", "failed"} if any(outcome != "none" for _, outcome in models) else {"none"}
    return [f"{name} is as it was, since {_LEFT_ALONE[outcome]}" for name, outcome in models if outcome in shown]


def _declined(sites: list[Site]) -> list[tuple[str, str]]:
    """A row for each of the most common reasons, with the first place at which it was given."""
    places = defaultdict(list)
    for site in sites:
        places[site.pattern, site.reason].append(site.source)
    common = sorted(places.items(), key=lambda item: -len(item[1]))
    rows = [("declined", f"{counted(name, len(at))} at {short(at[0])}: {reason}") for (name, reason), at in common]
    if more := rows[_MOST_REASONS:]:
        return [*rows[:_MOST_REASONS], ("declined", f"for {len(more)} more reasons, which `fusepass explain` lists")]
    return rows
