"""Finds the lookups in a small learned table behind a site's biases. `ops/_lookup.py` says why they are replaced."""

import math

import torch.nn.functional as F

from fusepass._torch import pytree, symbolic
from fusepass._torch.precision import FLOATS
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.trace.ir import Op
from fusepass.graph.trace.sharding import is_distributed
from fusepass.ops._lookup import COPIES
from fusepass.patterns.attention.match import Attention

_BETWEEN = MOVES | {"add", "mul", "where", "masked_fill"}  # what models do to a bias after the lookup


def lookups_behind(attention: Attention) -> list[Op]:
    """The calls of `F.embedding` that the biases' gradients go back to, and that read each row many times."""
    pending = [leaf.value for leaf in pytree.tree_leaves(list(attention.steps)) if isinstance(leaf, Term)]
    reached: set[Op] = set()
    while pending:
        value = pending.pop()
        if value.requires_grad and value.op not in reached:
            reached.add(value.op)
            pending += value.op.inputs if value.op.name in _BETWEEN else ()
    return list(filter(_is_crowded_lookup, reached))


def _is_crowded_lookup(op: Op) -> bool:
    is_plain_call = op.node.target is F.embedding and len(op.node.args) >= 2 and not is_distributed(op.node)
    if not (is_plain_call and op.name == "embedding" and (bound := op.bind("weight", "indices"))):
        return False
    table, indices = bound
    if table.dtype not in FLOATS or table.storage.writes:  # `max_norm` writes it
        return False
    rows, reads = symbolic.hint(table.shape[0]), symbolic.hint(math.prod(indices.shape))
    return bool(rows and reads and reads >= rows * COPIES)  # so the copies are no larger than the result
