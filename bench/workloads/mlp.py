"""MLPs with their norm and residual, built on the default device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusepass.tools.demo import Transition
from workloads import Workload


class GeluMlp(nn.Module):
    """Swin's form, with biases."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.Linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def mlp(tokens: int, dim: int, hidden: int, dtype: torch.dtype = torch.bfloat16, *, gated: bool = True) -> Workload:
    """AlphaFold 3's transition if it is `gated`, and otherwise Swin's MLP."""
    model, x = (Transition if gated else GeluMlp)(dim, hidden), torch.randn(tokens, dim, dtype=dtype)
    for parameter in model.parameters():  # initial zeros and ones would hide a wrong result
        nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 1.0)
    return Workload(model.to(dtype).eval(), (x,), 2 * x.nbytes, 2 * tokens * dim * hidden * (2 + gated))
