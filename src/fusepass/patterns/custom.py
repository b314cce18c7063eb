"""`register_pattern`: a user's pattern sees the trace through `Expression`, and passes the same checks as ours."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, dispatcher, pytree, symbolic
from fusepass.graph.match.equivalence import faithful_history, same, same_axes
from fusepass.graph.match.fusion import Context, Fusion, Operand, Pattern, example
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.queries import downstream, linear
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import FallbackWarning, Refusal, require
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns import FUSIONS, PATTERNS
from fusepass.report import logger


class Expression:
    """A tensor of the model, and how it was computed. Only fusepass makes these.

    Copies, casts between floats, and views that undo each other are seen through. Two expressions are equal if they
    are sure to hold the same tensor.
    """

    def __init__(self, term: Term, axes: Sequence[Axis] | None = None) -> None:
        self._term, self._axes = term, tuple(term.axes if axes is None else axes)
        in_place = [earlier for earlier in faithful_history(term) if same_axes(earlier.axes, self._axes)]
        self._core = in_place[-1] if in_place else None  # the earliest form with these very axes
        dtypes = [earlier.value.dtype for earlier in in_place]
        self._roundings = {dtype for dtype in dtypes if torch.promote_types(dtypes[-1], dtype) != dtype}
        self._readings: list[tuple[Op, list[Expression]]] = []  # what the pattern has been told of its parts

    @property
    def dtype(self) -> torch.dtype:
        return self._term.value.dtype

    @property
    def requires_grad(self) -> bool:
        return any(term.value.requires_grad for term in faithful_history(self._term))

    @property
    def ndim(self) -> int:
        return len(self._axes)

    def size(self, dim: int) -> int:
        """Under dynamic shapes, a site that fuses is compiled again for every other value."""
        return self._term.sizes.fixed(extent(self._axes[dim]))

    def arguments(self, op: str, *names: str) -> tuple[Any, ...] | None:
        """If the ATen op `op` computed it: these arguments, by its schema's names, with expressions for tensors.

        None if another op did, or if an argument that is not named differs from its default.
        """
        core = self._core
        if core is None or core.op.name != op or core.value is not core.op.outputs[0]:
            return None
        if (bound := core.op.bind(*names)) is None:
            return None

        def wrapped(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                require(all(map(core.sizes.hint, leaf.shape)), "the tensors are empty")
                return Expression(core.labelled(leaf, list(map(core.sizes.new_axis, leaf.shape))))
            return core.sizes.fixed(leaf) if isinstance(leaf, torch.SymInt | torch.SymFloat) else leaf

        return self._noted(core.op, pytree.tree_map(wrapped, bound))

    def linear(self) -> tuple[Expression, Expression, Expression | None] | None:
        """x, weight and bias, if it equals `F.linear(x, weight, bias)`, however that was spelled."""
        *tokens, features = self._axes or [()]
        layer = linear(self._term, indices(digit for axis in tokens for digit in axis)) if tokens and features else None
        if layer is None or set(layer.features) != set(indices(features)):
            return None
        parts = (layer.input, (*tokens, layer.summed)), (layer.weight, (features, layer.summed))
        x, weight = (Expression(*part) for part in parts)
        return self._noted(layer.op, (x, weight, layer.bias and Expression(layer.bias, [features])))

    def require(self, condition: object, reason: str) -> None:
        """Unless `condition` holds, the site is declined, and reports show `reason`."""
        require(condition, reason)

    def _noted(self, op: Op, parts: Any) -> Any:
        """Notes that the pattern has been shown these parts of it, for `_accounted`, and gives them."""
        self._readings.append((op, [leaf for leaf in pytree.tree_leaves(parts) if isinstance(leaf, Expression)]))
        return parts

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Expression) or self._core is None or other._core is None:
            return self is other
        return self._roundings == other._roundings and same(self._core.value, other._core.value)

    def __repr__(self) -> str:
        made = "a view"
        if op := self._core and self._core.op:
            tensors = [name for name, arg in op.args.items() if isinstance(arg, Value)]
            others = [f"{name}={arg}" for name, arg in op.args.items() if name not in tensors]
            made = f"{op.name}({', '.join(tensors + others)})" if op.name else f"`{op.node.name}`"
        return f"<{self.dtype} {self._hints} from {made}>"

    @property
    def _hints(self) -> list[int]:
        return [symbolic.hint(extent(axis)) for axis in self._axes]


Match = Callable[[Expression], Sequence[Any] | None]


def register_pattern(name: str, anchors: str | Iterable[str], match: Match) -> None:
    """Adds a pattern for all graphs compiled from now on, in place of any that was registered under that name.

    `match` is called with the result of every ATen op that `anchors` names. It gives None, or a tuple of a function
    and its arguments, which then computes that result. Expressions among the arguments become tensors.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"a pattern's name must be an identifier, not {name!r}")
    if name in FUSIONS:
        raise ValueError(f"{name!r} is the name of a built-in pattern")
    if not callable(match):
        raise TypeError(f"match must be a function of an Expression, not {type(match).__name__}")
    names = list(anchors) if isinstance(anchors, Iterable) and not isinstance(anchors, str) else [anchors]
    if not names:
        raise ValueError("anchors must name at least one ATen op")
    checked = frozenset(map(_checked_anchor, names))
    PATTERNS[name] = Pattern(name, needs=(), anchors=checked, attempts=partial(_attempts, name, match))


