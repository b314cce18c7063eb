"""Triangle multiplication modules and their inputs, built on the default device."""

import math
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
    return _pair_workload(TriangleMultiplication(dim, hidden, gate_last), x.to(dtype), mask.to(dtype), hidden)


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
