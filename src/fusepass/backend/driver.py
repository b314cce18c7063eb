"""Runs every pattern over a graph, decides each site, and rewrites the ones that fuse."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from fusepass._torch import dynamo_graph, fake_tensor
from fusepass._torch.precision import torch_precision
from fusepass.backend.scope import needed_sites, require_needed_sites
from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.match.profitability import Profitability, TooSmall
from fusepass.graph.refusal import Refusal, Superseded, require
from fusepass.graph.rewrite.choice import choose
from fusepass.graph.rewrite.edit import rewrite
from fusepass.graph.rewrite.legality import Legal, check
from fusepass.graph.trace.expansion import expand, keep_where_fused
from fusepass.graph.trace.ir import Op, Trace, calls
from fusepass.graph.trace.shadow import called_names, shadow
from fusepass.graph.trace.sharding import collective_before
from fusepass.hardware import hopper_obstacle, obstacle
from fusepass.ops._snapshot import snapshot
from fusepass.options import Options
from fusepass.patterns import PATTERNS
from fusepass.report import Site

Obstacle = Callable[[torch.device, bool], str | None]  # `hardware.obstacle`, or a stand-in for it


@dataclass(eq=False)
class _Finding:
    """What became of the matches around one anchor."""

    pattern: Pattern
    anchor: Op
    legal: list[Legal] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # for the largest match first


class Rewrite(NamedTuple):
    """What is to change in one traced graph: the arguments of `rewrite`."""

    trace: Trace
    chosen: list[Legal]
    barriers: list[Op]  # the ops that get a pattern barrier


@dataclass
class Decision:
    """What `decide` has found in a module, and what is to be done to it."""

    sites: list[Site] = field(default_factory=list)  # fused and declined, for the report
    fused: dict[Legal, Site] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)  # the graph's own, and those of its checkpointed regions
    profitability: Profitability = field(default_factory=Profitability)


def fuse(module: GraphModule, options: Options) -> list[Site]:
    """Decides the module's sites, rewrites it in place, and gives them all, fused or declined."""
    decision = decide(module, options, obstacle)
    for trace, chosen, barriers in decision.rewrites:
        rewrite(trace, chosen, barriers)
    decision.profitability.guard()
    return decision.sites


def sites_on_a_gpu(module: GraphModule, options: Options) -> list[Site]:
    """The sites as they would be decided if the tensors were on a GPU. What `module` computes does not change."""
    return decide(module, options, lambda device, _: obstacle(device, False) if device.type == "cuda" else None).sites


def has_candidates(module: GraphModule) -> bool:
    """Whether any pattern could match, by the names that the graph calls."""
    return bool(_candidates(module))


def _candidates(module: GraphModule) -> list[Pattern]:
    names = called_names(module)
    named = (pattern for pattern in PATTERNS.values() if all(names & needed for needed in pattern.needs))
    return [pattern for pattern in named if any(map(pattern.needs_call, calls(module)))]


def decide(module: GraphModule, options: Options, obstacle: Obstacle) -> Decision:
    """Traces the module, runs the patterns, and chooses the matches to fuse.

    Its one change to `module` is to write out the `nn.MultiheadAttention` nodes in which something fuses.
    """
    patterns, decision = _candidates(module), Decision()
    if patterns:  # the shadow trace is too slow to run for nothing
        expansions = expand(module)
        with fake_tensor.faking(dynamo_graph.fake_mode_of(module.graph)):
            for trace in shadow(module):
                findings = list(_find(patterns, trace, options, obstacle, decision.profitability))
                _choose_and_record(findings, trace, decision)
        keep_where_fused(expansions, {node for legal in decision.fused for node in legal.nodes})
    require_needed_sites(decision.sites)
    return decision


def _choose_and_record(findings: list[_Finding], trace: Trace, decision: Decision) -> None:
    """Chooses among one trace's legal matches, and adds its sites and its rewrite to the decision."""
    chosen = choose([legal for finding in findings for legal in finding.legal])
    taken = set(chosen)
    barriers: list[Op] = []
    winners = {finding: [legal for legal in finding.legal if legal in taken] for finding in findings}
    replaced = {
        (finding.pattern.name, op) for finding in findings for legal in winners[finding] for op in legal.fusion.replaces
    }
    for finding in findings:
        name, source = finding.pattern.name, finding.anchor.source
        for legal in winners[finding]:
            decision.fused[legal] = Site(name, source, None, _detail(legal, finding))
            decision.sites.append(decision.fused[legal])
        if winners[finding]:
            continue
        if barrier := finding.pattern.find_pattern_barrier(finding.anchor):
            barriers.append(barrier)
        if (name, finding.anchor) not in replaced:  # otherwise it is a part of a site with another anchor
            reason = "it overlaps a larger fusion" if finding.legal else finding.reasons[0]
            decision.sites.append(Site(name, source, reason))
    if chosen or barriers:
        decision.rewrites.append(Rewrite(trace, chosen, barriers))


def _detail(legal: Legal, finding: _Finding) -> str:
    """A fused site's text in the report: the form that fused, and what keeps it from being more or faster."""
    detail = legal.fusion.detail
    if finding.reasons:
        detail += f" (the rest was declined: {finding.reasons[0]})"
    if finding.pattern.has_hopper_kernels and (reason := hopper_obstacle(legal.fusion.root.value.device)):
        detail += f" (portable kernels only: {reason})"
    return detail


def _find(
    patterns: list[Pattern], trace: Trace, options: Options, obstacle: Obstacle, profitability: Profitability
) -> Iterator[_Finding]:
    """Tries each pattern at each of its anchors, largest match first, and keeps the legal ones and the reasons."""
    precision = options.precision or torch_precision()
    context = Context(precision, options.force, options.fallback_random, counts_sites=bool(needed_sites()))
    claimed: set[Op] = set()
    for anchor, pattern in itertools.product(trace.ops, patterns):
        if not (anchor.live and anchor.name in pattern.anchors):
            continue
        finding = _Finding(pattern, anchor)
        for attempt in pattern.attempts(anchor, context):
            try:
                legal = _accept(attempt(), pattern, trace, options, obstacle)
                if not context.force:
                    profitability.require_gain(legal.fusion)
            except Superseded:
                continue
            except TooSmall as refusal:
                finding.reasons.insert(0, str(refusal))
                break
            except Refusal as refusal:
                if all(legal.fusion.partial for legal in finding.legal):  # otherwise nothing is left to explain
                    finding.reasons.append(f"{refusal}{collective_before(anchor)}")
                continue
            finding.legal.append(legal)
            if not legal.fusion.partial and not legal.claims & claimed:
                break  # nothing smaller could be preferred to it
        claimed.update(*(legal.claims for legal in finding.legal))
        if finding.legal or finding.reasons:
            yield finding


def _accept(fusion: Fusion, pattern: Pattern, trace: Trace, options: Options, obstacle: Obstacle) -> Legal:
    """Raises `Refusal` unless the options, the device and the legality check all allow the fusion."""
    require(pattern.name not in options.disable, "disabled by the option fusepass.disable")
    require(trace.sizes_hold, "an input's `.data` is assigned, after which Dynamo does not guard its dynamic sizes")
    if unsupported := obstacle(fusion.root.value.device, options.interpret):
        raise Refusal(unsupported)
    return check(fusion, trace, snapshot)
