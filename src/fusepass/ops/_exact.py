"""Elementwise arithmetic that inductor fuses into its own kernels, but that keeps eager's bits.

Inductor computes in fp32 across casts, and Triton makes one fma of a product and a sum. Here each operand and the
result are really rounded, and the arithmetic is a PTX instruction that no compiler merges with another.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusepass._torch import elementwise
from fusepass._torch.elementwise import Value

_EAGER: dict[str, Callable[..., Tensor]] = {
    "cast": lambda a: a,
    "increment": lambda a: a + 1,
    "add": torch.add,
    "mul": torch.mul,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
}
# Each is an fma, since sm_80 has no other arithmetic in bfloat16. Adding -0 keeps the sign of a zero.
_FMA_OPERANDS = {"increment": "$1, one, one", "add": "$1, one, $2", "mul": "$1, $2, minus_zero", "fma": "$1, $2, $3"}
_PTX_TYPES = {torch.bfloat16: ("bf16", 0x3F80), torch.float16: ("f16", 0x3C00), torch.float32: ("f32", 0x3F800000)}


def exact(name: str, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One of `_EAGER`'s operations in fp32, rounded to `dtype`. The operands have one shape, and get no gradients."""
    _introduce_to_inductor()
    return _EXACT(list(operands), name, dtype)


def _run(operands: list[Tensor], name: str, dtype: torch.dtype) -> Tensor:
    return _fake(operands, name, dtype).copy_(_EAGER[name](*(operand.float() for operand in operands)))


def _fake(operands: list[Tensor], name: str, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(operands[0], dtype=dtype)


def _element(operands: list[Value], name: str, dtype: torch.dtype) -> Value:
    """The operation in a kernel. A sum or product of two 16-bit numbers has the same bits in their own type."""
    if name == "cast":
        return operands[0].to(dtype)
    working = dtype if name != "fma" and all(operand.dtype == dtype for operand in operands) else torch.float32
    (kind, one), bits = _PTX_TYPES[working], 8 * working.itemsize
    constants = f".reg .b{bits} one, minus_zero; mov.b{bits} one, {one:#x}; mov.b{bits} minus_zero, {1 << bits - 1:#x};"
    code = f"{{ {constants} fma.rn.{kind} $0, {_FMA_OPERANDS[name]}; }}"
    return elementwise.ptx(code, [operand.to(working) for operand in operands]).to(dtype)


@functools.cache
def _introduce_to_inductor() -> None:
    elementwise.generate_with(_EXACT, _element)


_LIBRARY = torch.library.Library("fusepass", "FRAGMENT")
_LIBRARY.define(
    "exact(Tensor[] operands, str name, ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.pointwise, torch.Tag.flexible_layout],
)
_LIBRARY.impl("exact", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fusepass::exact", _fake, lib=_LIBRARY)
_EXACT = torch.ops.fusepass.exact.default
