"""Runs compiled-mode Triton kernels on CPU tensors, and mends what Triton's interpreter gets wrong.

Every patch lasts for one launch, so `TRITON_INTERPRET` need not be set and GPU kernels in the same process
still compile. This is the only module that touches the interpreter's internals.
"""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

_LOCK = threading.Lock()  # the interpreter keeps its program id, and its patches, in globals

_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {  # by first word; each works on fp32, and gives it
    "rcp.approx.ftz.f32": np.reciprocal,
    "tanh.approx.f32": np.tanh,
    "mov.b32": np.copy,
    "shl.b32": np.copy,  # it widens bf16
}


def interpret(kernel: JITFunction, grid: tuple[int, ...], args: tuple[Any, ...]) -> None:
    """Runs one launch of an ordinary `@triton.jit` kernel on CPU tensors."""
    with _LOCK, _mended(), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")  # numpy's, for a maximum that is rightly NaN
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=False)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> InterpretedFunction:
    return InterpretedFunction(function)


def _widen(handle: TensorHandle) -> TensorHandle:
    """bf16 as fp32, and anything else as it is. The interpreter holds bf16 as integers, and would compute on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(data: np.ndarray) -> TensorHandle:
    bits = data.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(data), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def _fma(a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
    """a · b + c, rounded once. The fp64 sum is first made odd where it is inexact, so that no false tie arises."""
    product, addend = a.data.astype(np.float64) * b.data, c.data.astype(np.float64)
    total = product + addend
    lost = (product - (total - (total - product))) + (addend - (total - product))
    inexact_and_even = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    odd = np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return TensorHandle(odd.astype(np.float32), tl.float32)


def _dot(a: TensorHandle, b: TensorHandle, total: TensorHandle) -> TensorHandle:
    """total + a @ b, rounded once.

    In fp32, numpy would round equal rows differently by their place, as no tensor core does.
    """
    product = np.matmul(_widen(a).data.astype(np.float64), _widen(b).data.astype(np.float64))
    return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


@contextmanager
def _mended() -> Iterator[None]:
    """Patches the interpreter to round as a GPU does, and to accept what the compiler accepts."""
    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    patch_tensor = interpreter._patch_lang_tensor

    def cast_impl(self: Any, source: TensorHandle, dtype: Any) -> TensorHandle:
        if dtype.scalar == tl.bfloat16:
            return _round_to_bfloat16(_widen(source).data)
        return cast(self, _widen(source), dtype)

    def binary_op(self: Any, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        if left.dtype.scalar != tl.bfloat16:
            plain = binary(self, left, right, op)  # Triton 3.9 cannot mask with a comparison of its operands' type
            return TensorHandle(plain.data, tl.int1) if plain.data.dtype == np.bool_ else plain
        result = op(_widen(left).data, _widen(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _round_to_bfloat16(result)

    def inline_asm(asm: str, constraints: str, args: list[Any], *rest: Any, **options: Any) -> tl.tensor:
        result = _INSTRUCTIONS[asm.split()[0]](*(_widen(arg.handle).data for arg in args))
        return tl.tensor(TensorHandle(result, tl.float32), args[0].type.with_element_ty(tl.float32))

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def defer_to_tensors(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda self, other: NotImplemented if isinstance(other, tl.tensor) else operator(self, other)

    builder_patches = {
        "cast_impl": cast_impl,
        "binary_op": binary_op,
        "create_dot": lambda self, a, b, total, *precision: _dot(a, b, total),
        "create_fma": lambda self, a, b, c: _fma(a, b, c),
        "create_maxnumf": lambda self, a, b: self.binary_op(a, b, np.fmax),  # a GPU's maximum skips NaN
        "create_minnumf": lambda self, a, b: self.binary_op(a, b, np.fmin),
        "get_bf16": lambda self, value: _round_to_bfloat16(np.array([value])),
    }
    # The overflow checks take a third of the time, and end in an assert that the interpreter drops.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(interpreter.interpreter_builder, "options", options))
        for name, replacement in builder_patches.items():
            stack.enter_context(mock.patch.object(InterpreterBuilder, name, replacement, create=True))
        for name in ("__add__", "__sub__", "__mul__", "__truediv__"):  # or constant + tensor would be a constant
            stack.enter_context(mock.patch.object(tl.constexpr, name, defer_to_tensors(getattr(tl.constexpr, name))))
        stack.enter_context(mock.patch.object(tl.constexpr, "__rmod__", lambda c, other: other % c.value, create=True))
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_lang_tensor))
        stack.enter_context(mock.patch.object(tl, "inline_asm_elementwise", inline_asm))
        for kind in (JITFunction, InterpretedFunction):  # under TRITON_INTERPRET, `triton.jit` makes the second
            stack.enter_context(mock.patch.object(kind, "__call__", _call_helper))
        # tl.sum and its kin are written against tl.core, which a launch does not patch by itself.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        yield


def _call_helper(helper: JITFunction, *args: Any, **kwargs: Any) -> Any:
    """Calls a `@triton.jit` function from inside an interpreted kernel."""
    return _interpreted(helper.fn).rewrite()(*map(_with_attributes, args), **kwargs)


def _with_attributes(arg: Any) -> Any:
    """Unwraps a constant dataclass. The compiler looks attributes up on its value, and the interpreter does not."""
    return arg.value if isinstance(arg, tl.constexpr) and dataclasses.is_dataclass(arg.value) else arg
