"""Memory orders: the one that a root has in eager, and whether anything after it depends on that."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from fusepass.graph.match.indices import Axis, Sizes, indices
from fusepass.graph.match.queries import CONTRACTIONS
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Op, Storage, Value, call_name

# Ops whose result has the same memory order whatever their input's is.
_ONE_ORDER = CONTRACTIONS | {"native_layer_norm", "_softmax", "_log_softmax", "sum", "mean", "linalg_solve_triangular"}
_CONTIGUOUS_UP_TO_RANK_3 = frozenset({"convolution", "cat", "constant_pad_nd"})  # above, they keep channels-last
_ELEMENTWISE = frozenset({"add", "sub", "mul", "div", "copy"})
_REINTERPRETATIONS = frozenset({"as_strided", "as_strided_copy", "as_strided_scatter", "resize", "resize_as", "set"})
# Calls in Dynamo's graph. The first kind copies where it cannot view, and the second leaves no read in the trace.
_RESHAPING_CALLS = frozenset({"reshape", "reshape_as", "flatten", "rearrange", "linear", "matmul", "einsum"})
_STRIDE_READING_CALLS = frozenset({"stride", "storage_offset", "is_contiguous", "data_ptr"})
_RANDOM_CALLS = frozenset({"dropout", "alpha_dropout", "bernoulli", "normal", "poisson", "rrelu"})


def memory_order(root: Term, axes: Sequence[Axis]) -> list[int]:
    """The order of `axes` in memory, slowest first, such that the root is a view of a result in that order."""
    by_stride = sorted(zip(root.value.strides, root.axes, strict=True), key=lambda pair: -root.sizes.hint(pair[0]))
    order = indices(digit for _, axis in by_stride for digit in axis)
    place = [min(map(order.index, indices(axis)), default=-1) for axis in axes]
    return sorted(range(len(axes)), key=place.__getitem__)


@dataclass
class Uses:
    """What the rest of the graph does with a root, and with the tensors that inherit its memory order."""

    observed: set[Storage] = field(default_factory=set)  # whose strides could change a result, or reach the caller
    transposed: bool = False  # one of them is read along another axis than its contiguous one
    broadcast: bool = False  # one of them is a factor of a larger product, such as an outer one


def later_uses(root: Term, eager_random: bool) -> Uses:
    """Follows the root's memory order through the rest of the graph, to find what could depend on it.

    An op that is not known to do otherwise is taken to hand its input's order on. Eager draws random numbers in memory
    order, which matters only under `eager_random`, when the model must get the same.
    """
    readers = _STRIDE_READING_CALLS | _RANDOM_CALLS if eager_random else _STRIDE_READING_CALLS
    uses, sizes = Uses(), root.sizes
    pending, seen = [root.value], {root.value}
    copied_out: set[Storage] = set()
    while pending:
        value = pending.pop()
        strides = _wide_strides(value, sizes)
        inner = next((axis for axis, stride in strides.items() if stride == 1), None)
        uses.transposed |= inner is not None and inner != max(strides)
        is_read = any(call in readers or call.endswith("_like") for call in _calls_on(value))
        if is_read or value.storage.writes[value.writes_seen :]:
            uses.observed.add(value.storage)
        for op in value.users:
            uses.broadcast |= op.name == "mul" and _elements(op.outputs[0], sizes) > _elements(value, sizes)
            raw = op.name in _REINTERPRETATIONS
            require(not (raw and value.storage is root.value.storage), f"`{op.name}` at {op.source} reads its memory")
            if raw or not op.name or _needs_strides(op, sizes):
                uses.observed.add(value.storage)
            elif op.name == "clone" and op.args["memory_format"] is torch.contiguous_format:
                # In another order it may be no copy at all, which a write or a second such result would show.
                copy = op.outputs[0].storage
                if copy.writes or copy.exposed or (copy.returned and value.storage in copied_out):
                    uses.observed.add(value.storage)
                if copy.returned:
                    copied_out.add(value.storage)
            elif _takes_anothers_order(op, value, sizes):
                uses.transposed |= inner is not None and _wide_strides(op.outputs[0], sizes).get(inner) != 1
            elif not _has_fixed_order(op):
                pending += (output for output in op.outputs if output not in seen)
                seen.update(op.outputs)
    return uses


def _elements(value: Value, sizes: Sizes) -> int:
    return math.prod(map(sizes.hint, value.shape))


def _wide_strides(value: Value, sizes: Sizes) -> dict[int, int]:
    """The strides of the axes with more than one element, by axis. The last is -1, as in broadcasting."""
    axes = enumerate(zip(value.shape, value.strides, strict=False), -len(value.shape))
    return {axis: sizes.hint(stride) for axis, (size, stride) in axes if sizes.hint(size) > 1}


def _calls_on(value: Value) -> Iterator[str]:
    """The names of the calls in Dynamo's graph that get this tensor."""
    return (call_name(user) for handle in value.handles for user in handle.users)


def _needs_strides(op: Op, sizes: Sizes) -> bool:
    """Whether it is a view that only some memory orders allow: one that merges axes, or changes the dtype."""
    if op.name in ("view_as_complex", "view_as_real"):
        return True
    if op.name not in ("view", "_reshape_alias") or call_name(op.node) in _RESHAPING_CALLS:
        return False
    old, new = op.inputs[0], op.outputs[0]
    before, after = (list(itertools.accumulate(value.shape, operator.mul, initial=1)) for value in (old, new))
    return old.dtype != new.dtype or not all(any(sizes.equal(a, b) for b in after) for a in before)


def _takes_anothers_order(op: Op, source: Value, sizes: Sizes) -> bool:
    """Whether the op is elementwise, and a first operand other than `source` settles its result's order."""
    if op.name not in _ELEMENTWISE or (first := op.inputs[0]) is source:
        return False
    shape, strides = op.outputs[0].shape, list(_wide_strides(first, sizes).values())
    whole = len(first.shape) == len(shape) and all(map(sizes.equal, first.shape, shape))
    return whole and 0 not in strides and len(set(strides)) == len(strides)


def _has_fixed_order(op: Op) -> bool:
    """Whether the op's result has one memory order, whatever its inputs have."""
    if op.name == "_to_copy":  # without a new dtype, `to` may give its input back as it is
        return op.args["memory_format"] is torch.contiguous_format and op.outputs[0].dtype != op.inputs[0].dtype
    return op.name in _ONE_ORDER or (op.name in _CONTIGUOUS_UP_TO_RANK_3 and len(op.outputs[0].shape) <= 3)
