"""The patterns. Each gives a match or a refusal with its reason; none imports Triton or another pattern."""

from __future__ import annotations

import importlib

from fusepass.graph.match.fusion import Pattern

FUSIONS = ("trimul", "conv1d", "attention", "var_mean", "segments", "mlp")  # the registry: each is a package here

# By name. `register_pattern` adds the user's.
PATTERNS: dict[str, Pattern] = {name: importlib.import_module(f"{__name__}.{name}").PATTERN for name in FUSIONS}
