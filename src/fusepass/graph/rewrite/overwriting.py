"""Whether inductor can be trusted with an op of ours that writes into an existing tensor. It has three faults there.

- It puts the write in the wrong place if a view's offset is symbolic, or adds to an input's.
- It inlines cheap ops into their users, also across the write, and they then read the new contents.
- It drops a copy that seems needless, and lets the op write into a graph input that later gets another value.
"""

from collections.abc import Collection, Iterator

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Fusion
from fusepass.graph.match.queries import CONTRACTIONS
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Op, Value

_COPYING = frozenset({"clone", "_to_copy", "copy", "cat", "stack", "repeat", "constant_pad_nd", "native_dropout"})
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "pow"})
_UNROLLED = 8  # a shorter sum may become elementwise


def check_overwrite(fusion: Fusion, target: Value, is_input: bool, covered: Collection[Op]) -> None:
    """Declines a write into `target` that would meet one of those faults.

    `is_input` says that the op is given a graph input as it is.
    """
    root = fusion.root.value
    known = isinstance(root.offset, int) and not target.storage.shifted
    require(is_input or known, "the target is a view at an offset that inductor would lose")
    twins = _twins(target)
    others = (value.storage for value in twins if value.storage is not target.storage)
    from_an_input = any(storage.external and storage.writes for storage in others)
    written_again = target.storage.external and len(target.storage.writes) > root.writes_seen
    kept = written_again and any(value in copied_by(user) for value in _aliases(root) for user in value.users)
    require(not (from_an_input or kept), "inductor would take the target and a copy of it for one tensor")
    require(not _read_late(twins, root, covered), "something computed from the target is used after the write")


def _aliases(value: Value) -> list[Value]:
    """The value and the other views of its storage, between the same two writes."""
    return value.storage.states[value.writes_seen]


def _is_constant(value: Value) -> bool:
    """Whether it depends on no input of the graph."""
    pending, seen = [value.op], set()
    while pending:
        op = pending.pop()
        if op.node.op in ("placeholder", "get_attr"):
            return False
        seen.add(op)
        pending += (source.op for source in op.inputs if source.op not in seen)
    return True


def copied_by(op: Op) -> Iterator[Value]:
    """The inputs whose memory inductor may use for the op's result, as for a `clone` or for x · 1."""
    updates = "scatter" in op.name or (op.name.startswith("index_") and op.name != "index_select")
    for value in op.inputs if op.name in _COPYING | _ARITHMETIC or updates else ():
        result = op.outputs[0]
        if value.dtype != result.dtype or value.storage is result.storage:
            continue
        if op.name in _ARITHMETIC:
            number = op.args.get("other", op.args.get("exponent"))
            neutral = isinstance(number, Value) or symbolic.hint(number) in (0, 1)
            if not (neutral and all(_is_constant(other) for other in op.inputs if other is not value)):
                continue
        yield value


def _twins(target: Value) -> set[Value]:
    """The values that may lie in the target's memory before the write."""
    twins: set[Value] = set()
    pending = [target]
    while pending:
        if (value := pending.pop()) not in twins:
            twins.update(_aliases(value))
            pending += copied_by(_aliases(value)[0].op)
    return twins


def _read_late(twins: set[Value], root: Value, covered: Collection[Op]) -> bool:
    """Whether inductor could inline something that reads the target's old contents into a use after the write.

    An input's new value, and what a backward needs, are also read at the graph's end.
    """
    seen, pending = set(covered), list(twins)
    while pending:
        value = pending.pop()
        for user in value.users:
            if not user.live or user in seen or (user.rereads and value.storage is root.storage):
                continue
            seen.add(user)
            results = [result for result in user.outputs if result.storage is not root.storage]
            stored = any(result.storage.external and user in result.storage.writes for result in results)
            if user.index > root.op.index or stored or any(result.requires_grad for result in results):
                return True
            if user.name not in CONTRACTIONS or (symbolic.hint(user.inputs[-1].shape[-2]) or 0) < _UNROLLED:
                pending += user.outputs
    return False
