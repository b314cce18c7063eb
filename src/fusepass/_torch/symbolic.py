"""Symbolic sizes and numbers: their values, their formulas and the guards on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def comes_from_an_argument(number: Any) -> bool:
    """Whether a symbolic number depends on a float that the compiled function was given, and not on an attribute."""
    from torch._dynamo.source import AttrSource

    def is_attribute(source: Any) -> bool:
        return source is not None and (isinstance(source, AttrSource) or is_attribute(getattr(source, "base", None)))

    floats = (symbol for symbol in number.node.expr.free_symbols if not symbol.is_integer)
    return any(not all(map(is_attribute, number.node.shape_env.var_to_sources.get(symbol, ()))) for symbol in floats)


def hint(number: Any) -> Any:
    """The value that a symbolic number has in the call being compiled; None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def evaluated(number: Any, resize: Callable[[int], int]) -> Any:
    """The value that a symbolic size would have if each of its symbols were `resize` of its present value."""
    if not isinstance(number, torch.SymInt):
        return hint(number)
    node: Any = number.node
    formula, present = node.expr, node.shape_env.backed_var_to_val
    return int(formula.xreplace({symbol: resize(int(present[symbol])) for symbol in formula.free_symbols}))


def guarded(number: Any) -> Any:
    """The number as a plain one. In code that Dynamo traces it may be symbolic, and then gets a guard."""
    if not torch.compiler.is_dynamo_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def is_settled(condition: Any) -> bool:
    """Whether a bool or a SymBool is the same for all the sizes that the graph may get."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition) or statically_known_true(torch.sym_not(condition))


def may_be_guarded(condition: Any) -> bool:
    """Whether a guard on this condition is both needed and allowed.

    It is not needed if the condition is settled. It would raise if it narrowed a declared range, or left a size one
    value.
    """
    from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

    if is_settled(condition):
        return False
    formula, sizes = condition.node.expr, condition.node.shape_env
    for tracked in sizes.tracked_fakes or ():
        limits = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, limit in zip(getattr(tracked.fake, "shape", ()), limits, strict=False):
            declared = isinstance(size, torch.SymInt) and isinstance(limit, StrictMinMaxConstraint)
            if declared and size.node.expr.free_symbols & formula.free_symbols:
                return False
    (symbol, *others), bounds = formula.free_symbols, sizes.var_to_range
    if others or "Mod(" in str(formula):
        return True
    present = int(sizes.backed_var_to_val[symbol])
    neighbours = (size for size in (present - 1, present + 1) if size in bounds[symbol])
    return any(bool(formula.subs(symbol, size)) == hint(condition) for size in neighbours)


def size_guards() -> list[Any]:
    """The live list of the guards on sizes of the frame that is being compiled. Each has an `expr`."""
    from torch._guards import TracingContext

    sizes = getattr(getattr(TracingContext.try_get(), "fake_mode", None), "shape_env", None)
    return sizes.guards if sizes else []


def hint_if_bounded(size: Any) -> Any:
    """A size's present value if it has a maximum, as from `mark_dynamic`, and otherwise the size as it is.

    A guard that narrowed such a range would raise.
    """
    symbolic = isinstance(size, torch.SymInt)
    return hint(size) if symbolic and size.node.shape_env.bound_sympy(size.node.expr).upper.is_Integer else size


def expression(number: Any) -> Any:
    """A symbolic number's sympy expression, which can be compared without a guard. A plain one stays as it is."""
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else number


def depends_on_data(value: Any) -> bool:
    """Whether a tensor in this nested value has a size that is only known at run time."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return any(isinstance(leaf, torch.Tensor) and free_unbacked_symbols(leaf) for leaf in tree_leaves(value))
