"""Float32 attention in and beyond the range of its fp16 halves, with the portable kernels and with Hopper's."""

import math

import pytest
import torch
from helpers.attention import assert_well_built, compare, qkv, randn, written_out
from helpers.cases.attention import ON_HOPPER
from helpers.offline import recording
from helpers.support import DEVICE, FLOOR, FP32, GLUON, assert_as_accurate

from fusepass.kernels.runtime import hopper, launch_plan
from fusepass.ops import attention

FORWARD, DQ, DKDV = KERNELS = [f"fusepass_attention_{name}_split_fp16_sm90" for name in ("fwd", "bwd_dq", "bwd_dkdv")]


@pytest.fixture
def flags(monkeypatch):
    """Gives the flag of each pass so far: the forward's, and then the backward's."""
    found, launch = {}, launch_plan.launch_through_triton

    def spy(kernel, grid, device, args, options):
        if "out_of_range" in kernel.arg_names:
            flag = args[kernel.arg_names.index("out_of_range")]
            found[flag.data_ptr()] = flag
        return launch(kernel, grid, device, args, options)

    monkeypatch.setattr(launch_plan, "launch_through_triton", spy)
    monkeypatch.setattr(launch_plan, "_plans", type(launch_plan._plans)())
    return lambda: [flag.item() for flag in found.values()]


@pytest.fixture
def at_any_size(monkeypatch):
    for patch in ON_HOPPER:
        monkeypatch.setattr(*patch)


def spread(count, decades):
    return torch.logspace(decades, -decades, count, device=DEVICE)


def first_row(x, factor):
    return torch.cat([x[..., :1, :] * factor, x[..., 1:, :]], -2)


def first_channel(x, factor):
    return first_row(x.mT, factor).mT.contiguous()


