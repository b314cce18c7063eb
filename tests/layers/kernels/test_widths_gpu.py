"""Widths side by side. Each pair is other machine code, and the interpreter cannot show a compiler's fault."""

import itertools

import pytest
from helpers.cases.attention import attention
from helpers.cases.trimul import trimul
from helpers.support import BF16, FP16, FP32

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("short", [0, 3], ids=["aligned", "ragged"])
@pytest.mark.parametrize(("dim", "value_dim"), [*itertools.product([16, 32, 64, 128], repeat=2), (256, 32), (32, 256)])
def test_heads(dim, value_dim, short, dtype):
    scenario = attention("", dtype, 67, 141, dim - short, value_dim=value_dim - short, causal=dim > value_dim)
    with scenario.running() as function:
        scenario.check(function, scenario.tensors())


@pytest.mark.parametrize(("dtype", "precision"), [(BF16, None), (FP16, None), (FP32, "high"), (FP32, "highest")])
@pytest.mark.parametrize(("dim", "hidden"), [(16, 32), (32, 64), (64, 16), (61, 29), (29, 125), (128, 32)])
def test_pairs(dim, hidden, dtype, precision):
    scenario = trimul("", dtype, 21, dim, hidden, precision=precision, gate="first" if dim > hidden else "last")
    with scenario.running() as function:
        scenario.check(function, scenario.tensors())
