"""A wide MLP in half-precision inference. Its hidden tensor fuses, and the projection down stays cuBLAS's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Context, Fusion, Operand, example
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.profitability import at_least, threshold_fields
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Op, Value
from fusepass.hardware import lacks_gluon
from fusepass.kernels.mlp.spec import WIDEST, least_wide_tokens
from fusepass.ops import _mlp_hidden
from fusepass.patterns.mlp.match import HiddenLayer, read_hidden_layer


def is_half_inference(tensor: Tensor | Value) -> bool:
    """Of a `Value`, only a visible one knows whether it needs a gradient."""
    return tensor.dtype in (torch.bfloat16, torch.float16) and not tensor.requires_grad


def attempts(down: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """The fusion of the hidden tensor that this product reads, unless an earlier product has read it.

    A block that counts its sites gets none, since it would stand in for a narrow one that makes chunks needless.
    """
    if not context.counts_sites and (found := _read(down)):
        root, layer = found
        if context.memo.setdefault((__name__, root.value), down) is down:
            yield partial(_fusion, root, layer, context)


def _read(down: Op) -> tuple[Term, HiddenLayer] | None:
    """The hidden tensor that a product reads, where it first has that dtype, and how it is computed."""
    for operand in down.inputs[-2:]:
        forms = [term.value for term in Term.of(operand).history()]
        first = next((value for value in reversed(forms) if value.dtype == operand.dtype and value.visible), None)
        if first and is_half_inference(first) and len(first.shape) > 1:
            root = Term.of(first)
            layer = read_hidden_layer(root, root.axes[-1], indices(_tokens(root)))
            if layer and root.sizes.hint(extent(layer.up.summed)) > WIDEST:
                return root, layer
    return None


def _tokens(root: Term) -> Axis:
    """All axes but the last, as one."""
    return tuple(digit for axis in root.axes[:-1] for digit in axis)


def _fusion(root: Term, layer: HiddenLayer, context: Context) -> Fusion:
    """Fuses the projections up with the activation.

    The present number of tokens decides whether it pays: a tenth of a step is not worth compiling the graph again.
    """
    layer.require_fusible(root.value.dtype)
    axes = tokens, channels, hidden = _tokens(root), layer.up.summed, root.axes[-1]
    count, dim, height = (root.sizes.hint(extent(axis)) for axis in axes)
    fixed = symbolic.is_settled(extent(channels) == dim) and symbolic.is_settled(extent(hidden) == height)
    require(fixed and dim % 8 == height % 8 == 0, "a wide MLP's widths must be fixed multiples of 8")
    gains = context.force_always or not lacks_gluon(root.value.device)
    require(gains, "a wide MLP gains only on Hopper, with a tested release of Triton")
    least = least_wide_tokens(dim, height, layer.hidden.activation, gated=bool(layer.value))
    return Fusion(
        root=root,
        axes=(tokens, hidden),
        function=partial(_call, root.value.dtype, layer.hidden.activation),
        operands={"x": Operand(layer.up.input, (tokens, channels)), **layer.operands(hidden)},
        dtype=root.value.dtype,
        replaces=[own.op for own in layer.projections],
        deduced=layer.also_read,
        detail=f"wide {layer.name}, without the projection down",
        **threshold_fields(f"an MLP of {dim} channels", [at_least(count, least, "tokens")]),
    )


def _call(dtype: torch.dtype, activation: str, operands: dict[str, Any]) -> Any:
    """It makes autocast's copies itself, for the kernel reads one dtype."""
    given = {name: operand for name, operand in operands.items() if operand is not None}
    cast = {name: operand if example(operand).dtype == dtype else operand.to(dtype) for name, operand in given.items()}
    return _mlp_hidden.call(cast, activation)
