"""What the kernels compute, in plain torch. The tests' oracle."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}


def normalized(given: Mapping[str, Tensor], norm: str = "layer", eps: float = 1e-5) -> Tensor:
    x, weight = given["x"], given.get("norm_weight")
    if norm == "layer":
        return F.layer_norm(x, x.shape[-1:], weight, given.get("norm_bias"), eps)
    return F.rms_norm(x, x.shape[-1:], weight, eps) if norm == "rms" else x


def _layer(given: Mapping[str, Tensor], name: str, value: Tensor) -> Tensor:
    return F.linear(value, given[f"{name}_weight"], given.get(f"{name}_bias"))


def hidden_tensor(given: Mapping[str, Tensor], activation: str, norm: str = "layer", eps: float = 1e-5) -> Tensor:
    z = normalized(given, norm, eps)
    value = _layer(given, "value", z) if "value_weight" in given else given.get("value", 1)
    return _ACTIVATIONS[activation](_layer(given, "up", z)) * value


def reference(given: Mapping[str, Tensor], activation: str, norm: str = "layer", eps: float = 1e-5) -> Tensor:
    """The mlp, from tensors that are named as in the spec."""
    update = _layer(given, "down", hidden_tensor(given, activation, norm, eps))
    return (update * given.get("scale", 1) * given.get("keep", 1) + given.get("residual", 0)).contiguous()
