"""Forms as strings, which is how an op can take them."""

from __future__ import annotations

import ast
import dataclasses
import functools
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def spelled(dtype: torch.dtype, **fields: Any) -> str:
    """The other fields are numbers, strings and tuples of them. Dynamo can trace this."""
    spell = _spell if torch.compiler.is_compiling() else _remembered
    return spell(dtype, **fields)


def _spell(dtype: torch.dtype, **fields: Any) -> str:
    return f"{dtype}:{tuple(fields.items())}"


_remembered = functools.lru_cache(maxsize=1024, typed=True)(_spell)


@functools.cache
def parsed(kind: type[T], form: str) -> T:
    dtype, _, fields = form.partition(":")
    return kind(dtype=getattr(torch, dtype.removeprefix("torch.")), **dict(ast.literal_eval(fields)))  # type: ignore[call-arg]


@functools.cache
def changed(form: T, **fields: Any) -> T:
    """Always the same object, as programs need."""
    return dataclasses.replace(form, **fields)  # type: ignore[type-var]
