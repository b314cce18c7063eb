"""Undoes two kinds of cut that would run through a site, by having Dynamo trace the frame once more.

Both cuts are made before a backend is called, so the first call can only ask for a second.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from fusepass._torch import distributed, dynamo

_PROBES = ("find_spec", "Import failure")  # in Dynamo's reason for a graph break


def join_graph(module: GraphModule, has_candidates: Callable[[GraphModule], bool]) -> Callable[..., Any] | None:
    """Call it first in a backend. If DDP wants the graph in pieces, this gives `take_over_split`'s function."""
    notes, ending = dynamo.frame_notes(), dynamo.graph_break()
    if ending and "probes" not in notes and any(words in ending[1] for words in _PROBES):
        notes["probes"] = True
        dynamo.answer_package_probes(_is_absent)
        dynamo.trace_again()
    splitter = distributed.ddp_splitter(module)
    if splitter and "split" not in notes and has_candidates(dynamo.traced_graph()):
        notes["split"] = distributed.take_over_split(splitter)
        dynamo.trace_again()
    return notes.get("split")


def _is_absent(notes: dict[str, Any], package: Any) -> bool:
    """Models ask for optional packages in the middle of a forward. The answer is taken to be constant."""
    asked = "probes" in notes and isinstance(package, str) and package.isidentifier()
    return asked and package not in sys.modules and importlib.util.find_spec(package) is None
