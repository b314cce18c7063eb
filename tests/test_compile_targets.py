"""Every kernel builds for sm_80 and sm_90 and fits the chip's shared memory. No GPU is needed."""

import importlib
import pkgutil
import re

import pytest
import torch
import triton
from support import BF16, FP16, FP32
from test_trimul_op import operands
from triton.backends.compiler import GPUTarget

import fusepass.kernels
from fusepass.kernels import program
from fusepass.ops import _trimul

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 take sm_80's tiles, and have less than it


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
        if kernel.__name__ != "pack":
            assert ("wgmma" if request.param == 90 else "mma.sync") in compiled.asm["ptx"]

    monkeypatch.setattr(triton.runtime.driver, "_active", Offline(request.param))
    monkeypatch.setattr(program, "launch_slowly", compile_only)
    monkeypatch.setattr(program, "capability", lambda device: request.param)
    return kernels


def run(given, dtype, precision=None, **form):
    _trimul.call(
        {name: tensor.cpu() for name, tensor in given.items()}, working=dtype, precision=precision, dtype=dtype, **form
    )


def launched_kernels():
    """The names of the package's Triton functions that no other calls."""
    modules = pkgutil.walk_packages(fusepass.kernels.__path__, "fusepass.kernels.")
    values = [value for module in modules for value in vars(importlib.import_module(module.name)).values()]
    functions = {value.__name__: value.src for value in values if isinstance(value, triton.JITFunction)}
    return {
        name
        for name in functions
        if not any(re.search(rf"\b{name}\(", src) for other, src in functions.items() if other != name)
    }


def test_fp32_accuracy_launches_every_kernel(built):
    run(operands(5, 128, 128, FP32, "first"), FP32, "highest", gate="first", incoming=True)
    assert set(built) == launched_kernels()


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


def test_the_back_alone_at_the_widest(built):
    given = operands(5, 16, 768, FP16)
    back = {"t": torch.zeros(2, 768, 5, 5), "logits": given["x"], "out_weight": given["out_weight"]}
    run(back, FP16, gate="last")
    assert set(built) == {"pack", "output"}
