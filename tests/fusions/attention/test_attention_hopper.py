"""Attention's Gluon kernels: against the formula and the portable kernels on an H100, and their builds anywhere."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
from helpers.attention import assert_well_built, compare, randn, sdpa
from helpers.cases.attention import ON_HOPPER
from helpers.layouts import laid_out
from helpers.offline import build_of, compiled, recording
from helpers.support import BF16, DEVICE, FLOOR, FP16, FP32, check, check_training, forms, rewritten
from torch._subclasses import FakeTensorMode

import fusepass
from fusepass.kernels.attention.hopper import config, tile_scheduler
from fusepass.kernels.attention.spec import UNLIMITED, Step
from fusepass.kernels.runtime import hopper, launch_plan
from fusepass.ops import _attention, attention
from fusepass.patterns.attention import profitability

FORWARD, BACKWARD = "fusepass_attention_fwd_sm90", "fusepass_attention_bwd_dkdv_sm90"
QUERY, PAIR = "fusepass_attention_bwd_dq_sm90", "fusepass_attention_bwd_dq_dbias_sm90"
TRIANGLE = "fusepass_attention_fwd_triangle_sm90"
GLUON_KERNELS = {FORWARD, TRIANGLE, QUERY, PAIR, BACKWARD}
BUILT_WITH_OTHERS = {"dq", "dkdv", "triangle", "saving_triangle", "dq_dbias", "dq_with_pairs", "dkdv_with_pairs"}
BUILT_WITH_OTHERS |= {"split_fp16", "split_fp16_dq", "split_fp16_dkdv"}  # in `test_attention_split_fp16.py`
BUILT_WITH_OTHERS |= {"listed", "listed_dq", "listed_dkdv"}  # in `test_attention_hopper_masks.py`
WITH_DROPOUT = {64: [BACKWARD], 128: [FORWARD, BACKWARD]}  # by head size
BY_TMA = "global.shared::cta.bulk_group"
HALF = [(dtype, dim, causal) for dtype in (BF16, FP16) for dim in (64, 128) for causal in (False, True)]

needs_gluon = pytest.mark.skipif(not hopper.is_tested_release(), reason="needs a Triton whose Gluon is tested")


@pytest.fixture
def at_any_size(monkeypatch):
    for patch in ON_HOPPER:
        monkeypatch.setattr(*patch)


def heads_last(batch, heads, length, dim, dtype=BF16):
    """As a slice of a packed projection."""
    return randn(batch, length, 2, heads, dim, dtype=dtype)[:, :, 1].transpose(1, 2)


def grouped(queries, keys, dim, dtype=BF16):
    return heads_last(2, 6, queries, dim, dtype), *(heads_last(2, 3, keys, dim, dtype) for _ in "kv")


def triangle(rows=7, length=200, batch=2):
    q, k, v = (randn(batch, rows, length, 2, 32, dtype=BF16).transpose(2, 3) for _ in "qkv")
    pair = randn(batch, 1, length, length, 2, dtype=BF16).movedim(-1, 2)
    return q, k, v, -1e9 * (randn(batch, rows, 1, 1, length) > 1).to(BF16), pair


def results(tensors, train, **settings):
    """Any tensors after q, k and v are biases."""
    q, k, v, *bias = tensors = [x.detach().requires_grad_(train) for x in tensors]
    with torch.set_grad_enabled(train):
        out = attention(q, k, v, **{"bias": bias} | settings)
        return [out.detach(), *torch.autograd.grad(out, tensors, out.detach().cos())] if train else [out]


def written(q, k, v, causal=False):
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scores = q @ k.mT / 8
    keep = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return (scores.masked_fill(~keep, -math.inf) if causal else scores).softmax(-1) @ v


def with_biases(summed_first, q, k, v, mask, pair):
    return (q @ k.mT + (mask + pair) if summed_first else q @ k.mT + mask + pair).softmax(-1) @ v


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def kernels_for(*tensors, train=False, **settings):
    with recording(90, gluon=True) as launches:
        results(tensors, train, **settings)
    return [launch for launch in launches if launch.name in GLUON_KERNELS]


@pytest.mark.slow
@needs_gluon
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("kind", "dim", "causal"), [key for key in config.TABLE if key[0] not in BUILT_WITH_OTHERS])
def test_every_entry_of_the_table_builds(kind, dim, causal, tmp_path):
    dtype, train = FP16 if kind == "shifted" else BF16, kind == "saving"
    launches = kernels_for(*[empty(4, 2, 200, dim, dtype=dtype)] * 3, train=train, causal=causal)
    assert [launch.name for launch in launches] == [FORWARD, QUERY, BACKWARD][: 3 if train else 1]
    for launch in launches:
        assert_well_built(launch, BY_TMA if train else "st.global.v4", tmp_path)


@pytest.mark.slow
@needs_gluon
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("dim", "causal"), [(64, True), (128, False)])
def test_they_build_with_dropout(dim, causal, tmp_path):
    launches = kernels_for(*[empty(4, 2, 203, dim)] * 3, train=True, causal=causal, dropout=0.1)
    assert [launch.name for launch in launches] == WITH_DROPOUT[dim]
    for launch in launches:
        assert_well_built(launch, BY_TMA, tmp_path)


@pytest.mark.slow
@needs_gluon
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("key_type", "n", "train"), [(BF16, 200, True), (BF16, 184, True), (FP32, 184, True), (FP32, 200, False)]
)
def test_the_triangles_kernels_build(key_type, n, train, tmp_path):
    with recording(90, gluon=True) as launches:
        results([*[empty(4, 2, n, 32)] * 3, empty(4, 1, 1, n, dtype=key_type), empty(2, n, n)], train)
    ours = [launch for launch in launches if launch.name in GLUON_KERNELS]
    assert [launch.name for launch in ours] == [TRIANGLE, PAIR, BACKWARD][: 3 if train and key_type == BF16 else 1]
    assert compiled(next(x for x in launches if "key_bias" in x.name), 90).name == "fusepass_attention_key_bias"
    for launch in ours:
        assert_well_built(launch, BY_TMA, tmp_path)


def as_a_call(*tensors, steps=(), trains=True):
    """The Gluon launches of a step that saves no copy of its result. A fourth tensor is a bias."""
    tensors = [x.requires_grad_(trains) for x in tensors]
    steps = [*steps, *(Step("add", 1.0, bias) for bias in tensors[3:])]
    settings = {"scale": 0.1, "rounds": True, "precision": None, "order": range(4)}
    with recording(90, gluon=True) as launches, torch.set_grad_enabled(trains):
        out = _attention.call(*tensors[:3], steps, safe_softmax=True, saves_copy=False, **settings)
        if trains:
            torch.autograd.grad(out, tensors, torch.empty_like(out))
    return [launch for launch in launches if launch.name in GLUON_KERNELS]


@pytest.mark.slow
@needs_gluon
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("dim", "bias", "expected"),
    [
        (64, 0, [FORWARD, QUERY, BACKWARD]),
        (128, 0, [FORWARD, QUERY, BACKWARD]),
        (64, 1, [TRIANGLE, QUERY, BACKWARD]),
        (32, 1, [TRIANGLE, PAIR, BACKWARD]),
    ],
)
def test_they_build_without_a_copy_of_the_result(dim, bias, expected, tmp_path):
    launches = as_a_call(*[empty(4, 2, 200, dim) for _ in "qkv"], *[empty(1, 2, 200, 200)] * bias)
    assert [launch.name for launch in launches] == expected
    for launch in launches:
        assert_well_built(launch, "st.global.v4" if launch.name == FORWARD else BY_TMA, tmp_path)


@pytest.mark.parametrize(
    ("batch", "biases", "expected"),
    [
        (8, [(1, 12, 2048, 2048)], [TRIANGLE, QUERY, BACKWARD]),
        (2, [(1, 12, 2048, 2048)], [QUERY, BACKWARD]),
        (8, [(8, 12, 2048, 2048)], []),
        (8, [(8, 1, 2048, 2048)], []),  # it is likely a mask, whose blocks the portable kernels skip
        (8, [(1, 12, 2048, 2048), (8, 1, 1, 2048)], []),  # likewise
    ],
)
def test_which_biases_they_take_with_heads_of_64(batch, biases, expected):
    launches = as_a_call(*[empty(batch, 12, 2048, 64) for _ in "qkv"], *(empty(*shape) for shape in biases))
    assert [launch.name for launch in launches] == expected


def test_a_shared_bias_trains_on_the_portable_kernels_if_a_copy_of_the_result_is_saved():
    assert not kernels_for(*[empty(8, 12, 2048, 64) for _ in "qkv"], empty(1, 12, 2048, 2048), train=True)


@pytest.mark.parametrize("key_type", [None, BF16, FP32])
def test_one_build_of_the_triangles_forward_takes_every_length(key_type):
    builds = set()
    for n in (384, 487, 512, 768, 1001, 2047, 4096):
        rows = min(n, 500)
        mask = [empty(n, rows, dtype=key_type).T[:, None, None]] if key_type else []
        (launch,) = kernels_for(*[empty(rows, n, 4, 32).transpose(1, 2)] * 3, *mask, empty(4, n, n))
        builds.add(build_of(launch, 90))
    assert [name for name, *_ in builds] == [TRIANGLE]


@pytest.mark.parametrize(
    ("rows", "length", "pair", "expected"),
    [
        (384, 384, (4, 384, 384), [TRIANGLE, PAIR, BACKWARD]),
        (320, 320, (4, 320, 320), [TRIANGLE, PAIR]),  # ragged tiles cost dK and dV all that they gain
        (384, 384, (384, 4, 384, 384), []),  # no matrices share it
        (384, 384, (1, 384, 384), [TRIANGLE, PAIR, BACKWARD]),
        (384, 384, (384, 1, 384, 384), []),  # too few do
        (384, 380, (4, 380, 380), [TRIANGLE, PAIR, BACKWARD]),
        (640, 640, (4, 640, 640), [TRIANGLE, BACKWARD]),
    ],
)
def test_which_triangle_steps_they_take(rows, length, pair, expected):
    launches = kernels_for(*[empty(rows, 4, length, 32)] * 3, empty(*pair), train=True)
    assert [launch.name for launch in launches] == expected


@pytest.mark.parametrize(
    ("length", "kv_heads", "expected"),
    [
        (2048, 12, [FORWARD, QUERY, BACKWARD]),
        (1024, 12, [FORWARD, BACKWARD]),
        (2048, 4, [FORWARD, QUERY]),
        (2051, 12, [FORWARD, QUERY, BACKWARD]),
    ],
)
def test_which_causal_steps_they_take(length, kv_heads, expected):
    tensors = (empty(8, heads, length, 64) for heads in (12, kv_heads, kv_heads))
    assert [launch.name for launch in kernels_for(*tensors, train=True, causal=True)] == expected


def test_a_pair_bias_that_only_repeats_in_memory_gets_a_gradient_for_each_matrix():
    x = empty(384, 4, 384, 32)
    launches = kernels_for(x, x, x, empty(4, 384, 384).expand(384, 4, 384, 384), train=True)
    assert PAIR not in [launch.name for launch in launches]


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((4, 2, 200, 48), {}),
        ((4, 2, 200, 64), {"scale": -0.1}),
        ((4, 2, 200, 64), {"window": (50, 0)}),
        ((4, 2, 200, 64), {"softcap": 3.0}),
        ((4, 2, 200, 64), {"dropout": 0.1}),
        ((4, 2, 200, 64), {"sinks": empty(2)}),
        ((4, 2, 200, 64), {"mask": empty(200, 200, dtype=torch.bool)}),
        ((4, 2, 200, 32), {"bias": empty(4, 1, 1, 200)}),
        ((4, 2, 200, 32), {"bias": empty(4, 2, 200, 200)}),
        ((4, 2, 200, 32), {"bias": empty(2, 200, 200, dtype=FP32)}),
        ((4, 2, 200, 32), {"bias": [empty(2, 200, 200)] * 2}),
        ((4, 2, 200, 32), {"bias": [empty(2, 200, 200), empty(4, 1, 200, 1)]}),
        ((4, 2, 200, 32), {"bias": empty(2, 200, 200), "causal": True}),
        ((4, 2, 200, 32), {"bias": [empty(2, 200, 200), empty(4, 1, 1, 200, dtype=FP32)]}),
    ],
)
def test_other_forms_take_the_portable_kernels(shape, settings):
    assert not kernels_for(*[empty(*shape)] * 3, **settings)


@pytest.mark.usefixtures("at_any_size")
def test_so_do_other_layouts():
    x = empty(4, 2, 200, 64)
    odd = empty(x.numel() + 1)[1:].view_as(x), empty(4, 2, 200, 68)[..., :64], empty(4, 2, 64, 200).mT
    assert kernels_for(x, x, x) and not any(kernels_for(x, k, x) for k in (*odd, x[:, :, :1].expand_as(x)))
    assert not kernels_for(x, x[:, :, :100], x[:, :, :100], causal=True), "its first rows keep no key"
    narrow = empty(4, 2, 200, 32)
    assert not kernels_for(narrow[:1].expand_as(narrow), narrow, narrow, empty(2, 200, 200)), "one copy takes four Qs"
    assert not kernels_for(*[empty(3, 3, 3, 3, 200, 64)[:2, :2, :2, :2]] * 3)


@pytest.mark.parametrize(
    ("heads", "length", "causal", "pays"),
    [
        (64, 4096, False, True),
        (16, 4096, True, True),
        (8, 1024, False, False),  # few scores
        (1024, 512, False, False),  # short
        (256, 1032, False, False),  # its last tiles are nearly empty
        (9, 4096, False, False),  # so is its second wave
        (1, 16384, True, False),  # no program has a short tile beside its long one
    ],
)
def test_they_take_only_calls_that_fill_the_gpu(heads, length, causal, pays):
    assert bool(kernels_for(*[empty(1, heads, length, 64)] * 3, causal=causal)) == pays


@pytest.mark.parametrize(
    ("tensors", "train", "gluon", "runner"),
    [
        (lambda: [empty(2, 4, 72, 64)] * 3, False, True, "Triton"),
        (lambda: [empty(2, 4, 72, 64)] * 3, True, True, "Triton"),
        (lambda: [empty(2, 4, 72, 64)] * 3, False, False, "SDPA"),
        (lambda: [empty(2, 72, heads, 128).transpose(1, 2) for heads in (4, 2, 2)], False, True, "Triton"),
        (lambda: [empty(2, 72, 4, 64).transpose(1, 2)] * 3, False, True, "Triton"),
        (lambda: empty(2, 72, 3, 4, 64).permute(2, 0, 3, 1, 4), True, True, "Triton"),
        (lambda: [empty(2, 4, 72, 64)] * 2 + [empty(2, 4, 1, 64).expand(2, 4, 72, 64)], False, True, "SDPA"),
        (lambda: [empty(2, heads, 72, 64) for heads in (4, 2, 2)], True, True, "SDPA"),
        (lambda: [empty(2, 4, 70, 64)] * 3, True, True, "Triton"),
        (lambda: [empty(2, 4, 72, 96)] * 3, False, True, "SDPA"),
        (lambda: [empty(2, 4, 64, 72).mT] * 3, False, True, "SDPA"),
        (lambda: [empty(2, 4, 72, 68)[..., :64]] * 3, False, True, "SDPA"),
    ],
)
def test_sdpa_gives_way_only_where_the_gluon_kernels_run(at_any_size, monkeypatch, tensors, train, gluon, runner):
    monkeypatch.setattr(profitability, "has_cudnn", lambda device: True)
    monkeypatch.setattr(profitability, "_is_large", lambda *sizes: True)
    monkeypatch.setattr(_attention, "obstacle", lambda device, interpret: None)
    monkeypatch.setattr(config, "beats_cudnn", lambda kind, dim, causal, work: (kind, dim, causal) in config.TABLE)
    args = [x.detach().requires_grad_(train) for x in tensors()]
    with recording(90, gluon) as launches, fusepass.record() as report, torch.set_grad_enabled(train):
        result = rewritten(partial(written, causal=True), force=False)(*args)
        if train:
            result.backward(torch.empty_like(result))
    assert forms(report) == [f"{runner}: causal"]
    expected = [FORWARD, QUERY, BACKWARD][: 3 if train else 1] if runner == "Triton" else []
    assert [launch.name for launch in launches] == expected


CAUSAL = Step("fill", -math.inf, band=(-UNLIMITED, 0))


def long(length=2048, heads=12, dim=64, dtype=BF16):
    return empty(8, heads, length, dim, dtype=dtype)


@pytest.mark.parametrize(
    ("tensors", "steps", "trains", "expected"),
    [
        (lambda: [long()] * 3, [], False, [FORWARD]),
        (lambda: [long()] * 3, [CAUSAL], False, [FORWARD]),
        (lambda: [long()] * 3, [CAUSAL], True, [FORWARD, QUERY, BACKWARD]),
        (lambda: [long(1024)] * 3, [CAUSAL], True, [FORWARD, BACKWARD]),  # dQ can run, but does not pay yet
        (lambda: empty(8, 2048, 3, 12, 64).permute(2, 0, 3, 1, 4), [CAUSAL], True, [FORWARD, QUERY, BACKWARD]),
        (lambda: [long(), long(heads=1), long(heads=1)], [CAUSAL], False, [FORWARD]),
        (lambda: [long(4096, dtype=FP16)] * 3, [CAUSAL], False, [FORWARD]),
        (lambda: [long(4096, dtype=FP16)] * 3, [CAUSAL._replace(kind="penalty")], False, None),
        (lambda: [long(1024)] * 3, [CAUSAL], False, None),  # they run, but cuDNN is ahead
        (lambda: [long()] * 3, [], True, None),  # likewise
        (lambda: [long(), long(heads=1), long(heads=1)], [CAUSAL], True, None),
        (lambda: [long(2051)] * 3, [CAUSAL], True, [FORWARD, QUERY, BACKWARD]),
        (lambda: [long(197, 192)] * 3, [], True, [FORWARD, QUERY, BACKWARD]),  # short, and so bound by memory
        (lambda: [long(197, 96, 128)] * 3, [CAUSAL], True, [FORWARD, QUERY, BACKWARD]),
        (lambda: [long(197, 96)] * 3, [], True, None),  # too small for that
        (lambda: [long(197, 192)] * 3, [], False, None),
        (lambda: [long(100, 384)] * 3, [], True, None),
        (lambda: [long(768, 32, 128)] * 3, [], True, None),
        (lambda: [long(dim=96)] * 3, [], False, None),
        (lambda: [long(dtype=FP32)] * 3, [], False, None),
        (lambda: [long(dim=68)[..., :64]] * 3, [], False, None),
        (lambda: [long(dim=72)[..., 4:68]] * 3, [], False, None),
        (lambda: [long(), long(), long(1).expand_as(long())], [], False, None),
    ],
)
def test_where_they_are_said_to_be_ahead_of_cudnn_they_run(monkeypatch, tensors, steps, trains, expected):
    monkeypatch.setattr(_attention, "obstacle", lambda device, interpret: None)
    settings = {"scale": 0.125, "rounds": True, "order": range(4)}
    for gluon in (False, True):
        with recording(90, gluon) as launches, FakeTensorMode():
            is_ahead = _attention.is_ahead_of_cudnn(*tensors(), steps, trains=trains, **settings)
        assert is_ahead == bool(gluon and expected) and not launches
    if expected:
        with recording(90, gluon=True) as launches, torch.enable_grad():
            args = [x.detach().requires_grad_(trains) for x in tensors()]
            result = _attention.call(*args, steps, precision=None, **settings)
            if trains:
                torch.autograd.grad(result, args, torch.empty_like(result))
        assert [launch.name for launch in launches if launch.name in GLUON_KERNELS] == expected


def test_they_are_not_ahead_where_no_kernel_runs():
    with recording(90, gluon=True):
        assert not _attention.is_ahead_of_cudnn(*[long()] * 3, [], scale=1, rounds=True, order=range(4), trains=False)


@pytest.mark.parametrize("summed_first", [False, True])
def test_the_portable_forward_rounds_two_biases_as_this_backward_does(at_any_size, monkeypatch, summed_first):
    """Otherwise the recomputed scores would not meet the saved maxima."""
    monkeypatch.delitem(config.TABLE, ("saving_triangle", 32, False))
    monkeypatch.setattr(_attention, "obstacle", lambda device, interpret: None)
    args = [x.requires_grad_() for x in (*(empty(6, 2, 72, 32) for _ in "qkv"), empty(6, 1, 1, 72), empty(2, 72, 72))]
    with recording(90, gluon=True) as launches, torch.enable_grad():
        result = rewritten(partial(with_biases, summed_first))(*args)
        result.backward(torch.empty_like(result))
    forward = next(launch for launch in launches if launch.name == "fusepass_attention_fwd")
    assert [step.narrow for step in forward.C.steps] == [True, True]
    assert [launch.name for launch in launches if launch.name in GLUON_KERNELS] == [PAIR, BACKWARD]


@pytest.mark.parametrize("programs", [1, 2, 7, 114, 132])
def test_the_causal_schedule_has_each_tile_once_and_is_even(monkeypatch, programs):
    """It is integer arithmetic, so it runs as plain Python."""
    for name, function in list(vars(tile_scheduler).items()):
        if isinstance(function, triton.JITFunction):
            monkeypatch.setattr(tile_scheduler, name, function.fn)
    gl = SimpleNamespace(where=lambda keep, a, b: a if keep else b, maximum=max, num_programs=lambda axis: programs)
    monkeypatch.setattr(tile_scheduler, "gl", gl)
    for matrices, blocks in itertools.product((1, 2, 5, 16, 33, 96), (1, 2, 3, 8, 13, 32, 130)):
        tiles, loads = [], [0] * programs
        for own in range(programs):
            gl.program_id = lambda axis, own=own: own
            numbers = itertools.takewhile(
                lambda n, end=matrices * blocks: tile_scheduler._scheduled_tile(n) < end, itertools.count()
            )
            mine = [tile_scheduler._by_length(number, matrices, blocks) for number in numbers]
            tiles, loads[own] = tiles + mine, sum(blocks - rank for _, rank in mine)
        assert sorted(tiles) == list(itertools.product(range(matrices), range(blocks)))
        assert max(loads) <= sum(loads) / programs + 2 * blocks


@pytest.fixture
def needs_hopper():
    if not hopper.runs_on(DEVICE, launch_plan.capability(torch.device(DEVICE))):
        pytest.skip("needs sm_90 and a release of Triton whose Gluon is tested")


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "causal"), [(128, False), (128, True), (64, True)])
def test_large_compiled_sites_take_it(needs_hopper, launches, dim, causal):
    args = [heads_last(2, heads, 4096, dim) for heads in (8, 2, 2)]
    report = check(partial(written, causal=causal), *args, compiler=partial(rewritten, force=False))
    assert forms(report) == ["Triton: causal" if causal else "Triton: plain"] and launches == [FORWARD]


@pytest.mark.gpu
@pytest.mark.usefixtures("needs_hopper", "at_any_size")
class TestOnHopper:
    @pytest.fixture
    def agree(self, launches, portably):
        """Holds a call to the contract, and to the portable kernels' results."""

        def run(q, k, v, *bias, train=False, **settings):
            call = partial(results, (q, k, v, *bias), train, **settings)
            theirs = portably(call)
            assert not GLUON_KERNELS & set(launches)
            ours = call()
            expected = ([TRIANGLE, PAIR, BACKWARD] if bias else [FORWARD, QUERY, BACKWARD])[: 3 if train else 1]
            assert [name for name in launches if name in GLUON_KERNELS] == expected
            for mine, other, replayed in zip(ours, theirs, call(), strict=True):
                torch.testing.assert_close(replayed, mine, rtol=0, atol=0, equal_nan=True)
                finite = other.isfinite() & mine.isfinite()
                mine, other = mine[finite].double(), other[finite].double()
                assert (mine - other).norm() <= 3 * FLOOR[q.dtype] * other.norm()
            compare(q, k, v, *bias, train=train, **settings)
            launches.clear()

        return run

    @pytest.mark.parametrize(("dtype", "dim", "causal"), HALF)
    def test_ragged_grouped_and_heads_last(self, agree, dtype, dim, causal):
        for queries, keys in ((333, 333), (131, 901), (70, 77)):
            agree(*grouped(queries, keys, dim, dtype), causal=causal)

    @pytest.mark.parametrize("dim", [64, 128])
    def test_whole_blocks(self, agree, dim):
        agree(*grouped(384, 640, dim))

    @pytest.mark.parametrize(("dtype", "dim", "causal"), HALF)
    def test_training(self, agree, dtype, dim, causal):
        for queries, keys in ((327, 331), (137, 901)):
            agree(*(heads_last(2, 3, n, dim, dtype) for n in (queries, keys, keys)), train=True, causal=causal)

    @pytest.mark.parametrize(("dtype", "dim", "causal"), [(BF16, 64, True), (FP16, 128, True), (BF16, 128, False)])
    def test_dropout_has_the_portable_kernels_mask(self, launches, portably, dtype, dim, causal):
        def seeded(tensors):
            torch.manual_seed(3)
            return results(tensors, True, causal=causal, dropout=0.3)

        for queries, keys in ((327, 331), (137, 901)):
            call = partial(seeded, [heads_last(2, 3, n, dim, dtype) for n in (queries, keys, keys)])
            for mine, other in zip(call(), portably(call), strict=True):
                assert (mine - other).float().norm() <= 3 * FLOOR[dtype] * other.float().norm()
        assert [name for name in launches if name in GLUON_KERNELS] == 2 * WITH_DROPOUT[dim]

    @pytest.mark.parametrize(("dim", "causal"), [(64, False), (64, True), (128, True)])
    def test_grouped_heads_take_it_for_dq_alone(self, launches, dim, causal):
        for queries, keys in ((328, 331), (256, 384)):
            compare(*grouped(queries, keys, dim), train=True, causal=causal)
        assert set(launches) == {FORWARD, QUERY, "fusepass_attention_bwd_dkdv"}

    @pytest.mark.parametrize("causal", [False, True])
    def test_keys_past_the_end_add_nothing_to_rows_of_very_low_scores(self, agree, causal):
        """They read as zeros, whose weight would overflow."""
        q, k, v = (heads_last(2, 3, 200, 64) for _ in "qkv")
        q[..., 0], k[..., 0] = -120, 8
        agree(q, k, v, train=True, causal=causal)

    @pytest.mark.parametrize("processors", [1, 2, 3, 5, 7, 132])
    def test_every_causal_tile_is_scheduled(self, agree, monkeypatch, processors):
        monkeypatch.setattr(launch_plan, "processors", lambda device: processors)
        for heads, length in ((3, 648), (5, 512), (23, 120), (1, 1672), (40, 904)):
            agree(*(heads_last(2, heads, length, 64) for _ in "qkv"), train=True, causal=True)

    @pytest.mark.parametrize(
        ("dtype", "dim", "train"), [(FP16, 128, False), (BF16, 128, False), (BF16, 64, True), (BF16, 128, True)]
    )
    def test_no_copy_overtakes_the_reads_of_its_slot(self, launches, dtype, dim, train):
        """Tiles of one step are where the copying warp gets furthest ahead."""
        call = partial(results, [heads_last(8, 32, 136, dim, dtype) for _ in "qkv"], train, causal=True)
        first = call()
        differing = sum((a != b).sum() for _ in range(200) for a, b in zip(first, call(), strict=True))
        assert differing == 0 and FORWARD in launches

    @pytest.mark.parametrize("causal", [False, True])
    def test_queries_past_the_end_make_no_nan_of_an_infinite_key(self, portably, launches, causal):
        q, k, v = (heads_last(2, 3, 200, 64) for _ in "qkv")
        q[..., 0], k[..., 5, 0] = 1, -math.inf
        call = partial(results, (q, k, v), True, causal=causal)
        for mine, other in zip(call()[2:], portably(call)[2:], strict=True):
            assert (mine - other).float().norm() <= 3 * FLOOR[BF16] * other.float().norm()
        assert BACKWARD in launches

    def test_a_causal_mask_under_which_no_query_reads_the_last_keys(self, launches):
        args = [randn(2, 3, n, 64, dtype=BF16).requires_grad_() for n in (136, 901, 901)]
        check_training(partial(written, causal=True), *args)
        assert {FORWARD, QUERY, BACKWARD} <= set(launches)

    @pytest.mark.parametrize(("dim", "causal"), [(64, False), (64, True), (128, False), (128, True)])
    @pytest.mark.parametrize("shift", [-300, -50, 85, 3e4])
    def test_scores_beyond_the_unshifted_range(self, agree, dim, causal, shift):
        """In a few rows, so that warpgroups fail at different tiles, and some never."""
        q, k, v = grouped(333, 333, dim)
        k[..., 0], q[..., 0] = 8, 0
        q[0, 1, 5, 0] = q[0, 4, 70:140, 0] = q[1, 5, -1, 0] = shift * dim**0.5 / 8
        agree(q, k, v, causal=causal)

    @pytest.mark.parametrize("size", [0.0, 1e-35, 1e30])
    def test_values_beyond_the_unshifted_range(self, agree, size):
        q, k, v = grouped(333, 333, 64)
        agree(q.mul_(4), k, v.mul_(size))

    @pytest.mark.parametrize("dim", [64, 128])
    def test_one_key_far_ahead_gives_exactly_its_value(self, dim, launches):
        q, k, v = grouped(333, 333, dim)
        q[..., 1:], k[..., 0], k[:, :, 150, 0] = 0, 0, 1
        q[..., 0] = torch.linspace(40, 70, 333)
        assert torch.equal(attention(q, k, v, scale=1.0), v[:, :, 150:151].repeat_interleave(2, 1).expand_as(q))
        assert launches == [FORWARD]

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    @pytest.mark.parametrize("where", range(3))
    @pytest.mark.parametrize(("dtype", "dim"), [(BF16, 64), (FP16, 128)])
    def test_nan_and_inf_fall_where_eagers_do(self, agree, dtype, dim, where, value):
        tensors = grouped(333, 333, dim, dtype)
        tensors[where][1, 2, 200, 3] = value
        agree(*tensors)

    @pytest.mark.parametrize(("length", "rows"), [(200, 7), (512, 5), (77, 9), (1001, 6), (40, 5)])
    def test_triangle(self, agree, length, rows):
        agree(*triangle(rows, length))

    @pytest.mark.parametrize(("length", "rows"), [(200, 7), (512, 5), (41, 9), (757, 5)])
    def test_triangle_in_training(self, agree, length, rows):
        agree(*triangle(rows, length), train=True)

    @pytest.mark.parametrize("key_type", [BF16, FP32])
    @pytest.mark.parametrize(("length", "real"), [(333, 301), (333, 128), (256, 256), (4096, 4000)])
    def test_a_padded_triangle_around_the_ending_node(self, agree, key_type, length, real):
        """Its first blocks of keys are clear, its last rows are all padding, and its outer axes are swapped."""
        q, k, v = (randn(length, 6, 2, 32, dtype=BF16).permute(1, 2, 0, 3) for _ in "qkv")
        mask = torch.zeros(length, 6, dtype=key_type, device=DEVICE)
        mask[real:] = mask[:, 5:] = -1e9
        agree(q, k, v, mask.T[:, None, None], randn(2, length, length, dtype=BF16).mT)

    @pytest.mark.parametrize("key_type", [BF16, FP32])
    def test_a_row_of_padding_is_an_even_mix(self, launches, key_type):
        q, k, v, mask, pair = triangle()
        out = attention(q, k, v, bias=[mask.to(key_type).fill_(-1e9), pair])
        torch.testing.assert_close(out, v.mean(-2, keepdim=True).expand_as(out), atol=1e-3, rtol=1e-2)
        assert TRIANGLE in launches

    @pytest.mark.parametrize("key_type", [FP32, BF16])
    def test_the_portable_backward_after_the_triangles_forward(self, launches, monkeypatch, key_type):
        monkeypatch.setattr(config, "pays", lambda kind, *work: kind == "saving_triangle")
        q, k, v, mask, pair = triangle(7, 203)
        mask[0, 2], mask[1, :4] = -1e9, 0
        compare(q, k, v, mask.to(key_type), pair, train=True)
        assert GLUON_KERNELS & set(launches) == {TRIANGLE}

    @pytest.mark.parametrize("train", [False, True])
    @pytest.mark.parametrize("shift", [-300, -50, 85, 3e4])
    def test_triangle_scores_beyond_the_unshifted_range(self, agree, shift, train):
        q, k, v, mask, pair = triangle(13)
        k[..., 0], q[..., 0], mask[0] = 8, 0, 0
        q[0, 1, 1, 5, 0] = q[0, 6, 0, 70:140, 0] = q[1, 12, 1, -1, 0] = shift * 32**0.5 / 8
        agree(q, k, v, mask, pair, train=train)

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    @pytest.mark.parametrize("where", range(5))
    def test_a_triangles_nan_and_inf_fall_where_eagers_do(self, agree, where, value):
        tensors = triangle()
        tensors[3].zero_()
        tensors[where][1, 0, 0, 0, 3] = value
        agree(*tensors)

    def test_no_copy_overtakes_a_triangles_stores(self, launches):
        """The result leaves through the queries' slot, and tiles of one block reuse that soonest."""
        call = partial(results, triangle(300, 64), False)
        (first,) = call()
        assert sum((first != call()[0]).sum() for _ in range(200)) == 0 and TRIANGLE in launches

    @pytest.mark.parametrize("summed_first", [False, True])
    def test_rows_under_a_mild_mask_get_gradients_that_fit_the_forward(self, launches, summed_first):
        """A row's weights sum to 1, so dV sums to the number of queries."""
        q, k, v, mask, pair = (x.contiguous().requires_grad_() for x in triangle())
        with torch.enable_grad():
            out = rewritten(partial(with_biases, summed_first))(q, k, v, mask.detach().fill_(-1e4), 16 * pair)
            (d_v,) = torch.autograd.grad(out, v, torch.ones_like(out))
        assert (d_v.float().sum(-2) / q.shape[-2] - 1).abs().max() < 0.01 and PAIR in launches

    @pytest.mark.parametrize("processors", [8, 24, 132])
    def test_the_pair_biases_gradient_in_splits(self, agree, monkeypatch, processors):
        monkeypatch.setattr(launch_plan, "processors", lambda device: processors)
        agree(*triangle(29, 136), train=True)

    def test_a_long_triangle_step_has_the_same_bits_each_time(self, launches, monkeypatch):
        monkeypatch.setattr(launch_plan, "processors", lambda device: 132)
        call = partial(results, triangle(300, 72), True)
        first = call()
        differing = sum((a != b).sum() for _ in range(100) for a, b in zip(first, call(), strict=True))
        assert differing == 0 and {PAIR, BACKWARD} <= set(launches)

    @pytest.mark.parametrize(
        ("dim", "queries", "keys", "expected"),
        [(64, 327, 203, [TRIANGLE, QUERY, BACKWARD]), (32, 200, 200, [TRIANGLE, PAIR, BACKWARD])],
    )
    def test_a_call_with_a_shared_bias(self, launches, dim, queries, keys, expected):
        """Some rows' scores leave the unshifted range, and one row has no key."""
        q, k, v = (heads_last(5, 3, length, dim) for length in (queries, keys, keys))
        bias = randn(1, 3, queries, keys, dtype=BF16)
        bias[0, 1, 70:140] += 100
        bias[0, 2, 5], bias[0, 0, :, 150:] = -math.inf, torch.finfo(BF16).min
        assert check(sdpa, q, k, v, bias).fused
        assert check_training(sdpa, *(x.requires_grad_() for x in (q, k, v, bias))).fused
        assert [name for name in launches if name in GLUON_KERNELS] == [TRIANGLE, *expected]

    @pytest.mark.parametrize(("dim", "causal"), [(64, False), (64, True), (128, False), (128, True)])
    def test_a_call_saves_no_copy_of_its_result(self, launches, dim, causal):
        args = [heads_last(2, 3, 327, dim).requires_grad_() for _ in "qkv"]
        assert check_training(lambda *tensors: sdpa(*tensors, is_causal=causal), *args).fused
        assert [name for name in launches if name in GLUON_KERNELS] == [FORWARD, QUERY, BACKWARD]

    @pytest.mark.parametrize("train", [False, True])
    def test_a_pair_bias_alone(self, agree, train):
        q, k, v, _, pair = triangle()
        agree(q, k, v, pair, train=train)

    @pytest.mark.parametrize("train", [False, True])
    @pytest.mark.parametrize("low", [-1e9, torch.finfo(BF16).min, -math.inf])
    def test_triangle_with_wholly_masked_rows(self, agree, low, train):
        q, k, v, mask, pair = triangle()
        mask[0, 2] = mask[1, 4:] = mask[0, 0, ..., 64:] = mask[0, 1, ..., :130] = low
        agree(q, k, v, mask, pair, train=train)

    @pytest.mark.parametrize("layout", ["shifted", "transposed"])
    def test_what_tma_cannot_read_takes_the_portable_kernel(self, launches, layout):
        q, k, v = (randn(2, 2, 136, 64, dtype=BF16) for _ in "qkv")
        attention(q, k, v)
        compare(q, laid_out(k, layout), v, train=False)
        assert launches == [FORWARD, "fusepass_attention_fwd"]

    def test_a_cuda_graph_replays_on_new_data(self, launches):
        tensors = [heads_last(2, 3, n, 64) for n in (328, 331, 331)]
        step, graph = partial(results, tensors, True, causal=True), torch.cuda.CUDAGraph()
        step()
        with torch.cuda.graph(graph):
            captured = step()
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step())) and {FORWARD, QUERY, BACKWARD} <= set(launches)

    def test_a_new_thread_can_replay_a_launch(self, launches):
        call = partial(attention, *grouped(333, 333, 64))
        expected, _ = call(), call().sum()
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(call).result(), expected) and set(launches) == {FORWARD}
