"""The op that gives a wide MLP its hidden tensor: the projections up, and the activation. It has no gradient."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from fusepass.ops._library import define_op


def call(operands: Mapping[str, Any], activation: str) -> Any:
    """`operands` start with x and the weight up. All are in one half-precision dtype."""
    return _HIDDEN(list(operands.values()), " ".join(operands), activation)


def _run(operands: list[Tensor], names: str, activation: str) -> Tensor:
    from fusepass.kernels.mlp.wide import forward

    return forward(operands, names, activation)


def _fake(operands: list[Tensor], names: str, activation: str) -> Tensor:
    x, up_weight, *_ = operands
    return x.new_empty(x.shape[0], up_weight.shape[0])


def _no_gradient(*arguments: Any) -> NoReturn:
    """Without it, torch would only warn, and leave the operands without their gradients."""
    raise NotImplementedError("mlp_hidden has no gradient")


_SCHEMA = "mlp_hidden(Tensor[] operands, str names, str activation) -> Tensor"
_HIDDEN = define_op(_SCHEMA, _run, _fake, _no_gradient, _no_gradient)
