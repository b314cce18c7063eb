"""The one check that a match may be replaced, whichever pattern found it.

The replacement is inserted where the root was computed, and reads its operands there.
"""

from dataclasses import dataclass

import torch
from torch.fx import Node

from fusepass.graph.match.fusion import Fusion
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.refusal import Refusal, require, require_float
from fusepass.graph.rewrite.overwriting import check_overwrite
from fusepass.graph.rewrite.replacement import Replacement, Snapshot
from fusepass.graph.rewrite.snapshots import needing_snapshots
from fusepass.graph.trace.ir import Op, Trace, Value
from fusepass.graph.trace.sharding import check_placements

_KEEPING_VALUES = (MOVES - {"_to_copy"}) | {"repeat", "detach"}


@dataclass(eq=False)
class Legal:
    """A fusion that has passed `check`, with its replacement built. It may still lose to one that overlaps it."""

    fusion: Fusion
    replacement: Replacement
    covered: list[Op]  # everything between the operands and the root, in order

    @property
    def claims(self) -> set[Op]:
        """The ops that no other fusion may replace as well."""
        return {*self.fusion.replaces, self.fusion.root.op}

    @property
    def nodes(self) -> set[Node]:
        """The nodes of Dynamo's graph that it replaces or reads."""
        return {op.node for op in self.covered} | {leaf.value.handles[0] for leaf in self.replacement.leaves}


def check(fusion: Fusion, trace: Trace, snapshot: Snapshot) -> Legal:
    """Builds the fusion's replacement, and raises `Refusal` unless the graph would behave the same with it.

    `snapshot` is the op that copies a tensor for the backward. It is passed in because this package imports no op.
    """
    root = fusion.root.value
    require_float(fusion.dtype)
    require(root.plain, "a tensor is of a subclass or not strided")
    require(not trace.forward_mode, "forward-mode differentiation is not supported")
    replacement = Replacement(fusion, trace, {})
    leaves = [leaf.value for leaf in replacement.leaves]
    check_placements([term.value for term in fusion.roots], leaves, bool(replacement.target or fusion.writes))
    covered = _covered_ops([*replacement.leaves, *fusion.deduced], fusion)
    _check_values(fusion, leaves, covered)
    _check_window(fusion, replacement, covered, trace)
    if not replacement.target:
        _check_fresh(fusion, trace)
    elif replacement.results[0].target != "copy_":
        check_overwrite(fusion, replacement.target.value, replacement.writes_an_input, covered)
    _check_escapes(fusion, replacement, covered)
    if copied := needing_snapshots(fusion, replacement, covered, trace):
        replacement = Replacement(fusion, trace, dict.fromkeys(copied, snapshot))
    for term, node in zip(fusion.roots, replacement.results, strict=True):
        result = replacement.evaluate(node)
        fits = replacement.target or (result.dtype == term.value.dtype and replacement.has_layout(result, term.value))
        require(fits, "the fused result would not have eager's shape, dtype and strides")
    return Legal(fusion, replacement, covered)


def _covered_ops(leaves: list[Term], fusion: Fusion) -> list[Op]:
    """The ops between the operands and the roots, in order.

    The walk back ends at a read of an operand, not at its value: a residual may also be an intermediate.
    """
    reads = {(leaf.via.op, leaf.value) for leaf in leaves if leaf.via}
    covered, before, writes = {root.op for root in fusion.roots}, fusion.before, set(fusion.writes)

    def precedes_the_writes(value: Value) -> bool:
        if before is None or value.storage is not before.storage or value.op in writes:
            return False
        return value.op.index <= before.op.index or not (value.op.rereads or value.op.name in MOVES)

    for leaf in leaves:
        term = leaf.via
        while term:
            covered.add(term.op)
            term = term.via
    pending = list(covered)
    while pending:
        op = pending.pop()
        inputs = (value for value in op.inputs if (op, value) not in reads and not precedes_the_writes(value))
        fresh = {value.op for value in inputs} - covered
        covered |= fresh
        pending += fresh
    return sorted(covered, key=lambda op: op.index)


