"""How a match gives up."""

from __future__ import annotations

from typing import TypeVar

import torch

from fusepass._torch.precision import FLOATS

T = TypeVar("T")


class Refusal(Exception):
    """A site will not fuse. The message is the reason that its user reads."""


class FallbackWarning(RuntimeWarning):
    """fusepass or a user's pattern failed, and the work was left to inductor."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def found(answer: T | None, reason: str) -> T:
    """What a query found; its None is a refusal."""
    if answer is None:
        raise Refusal(reason)
    return answer


def require_float(dtype: torch.dtype) -> None:
    require(dtype in FLOATS, f"{dtype} is not supported: only float32, bfloat16 and float16 are")
