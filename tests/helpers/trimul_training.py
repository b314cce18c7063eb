"""TriMul's gradients against eager's, and the forms that have a backward."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fusepass import ops
from fusepass.kernels.trimul.reference import reference
from helpers.blocks import C, H, finish, outgoing, pair, sides, with_ending, with_sides
from helpers.support import (
    DEVICE,
    FLOOR,
    FP16,
    FP32,
    assert_as_accurate,
)

OUT, FRONT = "outgoing, gate last", "outgoing, up to the product"


def gradients(function, given, seed, wanted=None):
    """By name. A residual that is x stays x."""
    wanted = wanted or [name for name in given if name != "mask"]
    leaves = {id(tensor): tensor.detach().requires_grad_(name in wanted) for name, tensor in given.items()}
    given = {name: leaves[id(tensor)] for name, tensor in given.items()}
    with torch.enable_grad():
        result = function(given)
        found = torch.autograd.grad(result, [given[name] for name in wanted], seed.to(result.dtype))
    return dict(zip(wanted, found, strict=True))


class InTF32(TorchDispatchMode):
    """Rounds the operands of float32 products as tensor cores do. A CPU, or a small product, would not."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm") and args[-1].dtype == FP32:
            rounded = (((t.view(torch.int32) + 0x1000) & -0x2000).view(FP32).where(t == t, t) for t in args[-2:])
            args = *args[:-2], *rounded
        return func(*args, **kwargs or {})


def _ours_eagers_and_true(given, precision, wanted, seed, form):
    seed = torch.randn(given["x"].shape, device=DEVICE).to(given["x"].dtype) if seed is None else seed
    ours = gradients(lambda given: ops.trimul(**given, **form, precision=precision), given, seed, wanted)
    wide = {id(tensor): tensor.double() for tensor in given.values()}
    versions = given, {name: wide[id(tensor)] for name, tensor in given.items()}
    with InTF32() if precision == "high" else nullcontext():
        eager, truth = (gradients(partial(reference, **form), version, seed, wanted) for version in versions)
    return ours, eager, truth


def check_gradients(given, precision=None, wanted=None, seed=None, **form):
    """`given` may be a list of inputs. The errors' root mean squares then compare, as the contract has it."""
    inputs = given if isinstance(given, list) else [given]
    runs = [_ours_eagers_and_true(one, precision, wanted, seed, form) for one in inputs]
    for name, gradient in runs[0][0].items():
        floor = FLOOR[FP16 if precision == "high" else gradient.dtype]
        stacks = (torch.stack([found[name] for found in side]).contiguous() for side in zip(*runs, strict=True))
        assert_as_accurate(*stacks, floor)


def trained(n=4, leading=(1,), **settings):
    x, mask = pair(n, leading=leading, **settings)
    return x.requires_grad_(), mask


def two_masks(m, z, mask):
    a, b = sides(m, z)
    return a.masked_fill(mask[..., None] == 0, 0) / 3, b * (mask.mT[..., None] + 0.5)


def rms_normed(m, x, mask):
    z = F.rms_norm(x, (C,), eps=1e-5)
    return x + m.out(m.out_norm(outgoing(*sides(m, z, mask))) * m.first_gate(z[:, :1]).sigmoid())


FORMS = {
    "no gate": (with_ending(lambda m, x, z, t: z + m.out(F.layer_norm(t, (H,)))), ["outgoing, no gate, residual"]),
    "two masks": (with_sides(two_masks), [OUT]),
    "a with itself": (with_sides(lambda m, z, mask: [sides(m, z, mask)[0]] * 2), [OUT]),
    "learned scale": (with_ending(lambda m, x, z, t: x + finish(m, z, t) * m.norm.weight), [OUT]),
    "halves apart": (with_ending(lambda m, x, z, t: (finish(m, z, t), t)), [FRONT, "from the product on, gate last"]),
    "back alone": (rms_normed, ["from the product on, gate first, residual"]),
}