def peaked(q, k):
    """Gives 30 queries one key each, with a score whose last bit shows in the weight. The others' scores stay small."""
    k = k * 200 / k.norm(dim=-1, keepdim=True)
    own = k[..., :30, :].repeat_interleave(q.shape[1] // k.shape[1], 1)
    return torch.cat([own, q[..., 30:, :] / 50], -2), k


def with_a_sink(q, k, v):
    """Lifts the first key's scores by 30, and gives it no value. The other keys' tiny weights are then all there is."""
    q, k = q / 8, first_channel(k, 0)
    q[..., 0], k[..., 0, 0] = q.shape[-1] ** 0.5, 30
    return q, k, first_row(v, 0)


@torch.enable_grad()
def with_gradients(function, tensors, d_out, **settings):
    q, k, v, *bias = tensors = [x.detach().to(d_out.dtype).requires_grad_() for x in tensors]
    out = function(q, k, v, bias=bias, **settings)
    return [out.detach(), *torch.autograd.grad(out, tensors, d_out)]


def check_gradients(tensors, d_out, **settings):
    runs = (attention, d_out), (written_out, d_out), (written_out, d_out.double())
    ours, eager, truths = (with_gradients(function, tensors, seed, **settings) for function, seed in runs)
    for result, expected, truth in zip(ours, eager, truths, strict=True):
        assert_as_accurate(result.contiguous(), expected.contiguous(), truth, FLOOR[FP32])
    return ours, truths


RANGES = {
    "ordinary": lambda q, k, v: (q, k, v),
    "huge q and tiny k": lambda q, k, v: (q * 1e30, k * 1e-30, v),
    "huge v": lambda q, k, v: (q, k, v * 1e36),
    "tiny v": lambda q, k, v: (q, k, v * 1e-28),
    "channels far apart": lambda q, k, v: (q * (s := spread(q.shape[-1], 15)), k / s, v),
    "one faint channel of v": lambda q, k, v: (q, k, first_channel(v, 1e-9)),
    "one faint row of v": lambda q, k, v: (q, k, first_row(v, 1e-9)),
    "a huge last key": lambda q, k, v: (q, *(first_row(x, 1e20).flip(-2) for x in (k, v))),
    "scores of 1e12": lambda q, k, v: (q * 1e6, k * 1e6, v),
}


@pytest.mark.parametrize("name", RANGES)
def test_inference_over_the_range(as_if_large, flags, name):
    q, k, v = RANGES[name](*qkv(70, 70, heads=1))
    result, truth = attention(q, k, v, causal=True), written_out(q.double(), k.double(), v.double(), causal=True)
    for axis in (-1, -2):  # each row and each channel by itself
        assert ((result - truth).norm(dim=axis) <= 3e-6 * truth.norm(dim=axis)).all()
    assert flags() == [name != "ordinary"]


def test_a_faint_result_falls_back(as_if_large, flags):
    compare(*with_a_sink(*qkv(70, 70, heads=1)), causal=True, train=False)
    assert flags() == [1]


# Each with the flags of the forward and the backward. g is the result's gradient.
GRADIENTS = {
    "ordinary": (lambda q, k, v, g: (q, k, v, g), [0, 0]),
    "tiny gradients": (lambda q, k, v, g: (q, k, v, g * 1e-34), [0, 0]),
    "tiny gradients and a faint channel": (lambda q, k, v, g: (q, k, first_channel(v, 1e-9), g * 1e-36), [1, 1]),
    "huge gradients": (lambda q, k, v, g: (q, k, v, g * 1e35), [0, 0]),
    "rows of zeros": (lambda q, k, v, g: (q, k, v, first_row(g, 0)), [0, 0]),
    "values that share a large part": (lambda q, k, v, g: (q, k + 3, v + 30, g), [0, 0]),
    "small operands": (lambda q, k, v, g: (q / 300, k / 300, v / 300, g), [0, 0]),
    "large scores": (lambda q, k, v, g: (*peaked(q, k), v, g), [0, 0]),
    "large scores and a faint channel": (lambda q, k, v, g: (*peaked(q, k), v, first_channel(g, 1e-9)), [0, 1]),
    "a large channel that v lacks": (lambda q, k, v, g: (q, k, first_channel(v, 0), first_channel(g, 1e12)), [0, 1]),
    "a gradient with NaN": (lambda q, k, v, g: (q, k, v, first_row(g, math.nan)), [0, 1]),
    "tiny q": (lambda q, k, v, g: (q * 1e-9, k, v, g), [1, 1]),
    "tiny k": (lambda q, k, v, g: (q, k * 1e-9, v, g), [1, 1]),
    "huge v": (lambda q, k, v, g: (q, k, v * 1e9, g), [1, 1]),
    "a large gradient where q is zero": (lambda q, k, v, g: (first_row(q, 0), k, v, first_row(g, 1e12)), [1, 1]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "ordinary" else pytest.mark.slow) for n in GRADIENTS]
)
def test_training_over_the_range(as_if_large, flags, name):
    change, expected = GRADIENTS[name]
    *tensors, d_out = change(*qkv(70, 75, heads=1), randn(1, 1, 70, 16))
    check_gradients([*tensors, randn(70, 75)], d_out)
    assert flags() == expected


@pytest.mark.slow
def test_each_row_of_dq_keeps_its_bits_beside_far_larger_ones(as_if_large, flags):
    ours, truths = check_gradients(qkv(70, 75), randn(1, 2, 70, 16) * spread(70, 20)[:, None])
    assert ((ours[1] - truths[1]).norm(dim=-1) <= 3e-6 * truths[1].norm(dim=-1)).all()
    assert flags() == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 1e4])
def test_training_with_every_step(as_if_large, flags, size):
    q, k, v = randn(1, 4, 70, 24), randn(1, 2, 75, 24), randn(1, 2, 75, 40) * size
    mask = torch.arange(75, device=DEVICE) % 7 != 3
    compare(q, k, v, randn(4, 70, 75), mask=mask, causal=True, softcap=3.0, dropout=1e-12)
    assert flags() == [size > 1] * 2


