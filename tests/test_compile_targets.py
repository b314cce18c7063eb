"""Every kernel builds for sm_80 and sm_90 and fits the chip's shared memory. No GPU is needed."""

import importlib
import pkgutil
import re

import pytest
import torch
import torch.nn.functional as F
import triton
from support import BF16, FP16, FP32, rewritten
from test_trimul_op import operands
from triton.backends.compiler import GPUTarget

from fusepass.kernels import program
from fusepass.kernels.trimul import plan
from fusepass.ops import _trimul, attention, conv1d, fused_gate_add_, fused_modulate_, segment_index, var_mean

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 take sm_80's tiles, and have less than it
WITHOUT_PRODUCTS = {
    "pack", "prepare", "survey", "schedule", "merge", "convolve", "differentiate", "add_parts",
    "modulate", "unmodulate", "add_written", "moments", "merge_splits", "spread_back", "add_up", "transpose",
}  # fmt: skip


class Offline:
    """Stands in for Triton's driver, so that a launch is specialised exactly as it would be on that chip."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"offline sm_{self.capability}"

    def get_current_stream(self, device):
        return 0


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def built(request, monkeypatch):
    """Launches compile instead of running. Gives the kernels by name."""
    kernels = {}

    def compile_only(kernel, grid, device, args, options):
        kernels[kernel.__name__] = compiled = kernel.run(*args, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES[request.param]
        if kernel.__name__ not in WITHOUT_PRODUCTS and not (
            kernel.__name__ == "ungate_output" and args[-1].gate == "first"
        ):
            small = getattr(args[-1], "block_q", 64) < 64 or getattr(args[-1], "block_k", 64) < 64
            assert ("mma" if small else "wgmma" if request.param == 90 else "mma.sync") in compiled.asm["ptx"]

    monkeypatch.setattr(triton.runtime.driver, "_active", Offline(request.param))
    monkeypatch.setattr(program, "launch_slowly", compile_only)
    monkeypatch.setattr(program, "capability", lambda device: request.param)
    return kernels


def run(given, dtype, precision=None, train=False, **form):
    given = {name: t.cpu().requires_grad_(train and not name.endswith(("mask", "keep"))) for name, t in given.items()}
    with torch.enable_grad():
        result = _trimul.call(given, working=dtype, precision=precision, dtype=dtype, differentiable=train, **form)
        if train:
            result.backward(torch.empty_like(result))


def launched_kernels(pattern):
    """The names of a pattern's Triton functions that no other calls."""
    package = importlib.import_module(f"fusepass.kernels.{pattern}")
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    values = [value for module in modules for value in vars(importlib.import_module(module.name)).values()]
    functions = {value.__name__: value.src for value in values if isinstance(value, triton.JITFunction)}
    return {
        name
        for name in functions
        if not any(re.search(rf"\b{name}\(", src) for other, src in functions.items() if other != name)
    }


def test_fp32_accuracy_launches_every_kernel(built):
    run(operands(5, 128, 128, FP32, "first"), FP32, "highest", train=True, gate="first", incoming=True)
    assert set(built) == launched_kernels("trimul") - {"_uncontract_both"}


def test_bf16_with_a_residual_and_nothing_optional(built):
    given = {
        name: tensor
        for name, tensor in operands(5, 128, 128, BF16).items()
        if name == "x" or ("weight" in name and "norm" not in name)
    }
    run(given | {"residual": given["x"]}, BF16, gate="last")
    assert set(built) == {"pack", "project", "output"}


def test_ragged_widths_and_two_masks(built):
    given = operands(5, 150, 72, FP32, "first")
    given["left_mask"], given["right_mask"] = given["mask"].bool(), given.pop("mask")
    run(given, FP32, "high", gate="first", select=True)
    assert set(built) == {"pack", "project", "output"}


@pytest.mark.parametrize(("dim", "hidden", "dtype"), [(128, 128, BF16), (256, 256, BF16), (150, 600, FP16)])
def test_training_in_half_precision(built, dim, hidden, dtype):
    given = operands(5, dim, hidden, dtype)
    run(given | {"keep": given["x"][:, :1] > 0}, dtype, train=True, gate="last")
    assert set(built) == launched_kernels("trimul") - {"_uncontract" if dtype == BF16 else "_uncontract_both"}


def test_long_inputs(built, monkeypatch):
    monkeypatch.setattr(plan, "LONG", 16)
    run(operands(17, 128, 128, BF16, "first"), BF16, gate="first")
    assert set(built) == {"pack", "project", "output"}


def test_the_back_alone_at_the_widest(built):
    given = operands(5, 16, 768, FP16)
    back = {"t": torch.zeros(2, 768, 5, 5), "logits": given["x"], "out_weight": given["out_weight"]}
    run(back, FP16, gate="last")
    assert set(built) == {"pack", "output"}


def attend(queries, keys, dim, dtype, train=False, bias=(), **settings):
    q, k, v = (
        torch.empty(4, heads, length, dim, dtype=dtype) for heads, length in ((4, queries), (2, keys), (2, keys))
    )
    biases = [torch.empty(shape, dtype=dtype) for shape in bias]
    with torch.set_grad_enabled(train):
        result = attention(q, k, v, bias=[x.requires_grad_(train) for x in biases], **settings)
        if train:
            result.sum().backward()


