"""What the demo and the benchmarks run: an unmodified PyTorch module and its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    args: tuple[Tensor, ...]
    least_bytes: int  # each input read once and each output written once
    flops: int  # in matrix products
    peers: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # hand-called kernels that do the same

    def step(self, function: Callable[..., Tensor]) -> Callable[[], list[Tensor]]:
        """One call of `function` in the model's place. It gives the result, and the gradients that the inputs need."""
        leaves = [arg for arg in self.args if arg.requires_grad]
        seeds: list[Tensor] = []

        def run() -> list[Tensor]:
            with torch.set_grad_enabled(bool(leaves)):
                result = function(*self.args)
            if not leaves:
                return [result]
            if not seeds:
                draw = torch.Generator(result.device).manual_seed(1)
                seeds.append(torch.randn(result.shape, generator=draw, device=result.device).to(result.dtype))
            return [result, *torch.autograd.grad(result, leaves, seeds)]

        return run
