"""The ops behind `fusepass.ops.trimul` and the trimul pattern. The spec names their tensors.

Masks and `keep` get no gradient.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass._torch import autograd
from fusepass._torch.precision import torch_precision
from fusepass.kernels.codec import changed, decode, encode
from fusepass.kernels.constants import Kind
from fusepass.kernels.trimul.config import Shapes, Sizes, sizes_of
from fusepass.kernels.trimul.spec import LONGEST, BackwardSpec, Spec, is_of_the_front
from fusepass.ops._library import define_op, viewed_inputs

_PACKED = ("weights", "table", "plain")


def call(operands: Mapping[str, Any], *, eps: float = 0.0, out_eps: float = 0.0, **fields: Any) -> Any:
    """Calls the op with the spec's `fields`. `operands` start with x or t, and may be None."""
    present = {name: operand for name, operand in operands.items() if operand is not None}
    return _TRIMUL(list(present.values()), encode(Spec(tuple(present), **fields)), eps, out_eps)


def _run(operands: list[Tensor], encoded: str, eps: float, out_eps: float, saves: bool = False) -> Any:
    """Launches the forward. If it `saves`, what the backward needs follows the result."""
    from fusepass.kernels.trimul.forward import forward

    if operands[0].numel() == 0:
        return (_fake_forward if saves else _fake)(operands, encoded, eps, out_eps)
    if operands[0].shape[-2] > LONGEST:  # a graph has no guard for this if N has a declared range
        raise ValueError(f"trimul takes N up to {LONGEST}, not {operands[0].shape[-2]}")
    spec = decode(Spec, encoded)
    if spec.precision is None and spec.working == torch.float32:
        spec = changed(spec, precision=torch_precision())
    # With this switch cuBLAS adds in fp16, which neither an fp32 model nor an fp32 contraction asks for.
    cublas = spec.arithmetic == "bf16" or not torch.backends.cuda.matmul.allow_fp16_accumulation
    return forward(operands, spec, eps, out_eps, cublas, saves)


def _run_backward(tensors: list[Tensor], encoded: str, eps: float, out_eps: float, unread: Any) -> list[Tensor]:
    from fusepass.kernels.trimul.backward import backward

    if tensors[0].numel() == 0:
        return [gradient.zero_() for gradient in _fake_backward(tensors, encoded, eps, out_eps, unread)]
    return backward(tensors, decode(BackwardSpec, encoded), eps, out_eps)


def _allocated(like: Tensor, *kinds: Kind) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in kinds]


def _fake(operands: list[Tensor], encoded: str, eps: float, out_eps: float) -> Tensor:
    """An empty result. It needs no `Shapes`, so the widths may stay symbolic."""
    spec = decode(Spec, encoded)
    named, shape = dict(zip(spec.names, operands, strict=True)), tuple(operands[0].shape)
    if not spec.has_front:
        shape = (*shape[:-3], *shape[-2:], named["out_weight"].shape[0])
    elif not spec.has_back:
        shape = (*shape[:-3], named["left_weight"].shape[0], *shape[-3:-1])
    return operands[0].new_empty(shape, dtype=spec.dtype)


def _fake_forward(operands: list[Tensor], encoded: str, eps: float, out_eps: float) -> list[Tensor]:
    spec = decode(Spec, encoded)
    shapes = Shapes(spec, sizes_of(spec, operands))
    return _allocated(operands[0], shapes.result_kind(), *shapes.saved_kinds().values())


def _fake_backward(tensors: list[Tensor], encoded: str, eps: float, out_eps: float, unread: Any) -> list[Tensor]:
    half = decode(BackwardSpec, encoded)
    return _allocated(tensors[0], *Shapes(half, sizes_of(half, tensors)).gradient_kinds(half).values())


class _Half(NamedTuple):
    """One of the backward's two calls: its encoded spec, and the names of what it takes and gives."""

    encoded: str
    given: tuple[str, ...]
    gives: tuple[str, ...]


class _Schedule(NamedTuple):
    """Which tensors pass from the forward to the backward, by name."""

    encoded: str  # the spec with its precision settled, since the backward must read what the forward saved
    made: tuple[str, ...]  # by `trimul_forward`, after its result
    saved: tuple[str, ...]
    halves: tuple[_Half, ...]


