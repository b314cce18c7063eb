"""Runs a site as eager, fused and in float64, and holds the results and gradients to the numerics contract."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusepass._torch import autograd, dispatcher, pytree
from fusepass._torch.strides import relocated, same_bytes
from fusepass.report import Site

_FLOORS = {torch.float32: 5e-6, torch.float16: 3e-4, torch.bfloat16: 2e-3}
_TF32_FLOOR = 1e-3  # eager never uses TF32 on a CPU or in a small product, so its error is no guide

Function = Callable[..., Any]
Named = dict[str, Tensor]  # a run's results and then its gradients, under the names that a note gives them


@dataclass(frozen=True)
class Check:
    """One fused site. Errors are relative to the norm, for the result or gradient that is nearest to its bound."""

    site: Site
    passed: bool | None  # None if it could not be checked
    note: str = ""  # why it failed or was not checked
    difference: float | None = None  # from eager
    error: float | None = None  # against float64
    eager_error: float | None = None
    ms: float | None = None  # None without a GPU. With gradients, the backward is included
    inductor_ms: float | None = None


class Overwritten(Exception):
    """A run has written an input that it should only read."""


class Input:
    """A tensor that a site reads, with a copy of it as it was then."""

    def __init__(self, tensor: Tensor, position: int) -> None:
        self.original, self.position = tensor, position
        self.copy, self.requires_grad = relocated(tensor.detach()), tensor.requires_grad
        owners = tensor, autograd.base_of(tensor)
        self.is_parameter = tensor.ndim <= 1 or any(isinstance(owner, nn.Parameter) for owner in owners)


class Runner:
    """Calls functions on new copies of a site's inputs. One call of `eager` shows which of those it writes."""

    def __init__(self, inputs: list[Input], eager: Function, differentiates: bool) -> None:
        self.inputs, self.differentiates = inputs, differentiates
        copies = [relocated(own.copy) for own in inputs]
        before = list(map(autograd.version, copies))
        eager(*copies)
        self._written = {at for at, copy in enumerate(copies) if autograd.version(copy) != before[at]}

    def leaves(self, in_float64: bool = False) -> list[Tensor]:
        def leaf(own: Input) -> Tensor:
            copy = relocated(own.copy, torch.float64 if in_float64 and own.copy.is_floating_point() else None)
            return copy.detach().requires_grad_(own.requires_grad and self.differentiates)

        return list(map(leaf, self.inputs))

    def arguments(self, leaves: list[Tensor]) -> list[Tensor]:
        """The leaves, with copies of those that the site writes, since autograd forbids writing a leaf."""
        return [
            leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf) if at in self._written else leaf
            for at, leaf in enumerate(leaves)
        ]

    def step(self, function: Function) -> Callable[[], object]:
        """One call to be timed, with its backward if it has one."""
        leaves = self.leaves()
        arguments = self.arguments(leaves)
        if not self.differentiates:
            return lambda: function(*arguments)
        cotangents = _cotangents(function(*arguments))
        return lambda: _gradients(function(*self.arguments(leaves)), leaves, cotangents)

    def run(self, function: Function, real: list[Tensor], in_float64: bool = False) -> Named:
        """One call to be compared. The parameters' gradients count as one, since some are zero but for rounding."""
        leaves = self.leaves(in_float64)
        with torch.set_grad_enabled(self.differentiates), _InFloat64() if in_float64 else nullcontext():
            outputs = function(*self.arguments(leaves))
        named = {f"result {at + 1}" if at else "the result": output.detach() for at, output in enumerate(outputs)}
        gradients = _gradients(outputs, leaves, _cotangents(real)) if self.differentiates else {}
        for at, leaf in enumerate(leaves):
            if not in_float64 and at not in self._written and not same_bytes(leaf.detach(), self.inputs[at].copy):
                raise Overwritten(f"it has overwritten input {at} {list(leaf.shape)}, which eager leaves alone")
        if joined := [gradients.pop(at).flatten() for at in list(gradients) if self.inputs[at].is_parameter]:
            named["the parameters' gradient"] = torch.cat([part.to(joined[0].device).double() for part in joined])
        return named | {f"the gradient of input {at} {list(own.shape)}": own for at, own in gradients.items()}


