"""What the benchmarks run: unmodified PyTorch modules, a file for each fusion, with inputs on the default device."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    """A module and its arguments, with the least work that one step of it needs."""

    model: nn.Module
    args: tuple[Tensor, ...]
    least_bytes: int  # each input read once and each output written once
    flops: int  # in matrix products
    peers: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # hand-called kernels that do the same
    in_place: bool = False  # the model writes its first argument
    trains_parameters: bool = False
    records: bool = False  # gradients are enabled, but no backward follows
    autocast: torch.dtype | None = None

    def step(self, function: Callable[..., Any]) -> Callable[[], list[Tensor]]:
        """One call of `function` in the model's place. It gives the results, and any gradients."""
        args = (self.args[0].clone(), *self.args[1:]) if self.in_place else self.args
        leaves = [arg for arg in args if arg.requires_grad]
        leaves += self.model.parameters() if self.trains_parameters else ()
        seeds: list[Tensor] = []

        def run() -> list[Tensor]:
            casting = torch.autocast(args[0].device.type, self.autocast) if self.autocast else nullcontext()
            with torch.set_grad_enabled(bool(leaves) or self.records), casting:
                given = function(*args)
            results = [given] if isinstance(given, Tensor) else list(given)
            if not leaves:
                return results
            if not seeds:
                draw = torch.Generator(results[0].device).manual_seed(1)
                seeds.extend(torch.randn(t.shape, generator=draw, device=t.device).to(t.dtype) for t in results)
            return [*results, *torch.autograd.grad(results, leaves, seeds)]

        return run
