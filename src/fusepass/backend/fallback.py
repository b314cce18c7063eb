"""The two ways in which fused code is lost, and how the user is told.

`attempt` is the one boundary around all that fusepass does to a graph. A failure inside leaves the graph as Dynamo made
it. And Dynamo runs a function eagerly once it has compiled it too often, so the report then takes back its sites.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from weakref import WeakKeyDictionary

from torch.fx import GraphModule

from fusepass._torch import dispatcher, dynamo, dynamo_graph
from fusepass.backend.misses import find_misses
from fusepass.backend.scope import current_block, needed_sites
from fusepass.graph.refusal import FallbackWarning
from fusepass.report import Site, logger, publish

_fused_sites: WeakKeyDictionary[CodeType, list[Site]] = WeakKeyDictionary()  # of each function's compilations so far


@dataclass(frozen=True)
class Outcome:
    """What `attempt` came to: the sites for the report, and the error if there was one."""

    sites: list[Site]
    failure: str = ""

    def publish(self) -> None:
        """Reports the sites, and warns of a failure. Call it after inductor, which may make Dynamo start over."""
        block = current_block.get()
        publish([block.switched, *self.sites] if block and block.switched else self.sites)
        if self.failure:
            warnings.warn(f"fusepass failed on a graph and left it to inductor: {self.failure}", FallbackWarning, 1)


def attempt(module: GraphModule, work: Callable[[], list[Site]]) -> Outcome:
    """Runs `work`, which may change `module` and gives its sites. If it fails, `module` gets its graphs back."""
    originals = []
    try:
        with dispatcher.dispatch_modes_restored():
            originals = dynamo_graph.copied_graphs(module)
            sites = find_misses(module) + work()
            _watch_recompile_limit(sites)
        return Outcome(sites)
    except dynamo.restart_signals():
        raise
    except Exception as error:
        logger.debug("fusepass failed on a graph", exc_info=True)
        if needed_sites():  # the block's own path is the fallback, since inductor's could run out of memory
            raise
        for part, graph in originals:
            part.graph = graph
        return Outcome([Site("all", "unknown", f"fusepass failed on this graph: {error!r}")], repr(error))


def _watch_recompile_limit(sites: list[Site]) -> None:
    """Remembers what has fused in the frame that is being compiled, in case Dynamo later gives up on it."""
    fused = [site for site in sites if site.reason is None]
    if fused and (code := dynamo.frame_code()):
        _fused_sites.setdefault(code, []).extend(fused)
        dynamo.on_recompile_limit(_report_recompile_limit)


def _report_recompile_limit(code: CodeType, setting: str) -> None:
    """Lists the function's fused sites again, once each, as declined."""
    reason = (
        f"`{code.co_name}` reached Dynamo's recompile limit, and new shapes or values now run eagerly: "
        f"TORCH_LOGS=recompiles shows what varies, and {setting} is the limit"
    )
    if not current_block.get():
        reason += ". If it is the length, fusepass.compile_blocks(model) compiles once for all"
    publish(dict.fromkeys(Site(site.pattern, site.source, reason) for site in _fused_sites.pop(code, ())))
