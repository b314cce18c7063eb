"""What the kernels compute, in plain torch. The tests' oracle."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor


def reference(
    given: Mapping[str, Tensor], direction: str = "outgoing", gate: str = "last", eps: float = 1e-5
) -> Tensor:
    """The update, from tensors that are named like the arguments of `fusepass.ops.trimul`."""

    def layer(name: str, value: Tensor) -> Tensor:
        return F.linear(value, given[f"{name}_weight"], given.get(f"{name}_bias"))

    def norm(name: str, value: Tensor) -> Tensor:
        return F.layer_norm(value, value.shape[-1:], given.get(f"{name}_weight"), given.get(f"{name}_bias"), eps)

    z, mask = norm("norm", given["x"]), given["mask"][..., None] if "mask" in given else 1
    a, b = (layer(side, z) * layer(f"{side}_gate", z).sigmoid() * mask for side in ("left", "right"))
    equation = "...ikd,...jkd->...ijd" if direction == "outgoing" else "...kid,...kjd->...ijd"
    t = norm("out_norm", torch.einsum(equation, a, b))
    opened = layer("gate", z).sigmoid()
    update = layer("out", t) * opened if gate == "last" else layer("out", t * opened)
    return (update + given.get("residual", 0)).contiguous()
