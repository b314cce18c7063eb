"""New lengths build no more kernels than the docs say, and tune nothing."""

import random
import re
from functools import partial

import pytest
import torch
import triton
from helpers.offline import build_of, recording
from helpers.paths import ROOT
from helpers.support import BF16, FP32, GLUON
from sweep_cases import Shape

import fusepass
from fusepass import ops
from fusepass.kernels.runtime import hopper, launch_plan

HUNDRED = random.Random(0).sample(range(2, 4097), 100)
# Every short one, and then every alignment on either side of each power of two and between two of them.
BASES = 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096
STEPS = -64, -16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16, 64
MANY = [*range(2, 150), *(min(base + step, 4096) for base in BASES for step in STEPS)]


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=torch.is_grad_enabled())


def trimul(n):
    weights = {f"{name}_weight": empty(32, 32) for name in ("left", "left_gate", "right", "right_gate", "gate", "out")}
    return ops.trimul(x := empty(1, n, n, 32), torch.empty(1, n, n), **weights), x


def attention(n, queries=None, masked=False, dtype=BF16, **settings):
    q, k = empty(2, 8, queries or n, 64, dtype=dtype), empty(2, 8, n, 64, dtype=dtype)
    bias = torch.empty(2, 1, queries or n, n, dtype=dtype) if masked else None
    return ops.attention(q, k, k, bias=bias, **settings), q


def conv1d(n, channels_last):
    x = empty(2, n, 256).mT if channels_last else empty(2, 256, n)
    return ops.conv1d(x, weight := empty(256, 1, 4), padding="causal", activation="silu"), weight


def segments(n):
    x, table = torch.empty(n, 64, dtype=BF16), empty(2, 64)
    return ops.fused_modulate_(x, table, table, torch.zeros(n, dtype=torch.int32)), table


def var_mean(n, dim):
    return ops.var_mean(x := empty(n, 1024) if dim == 1 else empty(1024, n), 1)[0], x


FORMS = {
    "trimul": trimul,
    "attention, causal": partial(attention, causal=True),
    "attention with a mask": partial(attention, masked=True),
    "attention, one query": partial(attention, queries=1, masked=True),
    "attention in float32": partial(attention, dtype=FP32),
    "conv1d, channels last": partial(conv1d, channels_last=True),
    "conv1d, time-contiguous": partial(conv1d, channels_last=False),
    "segments": segments,
    "var_mean, more rows": partial(var_mean, dim=1),
    "var_mean, longer rows": partial(var_mean, dim=0),
}


def documented(form):
    """For 100 lengths and for any, in inference and then in training."""
    page = (ROOT / "docs" / "dev" / "sizes.md").read_text(encoding="utf-8")
    return list(map(int, re.search(rf"^\| {form} \|([\d |]*)\|$", page, re.MULTILINE)[1].split("|")))


def count_builds(form, trains, gluon=False):
    builds, counts = set(), []
    for lengths in (HUNDRED, MANY):
        with recording(90, gluon) as launches, torch.set_grad_enabled(trains):
            for length in lengths:
                result, leaf = FORMS[form](length)
                if trains:
                    torch.autograd.grad(result, leaf, torch.empty_like(result))
        assert all(isinstance(launch.kernel, triton.JITFunction) for launch in launches)  # and no Autotuner
        builds.update(build_of(launch, 90) for launch in launches)
        counts.append(len(builds))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_builds_are_those_in_the_docs(form):
    assert count_builds(form, False) + count_builds(form, True) == documented(form)


@pytest.mark.slow
@pytest.mark.skipif(not hopper.is_tested_release(), reason="the Gluon kernels are off with this Triton")
@pytest.mark.parametrize("form", ["attention, causal", "attention in float32"])
def test_the_gluon_kernels_add_at_most_four(form):
    counts = count_builds(form, False, True) + count_builds(form, True, True)
    assert 0 < max(ours - portable for ours, portable in zip(counts, documented(form), strict=True)) <= 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("trimul/1x{}x32", "trimul"),
        ("attention/causal-2x8x{}x64", "attention, causal"),
        ("conv1d/2x{}x256x4x1", "conv1d, channels last"),
        ("segments/gathered-{}x64", "segments"),
        ("var_mean/rows-{}x1024", "var_mean, more rows"),
    ],
)
def test_a_hundred_lengths_through_torch_compile(name, form, monkeypatch):
    built, launch, fast = set(), launch_plan.launch_through_triton, None

    def noting(*args, **options):
        built.add(kernel := launch(*args, **options))
        return kernel

    monkeypatch.setattr(launch_plan, "launch_through_triton", noting)
    monkeypatch.setattr(triton.testing, "do_bench", lambda *args, **options: pytest.fail("something was tuned"))
    with fusepass.record() as report:
        for length in range(301, 601, 3) if form == "trimul" else HUNDRED:
            with torch.device("cuda"):
                workload = Shape.named(name.format(length)).build()
            if fast is None:
                model, fast = workload.model, torch.compile(workload.model, backend=fusepass.make_backend(force=True))
            torch.testing.assert_close(fast(*workload.args), model(*workload.args), atol=0.2, rtol=0.05)
    assert len(report.fused) == 2  # with the first length, and then with any
    assert 0 < len(built) <= documented(form)[0] + 4 * (GLUON and "attention" in form)
