"""`verify`: each site of a model against eager and float64, on the values that it really gets.

In a trial run, `probe.py` records each site's inputs, `subgraph.py` cuts the site out, and `comparison.py` judges it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import GraphModule

from fusepass.backend.driver import decide
from fusepass.hardware import obstacle
from fusepass.options import Options
from fusepass.report import Report, Site, counted, record, short, site_table, table
from fusepass.tools.explain import trial_run
from fusepass.tools.verify.comparison import Check
from fusepass.tools.verify.probe import Probe, Timed
from fusepass.tools.verify.subgraph import Subgraph

_VERDICTS = {True: "passed", False: "FAILED", None: "not checked"}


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
        summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        declined = f"\n\n{site_table(Report(declined=self.declined), short)}" if self.declined else ""
        return f"{table([head, *map(_row, groups.values())])}\n{summary}{declined}"


def _row(checks: list[Check]) -> tuple[str, ...]:
    """The table's row for equal sites. The one with the largest error stands for all."""
    worst = max(checks, key=lambda check: check.error or 0)
    errors = ("-" if error is None else f"{error:.1e}" for error in (worst.difference, worst.error, worst.eager_error))
    times = ("-" if ms is None else f"{ms:.3f}" for ms in (worst.ms, worst.inductor_ms))
    verdict = counted(_VERDICTS[worst.passed], len(checks))
    return worst.site.pattern, verdict, short(worst.site.source), *errors, *times, worst.note or worst.site.detail


def verify(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Checks each site that fuses in this call against eager and float64, and on a GPU times it beside inductor.

    The model runs eagerly, in the caller's grad and autocast modes, and each site gets the tensors that it has
    there. The model, its arguments and the random state are put back afterwards. A model that is compiled already
    lends its options, and if only parts of it are, those are checked. CPU tensors go through Triton's interpreter,
    which is slow: keep them small.
    """
    probes: list[Probe] = []
    timed: dict[Any, Timed] = {}

    def instrument(module: GraphModule, options: Options) -> list[Site]:
        options = replace(options, interpret=True)
        decision = decide(module, options, obstacle)
        traces = {legal: trace for trace, chosen, _ in decision.rewrites for legal in chosen}
        added = [Probe(site, Subgraph(legal, traces[legal]), options, timed) for legal, site in decision.fused.items()]
        for probe in added:
            probe.attach()
        for trace in set(traces.values()):
            trace.module.recompile()
        probes.extend(added)
        return decision.sites

    with record() as report:
        trial_run(model, args, kwargs, instrument)
    return Verification(report.fused, report.declined, report.switched, [probe.check for probe in probes])