class _InFloat64(dispatcher.TorchDispatchMode):
    """Runs every op in float64, whatever dtypes the model names."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def widened(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.double() if leaf.is_floating_point() else leaf
            return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf

        args, kwargs = pytree.tree_map(widened, (args, kwargs or {}))
        return pytree.tree_map(widened, func(*args, **kwargs))


def _cotangents(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Random gradients for these outputs, the same on every call."""
    return [
        torch.empty_like(output).normal_(generator=torch.Generator(output.device).manual_seed(at))
        for at, output in enumerate(outputs)
    ]


def _gradients(outputs: Iterable[Tensor], leaves: list[Tensor], cotangents: list[Tensor]) -> dict[int, Tensor]:
    """The gradient of each leaf that requires one, by its position. It is zero if no output depends on the leaf."""
    pairs = [(one, dy.to(one.dtype)) for one, dy in zip(outputs, cotangents, strict=True) if one.requires_grad]
    trained = {at: leaf for at, leaf in enumerate(leaves) if leaf.requires_grad}
    if not (pairs and trained):
        return {at: torch.zeros_like(leaf) for at, leaf in trained.items()}
    roots, dys = zip(*pairs, strict=True)
    return dict(zip(trained, torch.autograd.grad(roots, [*trained.values()], dys, materialize_grads=True), strict=True))


def floor_of(dtypes: Iterable[torch.dtype], precision: str) -> float:
    """The error that the contract allows on top of twice eager's."""
    floors = {**_FLOORS, torch.float32: _TF32_FLOOR} if precision == "high" else _FLOORS
    return max(floors.get(dtype, 0.0) for dtype in dtypes)


def _distance(tensor: Tensor, other: Tensor, counted: Tensor) -> float:
    """The norm of the difference at the `counted` elements. It is infinite if one of those is not finite."""
    distance = float(torch.where(counted, tensor.double() - other, 0).norm())
    return distance if math.isfinite(distance) else math.inf


def compare(
    site: Site, real: Sequence[Tensor], truths: Named, eager: Named, fused: Named, floor: float
) -> tuple[Check, float]:
    """The check of the tensor that is nearest to its bound, and its error over that bound.

    `real` has the results that the model itself has computed, and `truths` is the run in float64.
    """
    checks = []
    for at, (name, truth) in enumerate(truths.items()):
        counted = eager[name].isfinite() & truth.isfinite()
        norm = float(torch.where(counted, truth, 0).norm()) or 1.0
        error, eager_error = (_distance(run[name], truth, counted) / norm for run in (fused, eager))
        bound = 2 * eager_error + floor
        if at < len(real) and _distance(real[at].detach(), truth, counted) / norm > bound:
            return Check(site, None, "it does not give the model's result when it runs alone"), 0.0
        if at < len(real) and not counted.any():
            return Check(site, None, "eager's result has no finite value"), 0.0
        if (~eager[name].isfinite() & ~truth.isfinite() & fused[name].isfinite()).any():
            note = f"{name} is finite where eager's is not"
            if site.pattern in ("attention", "trimul"):  # the contract lets them ignore a masked value
                checks.append((Check(site, None, f"{note}, which only a mask excuses"), 1.0))
            else:
                checks.append((Check(site, False, note), math.inf))
        fault = "is not finite where eager's is" if math.isinf(error) else f"is over the bound of {bound:.1e}"
        difference = _distance(fused[name], eager[name], counted) / norm
        note = "" if error <= bound else f"{name} {fault}"
        checks.append((Check(site, error <= bound, note, difference, error, eager_error), error / bound))
    return max(checks, key=lambda pair: pair[1])