@functools.lru_cache(maxsize=1024)
def _schedule(
    spec: Spec, wanted: tuple[tuple[str, torch.dtype], ...], dim: int, hidden: int, to_itself: bool
) -> _Schedule:
    """What to save and to call for the `wanted` gradients. `to_itself`: the residual is x, and dx includes dy."""
    shapes = Shapes(spec, Sizes((), 1, dim, hidden))
    made, goes_on = tuple(shapes.saved_kinds()), any(is_of_the_front(name) for name, _ in wanted)
    optional = [name for name in ("t", "logits", "keep") if name in (*made, *spec.names)]
    reads_x = shapes.config.gate_from == "recomputed" or (goes_on and shapes.config.scaled)
    first = ("dy", *_PACKED, *optional, *["x"] * reads_x, *["a", "b"] * goes_on)
    second = ("x", *_PACKED, "a", "b", *["logits"] * (spec.gate != "none"), *["dy"] * to_itself)
    halves = []
    for given in (first, second):
        half = BackwardSpec(**vars(spec), given=given, wanted=wanted, dim=dim, hidden=hidden)
        if gives := tuple(shapes.gradient_kinds(half)):
            halves.append(_Half(encode(half), given, gives))
    saved = tuple(dict.fromkeys([*first[1:], *["x"] * goes_on])) if halves else ()
    return _Schedule(encode(spec), made, saved, tuple(halves))


def _forward(ctx: Any, operands: list[Tensor], encoded: str, eps: float, out_eps: float) -> Tensor:
    """Autograd's forward, which saves only what the wanted gradients need."""
    spec = decode(Spec, encoded)
    spec = changed(spec, precision=spec.precision or torch_precision())
    named = dict(zip(spec.names, operands, strict=True))
    ctx.names, ctx.to_itself = spec.names, spec.has_front and named.get("residual") is operands[0] and ctx.needs[0]
    wanted = [(name, named[name].dtype) for name, needed in zip(named, ctx.needs, strict=True) if needed]
    hidden, dim = named["left_weight"].shape if spec.has_front else named["out_weight"].shape[::-1]
    ctx.schedule = _schedule(spec, tuple(wanted), int(dim), int(hidden), ctx.to_itself)
    result, *made = _FORWARD(operands, ctx.schedule.encoded, eps, out_eps)
    named.update(zip(ctx.schedule.made, made, strict=True))
    ctx.save_for_backward(*map(named.__getitem__, ctx.schedule.saved))
    return result


def _backward(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """Autograd's backward. After the first half, t is dropped, and a, b and the logits stand for their gradients."""
    held = dict(zip(ctx.schedule.saved, ctx.saved_tensors, strict=True), dy=dy)
    autograd.release_saved_tensors(ctx)
    gradients = {"residual": autograd.no_gradient(dy) if ctx.to_itself else dy}  # autograd sums and casts it
    for half in ctx.schedule.halves:
        gradients.update(_run_half(half, held, ctx.settings[1:]))
        held.pop("t", None)
        held.update((name, gradients[name]) for name in ("a", "b", "logits") if name in gradients)
    return [gradients.get(name) for name in ctx.names]


def _run_half(half: _Half, held: dict[str, Any], eps: Sequence[float]) -> dict[str, Tensor]:
    """Calls one half, and gives its results by name."""
    unread = viewed_inputs([held[name] for name in half.given if name != "dy"])
    results = _BACKWARD([held[name] for name in half.given], half.encoded, *eps, unread)
    return dict(zip(half.gives, results, strict=True))


_ARGUMENTS = "Tensor[] operands, str spec, float eps, float out_eps"
_TRIMUL = define_op(f"trimul({_ARGUMENTS}) -> Tensor", _run, _fake, _forward, _backward)
_FORWARD = define_op(f"trimul_forward({_ARGUMENTS}) -> Tensor[]", functools.partial(_run, saves=True), _fake_forward)
_BACKWARD = define_op(f"trimul_backward({_ARGUMENTS}, Tensor[] unread) -> Tensor[]", _run_backward, _fake_backward)
