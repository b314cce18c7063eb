"""What `verify` gives."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from fusepass.report import Report, Site, counted, short, site_table, table

_VERDICTS = {True: "passed", False: "FAILED", None: "not checked"}


@dataclass(frozen=True)
class Check:
    """One fused site. Errors are relative to the norm, for the result or gradient that is nearest to its bound."""

    site: Site
    passed: bool | None  # None if it could not be checked
    note: str = ""  # why it failed or was not checked
    difference: float | None = None  # from eager
    error: float | None = None  # against float64
    eager_error: float | None = None
    ms: float | None = None  # None without a GPU. With gradients, the backward is included
    inductor_ms: float | None = None


@dataclass(eq=False)
class Verification(Report):
    """A report with one check for each fused site. It is true unless one of them failed."""

    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if not self.checks:
            return f"{site_table(self, short)}\nNothing fused, so nothing was checked."
        groups: dict[tuple[Site, bool | None, str], list[Check]] = {}
        for check in self.checks:
            groups.setdefault((check.site, check.passed, check.note), []).append(check)
        head = "pattern", "check", "source", "from eager", "error", "eager's error", "ms", "inductor ms", "form or note"
        verdicts = Counter(_VERDICTS[check.passed] for check in self.checks)
        parts = [table([head, *map(_row, groups.values())]), ", ".join(f"{n} {word}" for word, n in verdicts.items())]
        return "\n".join(parts + [f"\n{site_table(Report(declined=self.declined), short)}"] * bool(self.declined))


def _row(checks: list[Check]) -> tuple[str, ...]:
    """The one with the largest error stands for all."""
    worst = max(checks, key=lambda check: check.error or 0)
    errors = ("-" if error is None else f"{error:.1e}" for error in (worst.difference, worst.error, worst.eager_error))
    times = ("-" if ms is None else f"{ms:.3f}" for ms in (worst.ms, worst.inductor_ms))
    verdict = counted(_VERDICTS[worst.passed], len(checks))
    return worst.site.pattern, verdict, short(worst.site.source), *errors, *times, worst.note or worst.site.detail
