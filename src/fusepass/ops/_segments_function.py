"""`segment_index`, `fused_modulate_` and `fused_gate_add_`: the checks in front of the op."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusepass._torch import autograd, fake_tensor
from fusepass.kernels.segments.spec import ROUNDINGS, Operands, Segment, Spec
from fusepass.ops import _segments
from fusepass.ops._checks import check_can_run, check_dense, check_float, is_integer
from fusepass.ops._snapshot import snapshot

_MOST_INDICES = 64
_made: WeakIdKeyDictionary = WeakIdKeyDictionary()  # an index from segment_index: its version and its highest row


def segment_index(rows: int, segments: Iterable[Iterable[int]], device: torch.device | str | int) -> Tensor:
    """Each row's table row, as int32 [rows].

    Args:
        rows: how many rows there are.
        segments: (start, stop, table row) for each. They must be in order and cover every row once; some may be empty.
        device: where the result is to be.

    Returns:
        The same tensor object for the same arguments, among the 64 last used. Do not write to it.
    """
    if not _is_count(rows):
        raise ValueError(f"rows must be an integer that is not negative, not {rows!r}")
    checked = _checked_segments(rows, segments)
    if torch.compiler.is_compiling() or fake_tensor.in_fake_mode():  # a tensor without values must not be kept
        return _filled(rows, checked, device)
    key = int(rows), tuple((int(start), int(stop), int(row)) for start, stop, row in checked), _numbered(device)
    if key[2].type == "cuda" and torch.cuda.is_current_stream_capturing():  # it would only be filled by a replay
        return _filled(*key)
    if _highest_row(_cached(*key)) is None:  # the caller has written to it
        _cached.cache_clear()
    return _cached(*key)


def _is_count(number: Any) -> bool:
    is_integral = is_integer(number) or isinstance(number, numbers.Integral)  # such as numpy's
    return is_integral and not isinstance(number, bool) and number >= 0


def _is_sequence(items: Any) -> bool:
    return items.ndim > 0 if isinstance(items, Tensor) else isinstance(items, Iterable)


def _checked_segments(rows: int, segments: Any) -> list[Segment]:
    if not _is_sequence(segments):
        raise TypeError(f"segments must be a sequence of (start, stop, table row), not {type(segments).__name__}")
    checked, end = [], 0
    for at, segment in enumerate(segments):
        parts = tuple(segment) if _is_sequence(segment) else ()
        if len(parts) != 3 or not all(_is_count(abs(part) if is_integer(part) else part) for part in parts):
            raise ValueError(f"segment {at} must be three integers (start, stop, table row), not {segment!r}")
        start, stop, row = parts
        if start != end or stop < start:
            raise ValueError(f"segments must be ordered, contiguous: segment {at} is {parts}, after {end} rows")
        if not 0 <= row < 2**31:
            raise ValueError(f"segment {at} has table row {row}, which must be from 0 to 2³¹ − 1")
        checked.append((start, stop, row))
        end = stop
    if end != rows:
        raise ValueError(f"segments must be ordered, contiguous and cover all {rows} rows, and they end at {end}")
    return checked


def _numbered(device: Any) -> torch.device:
    """The device, with its number if it is a GPU."""
    try:
        named = _available(torch.device(device))
    except TypeError:
        raise TypeError(f"device must be a torch.device, a string or a GPU's number, not {device!r}") from None
    except (RuntimeError, AssertionError, ImportError) as error:  # by what torch lacks for it
        raise ValueError(f"device must be one that this machine has, not {device!r}") from error
    return torch.device("cuda", torch.cuda.current_device()) if named.type == "cuda" and named.index is None else named


@functools.cache
def _available(device: torch.device) -> torch.device:
    """The device, if this machine has it. Otherwise it raises."""
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(f"there are {torch.cuda.device_count()} CUDA devices")
    torch.empty(0, device=device)
    return device


def _filled(rows: int, segments: Iterable[Segment], device: Any) -> Tensor:
    index = torch.empty(rows, dtype=torch.int32, device=device)
    for start, stop, row in segments:
        index[start:stop].fill_(row)
    return index


@functools.lru_cache(maxsize=_MOST_INDICES)
def _cached(rows: int, segments: tuple[Segment, ...], device: torch.device) -> Tensor:
    """The shared index. Its copy is synchronous, so any stream may read it."""
    with torch.inference_mode(False):  # autograd could not save an inference tensor
        index = _filled(rows, segments, "cpu").to(device)
    _made[index] = autograd.version(index), max((row for start, stop, row in segments if start < stop), default=0)
    return index


def _highest_row(index: Tensor) -> int | None:
    """The highest table row in an index, if that is known without waiting for the GPU."""
    version, highest = _made.get(index, (None, None))
    return highest if version is not None and version == autograd.version(index) else None


def fused_modulate_(x: Tensor, shift: Tensor, scale: Tensor, row_index: Tensor) -> Tensor:
    """`x.mul_(1 + scale[row_index].to(x.dtype)).add_(shift[row_index].to(x.dtype))`, bit for bit, in one launch.

    Args:
        x: [S, H] or [B, S, H], with any strides. It is written in place, and autograd sees that.
        shift, scale: [T, H], or [B, T, H] for a table for each batch item. Their dtypes need not be x's.
        row_index: each row's table row, as int32 or int64 [S] or [B, S]. `segment_index` makes one.

    Returns:
        x.
    """
    _check("fused_modulate_", {"x": x}, {"scale": scale, "shift": shift}, row_index)
    r = ROUNDINGS[x.dtype]
    steps = {"shifts": 1, "scale_steps": f"{r}1{r}", "product_steps": r, "shift_steps": r}
    return _update(x, "x", Operands(x, None, [scale], [shift], index=row_index), steps)


def fused_gate_add_(residual: Tensor, update: Tensor, gate: Tensor, row_index: Tensor) -> Tensor:
    """`residual.addcmul_(update, gate[row_index].to(residual.dtype))`, bit for bit, in one launch.

    Args:
        residual: [S, H] or [B, S, H], with any strides. It is written in place, and autograd sees that.
        update: of the same shape and dtype.
        gate: [T, H], or [B, T, H] for a table for each batch item. Its dtype need not be the residual's.
        row_index: each row's table row, as int32 or int64 [S] or [B, S]. `segment_index` makes one.

    Returns:
        residual.
    """
    _check("fused_gate_add_", {"residual": residual, "update": update}, {"gate": gate}, row_index)
    steps = {"addend": True, "fused": True, "scale_steps": ROUNDINGS[residual.dtype]}
    return _update(residual, "addend", Operands(update, residual, [gate], [], index=row_index), steps)


def _update(target: Tensor, name: str, operands: Operands, steps: dict[str, Any]) -> Tensor:
    """Runs the op in place on `target`, which is the operand called `name`."""
    settings = {"order": tuple(range(target.ndim)), "choice": "index", **steps}
    differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands.flat())
    if differentiable:  # as in eager, the backward reads neither the caller's tables nor its index
        scales, shifts = ([snapshot(table) for table in tables] for tables in (operands.scales, operands.shifts))
        operands = operands._replace(scales=scales, shifts=shifts, index=snapshot(operands.index))
    if differentiable or torch.compiler.is_compiling():  # graph/rewrite/overwriting.py says why
        spec = Spec(target.dtype, **settings, gaps=name, overwritten=operands.x is target)
        return target.copy_(_segments.call(operands, spec, []))
    spec = Spec(target.dtype, **settings, gaps="target", updated=(name,))
    _segments.call_into(operands._replace(**{name: None}), target, spec, [])  # type: ignore[arg-type]
    return target


def _check(function: str, rows: dict[str, Any], tables: dict[str, Any], index: Any) -> None:
    """Checks the arguments of a direct function. The first of `rows` is the target."""
    first, x = next(iter(rows.items()))
    for name, tensor in (rows | tables).items():
        check_dense(name, tensor, first, x)
        check_float(name, tensor)
    check_dense("row_index", index, first, x)
    if x.ndim not in (2, 3):
        raise ValueError(f"{first} must be [rows, channels] or [batch, rows, channels], not {list(x.shape)}")
    for name, tensor in rows.items():
        if tensor.shape != x.shape:
            raise ValueError(f"{name} must have {first}'s shape {list(x.shape)}, not {list(tensor.shape)}")
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} must have {first}'s dtype {x.dtype}, not {tensor.dtype}")
    batches = [(), (1,), x.shape[:1]] if x.ndim == 3 else [()]
    table = next(iter(tables.values()))
    for name, tensor in tables.items():
        if tensor.ndim < 2 or tensor.shape[:-2] not in batches or tensor.shape[-1] != x.shape[-1]:
            wanted = f"[table rows, {x.shape[-1]}]" + (", with or without the batch" if x.ndim == 3 else "")
            raise ValueError(f"{name} must be {wanted}, not {list(tensor.shape)}, for {first} of shape {list(x.shape)}")
        if tensor.shape[-2] != table.shape[-2]:
            raise ValueError(f"{name} has {tensor.shape[-2]} table rows, and {next(iter(tables))} {table.shape[-2]}")
        if not tensor.shape[-2] and x.numel():
            raise ValueError(f"{name} has no table rows")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"row_index must be int32 or int64, not {index.dtype}")
    if not index.ndim or index.shape[:-1] not in batches or index.shape[-1] != x.shape[-2]:
        wanted = f"an entry for each of {x.shape[-2]} rows, for {first} of shape {list(x.shape)}"
        raise ValueError(f"row_index must have {wanted}, not shape {list(index.shape)}")
    check_can_run(function, first, x)
    if not torch.compiler.is_compiling():
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (rows | tables).values()):
            _check_recordable(first, x)
        _check_values(first, x, index, next(iter(tables)), table.shape[-2])


def _check_recordable(name: str, x: Tensor) -> None:
    """Raises if autograd would refuse the write, which it would only do after the launch."""
    base = autograd.base_of(x)
    if autograd.is_read_only_view(x):
        what = "a view from `chunk`, `unbind` or the like, or one made without gradients"
    elif x.requires_grad and (x.is_leaf or (base is not None and base.is_leaf)):
        what = "a leaf that requires a gradient, or a view of one"
    else:
        return
    raise RuntimeError(f"{name} cannot be written in place, since it is {what}: clone it first")


def _check_values(name: str, x: Tensor, index: Tensor, table: str, count: int) -> None:
    """Raises if x cannot be written in place, or if the index is known to be outside the table."""
    if not x.numel():
        return
    if _may_overlap(x):
        raise ValueError(f"{name} cannot be written in place, since its elements share memory: clone it first")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name} is an inference tensor, and cannot be written outside inference mode")
    highest = _highest_row(index)
    is_readable = index.is_cpu and fake_tensor.is_real(index)
    for row in [highest] if highest is not None else map(int, index.aminmax()) if is_readable else []:
        if not 0 <= row < count:
            raise ValueError(f"row_index holds table row {row}, and {table} has rows 0 to {count - 1}")


def _may_overlap(x: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
