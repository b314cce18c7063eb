"""After the attention: residual + keep · (σ(norm(x) Wg) · result) Wo, for narrow layers. The norm may be absent."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from fusepass.graph.match.indices import indices, is_whole
from fusepass.graph.match.norm import Norm, read_norm
from fusepass.graph.match.queries import CONTRACTIONS, Linear, downstream, linear, product
from fusepass.graph.match.tail import LONGEST_TAIL, TAIL_OPS, Tail, read_tails
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.attention.match.projections import is_narrow


@dataclass(frozen=True)
class Back:
    """The tail's update is out(σ(gate(norm(x))) · result)."""

    tail: Tail
    out: Linear
    gate: Linear
    norm: Norm | None
    result: Term  # the attention's, in its first form that the graph names

    @property
    def x(self) -> Term:
        return self.norm.input if self.norm else self.gate.input


def find_roots(anchor: Op) -> list[Value]:
    """The values at which the gated output layer of `anchor`'s result could end, the furthest first."""
    for gated in itertools.islice(downstream(anchor.outputs[0], {"mul"}, 1), 1, None):  # the first is the result itself
        for update in downstream(gated, CONTRACTIONS | {"add"}, 2):
            if read_back(update, anchor):
                return list(downstream(update, TAIL_OPS, LONGEST_TAIL + 1))[::-1]
    return []


def read_back(value: Value, anchor: Op) -> Back | None:
    """Reads the value as the end of the attention whose second product, or call, is `anchor`."""
    root = Term.of(value)
    return next((back for tail in read_tails(root, anchor) for back in _backs(tail, anchor)), None)


def _backs(tail: Tail, anchor: Op) -> Iterator[Back]:
    """Tries each of the root's indices as its channels."""
    root = tail.root
    for channel in reversed(root.indices):
        tokens = [index for index in root.indices if index not in indices([channel])]
        if not (out := linear(tail.update, tokens)) or not is_narrow(out.features, root):
            continue
        parts = product(out.input)
        if parts.scalings or not len(parts.factors) == len(parts.gates) == 1:
            continue
        forms, gate = list(parts.factors[0].history()), linear(parts.gates[0], tokens)
        result = next((term for term in reversed(forms) if term.value.visible), None)
        if forms[-1].op is anchor and result and gate and is_narrow(gate.summed, root) and gate.dtype == out.dtype:
            back = Back(tail, out, gate, read_norm(gate.input, gate.summed), result)
            if _lines_up(back, forms[-1]):
                yield back


def _lines_up(back: Back, attended: Term) -> bool:
    """Whether the whole result is used, with a gate for each of its elements, and nothing is broadcast."""
    tokens, hidden = set(back.tail.root.indices) - set(back.out.features), set(indices(back.out.summed))
    return (
        all(map(is_whole, attended.axes))
        and set(back.out.features) <= set(back.tail.root.indices)
        and set(back.gate.features) == hidden
        and set(attended.indices) == tokens | hidden
        and set(back.x.core().indices) == tokens | set(indices(back.gate.summed))
    )