def _checked_anchor(name: Any) -> str:
    """The name under which the trace records this ATen op. It is a ValueError if the op never appears there."""
    packet = getattr(torch.ops.aten, name, None) if isinstance(name, str) else None
    if not hasattr(packet, "overloads"):
        raise ValueError(f"an anchor must be the name of an ATen op, such as 'mul', not {name!r}")
    overloads = [getattr(packet, overload) for overload in packet.overloads()]  # type: ignore[union-attr]
    functional = [op for op in overloads if not dispatcher.schema(op).is_mutable]
    if all(map(dispatcher.is_composite, functional)) and not name.endswith("_"):
        raise ValueError(f"torch runs {name!r} as other ops: name the last, such as 'mm', '_softmax' or 'mul'")
    return name.removesuffix("_")


def _attempts(name: str, match: Match, anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """A user's pattern as `Pattern.attempts`: it calls `match` on the first visible form of the anchor's result."""
    for value in downstream(anchor.outputs[0], (), 0):
        if all(map(symbolic.hint, value.shape)):
            result = Expression(Term.of(value))
            try:
                if (answer := match(result)) is not None:
                    yield partial(_fusion, name, result, answer)
            except Exception as error:
                yield partial(_refuse, name, error)


def _refuse(name: str, error: Exception) -> Any:
    """Declines the site for an error in the user's code, with a warning. Other patterns keep their sites."""
    if isinstance(error, Refusal):
        raise error
    logger.debug("the pattern %s failed", name, exc_info=error)
    warnings.warn(f"the pattern {name} failed, and its site was declined: {error!r}", FallbackWarning, stacklevel=1)
    raise Refusal(f"the pattern failed: {error!r}") from error


def _fusion(name: str, result: Expression, answer: Any) -> Fusion:
    """Turns the answer of a user's `match`, a function and its arguments, into a `Fusion`."""
    if not (isinstance(answer, tuple | list) and answer and callable(answer[0])):
        _refuse(name, TypeError("match must give None, or a tuple of a function and its arguments"))
    function, *arguments = answer
    operands = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Expression)]
    accounted = None if any(operand is result for operand in operands) else _accounted(result, operands)
    if accounted is None:
        raise Refusal("the result depends on a tensor that the pattern does not pass to its function")
    replaces, deduced = accounted

    def replacement(*tensors: Tensor) -> Tensor:
        cast = iter([tensor.to(operand.dtype) for tensor, operand in zip(tensors, operands, strict=True)])
        return function(*pytree.tree_map(lambda leaf: next(cast) if isinstance(leaf, Expression) else leaf, arguments))

    def call(tensors: list[Any]) -> Any:
        _try_out(name, replacement, list(map(example, tensors)), operands, result)
        return tensors[0].tracer.create_proxy("call_function", replacement, tuple(tensors), {})

    replacement.__name__ = replacement.__qualname__ = f"fused_{name}"
    return Fusion(
        root=result._term,
        axes=result._axes,
        function=call,
        operands=[Operand(operand._term, operand._axes, as_is=True) for operand in operands],
        dtype=min((result.dtype, *(op.outputs[0].dtype for op in replaces)), key=lambda dtype: dtype.itemsize),
        replaces=replaces,
        deduced=deduced,
        detail=getattr(function, "__name__", name),
    )


def _accounted(part: Expression, operands: list[Expression]) -> tuple[list[Op], list[Term]] | None:
    """The ops between the operands and `part`, and the further reads of operands. None if that leaves a tensor out."""
    if any(operand is part for operand in operands):
        return [], []
    if part in operands:
        return [], [part._term]
    for op, inputs in part._readings:
        inner = [found for source in inputs if (found := _accounted(source, operands)) is not None]
        if len(inner) == len(inputs) and operands:
            return [op, *(own for ops, _ in inner for own in ops)], [term for _, terms in inner for term in terms]
    return None


def _try_out(
    name: str, function: Callable[..., Any], examples: list[Tensor], operands: list[Expression], wanted: Expression
) -> None:
    """Runs the user's function on fake tensors, and declines what would fail inside inductor or lose a gradient."""
    differentiable = wanted._term.value.requires_grad
    with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        tensors = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in examples]
        trained = [x.requires_grad_() for x, operand in zip(tensors, operands, strict=True) if operand.requires_grad]
        try:
            result = function(*tensors)
            if not isinstance(result, Tensor):
                raise TypeError(f"its function must give a tensor, not {type(result).__name__}")
        except Exception as error:
            _refuse(name, error)
        touched = any(autograd.version(tensor) or autograd.share_storage(result, tensor) for tensor in tensors)
        require(not touched, "its function must give a new tensor, and write to none")
        alike = list(map(symbolic.hint, result.shape)) == wanted._hints and result.dtype == wanted.dtype
        require(alike, f"its function gives {result.dtype} {list(result.shape)}, unlike eager")
        try:
            if differentiable:
                torch.autograd.grad(result, trained, torch.empty_like(result))
        except (RuntimeError, ValueError) as error:
            raise Refusal(f"its function lacks a gradient: {str(error).partition('. ')[0]}") from error
