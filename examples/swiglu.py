"""A pattern of your own, silu(gate) · up. Importing this file adds it. Without a GPU, set TRITON_INTERPRET=1."""

import torch
import triton
import triton.language as tl

import fusepass


@triton.jit
def kernel(gate, up, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < count).to(tl.float32)
    u = tl.load(up + at, at < count).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * u, at < count)


@torch.library.custom_op("example::swiglu", mutates_args=())
def swiglu_op(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = gate.new_empty(gate.shape)
    with torch.cuda.device_of(out):
        kernel[(triton.cdiv(out.numel(), 1024),)](gate.contiguous(), up.contiguous(), out, out.numel(), BLOCK=1024)
    return out


def backward(ctx, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = (tensor.float() for tensor in ctx.saved_tensors)
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


swiglu_op.register_fake(lambda gate, up: gate.new_empty(gate.shape))
swiglu_op.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return swiglu_op(*torch.broadcast_tensors(gate, up))


def match(result: fusepass.Expression) -> tuple | None:
    factors = result.arguments("mul", "self", "other")
    if factors and isinstance(factors[1], fusepass.Expression):
        for activated, up in (factors, factors[::-1]):
            if found := activated.arguments("silu", "self"):
                (gate,) = found
                result.require(gate.dtype == up.dtype, "the gate and the values differ in dtype")
                return swiglu, gate, up
    return None


fusepass.register_pattern("swiglu", "mul", match)
