"""Carries a fusion's spec through an op's schema, as a string that reads like the call that made it."""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
from typing import Any, TypeVar

import torch

from fusepass._torch import symbolic

T = TypeVar("T")


def encode(spec: Any) -> str:
    """A spec's fields are dtypes, plain constants, and tuples or named tuples of those. Dynamo can trace this."""
    return ", ".join([f"{field.name}={_literal(getattr(spec, field.name))}" for field in dataclasses.fields(spec)])


def _literal(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{symbolic.guarded(value)}"
    if not isinstance(value, tuple):
        return f"'{value}'" if isinstance(value, str) else f"{value}"
    name = type(value).__name__ if hasattr(value, "_fields") else ""
    return f"{name}({''.join([f'{_literal(item)},' for item in value])})"


@functools.cache
def decode(kind: type[T], encoded: str) -> T:
    """The spec of this class that was encoded. It is the same object each time, so launch plans find it quickly."""

    def read(node: Any) -> Any:
        match node:
            case ast.Attribute(attr=dtype):
                return getattr(torch, dtype)
            case ast.Name(id=name):  # inf or nan
                return float(name)
            case ast.UnaryOp(op=ast.USub(), operand=number):
                return -read(number)
            case ast.Tuple(elts=items):
                return tuple(map(read, items))
            case ast.Call(func=ast.Name(id=name), args=items):
                return getattr(sys.modules[kind.__module__], name)._make(map(read, items))
        return ast.literal_eval(node)

    call: Any = ast.parse(f"Spec({encoded})", mode="eval").body
    return kind(**{field.arg: read(field.value) for field in call.keywords})


@functools.cache
def changed(spec: T, **fields: Any) -> T:
    """A copy of a decoded spec with other values in these fields. It too is the same object each time."""
    return dataclasses.replace(spec, **fields)  # type: ignore[type-var]
