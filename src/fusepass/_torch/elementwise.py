"""Elementwise ops of our own inside the kernels that inductor generates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

_INTEGERS = {2: (torch.int16, "h"), 4: (torch.int32, "r")}  # by their bytes, with the asm constraint for a register


class Value(NamedTuple):
    """One element in a generated kernel. Inductor holds it in fp32, and left alone would not round it to its dtype."""

    held: Any
    dtype: torch.dtype
    is_rounded: bool = False

    @staticmethod
    def of_bits(bits: Any, dtype: torch.dtype) -> "Value":
        return Value(_ops().to_dtype_bitcast(bits, dtype, _INTEGERS[dtype.itemsize][0]), dtype, is_rounded=True)

    def bits(self) -> Any:
        return _ops().to_dtype_bitcast(self.held, _INTEGERS[self.dtype.itemsize][0], self.dtype)

    def rounded(self) -> Any:
        is_exact = self.is_rounded or self.dtype == torch.float32
        return self.held if is_exact else Value.of_bits(self.bits(), self.dtype).held

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else Value(_ops().to_dtype(self.rounded(), dtype), dtype)


def ptx(code: str, values: Sequence[Value]) -> Value:
    """The result of PTX code that reads these values of one dtype as $1, $2, ... and writes $0."""
    integer, register = _INTEGERS[values[0].dtype.itemsize]
    constraints = ",".join([f"={register}", *register * len(values)])
    bits = _ops().inline_asm_elementwise(*map(Value.bits, values), asm=code, constraints=constraints, dtype=integer)
    return Value.of_bits(bits, values[0].dtype)


def generate_with(op: OpOverload, element: Callable[..., Value]) -> None:
    """Has inductor generate `op(tensors, *others)` as `element(values, *others)`, and fuse it as one of its own.

    The tensors have one shape, and the last argument is the result's dtype. Off a GPU, inductor calls the op.
    AOTAutograd may compute the op again in a backward, as it may torch's elementwise ops.
    """
    from torch._functorch import partitioners
    from torch._inductor import ir, lowering

    def lower(tensors: list[Any], *others: Any) -> Any:
        device, loaders = tensors[0].get_device(), [(tensor.make_loader(), tensor.get_dtype()) for tensor in tensors]
        if device.type != "cuda":
            return lowering.fallback_handler(op, add_to_fallback_set=False)(tensors, *others)

        def at(index: Any) -> Any:
            return element([Value(load(index), dtype) for load, dtype in loaders], *others).rounded()

        return ir.Pointwise.create(device=device, dtype=others[-1], inner_fn=at, ranges=tensors[0].get_size())

    lowering.lowerings[op] = lower
    partitioners.pointwise_ops().append(op.overloadpacket)  # a cached list


def _ops() -> Any:
    from torch._inductor.virtualized import ops

    return ops
