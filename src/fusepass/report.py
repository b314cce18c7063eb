"""What fused, what did not and why."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

logger = logging.getLogger("fusepass")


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

    def __str__(self) -> str:
        rows = [(site.pattern, "fused", site.source, site.detail) for site in self.fused]
        rows += [(site.pattern, "declined", site.source, site.reason or "") for site in self.declined]
        if not rows:
            return "fusepass found no site"
        rows.insert(0, ("pattern", "decision", "source", "form or reason"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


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
    for site in sites:
        if site.reason is None:
            logger.info("fused %s at %s: %s", site.pattern, site.source, site.detail)
        else:
            logger.info("declined %s at %s: %s", site.pattern, site.source, site.reason)
        for report in tuple(_recording):
            (report.fused if site.reason is None else report.declined).append(site)
