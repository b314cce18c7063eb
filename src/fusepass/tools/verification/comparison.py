"""Runs a site as eager, fused and in float64, and holds the results and gradients to the numerics contract."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fusepass._torch import autograd, dispatcher, pytree
from fusepass._torch.strides import relocated, same_bytes
from fusepass.report import Site
from fusepass.tools.verification.results import Check

_FLOORS = {torch.float32: 5e-6, torch.float16: 3e-4, torch.bfloat16: 2e-3}
_TF32_FLOOR = 1e-3  # eager never uses TF32 on a CPU or in a small product, so its error is no guide

Function = Callable[..., Any]


class Overwritten(Exception):
    """A run has written an input that it should only read."""


def floor_of(dtypes: Iterable[torch.dtype], precision: str) -> float:
    floors = {**_FLOORS, torch.float32: _TF32_FLOOR} if precision == "high" else _FLOORS
    return max(floors.get(dtype, 0.0) for dtype in dtypes)


class _InFloat64(dispatcher.TorchDispatchMode):
    """Given float64 inputs, nothing inside is coarser, whatever dtypes the model names."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def widened(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.double() if leaf.is_floating_point() else leaf
            return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf

        args, kwargs = pytree.tree_map(widened, (args, kwargs or {}))
        return pytree.tree_map(widened, func(*args, **kwargs))


class Inputs:
    """Copies of the tensors that one run of a site has read, as they were then."""

    def __init__(self) -> None:
        self.differentiates = False
        self._tensors: list[Tensor] = []
        self._trained: list[bool] = []
        self._parameters: set[int] = set()
        self._written: set[int] = set()

    def add(self, tensor: Tensor) -> int:
        position = len(self._tensors)
        if tensor.ndim <= 1 or any(isinstance(own, nn.Parameter) for own in (tensor, autograd.base_of(tensor))):
            self._parameters.add(position)
        self._tensors.append(relocated(tensor.detach()))
        self._trained.append(tensor.requires_grad)
        return position

    def signature(self) -> Any:
        layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in self._tensors)
        return layouts, tuple(self._trained), self.differentiates

    def learn_writes(self, function: Function) -> None:
        copies = list(map(relocated, self._tensors))
        before = list(map(autograd.version, copies))
        function(*copies)
        self._written = {at for at, copy in enumerate(copies) if autograd.version(copy) != before[at]}

    def _leaves(self, wide: bool = False) -> list[Tensor]:
        tensors = (relocated(own, torch.float64 if wide and own.is_floating_point() else None) for own in self._tensors)
        pairs = zip(tensors, self._trained, strict=True)
        return [tensor.detach().requires_grad_(trained and self.differentiates) for tensor, trained in pairs]

    def arguments(self, leaves: list[Tensor] | None = None) -> list[Tensor]:
        """Those that the site writes are new."""
        return [_writable(leaf) if at in self._written else leaf for at, leaf in enumerate(leaves or self._leaves())]

    def step(self, function: Function) -> Callable[[], object]:
        """One call to be timed, with its backward if it has one."""
        leaves = self._leaves()
        arguments = self.arguments(leaves)
        if not self.differentiates:
            return lambda: function(*arguments)
        seeds = _seeds(function(*arguments))
        return lambda: _gradients(function(*self.arguments(leaves)), leaves, seeds)

    def run(self, function: Function, seeds: list[Tensor], wide: bool = False) -> dict[str, Tensor]:
        """The parameters' gradients count as one, since some are zero but for rounding."""
        leaves = self._leaves(wide)
        with torch.set_grad_enabled(self.differentiates), _InFloat64() if wide else nullcontext():
            outputs = function(*self.arguments(leaves))
        results = {f"result {at + 1}" if at else "the result": output.detach() for at, output in enumerate(outputs)}
        gradients = _gradients(outputs, leaves, seeds) if self.differentiates else {}
        for at, leaf in enumerate(leaves):
            if not wide and at not in self._written and not same_bytes(leaf.detach(), self._tensors[at]):
                raise Overwritten(f"it has overwritten input {at} {list(leaf.shape)}, which eager leaves alone")
        if joined := [gradients.pop(at).flatten() for at in sorted(self._parameters & set(gradients))]:
            results["the parameters' gradient"] = torch.cat([part.to(joined[0].device).double() for part in joined])
        return results | {f"the gradient of input {at} {list(own.shape)}": own for at, own in gradients.items()}


def _writable(leaf: Tensor) -> Tensor:
    return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device).copy_(leaf)


def _seeds(outputs: Iterable[Tensor]) -> list[Tensor]:
    def seed(at: int, like: Tensor) -> Tensor:
        return torch.empty_like(like).normal_(generator=torch.Generator(like.device).manual_seed(at))

    return [seed(at, output.detach()) for at, output in enumerate(outputs)]


def _gradients(outputs: Iterable[Tensor], leaves: list[Tensor], seeds: list[Tensor]) -> dict[int, Tensor]:
    pairs = [(one, seed.to(one.dtype)) for one, seed in zip(outputs, seeds, strict=True) if one.requires_grad]
    trained = {at: leaf for at, leaf in enumerate(leaves) if leaf.requires_grad}
    roots, weights = [root for root, _ in pairs], [weight for _, weight in pairs]
    found = torch.autograd.grad(roots, [*trained.values()], weights, allow_unused=True) if pairs and trained else ()
    gradients = dict(zip(trained, found, strict=False))
    return {at: torch.zeros_like(leaf) if gradients.get(at) is None else gradients[at] for at, leaf in trained.items()}


def _distance(tensor: Tensor, other: Tensor, counted: Tensor) -> float:
    """Infinite if `tensor` is not finite wherever it is `counted`."""
    distance = float(torch.where(counted, tensor.double() - other, 0).norm())
    return distance if math.isfinite(distance) else math.inf


def compare(
    site: Site, inputs: Inputs, real: list[Tensor], eager: Function, fused: Function, wide: Function, floor: float
) -> tuple[Check, float]:
    """Also the largest share of its bound that an error takes. `real` is what the model itself has computed."""
    seeds = _seeds(real) if inputs.differentiates else []
    truths, theirs, ours = inputs.run(wide, seeds, wide=True), inputs.run(eager, seeds), inputs.run(fused, seeds)
    checks = []
    for at, (name, truth) in enumerate(truths.items()):
        counted = theirs[name].isfinite() & truth.isfinite()
        norm = float(torch.where(counted, truth, 0).norm()) or 1.0
        error, eager_error = (_distance(run[name], truth, counted) / norm for run in (ours, theirs))
        bound = 2 * eager_error + floor
        if at < len(real) and _distance(real[at].detach(), truth, counted) / norm > bound:
            return Check(site, None, "it does not give the model's result when it runs alone"), 0.0
        if at < len(real) and not counted.any():
            return Check(site, None, "eager's result has no finite value"), 0.0
        if (~theirs[name].isfinite() & ~truth.isfinite() & ours[name].isfinite()).any():
            may_be_masked = site.pattern in ("attention", "trimul")  # where the contract lets a value be ignored
            note = f"{name} is finite where eager's is not" + ", which only a mask excuses" * may_be_masked
            checks.append((Check(site, None if may_be_masked else False, note), 1.0 if may_be_masked else math.inf))
        fault = "is not finite where eager's is" if math.isinf(error) else f"is over the bound of {bound:.1e}"
        difference = _distance(ours[name], theirs[name], counted) / norm
        note = "" if error <= bound else f"{name} {fault}"
        checks.append((Check(site, error <= bound, note, difference, error, eager_error), error / bound))
    return max(checks, key=lambda pair: pair[1])
