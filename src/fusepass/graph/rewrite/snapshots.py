"""Which tensors a fused backward must read from a snapshot.

Between a call and its backward, the caller may overwrite whatever it can reach, and autograd does not even see a write
through numpy. An inference tensor cannot be saved at all. So a replacement may save such a tensor only if the ops that
it replaces save it too.
"""

import math
from collections.abc import Iterator

from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Fusion
from fusepass.graph.match.terms import Term
from fusepass.graph.rewrite.overwriting import copied_by
from fusepass.graph.rewrite.replacement import Replacement
from fusepass.graph.trace.ir import Op, Storage, Trace, Value


def needing_snapshots(fusion: Fusion, replacement: Replacement, covered: list[Op], trace: Trace) -> set[Value]:
    """The operands and results that the caller can reach, and that only the replacement's backward reads."""
    if trace.is_recomputed or not any(root.value.requires_grad for root in fusion.roots):
        return set()
    saved = {value for op in covered for value in trace.saved.get(op.node, ())}
    terms = [*replacement.leaves, *(() if replacement.target else fusion.roots)]
    unsaved = {term.value for term in terms if term is not replacement.target}
    unsaved -= {term.value for term in terms if not saved.isdisjoint(_views_read(term))}
    at_risk = set(filter(_is_reachable, unsaved))
    return at_risk and at_risk & replacement.saved_values()


def _views_read(leaf: Term) -> Iterator[Value]:
    """The leaf, and the views through which the model reads it."""
    term: Term | None = leaf
    while term and term.value.storage is leaf.value.storage:
        yield term.value
        term = term.via


def _is_reachable(value: Value) -> bool:
    """Whether the caller or an opaque node can get at its memory, also through a copy that inductor may drop."""
    seen: set[Storage] = set()
    pending = [value.storage]
    while pending:
        storage = pending.pop()
        if storage.external or storage.returned or storage.exposed:
            return True
        seen.add(storage)
        values = [value for state in storage.states.values() for value in state]
        for op in {op for value in values for op in (value.op, *value.users)}:
            for source in copied_by(op):
                result = op.outputs[0]
                ends = {source.storage, result.storage}
                if storage in ends and same(math.prod(source.shape), math.prod(result.shape)):
                    pending += ends - seen
    return False
