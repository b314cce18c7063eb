"""The ops behind `fusepass.ops.attention` and the attention pattern.

`kernels/attention/spec.py` has the order of the tensors, numbers and limits.
"""

import importlib
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import compiler, fake_tensor, symbolic
from fusepass._torch.precision import torch_precision
from fusepass._torch.strides import dense_strides, order_of
from fusepass.hardware import obstacle
from fusepass.kernels.attention.spec import CELL, LONGEST, MASKS, Spec, Step, padded_length
from fusepass.kernels.codec import changed, decode, encode
from fusepass.ops._library import define_composite, define_op, viewed_inputs


def call(
    q: Any,
    k: Any,
    v: Any,
    steps: Sequence[Step],
    *,
    scale: float,
    sinks: Any = None,
    dropout: float = 0.0,
    rounds: bool,
    precision: str | None,
    order: Sequence[int],
    safe_softmax: bool = False,
    summarized: int | None = None,
    saves_copy: bool = True,
) -> Any:
    """Calls the op, on tensors or on a graph's proxies. `Spec` explains the settings.

    All tensors have one rank. q has every outer axis whole, and k and v have the same outer shape.
    """
    tensors, summaries = [step.tensor for step in steps], []
    if summarized is not None:
        step = steps[summarized]
        made = _SAVED_SUMMARY([step.tensor], step.kind not in MASKS, step.inverted)
        tensors[summarized], summaries = made[1] if step.kind in MASKS else step.tensor, [made[0]]
    operands = [q, k, v, *[tensor for tensor in (*tensors, sinks) if tensor is not None]]
    if dropout:
        operands += _DRAW(q, k)
    outlines = tuple([step.outline() for step in steps])
    settings = rounds, precision, tuple(order), safe_softmax, summarized, saves_copy
    spec = Spec(outlines, sinks is not None, bool(dropout), *settings)
    return _ATTENTION(operands + summaries, encode(spec), *_numbers_and_limits(steps, scale, dropout))


def _numbers_and_limits(steps: Sequence[Step], scale: float, dropout: float) -> tuple[list[float], list[int]]:
    limits = [limit for step in steps for limit in step.band or (0, 0)]
    return [scale, dropout, *[step.number for step in steps]], limits or [0]


def is_ahead_of_cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    steps: Sequence[Step],
    *,
    scale: float,
    rounds: bool,
    order: Sequence[int],
    trains: bool,
) -> bool:
    """Whether `call` would give these fake tensors to Gluon kernels that are faster than cuDNN's. It launches nothing.

    The answer is no if any size, stride or offset is symbolic.
    """
    operands = [q, k, v, *[step.tensor for step in steps if step.tensor is not None]]
    numbers, limits = _numbers_and_limits(steps, scale, 0.0)
    sizes = [*limits, *(size for x in operands for size in (*x.shape, *x.stride(), x.storage_offset()))]
    if obstacle(q.device, interpret=False) or not all(isinstance(size, int) for size in sizes):
        return False
    from fusepass.kernels.attention.call import Call, DryPlan
    from fusepass.kernels.attention.hopper import selection as hopper

    spec = Spec(tuple(step.outline() for step in steps), False, False, rounds, None, tuple(order))
    with fake_tensor.unfaked():
        plan = DryPlan(operands)
        bound = Call(plan, plan.inputs, spec, numbers, limits)
        return hopper.is_ahead_of_cudnn(bound, trains, _gradient_orders(operands))


@cache
def _kernels(module: str) -> Any:
    """A module of the kernels, imported on first use. An import statement in each op slows a host-bound step."""
    return importlib.import_module(f"fusepass.kernels.attention.{module}")


def _settled(encoded: str) -> Spec:
    """The spec, with torch's present precision if it names none."""
    spec = decode(Spec, encoded)
    return spec if spec.precision else changed(spec, precision=torch_precision())


def _run(operands: list[Tensor], encoded: str, numbers: list[float], limits: list[int], saves: bool = False) -> Any:
    if operands[0].size(-2) > LONGEST or operands[1].size(-2) > LONGEST:  # a declared range leaves a graph no guard
        raise ValueError(f"attention takes up to {LONGEST} queries and keys")
    results = _kernels("forward").forward(operands, _settled(encoded), tuple(numbers), tuple(limits), saves)
    return results if saves else results[0]


def _fake(operands: list[Tensor], encoded: str, numbers: list[float], limits: list[int], saves: bool = False) -> Any:
    q, _, v, *_ = operands
    spec = decode(Spec, encoded)
    out = _in_order(q, (*q.shape[:-1], v.shape[-1]), spec.order)
    shapes = [out.shape] * spec.saves_copy + [spec.vectors_shape(q.shape, 2)]
    return [out, *(out.new_empty(shape, dtype=torch.float32) for shape in shapes)] if saves else out


def _in_order(like: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, order))


def _run_backward(operands: list[Tensor], encoded: str, *lists: list[Any]) -> list[Tensor]:
    *read, _unread = lists
    return _kernels("backward").backward(operands, decode(Spec, encoded), *map(tuple, read))


