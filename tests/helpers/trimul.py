"""TriMul's operands, awkward ranges and layouts for them, and the check against its reference."""

import pytest
import torch
import torch.nn.functional as F

from fusepass import ops
from fusepass.kernels.trimul.reference import reference
from helpers.support import BF16, DEVICE, FLOOR, FP16, FP32, TF32_ERROR, assert_as_accurate, in_float64

ARITHMETICS = [(FP32, "highest"), (FP32, "high"), (BF16, None), (FP16, None)]
every_arithmetic = pytest.mark.parametrize(("dtype", "precision"), ARITHMETICS, ids=["fp32", "tf32", "bf16", "fp16"])


def operands(n=6, dim=32, hidden=16, dtype=FP32, gate="last", leading=(2,)):
    heights = dict.fromkeys(("left", "left_gate", "right", "right_gate"), hidden)
    heights |= {"gate": dim if gate == "last" else hidden, "out": dim, "norm": dim, "out_norm": hidden}
    made = {"x": torch.randn(*leading, n, n, dim), "mask": (torch.rand(*leading, n, n) < 0.7).float()}
    for name, height in heights.items():
        width = hidden if name == "out" else dim
        made[f"{name}_weight"] = torch.randn(height) if "norm" in name else torch.randn(height, width) / width**0.5
        made[f"{name}_bias"] = torch.randn(height)
    return {name: tensor.to(DEVICE, dtype) for name, tensor in made.items()}


def check_op(given, precision=None, **form):
    result = ops.trimul(**given, **form, precision=precision)
    truth, _ = in_float64(lambda given: reference(given, **form), given)
    assert_as_accurate(
        result, reference(given, **form), truth, TF32_ERROR if precision == "high" else FLOOR[result.dtype]
    )


def scaled(**factors):
    return lambda given: {name: tensor * factors.get(name, 1) for name, tensor in given.items()}


def constant_tokens(given):
    given["x"][0, :3] = 12345.678
    given["x"][1, 2] = 0
    return given


def aligned_with_the_weights(given):
    """Every a and b reaches its bound, and every sum over k adds up without cancelling."""
    direction = F.layer_norm(torch.randn(32, device=DEVICE), (32,))
    given |= {
        "x": direction.expand_as(given["x"]),
        "mask": torch.ones_like(given["mask"]),
        "norm_weight": direction * 0 + 1,
    }
    for side in ("left", "right"):
        given[f"{side}_weight"] = torch.rand(16, 1, device=DEVICE) * 100 * direction
        given[f"{side}_gate_bias"] = given[f"{side}_gate_bias"] + 50
    return given


RANGES = {
    "heavy tails": lambda given: given | {"x": given["x"] * 1e5 / torch.randn_like(given["x"])},
    "far from zero": lambda given: given | {"x": given["x"] + 1e3},
    "constant tokens": constant_tokens,
    "large weights": scaled(left_weight=3e5, right_bias=1e6, out_weight=1e8, out_norm_weight=1e6),
    "large gate weights": scaled(left_gate_weight=1e6, gate_weight=1e6, norm_weight=0),
    "tiny beside large": scaled(left_weight=1e-12, left_bias=1e-12, right_weight=1e12),
    "large mask": scaled(mask=1e6),
    "tiny mask": scaled(mask=1e-6, left_weight=1e12),
    "empty mask": scaled(mask=0),
    "zero weights": scaled(left_weight=0, left_bias=0, out_norm_bias=1, gate_weight=0),
    "closed gates": lambda given: scaled(right_weight=1e5)(given) | {"left_gate_bias": given["left_gate_bias"] - 14},
    "at the bound": aligned_with_the_weights,
}


def reversed_layout(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


LAYOUTS = {
    "reversed": reversed_layout,
    "misaligned": lambda tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape),
    "every other": lambda tensor: torch.stack([tensor, tensor * torch.nan], -1)[..., 0],
    "broadcast": lambda tensor: tensor[:1].expand_as(tensor) if tensor.ndim > 2 else tensor,
}