@pytest.mark.slow
@pytest.mark.skipif(not hopper.is_tested_release(), reason="needs a Triton whose Gluon is tested")
@pytest.mark.parametrize("trains", [False, True])
def test_the_gluon_kernels_build(at_any_size, trains, tmp_path):
    x = torch.empty(4, 2, 200, 64)
    with recording(90, gluon=True) as launches:
        with_gradients(attention, [x] * 3, x) if trains else attention(x, x, x)
    ours = [launch for launch in launches if launch.name in KERNELS]
    assert [launch.name for launch in ours] == KERNELS[: 3 if trains else 1]
    for launch in ours:
        assert_well_built(launch, "st.global", tmp_path)


def heads_last(length, heads=3):
    return randn(2, length, 2, heads, 64)[:, :, 1].transpose(1, 2)


@pytest.mark.gpu
@pytest.mark.skipif(not GLUON, reason="needs sm_90 and a release of Triton whose Gluon is tested")
@pytest.mark.usefixtures("at_any_size")
class TestOnHopper:
    @pytest.mark.parametrize("name", RANGES)
    def test_inference_over_the_range(self, flags, launches, name):
        tensors = RANGES[name](heads_last(333, 6), heads_last(333), heads_last(333))
        compare(*(x.contiguous() for x in tensors), train=False)  # one layout, and so one build
        assert flags() == [name != "ordinary"] and launches == [FORWARD, "fusepass_attention_fwd"]

    @pytest.mark.parametrize("name", GRADIENTS)
    def test_training_over_the_range(self, flags, launches, name):
        change, expected = GRADIENTS[name]
        *tensors, d_out = (x.contiguous() for x in change(*map(heads_last, (327, 331, 331, 327))))
        check_gradients(tensors, d_out)
        assert flags() == expected and set(KERNELS) <= set(launches)

    @pytest.mark.parametrize(("queries", "keys"), [(131, 901), (70, 77), (901, 129), (384, 640)])
    def test_every_block_of_v_is_checked(self, flags, queries, keys):
        q, k, v = map(heads_last, (queries, keys, keys))
        compare(q, k, v, train=False)
        assert flags() == [0]
        for key in (*range(0, keys, 61), keys - 1):
            launch_plan._plans.clear()
            attention(q, k, v.clone().index_fill_(2, torch.tensor(key, device=DEVICE), 1e-6))
            assert flags()[-1]

    @pytest.mark.parametrize("value", [700, math.inf, -math.inf, math.nan])
    @pytest.mark.parametrize("where", range(3))
    def test_one_number_out_of_range(self, flags, where, value):
        tensors = [heads_last(333) for _ in "qkv"]
        tensors[where][1, 2, 332, 63] = value
        compare(*tensors, train=False)
        assert flags() == [1]

    def test_a_faint_result_falls_back(self, flags, launches):
        compare(*(x.contiguous() for x in with_a_sink(*map(heads_last, [333] * 3, (6, 3, 3)))), train=False)
        assert flags() == [1] and FORWARD in launches

    def test_a_large_scale_lowers_the_bound(self, flags):
        compare(heads_last(333) * 1e-6, heads_last(333) * 10, heads_last(333), scale=1e5, train=False)
        assert flags() == [1]

    @pytest.mark.parametrize(("queries", "heads", "expected"), [(333, 3, [FORWARD]), (328, 6, [FORWARD, DQ])])
    def test_the_portable_kernels_recompute_the_same_scores(self, launches, queries, heads, expected):
        check_gradients(
            (*peaked(heads_last(queries, heads), heads_last(331)), heads_last(331)), heads_last(queries, heads)
        )
        assert [name for name in launches if name in KERNELS] == expected

    @pytest.mark.parametrize("length", [136, 640])
    def test_the_bits_repeat(self, flags, launches, length):
        *tensors, d_out = (heads_last(length, 32) for _ in range(4))
        first, *others = ([attention(*tensors), *with_gradients(attention, tensors, d_out)] for _ in range(30))
        assert all(all(map(torch.equal, first, other)) for other in others)
        assert not any(flags()) and set(KERNELS) <= set(launches)
