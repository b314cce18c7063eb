"""Products on either side of the convolution, as in LFM2's C · conv(B · x), that the kernel can do on its way."""

from __future__ import annotations

from collections.abc import Sequence

from fusepass._torch import symbolic
from fusepass._torch.precision import FLOATS
from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, indices
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.queries import CONTRACTIONS
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op, Value

_MOST_TAPS = 8


def takes_gates(convolution: Op, root: Term) -> bool:
    """Short depthwise filters in inference. A decode step is left to inductor anyway."""
    channels, members, taps = map(symbolic.hint, convolution.args["weight"].shape)
    _, inputs, _ = map(symbolic.hint, convolution.args["input"].shape)
    depthwise = members == 1 and channels == inputs and symbolic.hint(convolution.outputs[0].shape[2]) > 1
    return depthwise and taps <= _MOST_TAPS and not root.value.requires_grad and root.op.name != "copy"


def factors(term: Term) -> tuple[Term, Term] | None:
    core = term.core()
    bound = core.op.bind("self", "other") if core.op.name == "mul" else None
    if bound is None or not isinstance(bound[1], Value) or core.op in core.value.storage.writes:
        return None
    return core.operand(bound[0]), core.operand(bound[1])


def is_stored(factor: Term) -> bool:
    """Whether it lies in memory anyway. Inductor would compute any other factor within the product, for nothing."""
    core = factor.core()
    return core.op.name in CONTRACTIONS or core.op.node.op == "placeholder"


def is_gate(factor: Term, axes: Sequence[Axis]) -> bool:
    """Stored, whole and with channels last."""
    core = factor.core()
    whole = set(core.indices) == {index for axis in axes for index in indices(axis)} == set(factor.indices)
    same = core.value.storage is factor.value.storage and factor.value.dtype in FLOATS
    return is_stored(factor) and whole and same and bool(axes[2]) and memory_order(factor, axes)[-1] == 1


def is_channels_last(x: Operand) -> bool:
    """The tiles that change the order are not tuned for a gate."""
    return memory_order(x.term.leaf(x.term.value.dtype, x.is_filled_by), x.axes)[-1] == 1


def has_one_reader(term: Term, reader: Op) -> bool:
    """Otherwise it is computed anyway, and is less to read than its factors."""
    while term.via and term.op is not reader:
        if any(user.live and user is not term.via.op for user in term.value.users):
            return False
        term = term.via
    return True
