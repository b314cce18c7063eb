"""Builds the fusion: which op runs, and in which memory order it writes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fusepass._torch.precision import FLOATS
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context, Fusion, Operand, example
from fusepass.graph.match.indices import Axis, Window, atoms, extent
from fusepass.graph.match.layout import later_uses, memory_order
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Size
from fusepass.kernels.conv1d.spec import Spec
from fusepass.ops import _conv1d as ops
from fusepass.patterns.conv1d.match import Operands, Result


def fusion(operands: Operands, result: Result, context: Context) -> Fusion:
    """The call that replaces a match: our op, or plain torch for a decode step."""
    root, bias, left = result.root, operands.bias or result.bias, operands.left - result.start
    order, gap, any_strides = _layout(result, context)
    skips_padding = not same(result.convolved.op.args["padding"][0], 0)
    spec = Spec(operands.dilation, operands.flipped, result.silu, skips_padding, root.value.dtype, tuple(order))
    sides = {"before": operands.gate, "after": result.gate and Operand(result.gate, result.axes)}
    gates = {side: gate for side, gate in sides.items() if gate}
    signals, axes = [operands.x, *gates.values()], result.axes
    if not context.force and not result.target and root.sizes.equal(gap, 0) and _is_one_step(operands, result, left):
        function, runner = partial(_one_step, spec=spec), "one step, as a sum for inductor"
    else:
        if transposed := [atoms(axis) for axis in root.axes[-1:]] == [atoms(axes[1])]:
            signals = [Operand(signal.term, _time_before_channels(signal.axes)) for signal in signals]
            axes = _time_before_channels(axes)
        function = partial(_call, spec=replace(spec, transposed=transposed, gates=tuple(gates)))
        runner = "into its target" if result.target else "time-contiguous" if order[-1] == 2 else "channels last"
    arguments = {
        "tensors": [signals[0], operands.weight, *([Operand(bias, [result.axes[1]])] if bias else []), *signals[1:]],
        "target": result.target and Operand(result.target, axes, written=True),
        "numbers": (left, extent(result.axes[2]), gap),
    }
    taps = root.sizes.hint(extent(operands.weight.axes[2]))
    gated = f" (gated {' and '.join(gates)})" if gates else ""
    return Fusion(
        root=root,
        axes=axes,
        function=function,
        operands=arguments,
        dtype=next((term.value.dtype for term in _steps(result) if term.value.dtype != torch.float32), torch.float32),
        replaces=[result.convolved.op],
        deduced=operands.zeros,
        detail=", ".join([f"{taps} taps", *["bias"] * bool(bias), *["SiLU"] * result.silu, runner]) + gated,
        any_strides=any_strides,
    )


def _time_before_channels(axes: Sequence[Axis]) -> tuple[Axis, Axis, Axis]:
    return axes[0], axes[2], axes[1]


def _layout(result: Result, context: Context) -> tuple[Sequence[int], Size, bool]:
    """The memory order, the steps that a slice leaves unused in memory, and whether these may differ from eager's."""
    root, order = result.root, memory_order(result.root, result.axes)
    if result.target:
        return order, 0, False
    uses = later_uses(root, context.fallback_random)
    if not uses.observed:
        sums_over_time = uses.broadcast and root.value.requires_grad  # in the backward of a written-out scan
        return (0, 2, 1) if uses.transposed and order[-1] == 2 and not sums_over_time else order, 0, True
    if root.value.storage is result.convolved.value.storage and root.value.storage not in uses.observed:
        return order, 0, True  # other tensors inherit its order, but not its gaps
    return order, _gap(result), False


def _steps(result: Result) -> Iterator[Term]:
    """The terms from the convolution to the root."""
    term: Term | None = result.convolved
    while term:
        yield term
        term = term.via


def _gap(result: Result) -> Size:
    """The steps that the root's slice leaves unused in the memory of the tensor that it views."""
    base = next(term for term in _steps(result) if term.value.storage is result.root.value.storage)
    windows = [digit for axis in base.axes for digit in axis if isinstance(digit, Window)]
    return windows[0].size - extent(result.axes[2]) if windows else 0


def _is_one_step(operands: Operands, result: Result, left: Size) -> bool:
    """Whether it is a decode step: depthwise, with one output that meets no padding."""
    sizes, (_, inputs, length) = result.root.sizes, map(extent, operands.x.axes)
    channels, members, taps = map(extent, operands.weight.axes)
    if result.axes[2] or not (sizes.equal(members, 1) and sizes.equal(channels, inputs)):
        return False
    return sizes.at_most(left, 0) and sizes.at_most((taps - 1) * operands.dilation + 1 - left - length, 0)


def _one_step(arguments: dict[str, Any], spec: Spec) -> Any:
    """A decode step as a sum. Inductor fuses it with its neighbours, where our kernel would add a launch."""
    (x, weight, *bias), first = arguments["tensors"], -arguments["numbers"][0]
    window = torch.ops.aten.slice.Tensor(x, 2, first, first + (weight.size(2) - 1) * spec.dilation + 1, spec.dilation)
    total = (window.float() * (weight.flip(2) if spec.flipped else weight).transpose(0, 1).float()).sum(2, keepdim=True)
    total = total + bias[0].unsqueeze(1) if bias else total
    return (F.silu(total) if spec.silu else total).to(spec.dtype)


def _call(arguments: dict[str, Any], spec: Spec) -> Any:
    tensors = [tensor if example(tensor).dtype in FLOATS else tensor.float() for tensor in arguments["tensors"]]
    if arguments["target"] is None:
        return ops.call(tensors, spec, *arguments["numbers"])
    return ops.call_into(tensors, arguments["target"], spec, arguments["numbers"][0])
