"""Triangle multiplication modules and their inputs, built on the default device. Their peer is cuEquivariance."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fusepass.tools.demo import TriangleMultiplication
from workloads import Workload


def trimul(
    batch: int,
    n: int,
    dim: int,
    hidden: int = 128,
    dtype: torch.dtype = torch.float32,
    *,
    gate_last: bool = False,
    masked: bool = False,
    cauchy: bool = False,
) -> Workload:
    """TriMul on the GPU MODE task's distributions: normal or 2 · Cauchy inputs, and masks of ones or random bits."""
    x = torch.empty(batch, n, n, dim)
    x = x.cauchy_(sigma=2) if cauchy else x.normal_()
    mask = torch.randint(0, 2, x.shape[:3]) if masked else torch.ones(x.shape[:3])
    model = TriangleMultiplication(dim, hidden, gate_last)
    workload = _pair_workload(model, x.to(dtype), mask.to(dtype), hidden)
    has_peer = gate_last and dim == hidden and importlib.util.find_spec("cuequivariance_torch")
    return replace(workload, peers={"cueq": _on_cuequivariance(model)}) if has_peer else workload


def _on_cuequivariance(model: TriangleMultiplication) -> Callable[[Tensor, Tensor], Tensor]:
    """The same update. It wants the weights of a and b stacked, which in inference is done beforehand."""
    from cuequivariance_torch import triangle_multiplicative_update

    def weights() -> dict[str, Tensor]:
        return {
            "norm_in_weight": model.norm.weight,
            "norm_in_bias": model.norm.bias,
            "p_in_weight": torch.cat([model.left.weight, model.right.weight]),
            "g_in_weight": torch.cat([model.left_gate.weight, model.right_gate.weight]),
            "norm_out_weight": model.out_norm.weight,
            "norm_out_bias": model.out_norm.bias,
            "p_out_weight": model.out.weight,
            "g_out_weight": model.gate.weight,
        }

    def update(x: Tensor, mask: Tensor) -> Tensor:
        return triangle_multiplicative_update(x, "outgoing", mask, **(weights() if x.requires_grad else ready))

    ready = weights()
    return update


def trained(workload: Workload, autocast: torch.dtype | None = None) -> Workload:
    """The workload with a backward to the input and every parameter."""
    workload.args[0].requires_grad_()
    least_bytes, flops = workload.least_bytes * 5 // 2, workload.flops * 3
    return replace(workload, least_bytes=least_bytes, flops=flops, trains_parameters=True, autocast=autocast)


def esmfold_trimul(n: int, dim: int, dtype: torch.dtype) -> Workload:
    """Hugging Face's module, in the incoming direction. It needs transformers, but downloads nothing."""
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangleMultiplicativeUpdate

    config = TrunkConfig(pairwise_state_dim=dim, pairwise_head_width=dim // 4)
    x, mask = torch.randn(1, n, n, dim, dtype=dtype), torch.randint(0, 2, (1, n, n)).to(dtype)
    return _pair_workload(EsmFoldTriangleMultiplicativeUpdate(config, _outgoing=False), x, mask, dim)


def _pair_workload(model: nn.Module, x: Tensor, mask: Tensor, hidden: int) -> Workload:
    for parameter in model.parameters():  # initial zeros and ones would hide a wrong result
        nn.init.normal_(parameter, std=1 / math.sqrt(parameter.shape[0]) if parameter.ndim == 2 else 1.0)
    batch, n, _, dim = x.shape
    return Workload(model.to(x.dtype).eval(), (x, mask), 2 * x.nbytes, 2 * batch * n * n * hidden * (6 * dim + n))
