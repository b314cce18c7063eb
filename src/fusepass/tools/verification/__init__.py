"""`verify`: each site of a model against eager and float64, on the values that it really gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from fusepass.backend.driver import decide
from fusepass.hardware import obstacle
from fusepass.options import Options
from fusepass.report import Site, record
from fusepass.tools.explanation import trial_run
from fusepass.tools.verification.probe import Compiled, Probe
from fusepass.tools.verification.region import Region
from fusepass.tools.verification.results import Check, Verification

__all__ = ["Check", "Verification", "verify"]


def verify(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Checks each site that fuses in this call against eager and float64, and on a GPU times it beside inductor.

    The model runs eagerly, in the caller's grad and autocast modes, and each site gets the tensors that it has
    there. The model, its arguments and the random state are put back afterwards. A model that is compiled already
    lends its options, and if only parts of it are, those are checked. CPU tensors go through Triton's interpreter,
    which is slow: keep them small.
    """
    probes: list[Probe] = []
    compiled: Compiled = {}

    def instrument(module: GraphModule, options: Options) -> list[Site]:
        options = replace(options, interpret=True)
        decision = decide(module, options, obstacle)
        traces = {legal: trace for trace, chosen, _ in decision.rewrites for legal in chosen}
        added = [Probe(site, Region(legal, traces[legal]), options, compiled) for legal, site in decision.fused.items()]
        for probe in added:
            probe.attach()
        for trace in set(traces.values()):
            trace.module.recompile()
        probes.extend(added)
        return decision.sites

    with record() as report:
        trial_run(model, args, kwargs, instrument)
    return Verification(report.fused, report.declined, [probe.check for probe in probes])
