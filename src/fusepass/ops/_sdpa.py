"""The call of SDPA that a site is lowered to. It ignores autocast, which may be on where the site ends and not within.

torch keys cuDNN's backward plans by the layouts of q, k and v alone, so a later gradient with other strides is read as
if it had the first one's. A misaligned one crashes the kernel. Each gradient is therefore given the result's strides.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fusepass._torch import compiler, fake_tensor
from fusepass.ops._library import define_composite


def _may_be_misaligned(gradient: Tensor) -> bool:
    """Whether it may not start at a multiple of 16 bytes, which another library's memory can do at offset 0.

    Compiled autograd cannot read an offset.
    """
    if torch.compiler.is_dynamo_compiling():
        return True
    if fake_tensor.has_address(gradient):
        return bool(gradient.data_ptr() % 16)
    return bool(gradient.storage_offset() * gradient.element_size() % 16)


def _with_strides(strides: tuple[int, ...], gradient: Tensor | None) -> Tensor | None:
    """The hook: gives the gradient aligned and with these strides, as a copy if need be."""
    if gradient is None:
        return None
    if _may_be_misaligned(gradient) or gradient.stride() != strides:
        gradient = gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
    return gradient if fake_tensor.is_real(gradient) else compiler.pin_strides(gradient)


def _call(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, scale: float, grouped: bool) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        result = F.scaled_dot_product_attention(q, k, v, None, dropout, causal, scale=scale, enable_gqa=grouped)
    if result.requires_grad:
        result.register_hook(functools.partial(_with_strides, result.stride()))
    return result


call = define_composite(
    "sdpa(Tensor q, Tensor k, Tensor v, float dropout, bool causal, float scale, bool grouped) -> Tensor", _call
)