def _fake_backward(operands: list[Tensor], encoded: str, *lists: list[Any]) -> list[Tensor]:
    *_, wanted, orders, _unread = lists
    q, aux = operands[0], [operands[3 + n] for n in wanted]
    deltas = q.new_empty(decode(Spec, encoded).vectors_shape(q.shape, 1), dtype=torch.float32)
    gradients = (_in_order(x, x.shape, orders[n * x.ndim : (n + 1) * x.ndim]) for n, x in enumerate(operands[:3]))
    return [deltas, *gradients, *(x.new_empty(x.shape) for x in aux)]


def _run_summary(operands: list[Tensor], is_added: bool, inverted: bool) -> list[Tensor]:
    return _kernels("summary").summarize(operands, is_added, inverted)


def _fake_summary(operands: list[Tensor], is_added: bool, inverted: bool) -> list[Tensor]:
    (mask,) = operands
    outer = [size if symbolic.hint(stride) else 1 for size, stride in zip(mask.shape[:-2], mask.stride(), strict=False)]
    rows, columns = ((size + CELL - 1) // CELL for size in mask.shape[-2:])
    summary = mask.new_empty([*outer, rows, columns], dtype=torch.int8)
    return [summary] if is_added else [summary, mask.new_empty([*outer, columns, mask.shape[-2]], dtype=torch.int32)]


def _draw(q: Tensor, k: Tensor) -> list[Tensor]:
    """Dropout's odd random numbers for each head's queries and keys, which a backward must not draw again.

    torch's own generator makes them, so seeds, checkpointing and CUDA graphs work as for any dropout.
    """
    queries, keys = q.size(-2), k.size(-2)
    rooms = [padded_length(n) if isinstance(n, int) else n for n in (keys, queries)]  # a symbolic one would add a guard
    blank = q.new_empty((*q.shape[:-2], 1, sum(rooms)), dtype=torch.int32)
    with compiler.never_recomputed():
        drawn = torch.randint_like(blank, -(2**31), 2**31 - 1) | 1
    return [drawn.narrow(-1, rooms[0], queries).mT, drawn.narrow(-1, 0, keys)]


def _saved_summary(*arguments: Any) -> list[Tensor]:
    """The summary, which a backward must not make again: by then the caller may have overwritten the mask."""
    with compiler.never_recomputed():
        return _SUMMARY(*arguments)


def _forward(ctx: Any, operands: list[Tensor], encoded: str, *lists: list[Any]) -> Tensor:
    ctx.settings = encode(_settled(encoded)), *lists  # the backward must recompute the same scores
    results = _FORWARD(operands, *ctx.settings)
    ctx.set_materialize_grads(False)  # an optimizer would take zeros for a gradient, and apply weight decay
    ctx.save_for_backward(*operands, *results[-2:])  # the result or its copy, and the statistics
    return results[0]


def _gradient_orders(operands: Sequence[Tensor]) -> list[int]:
    """The memory orders of dQ, dK and dV. Each is its input's with channels last, so the views behind need no copy."""
    return [axis for x in operands[:3] for axis in (*order_of([*map(symbolic.hint, x.stride()[:-1])]), x.ndim - 1)]


def _backward(ctx: Any, d_out: Tensor | None) -> list[Tensor | None]:
    """The operands' gradients. That of the sinks needs no kernel, since δ and the statistics give it."""
    if d_out is None:
        return [None] * len(ctx.needs)
    saved, spec = ctx.saved_tensors, decode(Spec, ctx.settings[0])
    count = sum(step.tensor for step in spec.steps)
    wanted = [n for n in range(count) if ctx.needs[3 + n]]
    orders = _gradient_orders(saved)
    deltas, *results = _BACKWARD([*saved, d_out], *ctx.settings, wanted, orders, viewed_inputs(saved))
    gradients = dict(zip([0, 1, 2, *(3 + n for n in wanted)], results, strict=True))
    if spec.sinks and ctx.needs[3 + count]:
        sinks, (row_max, log_sum) = saved[3 + count], saved[-1].mT.split(1, -1)
        weights = torch.exp2((sinks.float() - row_max) * math.log2(math.e) - log_sum)
        gradients[3 + count] = -(weights * deltas.mT).sum_to_size(sinks.shape).to(sinks.dtype)
    return [gradients.get(position) for position in range(len(ctx.needs))]


_ARGUMENTS = "Tensor[] operands, str spec, float[] numbers, SymInt[] limits"
_ATTENTION = define_op(f"attention({_ARGUMENTS}) -> Tensor", _run, _fake, _forward, _backward)
_FORWARD = define_op(
    f"attention_forward({_ARGUMENTS}) -> Tensor[]", partial(_run, saves=True), partial(_fake, saves=True)
)
_BACKWARD = define_op(
    f"attention_backward({_ARGUMENTS}, int[] wanted, int[] orders, Tensor[] unread) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
_DRAW = define_composite("attention_dropout_numbers(Tensor q, Tensor k) -> Tensor[]", _draw)
_OF_A_SUMMARY = "(Tensor[] operands, bool is_added, bool inverted) -> Tensor[]"
_SUMMARY = define_op(f"attention_mask_summary{_OF_A_SUMMARY}", _run_summary, _fake_summary)
_SAVED_SUMMARY = define_composite(f"attention_saved_summary{_OF_A_SUMMARY}", _saved_summary)
_SAVED_SUMMARY.is_preparation = True  # so sites that read one mask share the call
