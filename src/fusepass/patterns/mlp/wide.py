"""A wide MLP in half-precision inference. Its hidden tensor fuses, and the projection down stays cuBLAS's."""

from functools import partial
from typing import Any

import torch

from fusepass.graph.match.fusion import Context, Fusion, Operand, example
from fusepass.graph.match.indices import extent, indices
from fusepass.graph.match.profitability import TooSmall, at_least
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Op
from fusepass.hardware import lacks_gluon
from fusepass.kernels.mlp.spec import WIDEST, least_wide_tokens
from fusepass.ops import _mlp_hidden
from fusepass.patterns.mlp.match import HiddenLayer, read_hidden_layer


def may_be_wide(result: Any) -> bool:
    """Whether the result of a projection down, as a tensor or a `Value`, is in half-precision inference."""
    return result.dtype in (torch.bfloat16, torch.float16) and not result.requires_grad


def read_wide(down: Op) -> tuple[Term, HiddenLayer] | None:
    """The hidden tensor that a product reads, where it first has that dtype, and how it is computed."""
    result = down.outputs[0]
    for operand in down.inputs[-2:] if may_be_wide(result) else ():
        forms = [term.value for term in Term.of(operand).history()]
        first = next((value for value in reversed(forms) if value.dtype == result.dtype and value.visible), None)
        if first and len((root := Term.of(first)).axes) > 1:
            layer = read_hidden_layer(root, root.axes[-1], indices(digit for axis in root.axes[:-1] for digit in axis))
            if layer and root.sizes.hint(extent(layer.up.summed)) > WIDEST:
                return root, layer
    return None


def fusion(root: Term, layer: HiddenLayer, context: Context) -> Fusion:
    """Fuses the projections up with the activation."""
    layer.require_fusible(root.value.dtype)
    tokens, channels, hidden = tuple(digit for axis in root.axes[:-1] for digit in axis), layer.up.summed, root.axes[-1]
    aligned = all(root.sizes.equal(extent(axis) % 8, 0) for axis in (channels, hidden))
    require(aligned, "a wide MLP's widths must be fixed multiples of 8")
    if not context.force_always:
        require(not lacks_gluon(root.value.device), "a wide MLP gains only on Hopper, with a tested release of Triton")
        _require_enough_tokens(layer, *(root.sizes.hint(extent(axis)) for axis in (tokens, channels, hidden)))
    operands = {"x": Operand(layer.up.input, (tokens, channels)), **layer.operands(hidden)}
    return Fusion(
        root=root,
        axes=(tokens, hidden),
        function=partial(_call, root.value.dtype, layer.hidden.activation),
        operands=operands,
        dtype=root.value.dtype,
        replaces=[own.op for own in layer.projections],
        deduced=layer.also_read,
        detail=f"wide {layer.name}, without the projection down",
    )


def _require_enough_tokens(layer: HiddenLayer, tokens: int, dim: int, hidden: int) -> None:
    """The present sizes decide, and are not guarded: a tenth of a step is not worth compiling the graph again."""
    rule = at_least(tokens, least_wide_tokens(dim, hidden, layer.hidden.activation, bool(layer.value)), "tokens")
    if not rule.met:
        raise TooSmall(f"too small to pay: an MLP of {dim} channels needs {rule.text}")


def _call(dtype: torch.dtype, activation: str, operands: dict[str, Any]) -> Any:
    """It makes autocast's copies itself, for the kernel reads one dtype."""
    given = {name: operand for name, operand in operands.items() if operand is not None}
    cast = {name: operand if example(operand).dtype == dtype else operand.to(dtype) for name, operand in given.items()}
    return _mlp_hidden.call(cast, activation)