def _check_values(fusion: Fusion, leaves: list[Value], covered: list[Op]) -> None:
    """Requires one device, and every step in the working dtype or in fp32."""
    together = all(leaf.device == fusion.root.value.device or leaf.is_host_scalar for leaf in leaves)
    require(together, "the operands are on different devices")
    for op in covered:
        if op.name in _KEEPING_VALUES or not op.inputs:
            continue
        dtype = op.outputs[0].dtype
        if dtype not in (fusion.dtype, torch.float32):
            raise Refusal(f"mixed dtypes: {dtype} at {op.source}, within {fusion.dtype}")


def _check_window(fusion: Fusion, replacement: Replacement, covered: list[Op], trace: Trace) -> None:
    """Requires that reading the operands at the root, and in its backward, gives what the model's ops read."""
    root = fusion.root.value
    require(len({op.grad_enabled for op in covered if op.inputs}) == 1, "the grad mode changes in the middle")
    if op := trace.opaque_between(covered[0], covered[-1]):
        raise Refusal(f"`{op.node.name}` at {op.source} runs in the middle, and its effects are unknown")
    for leaf in replacement.leaves:
        exists = trace.position[leaf.value.handles[0]] <= trace.position[root.op.node]
        require(exists, "an operand is computed after the result")
        is_rewritten = leaf is replacement.target or (leaf.value is fusion.before and not replacement.target)
        if not is_rewritten and (write := replacement.overwrite(leaf.value)):
            until = "the backward reads it" if root.requires_grad else "the result is ready"
            verb = "may be" if write.opaque else "is"
            raise Refusal(f"an operand {verb} overwritten at {write.source}, before {until}")


def _check_fresh(fusion: Fusion, trace: Trace) -> None:
    """Requires that a new tensor can stand for each result."""
    reason = "the result is written into a tensor that exists already"
    for root in (term.value for term in fusion.roots):
        in_a_tuple = len(root.op.outputs) > 1 and root.op.name not in MOVES
        named = root.handles and (in_a_tuple or trace.position[root.handles[0]] <= trace.position[root.op.node])
        require(named and not root.storage.external, reason)
    if before := fusion.before:
        untouched = before.storage.writes[before.writes_seen] is fusion.writes[0] and not before.storage.exposed
        require(untouched and before.requires_grad <= fusion.root.value.requires_grad, reason)


def _check_escapes(fusion: Fusion, replacement: Replacement, covered: list[Op]) -> None:
    """Requires that nothing outside the match needs a costly intermediate, or an alias of the result.

    Cheap ops may stay for their other users. An alias of the result may not: it would miss later writes.
    """
    root, results = fusion.root.value, {term.value for term in fusion.roots}
    # Autograd looks at a view's base after each write. That is only a use if something reads what it saw.
    looks = (user for write in fusion.writes for user in write.outputs[0].users if user.rereads)
    inside = {*covered, *(look for look in looks if look.index < root.op.index)}
    covered = sorted(inside, key=lambda op: (op.index, op is root.op))

    def gets_the_result(user: Op, value: Value) -> bool:
        if not (fusion.writes and value.storage is root.storage and user.index > root.op.index):
            return value in results
        return bool(replacement.target) or (user.inputs[0] if user.rereads else value).handles is root.handles

    # For each covered op that must still run, the op outside that needs it.
    kept_by = {leaf.op: root.op for leaf in replacement.leaves if leaf.op in inside}
    for op in reversed(covered):
        for user in (user for value in op.outputs for user in value.users if not gets_the_result(user, value)):
            if user in kept_by or (user.live and user not in inside):
                kept_by[op] = kept_by.get(user, user)
        if op in kept_by and (op in fusion.replaces or any(value.storage is root.storage for value in op.outputs)):
            user = kept_by[op]
            is_returned = user.node.op == "output"
            where = "is returned, or lives past a graph break" if is_returned else f"is also used at {user.source}"
            raise Refusal(f"an intermediate result {where}")
