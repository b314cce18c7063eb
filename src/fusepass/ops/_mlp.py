"""The ops behind `fusepass.ops.mlp` and the mlp pattern. Attention's gate and output projection are an mlp too.

The spec names their tensors. `keep` and `scale` get no gradient.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusepass._torch import autograd, symbolic
from fusepass._torch.dynamo_graph import example_of
from fusepass._torch.precision import torch_precision
from fusepass.kernels.codec import changed, decode, encode
from fusepass.kernels.mlp.config import Layout, gradient_layouts, packed_kinds, result_layouts
from fusepass.kernels.mlp.spec import MOST_TOKENS, BackwardSpec, Layer, Spec
from fusepass.ops._library import define_op, viewed_inputs


def call(operands: Mapping[str, Any], *, eps: float = 0.0, **fields: Any) -> Any:
    """Calls the op with the spec's `fields`. `operands` start with x, and may be None."""
    given = {name: operand for name, operand in operands.items() if operand is not None}
    out, hidden = (width(given["down_weight"], axis) for axis in (0, 1))
    layers = tuple([Layer(name, hidden) for name in ("up", "value") if f"{name}_weight" in given])
    keeps_tokens = "keep" in given and (example_of(given["keep"]).ndim == 0 or width(given["keep"], -1) == 1)
    spec = Spec(tuple(given), width(given["x"], -1), layers, out=out, keeps_tokens=keeps_tokens, **fields)
    return _MLP(list(given.values()), encode(spec), eps)[0]


def width(tensor: Any, axis: int) -> int:
    """A size as a plain number. A pattern, which passes proxies, guards it only once its match is taken."""
    size = example_of(tensor).shape[axis]
    return operator.index(size) if isinstance(tensor, Tensor) else symbolic.hint(size)


def _settled(encoded: str) -> Spec:
    """The spec, with the precision that torch is set to now if it names none."""
    spec = decode(Spec, encoded)
    return changed(spec, precision=torch_precision()) if spec.working == torch.float32 and not spec.precision else spec


def _run(operands: list[Tensor], encoded: str, eps: float, saves: bool = False) -> list[Tensor]:
    """Launches the forward. If it `saves`, the packed parameters follow the results."""
    from fusepass.kernels.mlp.forward import forward

    spec = _settled(encoded)
    tokens = operands[0].numel() // spec.dim
    if tokens > MOST_TOKENS:
        raise ValueError(f"mlp takes up to {MOST_TOKENS} tokens, not {tokens}: split the batch")
    if not tokens:
        return _fake(operands, encoded, eps, saves)
    results = forward(operands, spec, eps, saves, _adds_x(operands, spec))
    return (
        [*results, operands[0].clone()] if spec.passes_x and not saves else results
    )  # only autograd may give an alias


def _adds_x(operands: list[Tensor], spec: Spec) -> bool:
    """Whether the residual is x. Inductor may pass two views of it."""
    if "residual" not in spec.names:
        return False
    x, residual = operands[0], operands[spec.names.index("residual")]
    return x is residual or _place(x) == _place(residual)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _fake(operands: list[Tensor], encoded: str, eps: float, saves: bool = False) -> list[Tensor]:
    x, spec = operands[0], decode(Spec, encoded)
    results = _allocated(x, result_layouts(spec, x.shape[:-1]))
    if saves:
        return results + [x.new_empty(shape, dtype=dtype) for shape, dtype in packed_kinds(spec)]
    return [*results, x.clone()] if spec.passes_x else results


def _allocated(like: Tensor, layouts: Iterable[Layout]) -> list[Tensor]:
    return [like.new_empty_strided(shape, strides, dtype=dtype) for shape, dtype, strides in layouts]


def _run_backward(tensors: list[Tensor], encoded: str, eps: float, unread: Any) -> list[Tensor]:
    from fusepass.kernels.mlp.backward import backward

    if tensors[0].numel() == 0:
        return [gradient.zero_() for gradient in _fake_backward(tensors, encoded, eps, unread)]
    return backward(tensors, decode(BackwardSpec, encoded), eps)


def _fake_backward(tensors: list[Tensor], encoded: str, eps: float, unread: Any) -> list[Tensor]:
    spec = decode(BackwardSpec, encoded)
    return _allocated(tensors[0], gradient_layouts(spec, dict(zip(spec.given, tensors, strict=False))).values())


@functools.lru_cache(maxsize=1024)
def _encoded_for_training(spec: Spec, wanted: tuple[tuple[str, torch.dtype], ...], adds_dy: bool) -> tuple[str, str]:
    """The forward's spec and the backward's, which must agree on the precision."""
    given = ("x", "weights", "table", *(name for name in ("value", "keep") if name in spec.names))
    return encode(spec), encode(BackwardSpec(**vars(spec), given=given, wanted=wanted, adds_dy=adds_dy))


def define_ops(name: str) -> Callable[..., Sequence[Tensor]]:
    """Defines the differentiable op of this name and the two that it calls in training, and gives the first."""

    def forward(ctx: Any, operands: list[Tensor], encoded: str, eps: float) -> tuple[Tensor, ...]:
        spec = _settled(encoded)
        named = dict(zip(spec.names, operands, strict=True))
        needed = (name for name, needs in zip(named, ctx.needs, strict=True) if needs)
        wanted = tuple((name, named[name].dtype) for name in needed if name not in ("keep", "scale", "residual"))
        is_residual = named.get("residual") is operands[0] and spec.dim == spec.out  # one channel would be broadcast
        adds_dy = (spec.passes_x or is_residual) and ctx.needs[0]
        encoded, ctx.encoded = _encoded_for_training(spec, wanted, adds_dy)
        *results, named["weights"], named["table"] = forward_op(operands, encoded, eps)
        if wanted:
            ctx.save_for_backward(*map(named.__getitem__, decode(BackwardSpec, ctx.encoded).given))
        return *results, *operands[:1] * spec.passes_x

    def backward(ctx: Any, *incoming: Tensor) -> list[Tensor | None]:
        spec, saved = decode(BackwardSpec, ctx.encoded), ctx.saved_tensors
        gradients = {"residual": autograd.no_gradient(incoming[0]) if spec.adds_dy else incoming[0]}
        if spec.wanted:
            projected = 0 if spec.out else len(spec.layers)
            tensors = [*saved, *map(_in_whole_vectors, incoming[:projected]), *incoming[projected:]]
            results = backward_op(tensors, ctx.encoded, ctx.settings[1], viewed_inputs(saved))
            gradients.update(zip(dict(spec.wanted), results, strict=True))
        return [gradients.get(name) for name in spec.names]

    arguments = "Tensor[] operands, str spec, float eps"
    run_saving, fake_saving = functools.partial(_run, saves=True), functools.partial(_fake, saves=True)
    forward_op = define_op(f"{name}_forward({arguments}) -> Tensor[]", run_saving, fake_saving)
    backward_op = define_op(f"{name}_backward({arguments}, Tensor[] unread) -> Tensor[]", _run_backward, _fake_backward)
    return define_op(f"{name}({arguments}) -> Tensor[]", _run, _fake, forward, backward)


def _in_whole_vectors(gradient: Tensor) -> Tensor:
    """A projection's gradient, contiguous and with its channels padded to 16. Inductor fuses this into its maker."""
    padding = -gradient.shape[-1] % 16
    return (F.pad(gradient, (0, padding)) if padding else gradient).contiguous()


_MLP = define_ops("mlp")
