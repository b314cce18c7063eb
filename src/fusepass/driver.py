"""Runs every pattern over a graph, decides each site, and rewrites the ones that fuse."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from fusepass import compat
from fusepass.graph.choice import choose
from fusepass.graph.fusion import Context, Fusion, Pattern
from fusepass.graph.ir import Op, Trace
from fusepass.graph.legality import Legal, check
from fusepass.graph.refusal import Refusal, require
from fusepass.graph.rewrite import rewrite
from fusepass.graph.shadow import called_names, shadow
from fusepass.hardware import obstacle
from fusepass.options import Options
from fusepass.patterns import PATTERNS
from fusepass.precision import torch_precision
from fusepass.report import Site, logger

Obstacle = Callable[[torch.device], str | None]


class FallbackWarning(RuntimeWarning):
    """fusepass itself failed on a graph, and left it to inductor."""


@dataclass
class _Finding:
    """What became of the matches around one anchor."""

    pattern: Pattern
    anchor: Op
    legal: list[Legal] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # for the largest match first


def fuse(module: GraphModule, options: Options) -> list[Site]:
    """Rewrites `module` in place."""
    sites, rewrites = _decide(module, options, lambda device: obstacle(device, options.interpret))
    for trace, chosen, concealed in rewrites:
        rewrite(trace, chosen, concealed)
    return sites


def survey(module: GraphModule, options: Options) -> list[Site]:
    """The sites as a supported GPU would decide them. `module` stays as it is."""
    return _decide(module, options, lambda device: None)[0]


def _decide(
    module: GraphModule, options: Options, obstacle: Obstacle
) -> tuple[list[Site], list[tuple[Trace, list[Legal], list[Op]]]]:
    names = called_names(module)
    patterns = [pattern for pattern in PATTERNS if all(names & needed for needed in pattern.needs)]
    if not patterns:  # the shadow trace is too slow to run for nothing
        return [], []
    sites: list[Site] = []
    rewrites = []
    try:
        fake_mode = compat.fake_mode_of(module.graph)
        with compat.faking(fake_mode):
            for trace in shadow(module):
                findings = list(_find(patterns, trace, options, obstacle))
                chosen = choose([legal for finding in findings for legal in finding.legal])
                replaced = _replaced(findings, chosen)
                sites += [site for finding in findings for site in _sites(finding, chosen, replaced)]
                declined = [finding for finding in findings if not any(legal in chosen for legal in finding.legal)]
                concealed = [op for finding in declined if (op := finding.pattern.to_conceal(finding.anchor))]
                if chosen or concealed:
                    rewrites.append((trace, chosen, concealed))
    except Exception as error:
        logger.debug("matching failed", exc_info=True)
        warnings.warn(f"fusepass failed on a graph and left it to inductor: {error!r}", FallbackWarning, stacklevel=1)
        return [Site(pattern.name, "unknown", f"fusepass failed on this graph: {error!r}") for pattern in patterns], []
    return sites, rewrites


def _find(patterns: list[Pattern], trace: Trace, options: Options, obstacle: Obstacle) -> Iterator[_Finding]:
    context = Context(options.precision or torch_precision(), options.force, options.fallback_random)
    claimed: set[Op] = set()
    for anchor, pattern in itertools.product(trace.ops, patterns):
        if not (anchor.live and anchor.name in pattern.anchors):
            continue
        finding = _Finding(pattern, anchor)
        for attempt in pattern.attempts(anchor, context):
            try:
                legal = _accept(attempt(), pattern, trace, options, obstacle)
            except Refusal as refusal:
                if all(legal.fusion.partial for legal in finding.legal):  # otherwise nothing is left to explain
                    finding.reasons.append(str(refusal))
                continue
            finding.legal.append(legal)
            if not legal.fusion.partial and not legal.claims & claimed:
                break  # nothing smaller could be preferred to it
        claimed.update(*(legal.claims for legal in finding.legal))
        if finding.legal or finding.reasons:
            yield finding


def _accept(fusion: Fusion, pattern: Pattern, trace: Trace, options: Options, obstacle: Obstacle) -> Legal:
    require(pattern.name not in options.disable, "disabled by the option fusepass.disable")
    if unsupported := obstacle(fusion.root.value.device):
        raise Refusal(unsupported)
    legal = check(fusion, trace)
    require(options.force or not fusion.too_small, f"too small to pay: {fusion.too_small}")
    return legal


def _replaced(findings: list[_Finding], chosen: list[Legal]) -> set[tuple[str, Op]]:
    """The ops that are replaced, each with the name of the pattern that does it."""
    patterns = {legal: finding.pattern.name for finding in findings for legal in finding.legal}
    return {(patterns[legal], op) for legal in chosen for op in legal.fusion.replaces}


def _sites(finding: _Finding, chosen: list[Legal], replaced: set[tuple[str, Op]]) -> list[Site]:
    name, source = finding.pattern.name, finding.anchor.source
    fused = [legal.fusion for legal in finding.legal if legal in chosen]
    if not fused and (name, finding.anchor) in replaced:
        return []  # it is a part of a site that has another anchor
    if not fused:
        return [Site(name, source, "it overlaps a larger fusion" if finding.legal else finding.reasons[0])]
    rest = f" (the rest was declined: {finding.reasons[0]})" if finding.reasons else ""
    return [Site(name, source, None, fusion.detail + rest) for fusion in fused]
