"""Ways to write the convolution. Each fuses whole: the rewritten graph runs nothing else that touches the data."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from helpers.conv1d import randn
from helpers.conv1d_spellings import CHANNELS, INTO, TIME, C, L, args, causal, depthwise, mamba
from helpers.support import BF16, DEVICE, check, check_training, forms, rewritten, through_inductor
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from workloads.conv1d import IntoOutput

import fusepass

MOVES_DATA = {"constant_pad_nd", "convolution", "copy_", "flip", "cat", "silu", "silu_", "sigmoid", "add", "add_"}


def left_over(model, *tensors):
    """The ATen ops that still move or compute anything."""
    fast = rewritten(model)
    fast(*tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(*tensors)

    def is_ours(event):
        return event is not None and (event.name.startswith("fusepass::") or is_ours(event.cpu_parent))

    return {event.name.removeprefix("aten::") for event in profile.events() if not is_ours(event)} & MOVES_DATA


def written_out_silu(x, w, b):
    y = causal(x, w, b)
    return y * y.sigmoid()


SPELLINGS = {
    "mamba": (mamba, f"bias, SiLU, {CHANNELS}"),
    "left pad": (lambda x, w, b: depthwise(F.pad(x.mT.contiguous(), (3, 0)), w, b), f"bias, {TIME}"),
    "pad before the transpose": (lambda x, w, b: depthwise(F.pad(x, (0, 0, 3, 0)).mT, w), TIME),
    "two pads and its own": (lambda x, w, b: depthwise(F.pad(F.pad(x.mT, (1, 4)), (2, 0)), w, padding=2), TIME),
    "a crop": (lambda x, w, b: depthwise(F.pad(x.mT, (4, -1)), w), TIME),
    "zeros joined on": (lambda x, w, b: depthwise(torch.cat([x.new_zeros(2, 3, C), x], 1).mT, w), TIME),
    "same with an even filter": (lambda x, w, b: depthwise(x.mT, w, b, padding="same"), f"bias, {TIME}"),
    "dilated": (lambda x, w, b: depthwise(x.mT, w, padding=6, dilation=2)[..., :-6], TIME),
    "two slices": (lambda x, w, b: depthwise(x.mT, w, padding=3)[..., 2:][..., 1:7], TIME),
    "a slice after SiLU": (lambda x, w, b: F.silu(depthwise(x.mT, w, padding=3).mT)[:, :L], f"SiLU, {TIME}"),
    "the last step": (lambda x, w, b: F.silu(depthwise(x.mT, w)[..., -1]), f"SiLU, {CHANNELS}"),
    "flipped": (lambda x, w, b: depthwise(x.mT, w.flip(-1), padding=2), TIME),
    "bias afterwards": (lambda x, w, b: F.silu(b + causal(x, w).mT), f"bias, SiLU, {TIME}"),
    "written-out SiLU": (written_out_silu, f"bias, SiLU, {TIME}"),
    "time first": (lambda x, w, b: causal(x, w).permute(2, 0, 1).contiguous(), CHANNELS),
    "rows of tokens": (lambda x, w, b: causal(x, w).mT.reshape(-1, C), CHANNELS),
    "einops": (lambda x, w, b: rearrange(causal(x, w), "b (h d) l -> b l h d", h=2).contiguous(), CHANNELS),
    "unbatched": (lambda x, w, b: depthwise(x[1].T, w, b, padding=1), f"bias, {TIME}"),
    "columns of a projection": (lambda x, w, b: mamba(x[..., 1:5], w[:4], b[2:]), f"bias, SiLU, {CHANNELS}"),
    "pairs of channels": (lambda x, w, b: F.conv1d(x.mT, w.view(3, 2, 4), padding=3, groups=3), TIME),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", SPELLINGS)
def test_it_fuses_whole_and_trains(name):
    model, form = SPELLINGS[name]
    report = check_training(model, *(t.requires_grad_() for t in args()))
    assert [site.detail for site in report.fused] == [f"4 taps, {form}"]
    assert not left_over(model, *args())


def test_in_place_bias_and_silu():
    def model(x, w, b):
        y = causal(x, w)
        y += b[:, None]
        return F.silu(y, inplace=True)

    assert forms(check(model, *args(), compiler=through_inductor)) == [f"4 taps, bias, SiLU, {TIME}"]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w, b: F.silu(causal(x.float(), w.float(), b.float())).to(BF16),
        lambda x, w, b: F.silu(causal(x.float(), w.float(), b.float()).to(BF16)).float(),
    ],
    ids=["upcast", "rounded before SiLU"],
)
def test_casts_are_absorbed(model):
    assert forms(check_training(model, *(t.requires_grad_() for t in args(BF16)))) == [f"4 taps, bias, SiLU, {TIME}"]
    assert not left_over(model, *args(BF16))


def test_autocast_through_inductor():
    mode = partial(torch.autocast, DEVICE, BF16)
    assert check_training(mamba, *(t.requires_grad_() for t in args()), compiler=through_inductor, mode=mode).fused


def test_a_boolean_input():
    assert check(lambda x, w, b: causal((x > 0).float(), w, b), *args()).fused


def test_a_module_under_checkpointing():
    class Checkpointed(nn.Conv1d):
        def forward(self, x):
            return checkpoint(lambda x: F.silu(nn.Conv1d.forward(self, x)), x, use_reentrant=False)

    model = Checkpointed(C, C, 5, padding=2, groups=C, device=DEVICE)
    assert forms(check_training(model, randn(2, C, L), compiler=through_inductor)) == [f"5 taps, bias, SiLU, {TIME}"]


@pytest.mark.parametrize("name", ["mamba", "dilated", "two pads and its own", "a slice after SiLU"])
def test_new_lengths_compile_no_new_graph(name):
    model = SPELLINGS[name][0]
    fast = rewritten(model, dynamic=True)
    assert check(model, *args(length=13), compiler=lambda _: fast).fused
    counters.clear()
    for length in (16, 29):
        check(model, *args(length=length), compiler=lambda _: fast)
    assert not counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "scale"),
    [
        *(((1, 4, 2, 3), 1), ((1, 1, 1, 1), 1), ((1, 2, 1, 2), 1), ((2, 3, 4, 3), 1), ((1, 8, 4, 3), 0)),
        *(((1, 16, 8, 4), 1), ((2, 32, 16, 4), 1), ((4, 64, 32, 4), 1), ((3, 30, 12, 3), 1), ((2, 100, 24, 4), 1)),
        ((2, 256, 128, 4), 1),
        pytest.param((8, 2048, 4096, 4), 1, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_leetgpus_reference_cases(shape, scale):
    batch, length, channels, taps = shape
    x, w, b = randn(batch, length, channels) * scale, randn(channels, taps), randn(channels)
    out = torch.full_like(x, torch.nan)
    with fusepass.record() as report:
        assert through_inductor(IntoOutput())(x, w, b, out) is out
    assert forms(report) == [f"{taps} taps, bias, {INTO}"]
    expected = b + sum(w[:, k] * F.pad(x, (0, 0, k, 0))[:, :length] for k in range(taps))
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)


def assign(x, w, b, out):
    out[:, 2:, 1:] = causal(x, w, b).mT
    return out


def into_a_clone(x, w, b, out):
    return out[:, 2:, 1:].clone().copy_(causal(x, w, b).mT)


def into_another_dtype(x, w, b, out):
    return out.new_empty(x.shape, dtype=BF16).copy_(causal(x, w, b).mT)


@pytest.mark.parametrize("model", [assign, into_a_clone, into_another_dtype])
def test_other_targets(model):
    assert forms(check(model, *args(), randn(2, L + 2, C + 1), compiler=through_inductor)) == [f"4 taps, bias, {INTO}"]


def test_a_target_leaves_no_copy_and_autograd_sees_the_write():
    x, w, b = args()
    out = torch.empty_like(x)
    assert not left_over(IntoOutput(), x, w[:, 0], b, out)
    assert out._version == 2


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_decoding_from_a_state(force, steps):
    def decode(x, w, b, state):
        joined = torch.cat([state, x.mT], -1)
        state.copy_(joined[..., -4:])
        return F.silu(depthwise(joined, w.flip(2), b)[..., -steps:]).mT

    report = check(decode, *args(BF16, steps), randn(2, C, 4, dtype=BF16), compiler=partial(rewritten, force=force))
    assert forms(report)[0].endswith("one step, as a sum for inductor") == (steps == 1 and not force)


@pytest.mark.parametrize(("padding", "summed"), [(0, True), (1, False)])
def test_one_step_is_a_sum_only_clear_of_the_padding(padding, summed):
    def model(x, w, b):
        return depthwise(x.mT, w, b, dilation=2, padding=padding)[..., -1] * 2

    report = check_training(model, *(t.requires_grad_() for t in args()), compiler=partial(rewritten, force=False))
    assert forms(report)[0].endswith("for inductor") == summed


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_an_outer_product_keeps_eagers_order_in_training(trains):
    def model(x, w, b):
        y = depthwise(x.mT, w, b).mT
        return (y[..., :2, None] * y[..., None, 2:]).sum(1)

    report = (check_training if trains else check)(model, *(t.requires_grad_(trains) for t in args()))
    assert forms(report)[0].endswith(TIME if trains else CHANNELS)


def test_prefill_that_also_fills_a_cache():
    def prefill(x, w, b, state):
        state.copy_(F.pad(x.mT, (4 - L, 0)))
        return mamba(x, w, b)

    assert forms(check(prefill, *args(), randn(2, C, 4))) == [f"4 taps, bias, SiLU, {CHANNELS}"]