def test_attention_launches_every_kernel(built, monkeypatch):
    monkeypatch.setattr(program, "processors", lambda device: 132)
    attend(1000, 1100, 64, FP16, True, [(4, 1000, 1100)], causal=True, softcap=3.0, dropout=0.1, sinks=torch.empty(4))
    attend(1, 2048, 128, BF16)
    attend(1024, 1024, 32, FP32)
    assert set(built) == launched_kernels("attention")


def test_triangle_attention(built):
    attend(2048, 512, 32, BF16, bias=[(4, 1, 1, 512), (4, 2048, 512)])
    assert set(built) == {"attend"}


def convolve(x, group=1, taps=4, **settings):
    weight, bias = torch.empty(x.shape[1], group, taps, dtype=x.dtype), torch.empty(x.shape[1], dtype=x.dtype)
    with torch.enable_grad():
        result = conv1d(*(t.requires_grad_() for t in (x, weight, bias)), padding="causal", **settings)
        result.backward(torch.empty_like(result))


@pytest.mark.parametrize(("channels_last", "vector"), [(True, r"ld\.global\.b32"), (False, r"ld\.global\.v4\.b32")])
def test_conv1d_launches_every_kernel_and_loads_vectors(built, channels_last, vector):
    x = torch.empty(2, 256, 512, dtype=BF16)
    convolve(x.mT if channels_last else x, activation="silu")
    assert set(built) == launched_kernels("conv1d")
    assert re.search(vector, built["convolve"].asm["ptx"]) and not built["convolve"].metadata.shared


def test_conv1d_with_ragged_groups_a_dilation_and_a_change_of_order(built):
    convolve(torch.empty(2, 15, 37), group=3, taps=1, dilation=3, channels_last=True)
    assert set(built) == launched_kernels("conv1d")


def test_conv1d_with_gates(built):
    def gated(packed, weight):
        b, c, x = packed.mT.chunk(3, 1)
        return c * F.conv1d(b * x, weight, padding=3, groups=256)[..., :-3]

    rewritten(gated)(torch.empty(2, 512, 768, dtype=BF16), torch.empty(256, 1, 4, dtype=BF16))
    assert set(built) == {"convolve"} and not built["convolve"].metadata.shared


def arithmetic(kernel):
    """The floating-point instructions, and the casts that round, without their modifiers and types."""
    names = re.findall(r"^\s*((?:fma|mad|mul|add|cvt\.rn)\S*\.b?f(?:16|32)\S*)", kernel.asm["ptx"], re.MULTILINE)
    assert all(".rn" in name for name in names), "without a rounding mode, ptxas may still fuse it"
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("built", [90], indirect=True)  # sm_80 spells every bf16 product and sum as an fma
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_no_fma_swallows_a_rounding_of_segments(built, dtype):
    x, table = torch.empty(259, 1024, dtype=dtype), torch.empty(9, 1024)
    fused_modulate_(x, table, table, segment_index(259, [(0, 19, 1), (19, 259, 4)], "cpu"))
    assert arithmetic(built.pop("modulate")) - {"cvt"} == {"mul", "add"}

    def gate(x, update, table):
        return torch.cat([x[a:b] + table[row] * update[a:b] for a, b, row in [(0, 19, 1), (19, 259, 4)]])

    rewritten(gate)(x, x.clone(), table.to(dtype))
    assert arithmetic(built.pop("modulate")) - {"cvt"} == {"mul", "add"}


def test_addcmul_is_one_fma(built):
    x = torch.empty(259, 1024)
    fused_gate_add_(x, x.clone(), torch.empty(9, 1024), segment_index(259, [(0, 259, 4)], "cpu"))
    assert arithmetic(built["modulate"]) == {"fma"}


@pytest.mark.parametrize(("width", "dtype"), [(5376, BF16), (16384, FP32)])
def test_segments_launch_every_kernel_and_load_vectors(built, width, dtype):
    def block(x, weight, scale, shift):
        y = F.layer_norm(x, x.shape[-1:], weight, weight)
        return torch.cat([part * (1 + scale[row]) + shift[row] for row, part in enumerate(y.chunk(8))])

    with torch.enable_grad():
        x, table = (torch.empty(rows, width, dtype=dtype, requires_grad=True) for rows in (64, 9))
        rewritten(block)(x, table[0], table, table).backward(torch.empty_like(x))
    assert set(built) == launched_kernels("segments")
    assert re.search(r"ld\.global\S*\.v4\.b32", built["modulate"].asm["ptx"])


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"), [((2**20,), 0, FP32), ((2**14, 64), 0, BF16), ((64, 3, 33, 33), (0, 2, 3), FP16)]
)
def test_var_mean_launches_every_kernel(built, monkeypatch, shape, dim, dtype):
    monkeypatch.setattr(program, "processors", lambda device: 132)
    with torch.enable_grad():
        var_mean(torch.empty(shape, dtype=dtype, requires_grad=True), dim)[0].sum().backward()
    assert set(built) == launched_kernels("var_mean")
    assert not any(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]) for kernel in built.values())
