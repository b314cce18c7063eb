"""`fusepass.ops.var_mean`: the checks in front of the op."""

import math
from collections.abc import Sequence

from torch import Tensor

from fusepass._torch import symbolic
from fusepass.kernels.var_mean.spec import Spec
from fusepass.ops import _var_mean
from fusepass.ops._checks import check_can_run, check_dense, check_float, is_integer


def var_mean(
    x: Tensor, dim: int | Sequence[int] | None = None, *, correction: float = 1, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, as `torch.var_mean` gives them. It is differentiable.

    Args:
        x: of any shape and strides. It is read once and never copied.
        dim: the axes to reduce. None, or an empty sequence, reduces all.
        correction: the sum of squares is divided by max(0, n − correction).
        keepdim: whether the reduced axes stay, with size 1.

    Returns:
        The variance and the mean, in x's dtype. Over no elements, both are NaN.
    """
    check_dense("x", x, "x", x)
    check_float("x", x)
    given = [] if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    rank = max(x.ndim, 1)
    for axis in given:
        if not is_integer(axis):
            raise TypeError(f"dim must be an integer, a sequence of them or None, not {dim!r}")
        if not -rank <= axis < rank:  # type: ignore[operator]
            raise ValueError(f"dim must be from {-rank} to {rank - 1} for x of shape {list(x.shape)}, not {axis}")
    named = [symbolic.guarded(axis) % rank for axis in given]
    dims = [axis for axis in range(rank) if not given or axis in named]
    if given and len(dims) < len(given):
        raise ValueError(f"dim names an axis twice: {dim!r}")
    if isinstance(correction, bool) or not isinstance(correction, int | float):
        raise TypeError(f"correction must be a number, not {correction!r}")
    if not math.isfinite(symbolic.guarded(correction)):
        raise ValueError(f"correction must be finite, not {correction}")
    if not isinstance(keepdim, bool):
        raise TypeError(f"keepdim must be True or False, not {keepdim!r}")
    check_can_run("var_mean", "x", x)
    return _var_mean.call(x, Spec(tuple(dims[: x.ndim]), keepdim, correction, root=False, dtype=x.dtype))
