"""The one check that a match may be replaced, whichever pattern found it.

The replacement is inserted where the root was computed, and reads its operands there.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusepass.graph.fusion import Fusion
from fusepass.graph.ir import Op, Trace, Value
from fusepass.graph.refusal import Refusal, require
from fusepass.graph.replacement import Replacement
from fusepass.graph.terms import FLOATS, MOVES


@dataclass(eq=False)
class Legal:
    fusion: Fusion
    replacement: Replacement
    covered: list[Op]  # everything between the operands and the root, in order

    @property
    def claims(self) -> set[Op]:
        """What no other fusion may replace as well."""
        return {*self.fusion.replaces, self.fusion.root.op}


def check(fusion: Fusion, trace: Trace) -> Legal:
    root = fusion.root.value
    require(fusion.dtype in FLOATS, f"{fusion.dtype} is not supported: only float32, bfloat16 and float16 are")
    require(root.plain, "a tensor is of a subclass or not strided")
    _check_gradients(fusion, trace)
    replacement = Replacement(fusion, trace)
    leaves = replacement.leaves
    covered = _between(leaves, root)
    _check_values(fusion, leaves, covered)
    _check_window(root, leaves, covered, trace)
    _check_escapes(fusion, covered)
    result = replacement.evaluate(replacement.result)
    same = result.dtype == root.dtype and replacement.has_root_layout(result)
    require(same, "the fused result would not have eager's shape, dtype and strides")
    return Legal(fusion, replacement, covered)


def _between(leaves: list[Value], root: Value) -> list[Op]:
    """One operand may stand for several views of the same tensor, so the walk also ends at what it is a view of."""
    stops = set(leaves)
    for value in leaves:
        while value.op.name in MOVES:
            stops.add(value := value.op.inputs[0])
    covered, pending = {root.op}, [root.op]
    while pending:
        fresh = {value.op for value in pending.pop().inputs if value not in stops} - covered
        covered |= fresh
        pending += fresh
    return sorted(covered, key=lambda op: op.index)


def _check_values(fusion: Fusion, leaves: list[Value], covered: list[Op]) -> None:
    require(all(leaf.device == fusion.root.value.device for leaf in leaves), "the operands are on different devices")
    for op in covered:
        if op.name in MOVES - {"_to_copy"} or not op.inputs:
            continue
        dtype = op.outputs[0].dtype
        if dtype not in (fusion.dtype, torch.float32):
            raise Refusal(f"mixed dtypes: {dtype} at {op.source}, within {fusion.dtype}")


def _check_window(root: Value, leaves: list[Value], covered: list[Op], trace: Trace) -> None:
    require(len({op.grad_enabled for op in covered if op.inputs}) == 1, "the grad mode changes in the middle")
    for op in trace.ops[covered[0].index : root.op.index]:
        if op.opaque:
            raise Refusal(f"`{op.node.name}` at {op.source} runs in the middle, and its effects are unknown")
    end = trace.position[root.op.node]
    for leaf in leaves:
        for write in leaf.storage.writes[leaf.writes_seen :]:
            if trace.position[write.node] <= end:
                raise Refusal(f"an operand is overwritten at {write.source}, before the result is ready")
    named = root.handles and trace.position[root.handles[0]] <= end
    require(named and not root.storage.external, "the result is written into a tensor that exists already")


def _check_escapes(fusion: Fusion, covered: list[Op]) -> None:
    """Cheap ops may stay for their other users. An alias of the result may not: it would miss later writes."""
    root, inside = fusion.root.value, set(covered)
    kept_by: dict[Op, Op] = {}
    for op in reversed(covered):
        for user in (user for value in op.outputs if value is not root for user in value.users):
            if user in kept_by or (user.live and user not in inside):
                kept_by[op] = kept_by.get(user, user)
        if op in kept_by and (op in fusion.replaces or any(value.storage is root.storage for value in op.outputs)):
            user = kept_by[op]
            where = (
                "is returned, or lives past a graph break"
                if user.node.op == "output"
                else f"is also used at {user.source}"
            )
            raise Refusal(f"an intermediate result {where}")


def _check_gradients(fusion: Fusion, trace: Trace) -> None:
    require(not trace.forward_mode, "forward-mode differentiation is not supported")
    require(
        fusion.differentiable or not fusion.root.value.requires_grad,
        "it needs gradients, and its kernels have no backward yet; "
        "for inference, call the model under torch.no_grad() or torch.inference_mode()",
    )
