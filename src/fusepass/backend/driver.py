"""Runs every pattern over a graph, decides each site, and rewrites the ones that fuse."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule

from fusepass._torch import dynamo_graph, fake_tensor
from fusepass._torch.precision import torch_precision
from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.match.profitability import Payoff, TooSmall
from fusepass.graph.refusal import Refusal, require
from fusepass.graph.rewrite.choice import choose
from fusepass.graph.rewrite.edit import rewrite
from fusepass.graph.rewrite.legality import Legal, check
from fusepass.graph.trace.expansion import expand, settle
from fusepass.graph.trace.ir import Op, Trace
from fusepass.graph.trace.shadow import called_names, shadow
from fusepass.graph.trace.sharding import collective_before
from fusepass.hardware import hopper_obstacle, obstacle
from fusepass.ops._snapshot import snapshot
from fusepass.options import Options
from fusepass.patterns import PATTERNS
from fusepass.report import Site

Obstacle = Callable[[torch.device, bool], str | None]


@dataclass
class _Finding:
    """What became of the matches around one anchor."""

    pattern: Pattern
    anchor: Op
    legal: list[Legal] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # for the largest match first


@dataclass
class Decision:
    sites: list[Site] = field(default_factory=list)
    fused: dict[Legal, Site] = field(default_factory=dict)
    rewrites: list[tuple[Trace, list[Legal], list[Op]]] = field(default_factory=list)  # `rewrite`'s arguments
    payoff: Payoff = field(default_factory=Payoff)


def fuse(module: GraphModule, options: Options) -> list[Site]:
    """Rewrites `module` in place."""
    decision = decide(module, options, obstacle)
    for trace, chosen, concealed in decision.rewrites:
        rewrite(trace, chosen, concealed)
    decision.payoff.guard()
    return decision.sites


def survey(module: GraphModule, options: Options) -> list[Site]:
    """The sites as they would be decided if the tensors were on a GPU. `module` computes what it did."""
    return decide(module, options, lambda device, _: obstacle(device, False) if device.type == "cuda" else None).sites


def has_candidates(module: GraphModule) -> bool:
    return bool(_candidates(module))


def _candidates(module: GraphModule) -> list[Pattern]:
    names = called_names(module)
    return [pattern for pattern in PATTERNS.values() if all(names & needed for needed in pattern.needs)]


def decide(module: GraphModule, options: Options, obstacle: Obstacle) -> Decision:
    """Its one change to `module` is to write out the nodes in which something fuses."""
    patterns, decision = _candidates(module), Decision()
    if not patterns:  # the shadow trace is too slow to run for nothing
        return decision
    expansions = expand(module)
    with fake_tensor.faking(dynamo_graph.fake_mode_of(module.graph)):
        for trace in shadow(module):
            _decide(list(_find(patterns, trace, options, obstacle, decision.payoff)), trace, decision)
    settle(expansions, {node for legal in decision.fused for node in legal.nodes})
    return decision


def _decide(findings: list[_Finding], trace: Trace, decision: Decision) -> None:
    chosen = choose([legal for finding in findings for legal in finding.legal])
    taken = set(chosen)
    concealed: list[Op] = []
    replaced = {
        (f.pattern.name, op) for f in findings for legal in f.legal if legal in taken for op in legal.fusion.replaces
    }
    for finding in findings:
        name, source = finding.pattern.name, finding.anchor.source
        fused = {legal: Site(name, source, None, _detail(legal, finding)) for legal in finding.legal if legal in taken}
        decision.fused |= fused
        decision.sites += fused.values()
        if not fused:
            concealed += filter(None, [finding.pattern.to_conceal(finding.anchor)])
        if not fused and (name, finding.anchor) not in replaced:  # or it is a part of a site with another anchor
            reason = "it overlaps a larger fusion" if finding.legal else finding.reasons[0]
            decision.sites.append(Site(name, source, reason))
    if chosen or concealed:
        decision.rewrites.append((trace, chosen, concealed))


def _detail(legal: Legal, finding: _Finding) -> str:
    """The form that fused, and what keeps it from being more or faster."""
    detail = legal.fusion.detail
    if finding.reasons:
        detail += f" (the rest was declined: {finding.reasons[0]})"
    if finding.pattern.has_hopper_kernels and (reason := hopper_obstacle(legal.fusion.root.value.device)):
        detail += f" (portable kernels only: {reason})"
    return detail


def _find(
    patterns: list[Pattern], trace: Trace, options: Options, obstacle: Obstacle, payoff: Payoff
) -> Iterator[_Finding]:
    context = Context(options.precision or torch_precision(), options.force, options.fallback_random)
    claimed: set[Op] = set()
    for anchor, pattern in itertools.product(trace.ops, patterns):
        if not (anchor.live and anchor.name in pattern.anchors):
            continue
        finding = _Finding(pattern, anchor)
        for attempt in pattern.attempts(anchor, context):
            try:
                legal = _accept(attempt(), pattern, trace, options, obstacle)
                if not options.force:
                    payoff.require_a_gain(legal.fusion)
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
    require(pattern.name not in options.disable, "disabled by the option fusepass.disable")
    require(trace.sizes_hold, "an input's `.data` is assigned, after which Dynamo does not guard its dynamic sizes")
    if unsupported := obstacle(fusion.root.value.device, options.interpret):
        raise Refusal(unsupported)
    return check(fusion, trace, snapshot)
