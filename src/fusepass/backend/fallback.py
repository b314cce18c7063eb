"""The one boundary around all that fusepass does to a graph. A failure inside leaves the graph as Dynamo made it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule

from fusepass._torch import dispatcher, dynamo, dynamo_graph
from fusepass.backend.recompiling import watch_recompile_limit
from fusepass.graph.refusal import FallbackWarning
from fusepass.report import Site, logger, publish


@dataclass(frozen=True)
class Outcome:
    sites: list[Site]
    failure: str = ""

    def publish(self) -> None:
        """Once the graph is compiled: until then Dynamo may start over, and call the backend again."""
        publish(self.sites)
        if self.failure:
            warnings.warn(f"fusepass failed on a graph and left it to inductor: {self.failure}", FallbackWarning, 1)


def attempt(module: GraphModule, work: Callable[[], list[Site]]) -> Outcome:
    """Runs `work`, which may change `module` and gives its sites. If it fails, `module` gets its graphs back."""
    originals = []
    try:
        with dispatcher.dispatch_modes_restored():
            originals = dynamo_graph.copied_graphs(module)
            sites = work()
            watch_recompile_limit(sites)
        return Outcome(sites)
    except dynamo.restart_signals():
        raise
    except Exception as error:
        logger.debug("fusepass failed on a graph", exc_info=True)
        for part, graph in originals:
            part.graph = graph
        return Outcome([Site("all", "unknown", f"fusepass failed on this graph: {error!r}")], repr(error))
