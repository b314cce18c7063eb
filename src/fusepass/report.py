"""What fused, what did not and why."""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

logger = logging.getLogger("fusepass")

BLOCK = "block"  # in place of a pattern's name, for what `compile_blocks` has done with a kind of block


@dataclass(frozen=True)
class Site:
    """One place in a model where a pattern, or something close to it, was found."""

    pattern: str
    source: str  # file:line
    reason: str | None = None  # why it was declined; None if it fused
    detail: str = ""  # the form that fused


@dataclass(eq=False)
class Report:
    """The sites of the graphs compiled so far, in the order of their compilation."""

    fused: list[Site] = field(default_factory=list)
    declined: list[Site] = field(default_factory=list)
    switched: list[Site] = field(default_factory=list)  # blocks that were compiled with other arguments or attributes

    def __str__(self) -> str:
        return site_table(self)


def site_table(report: Report, place: Callable[[str], str] = str) -> str:
    """The report as a table, with each source shown by `place`. Equal sites, as in repeated layers, share a row."""
    rows = [
        (site.pattern, counted(decision, count), place(site.source), site.reason or site.detail)
        for decision, sites in (("switched", report.switched), ("fused", report.fused), ("declined", report.declined))
        for site, count in Counter(sites).items()
    ]
    return table([("pattern", "decision", "source", "form or reason"), *rows]) if rows else "fusepass found no site"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The rows as text, in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def counted(word: str, count: int) -> str:
    return word if count == 1 else f"{word} x{count}"


def short(source: str) -> str:
    """A file's path without the way to an installed package, or to the working directory."""
    return source.rpartition(f"-packages{os.sep}")[2].removeprefix(os.path.join(os.getcwd(), ""))


def definition_of(function: Callable[..., object]) -> str:
    """The `file:line` at which a Python function begins."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown"


_recording: list[Report] = []


@contextmanager
def record() -> Iterator[Report]:
    """Collects the sites of every graph compiled inside the block. A call that needs no compiling adds nothing."""
    report = Report()
    _recording.append(report)
    try:
        yield report
    finally:
        _recording.remove(report)


def publish(sites: Iterable[Site]) -> None:
    """Logs the sites, and adds them to every report that is being recorded."""
    for site in sites:
        decision = "declined" if site.reason is not None else "switched" if site.pattern == BLOCK else "fused"
        logger.info("%s %s at %s: %s", decision, site.pattern, site.source, site.reason or site.detail)
        for report in tuple(_recording):
            getattr(report, decision).append(site)
