"""The ops behind `fusepass.ops.trimul` and the trimul pattern. They trust their arguments.

Dispatch costs time for each argument, so the tensors go in as one list, which the form names.
`trimul` serves inference. Only `trimul_forward` pays for autograd's wrapper, inside which `trimul_saving` runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusepass._torch import autograd
from fusepass._torch.precision import torch_precision
from fusepass.kernels.trimul.spec import Form, Half, is_of_the_front
from fusepass.ops._first_order import first_order
from fusepass.ops._forms import changed, parsed, spelled
from fusepass.ops._library import applied, needs_no_dispatch, register, viewed_inputs

if TYPE_CHECKING:
    from fusepass.kernels.trimul.layout import Kind, Layout

WIDEST = 1024  # a normalised value is at most √width, and must fit fp16 once scaled
LONGEST = 32768  # a position within a plane is a 32-bit number

_PACKED = ("weights", "table", "plain")


class _Programs(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def call(
    operands: Mapping[str, Any],
    *,
    working: torch.dtype,
    precision: str | None,
    dtype: torch.dtype,
    eps: float = 0.0,
    out_eps: float = 0.0,
    incoming: bool = False,
    select: bool = False,
    gate: str = "none",
    fp32_product: bool = False,
    differentiable: bool = False,
) -> Any:
    """`operands` start with x or t, and may be None. Masks and `keep` get no gradient."""
    present = {name: operand for name, operand in operands.items() if operand is not None}
    settings = {"incoming": incoming, "select": select, "gate": gate, "working": f"{working}", "precision": precision}
    form = spelled(dtype, names=tuple(present), fp32_product=fp32_product, **settings)
    return (_FORWARD if differentiable else _INFERENCE)(list(present.values()), form, eps, out_eps)


@functools.cache
def _programs() -> _Programs:
    """Imported on first use, so that fusepass loads, and declines, without Triton."""
    from fusepass.kernels.trimul.backward.halves import backward
    from fusepass.kernels.trimul.forward import forward

    return _Programs(forward, backward)


def _layout_class() -> type[Layout]:
    from fusepass.kernels.trimul.layout import Layout

    return Layout


def _run(operands: list[Tensor], spelling: str, eps: float, out_eps: float, training: bool = False) -> Any:
    if operands[0].numel() == 0:
        return (_fake_saving if training else _fake)(operands, spelling, eps, out_eps)
    if operands[0].shape[-2] > LONGEST:  # a graph has no guard for this if N has a declared range
        raise ValueError(f"trimul takes N up to {LONGEST}, not {operands[0].shape[-2]}")
    form = parsed(Form, spelling)
    if form.precision is None and form.working == "torch.float32":
        form = changed(form, precision=torch_precision())
    # With this switch cuBLAS adds in fp16, which neither an fp32 model nor an fp32 contraction asks for.
    cublas = form.arithmetic == "bf16" or not torch.backends.cuda.matmul.allow_fp16_accumulation
    return _programs().forward(operands, form, eps, out_eps, cublas, training)


def _run_saving(operands: list[Tensor], form: str, eps: float, out_eps: float) -> list[Tensor]:
    return _run(operands, form, eps, out_eps, True)


def _run_backward(tensors: list[Tensor], half: str, eps: float, out_eps: float, unread: Any) -> list[Tensor]:
    if tensors[0].numel() == 0:
        return [gradient.zero_() for gradient in _fake_backward(tensors, half, eps, out_eps, unread)]
    return _programs().backward(tensors, parsed(Half, half), eps, out_eps)


def _layout(operands: list[Tensor], spelling: str) -> Layout:
    form = parsed(Form, spelling)
    return _layout_class().of_forward(form, dict(zip(form.names, operands, strict=True)))


def _allocated(like: Tensor, *kinds: Kind) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in kinds]


def _fake(operands: list[Tensor], spelling: str, eps: float, out_eps: float) -> Tensor:
    """It needs no plan, so the widths may stay symbolic."""
    form = parsed(Form, spelling)
    named, shape = dict(zip(form.names, operands, strict=True)), tuple(operands[0].shape)
    if not form.has_front:
        shape = (*shape[:-3], *shape[-2:], named["out_weight"].shape[0])
    elif not form.has_back:
        shape = (*shape[:-3], named["left_weight"].shape[0], *shape[-3:-1])
    return operands[0].new_empty(shape, dtype=form.dtype)


def _fake_saving(operands: list[Tensor], form: str, eps: float, out_eps: float) -> list[Tensor]:
    layout = _layout(operands, form)
    return _allocated(operands[0], layout.result(), *layout.saved().values())


def _fake_backward(tensors: list[Tensor], spelling: str, eps: float, out_eps: float, unread: Any) -> list[Tensor]:
    half = parsed(Half, spelling)
    return _allocated(tensors[0], *_layout_class().of_backward(half, tensors[0]).gradients(half).values())


class _Step(NamedTuple):
    """One half of the backward, and the names of what it takes and gives."""

    half: str
    given: tuple[str, ...]
    gives: tuple[str, ...]


class _Schedule(NamedTuple):
    form: str  # with the precision settled, since the backward must read what the forward saved
    made: tuple[str, ...]  # by `trimul_saving`, after its result
    saved: tuple[str, ...]
    steps: tuple[_Step, ...]


@functools.lru_cache(maxsize=1024)
def _schedule(
    spelling: str, precision: str, wanted: tuple[tuple[str, torch.dtype], ...], dim: int, hidden: int, to_itself: bool
) -> _Schedule:
    """`to_itself` says that the residual is x, whose gradient then includes dy."""
    form = changed(parsed(Form, spelling), precision=precision)
    layout = _layout_class()(form, (), 1, dim, hidden, 0, 90)
    made, goes_on = tuple(layout.saved()), any(is_of_the_front(name) for name, _ in wanted)
    optional = [name for name in ("t", "logits", "keep") if name in (*made, *form.names)]
    reads_x = layout.plan.gate_from == "recomputed" or (goes_on and layout.plan.scaled)
    first = ("dy", *_PACKED, *optional, *["x"] * reads_x, *["a", "b"] * goes_on)
    second = ("x", *_PACKED, "a", "b", *["logits"] * (form.gate != "none"), *["dy"] * to_itself)
    steps, needs = [], tuple((name, str(dtype)) for name, dtype in wanted)
    for given in (first, second):
        half = spelled(**vars(form), given=given, wanted=needs, dim=dim, hidden=hidden)
        if gives := tuple(layout.gradients(parsed(Half, half))):
            steps.append(_Step(half, given, gives))
    saved = tuple(dict.fromkeys([*first[1:], *["x"] * goes_on])) if steps else ()
    return _Schedule(spelled(**vars(form)), made, saved, tuple(steps))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., list[Tensor]], settings: tuple[Any, ...], *operands: Any) -> Tensor:
        """A residual of None stands for x."""
        spelling, *ctx.eps = settings
        form = parsed(Form, spelling)
        named = dict(zip(form.names, operands, strict=True))
        wanted = tuple(
            (name, named[name].dtype) for name, need in zip(named, ctx.needs_input_grad[2:], strict=True) if need
        )
        hidden, dim = named["left_weight"].shape if form.has_front else named["out_weight"].shape[::-1]
        if to_itself := named.get("residual", False) is None:
            named["residual"] = named["x"]
        precision, to_itself = form.precision or torch_precision(), to_itself and ctx.needs_input_grad[2]
        ctx.names, ctx.schedule = form.names, _schedule(spelling, precision, wanted, int(dim), int(hidden), to_itself)
        result, *made = run(list(named.values()), ctx.schedule.form, *ctx.eps)
        named.update(zip(ctx.schedule.made, made, strict=True))
        ctx.save_for_backward(*map(named.__getitem__, ctx.schedule.saved))
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        held = dict(zip(ctx.schedule.saved, ctx.saved_tensors, strict=True), dy=dy)
        autograd.release_saved_tensors(ctx)
        gradients = {"residual": dy}  # autograd sums and casts it as the residual needs
        for step in ctx.schedule.steps:
            gradients.update(_take(step, held, ctx.eps))
            held.pop("t", None)
            held.update((name, gradients[name]) for name in ("a", "b", "logits") if name in gradients)
        needed = zip(ctx.names, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(gradients.get(name) if need else None for name, need in needed)


def _take(step: _Step, held: dict[str, Tensor], eps: list[float]) -> dict[str, Tensor]:
    tensors = [held[name] for name in step.given]
    if needs_no_dispatch(tensors):
        results = _run_backward(tensors, step.half, eps[0], eps[1], ())
    else:
        results = _BACKWARD(
            tensors, step.half, *eps, viewed_inputs([held[name] for name in step.given if name != "dy"])
        )
    return dict(zip(step.gives, results, strict=True))


def _with_autograd(operands: list[Tensor], *settings: Any) -> Tensor:
    form = parsed(Form, settings[0])
    given: list[Tensor | None] = [*operands]
    if "residual" in form.names and form.has_front and operands[at := form.names.index("residual")] is operands[0]:
        given[at] = None  # x gets one gradient, and compiled autograd would not take None for a second
    return applied(_Differentiable, _run_saving, _SAVING, settings, given)


_ARGUMENTS = "Tensor[] operands, str form, float eps, float out_eps"
_INFERENCE = register(f"trimul({_ARGUMENTS}) -> Tensor", _run, _fake)
_FORWARD = register(f"trimul_forward({_ARGUMENTS}) -> Tensor", _run, _fake, _with_autograd)
_SAVING = register(f"trimul_saving({_ARGUMENTS}) -> Tensor[]", _run_saving, _fake_saving)
_BACKWARD = register(f"trimul_backward({_ARGUMENTS}, Tensor[] unread) -> Tensor[]", _run_backward, _fake_backward)
