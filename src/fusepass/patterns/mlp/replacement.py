"""Turns what was matched into a `Fusion`: the op's operands, and the call that replaces the match."""

from functools import partial
from typing import Any

import torch

from fusepass.graph.match.fusion import Context, Fusion, Operand
from fusepass.graph.match.indices import extent
from fusepass.graph.match.norm import Norm
from fusepass.graph.match.tail import with_tail
from fusepass.graph.refusal import require
from fusepass.kernels.mlp.spec import WIDEST_FP32
from fusepass.ops import _mlp as ops
from fusepass.patterns.mlp.match import Mlp
from fusepass.patterns.mlp.profitability import require_a_paying_width, threshold

_NORMS = {"layer": "LayerNorm, ", "rms": "RMSNorm, ", "none": ""}


def fusion(mlp: Mlp, norm: Norm | None, context: Context) -> Fusion:
    """Fuses the MLP up to its tail's root, from the input of `norm` or else from that of the projection up."""
    root, layer, up, down = mlp.tail.root, mlp.layer, mlp.layer.up, mlp.down
    layer.require_fusible(down.dtype)
    tokens, channels, hidden, outputs = mlp.tail.token_axes((mlp.channel,)), up.summed, down.summed, (mlp.channel,)
    dim, _, out = (root.sizes.fixed(extent(axis)) for axis in (channels, hidden, outputs))
    too_wide = up.dtype == torch.float32 and max(dim, out) > WIDEST_FP32
    require(not too_wide, f"in float32 mlp takes up to {WIDEST_FP32} channels: use half precision or autocast")
    if not context.force_always:
        require_a_paying_width(max(dim, out), up.dtype, context.precision, root.value.requires_grad)
    operands: dict[str, Any] = {"x": Operand(norm.input if norm else up.input, (*tokens, channels))}
    operands |= norm.operands(channels) if norm else {}
    operands |= layer.operands(hidden) | down.operands("down", outputs, hidden)
    kind, eps = (norm.kind, norm.eps) if norm else ("none", 0.0)
    settings: dict[str, Any] = {"working": up.dtype, "precision": context.precision, "dtype": root.value.dtype}
    whole = Fusion(
        root=root,
        axes=(*tokens, outputs),
        function=partial(_call, eps=eps, norm=kind, activation=layer.hidden.activation, **settings),
        operands=operands,
        dtype=up.dtype,
        replaces=[*(own.op for own in layer.projections), down.op, down.input.core().op, *(norm.ops if norm else ())],
        deduced=[*layer.also_read, *(norm.also_read if norm else ())],
        detail=_NORMS[kind] + layer.name,
        **threshold(tokens, max(dim, out)),
    )
    return with_tail(whole, mlp.tail)


def _call(operands: dict[str, Any], ending: dict[str, Any], **settings: Any) -> Any:
    return ops.call(operands | ending, **settings)
