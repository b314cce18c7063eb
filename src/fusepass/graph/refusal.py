"""How a match gives up: it raises `Refusal`, and the driver puts the reason in the report."""

from typing import TypeVar

import torch

from fusepass._torch.precision import FLOATS

T = TypeVar("T")


class Refusal(Exception):
    """A site will not fuse. The message is the reason that its user reads."""


class Superseded(Refusal):
    """Another attempt of the pattern does the same site better. The user is told nothing of this one."""


class FallbackWarning(RuntimeWarning):
    """fusepass or a user's pattern failed, and the work was left to inductor."""


def require(condition: object, reason: str) -> None:
    """Declines the site, for this reason, unless the condition holds."""
    if not condition:
        raise Refusal(reason)


def found(answer: T | None, reason: str) -> T:
    """Gives a query's answer, or declines the site if that is None."""
    if answer is None:
        raise Refusal(reason)
    return answer


def require_float(dtype: torch.dtype) -> None:
    require(dtype in FLOATS, f"{dtype} is not supported: only float32, bfloat16 and float16 are")
