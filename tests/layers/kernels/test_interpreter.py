"""The mends to Triton's interpreter, on which every test without a GPU rests."""

import inspect
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from helpers.paths import with_helpers
from helpers.support import DEVICE

from fusepass.kernels.runtime.interpreter import interpret


@triton.jit
def _twice(value):
    return value + value


@triton.jit
def _bf16_arithmetic(a, b, rounded, total, product, count):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(a + index).to(tl.bfloat16), tl.load(b + index)
    tl.store(rounded + index, x)
    tl.store(product + index, tl.dot(x, y))
    for _ in range(count):
        x = tl.where(x < y, x * y, _twice(x))
    tl.store(total + index, x)


def test_bf16_is_torchs():
    a, b = torch.randn(16, 16), torch.randn(16, 16).bfloat16()
    a[0, :3] = torch.tensor([torch.nan, 1 + 2**-8, 1 + 3 * 2**-8])  # ties go to the even neighbour
    rounded, total, product = torch.empty_like(b), torch.empty_like(b), torch.empty_like(a)
    interpret(_bf16_arithmetic, (1,), (a, b, rounded, total, product, 1))
    x = a.bfloat16()
    torch.testing.assert_close((rounded, total), (x, torch.where(x < b, x * b, x + x)), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(product, x.float() @ b.float(), equal_nan=True)


@triton.jit
def _fma(a, b, c, result):
    index = tl.arange(0, 256)
    tl.store(result + index, tl.fma(tl.load(a + index), tl.load(b + index), tl.load(c + index)))


def test_fma_rounds_once():
    a, b, result = torch.randn(3, 256)
    c = -(a * b)
    interpret(_fma, (1,), (a, b, c, result))
    assert result.any() and torch.equal(result, (a.double() * b + c).float())


def test_no_patch_outlives_a_launch():
    """Triton's first launch puts an inherited `__repr__` back as the class's own, and reads its annotations."""

    def attributes(owner):
        return {name: inspect.getattr_static(owner, name) for name in dir(owner) if name != "__annotations__"}

    def state():
        return list(map(attributes, (tl, tl.math, tl.tensor, tl.constexpr, triton.JITFunction))), tl.core.load

    before = state()
    test_bf16_is_torchs()
    assert state() == before


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the scenarios run on the GPU there")
@pytest.mark.parametrize("scenario", ["mlp with SwiGLU", "trimul in bf16"])
def test_the_kernels_also_run_with_tritons_own_switch_set(scenario):
    """A user's own kernels need it on a CPU."""
    command = [sys.executable, "-m", "helpers.scenarios", scenario]
    printed = subprocess.check_output(command, env=with_helpers() | {"TRITON_INTERPRET": "1"}, text=True)
    assert "fusepass_wgrad" in printed
