"""Chooses among matches that overlap."""

import itertools
from collections import defaultdict

import networkx as nx

from fusepass.graph.match.terms import MOVES
from fusepass.graph.rewrite.legality import Legal
from fusepass.graph.trace.ir import Op

_EXACT_LIMIT = 30  # matches in one connected set of conflicts, above which the exact search could take too long


def choose(matches: list[Legal]) -> list[Legal]:
    """The heaviest set in which no two replace the same op, in the order of their roots."""
    claims: dict[Op, list[int]] = defaultdict(list)
    for number, match in enumerate(matches):
        for op in match.claims:
            claims[op].append(number)
    conflicts = nx.empty_graph(len(matches))
    for rivals in claims.values():
        conflicts.add_edges_from(itertools.combinations(rivals, 2))
    chosen = heaviest_independent_set(conflicts, [_weight(match) for match in matches])
    return sorted((matches[number] for number in chosen), key=lambda match: match.fusion.root.op.index)


def _weight(match: Legal) -> int:
    """The number of computing ops that it covers, squared.

    So one fusion beats two that cover the same ops and pass a tensor between them.
    """
    return sum(op.name not in MOVES and bool(op.inputs) for op in match.covered) ** 2


def heaviest_independent_set(conflicts: nx.Graph, weights: list[int]) -> list[int]:
    """The nodes of greatest total weight of which no two conflict. A large component is searched greedily."""
    chosen: list[int] = []
    for component in nx.connected_components(conflicts):
        if len(component) <= _EXACT_LIMIT:
            compatible = nx.complement(conflicts.subgraph(sorted(component)))
            nx.set_node_attributes(compatible, {number: weights[number] for number in component}, "weight")
            chosen += nx.max_weight_clique(compatible)[0]
            continue
        blocked: set[int] = set()
        for number in sorted(component, key=lambda number: (-weights[number], number)):
            if number not in blocked:
                chosen.append(number)
                blocked.update(conflicts[number])
    return chosen
