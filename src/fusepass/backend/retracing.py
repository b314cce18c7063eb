"""Undoes two kinds of cut that would run through a site, by having Dynamo trace the frame once more.

They are the graph break at a probe for a package that is not installed, and DDP's split at its buckets. Both are made
before a backend is called, so the first call can only ask for a second. `answer_package_probes` and `take_over_split`
say which models need this.
"""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from fusepass._torch import distributed, dynamo
from fusepass.backend.driver import has_candidates
from fusepass.backend.scope import needed_sites

_PROBES = ("find_spec", "Import failure")  # Dynamo's words for a graph break at a probe for a package


def join_graph(module: GraphModule) -> Callable[..., Any] | None:
    """Makes sure that `module` has neither cut, or else raises Dynamo's signal to start over. Call it first.

    If DDP wants the graph in pieces, this gives the function that cuts and compiles it, for use after the rewrite.
    """
    notes, ending = dynamo.frame_notes(), dynamo.graph_break()
    if ending and "probes" not in notes and any(words in ending.reason for words in _PROBES):
        notes["probes"] = True
        expect_package_probes()
        dynamo.trace_again()
    splitter = distributed.ddp_splitter(module)
    if splitter and "split" not in notes and has_candidates(dynamo.traced_graph()):
        notes["split"] = distributed.take_over_split(splitter)
        dynamo.trace_again()
    return notes.get("split")


def expect_package_probes() -> None:
    """Has Dynamo ask `_is_absent` from now on. A block that must be one graph cannot wait for a first break."""
    dynamo.answer_package_probes(_is_absent)


def _is_absent(notes: dict[str, Any], package: Any) -> bool:
    """Whether Dynamo may take a package for missing, in a frame with these notes. The answer counts as constant."""
    asked = ("probes" in notes or bool(needed_sites())) and isinstance(package, str) and package.isidentifier()
    return asked and package not in sys.modules and importlib.util.find_spec(package) is None
