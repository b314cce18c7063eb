"""The op that gives attention its Q, K, V and pair bias: linear layers of one norm, in one pass. It is half an mlp."""

from collections.abc import Sequence
from typing import Any

from fusepass.kernels.codec import encode
from fusepass.kernels.mlp.spec import Layer, Spec
from fusepass.ops._mlp import define_ops, width

_PROJECTIONS = define_ops("projections")


def call(
    x: Any, norm_weight: Any, norm_bias: Any, layers: Sequence[tuple[Any, Any]], *, eps: float = 0.0, **fields: Any
) -> list[Any]:
    """norm(x) Wᵀ + b for each (W, b) of the `layers`, in the working dtype. `fields` are the spec's.

    With `passes_x`, x follows. If x's other readers take that one, training needs no pass to add up its gradients.
    """
    operands = {"x": x, "norm_weight": norm_weight, "norm_bias": norm_bias}
    for at, (weight, bias) in enumerate(layers):
        operands |= {f"{at}_weight": weight, f"{at}_bias": bias}
    given = {name: operand for name, operand in operands.items() if operand is not None}
    heights = tuple([Layer(f"{at}", width(weight, 0)) for at, (weight, _) in enumerate(layers)])
    spec = Spec(tuple(given), width(x, -1), heights, dtype=fields["working"], **fields)
    results = _PROJECTIONS(list(given.values()), encode(spec), eps)
    return [results[at] for at in range(len(layers) + spec.passes_x)]
