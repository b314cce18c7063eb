"""A finite mask removes a key only where nothing lifts its score again."""

import math
from functools import partial

import pytest
import torch
from helpers.support import BF16, DEVICE, FP16, FP32, check, check_training, forms, rewritten

from fusepass.kernels.attention import call, config
from fusepass.patterns.attention import profitability

LENGTH = 48
randn = partial(torch.randn, device=DEVICE)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(call, "choose_tiles", lambda work, capability: config.Tiles(16, 16, 4, 1))


@pytest.fixture(params=["small", "large"])
def size(request):
    """A small call skips nothing that may be lifted, and a large one asks the device."""
    if request.param == "large":
        request.getfixturevalue("as_if_large")


def future():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)


def penalty(low, dtype=FP32):
    return torch.full((LENGTH, LENGTH), low, dtype=dtype, device=DEVICE).triu(1)


SCORES = {
    "added": lambda s, low, mask, lift: s + penalty(low) + lift,
    "added last": lambda s, low, mask, lift: s + lift + penalty(low),
    "filled": lambda s, low, mask, lift: s.masked_fill(future(), low) + lift,
    "subtracted": lambda s, low, mask, lift: s.masked_fill(future(), low) - lift.neg(),
    "data": lambda s, low, mask, lift: s + mask + lift,
    "filled over minus infinity": lambda s, low, mask, lift: (
        s.masked_fill(future(), -math.inf).masked_fill(lift[:1] != 0, low) + lift
    ),
}


def heads(dtype=FP32):
    return [randn(4, LENGTH, 16).to(dtype) for _ in "qkv"]


def attend(scores, low):
    return lambda q, k, v, mask, lift: scores(q @ k.mT * 0.25, low, mask, lift).softmax(-1) @ v


@pytest.mark.parametrize("low", [-1e5, pytest.param(torch.finfo(FP32).min, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SCORES)
def test_a_bias_lifts_a_masked_key(name, low, size):
    """The last keys are global: every query reads them."""
    lift = -penalty(low) * (torch.arange(LENGTH, device=DEVICE) >= LENGTH - 4)
    assert check(attend(SCORES[name], low), *heads(), penalty(low), lift).fused


@pytest.mark.slow
@pytest.mark.parametrize("name", ["filled", "data"])
def test_in_training(name, size):
    low = -1e5 if name == "filled" else torch.finfo(FP32).min
    lift = -penalty(low) * (torch.arange(LENGTH, device=DEVICE) >= LENGTH - 4)
    leaves = (x.requires_grad_() for x in heads())
    assert check_training(attend(SCORES[name], low), *leaves, penalty(low), lift).fused


@pytest.mark.parametrize(("dtype", "low"), [(FP32, -1e5), (BF16, -1e9), (FP16, -65504)])
@pytest.mark.parametrize("given", [False, True], ids=["built", "data"])
@pytest.mark.slow
def test_the_product_lifts_a_masked_key(given, dtype, low, size):
    """The other scores are far above the level at which a row counts as fully masked."""

    def model(q, k, v, mask):
        return (q @ k.mT + (mask if given else penalty(low, dtype))).softmax(-1) @ v

    q, k, v = heads(dtype)
    q[..., 0], k[..., 0] = 256, -100
    k[:, -1, 0] = min(-low / 128, 250) if dtype == FP16 else -low / 128
    assert check(model, q, k, v, penalty(low, dtype)).fused


@pytest.mark.parametrize("name", ["added", "filled", "data"])
def test_blocks_are_still_skipped_beside_an_ordinary_bias(name, as_if_large):
    model, (q, k, v) = rewritten(attend(SCORES[name], torch.finfo(FP32).min)), heads(BF16)
    args = q.float(), k.float(), v.float(), penalty(torch.finfo(FP32).min), randn(LENGTH, LENGTH)
    args[2][:, -16:] = math.nan  # zero times this would show
    assert model(*args)[:, :-16].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "low", "fills", "runner"),
    [
        (BF16, -1e9, True, "Triton"),
        (FP16, -65504, False, "Triton"),
        (FP16, -65504, True, "SDPA"),
        (BF16, torch.finfo(BF16).min, False, "SDPA"),
    ],
)
def test_sdpa_gets_only_a_mask_that_acts_as_minus_infinity(dtype, low, fills, runner, monkeypatch):
    monkeypatch.setattr(profitability, "has_cudnn", lambda device: False)
    monkeypatch.setattr(profitability, "is_unmeasured", lambda device: True)

    def model(q, k, v):
        scores = q @ k.mT * 0.25
        return (scores.masked_fill(future(), low) if fills else scores + penalty(low, dtype)).softmax(-1) @ v

    q, k, v = (x[None] for x in heads(dtype))
    if low == -1e9:  # the scores that are kept are lower still
        q[..., 0], k[..., 0] = 2**17, -(2**17)
    assert forms(check(model, q, k, v, compiler=partial(rewritten, force=False))) == [f"{runner}: causal"]
