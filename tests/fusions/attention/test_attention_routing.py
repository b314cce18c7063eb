"""Which sites go to SDPA on GPUs other than Hopper, and which are kept from its kernels' faults on any.

Without a GPU, SDPA runs the CPU's kernel, and the tests say which one a GPU would choose.
"""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.support import BF16, DEVICE, FP16, FP32, check, check_training, forms, rewritten
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusepass
from fusepass.patterns.attention import profitability, sdpa_backends
from fusepass.tools.measure import relative_error

FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
by_default = partial(rewritten, force=False)


def plain(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q / 8, k).softmax(-1), v)


def causal(q, k, v):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / 8).masked_fill(future, -math.inf).softmax(-1) @ v


def qkv(queries=9, keys=9, dim=64, dtype=BF16, kv_heads=4, train=False, batch=2):
    shapes = (4, queries), (kv_heads, keys), (kv_heads, keys)
    return [torch.randn(batch, *shape, dim, device=DEVICE).to(dtype).requires_grad_(train) for shape in shapes]


@pytest.fixture
def off_hopper(monkeypatch):
    """An H100 then runs what an A100 would: SDPA's flash kernel."""
    monkeypatch.setattr(profitability, "has_cudnn", lambda device: False)
    monkeypatch.setattr(profitability, "is_unmeasured", lambda device: True)
    with sdpa_kernel([FLASH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], set_priority=True):
        yield


@pytest.fixture
def choosing(off_hopper, monkeypatch):
    """`choosing(backend)` makes that torch's choice, with a cuDNN that has every fault."""
    monkeypatch.setattr(sdpa_backends, "_CUDNN_MASKS_ITS_LAST_TILE", math.inf)
    return lambda backend: monkeypatch.setattr(profitability, "chosen_backend", lambda call: backend)


@pytest.mark.parametrize(
    ("capability", "unmeasured"), [((8, 0), True), ((8, 9), True), ((9, 0), False), ((10, 0), True), ((12, 0), True)]
)
def test_only_hopper_is_measured(monkeypatch, capability, unmeasured):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert profitability.is_unmeasured(torch.device("cuda", 0)) == unmeasured
    assert not profitability.is_unmeasured(torch.device("cpu"))


@pytest.mark.usefixtures("off_hopper")
class TestOffHopper:
    def test_autocast_that_starts_before_the_sites_last_copy(self):
        def model(q, k, v):
            result = plain(q, k, v)
            with torch.autocast(DEVICE, BF16):
                return result.transpose(1, 2).contiguous()

        assert forms(check(model, *qkv(dtype=FP16), compiler=by_default)) == ["SDPA: plain"]

    @pytest.mark.parametrize("train", [False, True])
    @pytest.mark.parametrize(
        ("model", "sizes", "form"),
        [
            (plain, {}, "plain"),
            (plain, {"dim": 20, "dtype": FP16, "keys": 14}, "plain"),
            (plain, {"queries": 1}, "plain"),
            (by_einsum, {"dim": 32}, "plain"),
            (causal, {"kv_heads": 2}, "causal"),
        ],
    )
    def test_what_flash_takes_goes_to_sdpa_at_any_size(self, model, sizes, form, train):
        report = (check_training if train else check)(model, *qkv(**sizes, train=train), compiler=by_default)
        assert forms(report) == [f"SDPA: {form}"]

    @pytest.mark.parametrize(("model", "kv_heads", "form"), [(by_einsum, 4, "plain"), (causal, 2, "causal")])
    def test_also_with_symbolic_sizes(self, model, kv_heads, form):
        fast = by_default(model, dynamic=True)
        reports = [check(model, *qkv(n, n, kv_heads=kv_heads, batch=3), compiler=lambda _: fast) for n in (9, 12)]
        assert list(map(forms, reports)) == [[f"SDPA: {form}"], []]

    def test_also_with_dropout(self):
        def model(q, v):
            return F.dropout((q @ q.mT / 64).softmax(-1), 0.3) @ v

        q, v = qkv(32, dim=32)[0], torch.eye(32, dtype=BF16, device=DEVICE).repeat(2, 4, 1, 1)
        with pytest.MonkeyPatch.context() as patch, fusepass.record() as report:
            if DEVICE == "cpu":  # whose flash kernel has no dropout
                patch.setattr(profitability, "chosen_backend", lambda call: FLASH)
            kept = by_default(model)(q, v)
        assert forms(report) == ["SDPA: dropout"] and 0.25 < kept.eq(0).float().mean() < 0.35
        torch.testing.assert_close(kept, (q @ q.mT / 64).softmax(-1) * kept.ne(0) / 0.7, rtol=0.04, atol=0)

    @pytest.mark.parametrize(
        ("model", "sizes", "form"),
        [
            (plain, {"dtype": FP32}, "plain"),
            (lambda q, k, v: plain(q, k, v[..., :32]), {}, "plain"),
            (lambda q, k, v: (q @ k.mT + q[..., :9]).softmax(-1) @ v, {}, "bias"),
            (causal, {"kv_heads": 2, "keys": 14}, "causal"),
        ],
    )
    def test_the_rest_keeps_our_kernels(self, model, sizes, form):
        assert forms(check(model, *qkv(**sizes), compiler=by_default)) == [f"Triton: {form}"]

    def test_so_does_a_site_for_which_the_user_has_turned_flash_off(self):
        with sdpa_kernel(SDPBackend.MATH):
            assert forms(check(plain, *qkv(), compiler=by_default)) == ["Triton: plain"]

    def test_force_runs_our_kernels(self):
        assert forms(check(plain, *qkv())) == ["Triton: plain"]


@pytest.mark.parametrize(("model", "runner"), [(plain, "SDPA"), (by_einsum, "Triton")])
def test_cudnn_gets_symbolic_sizes_only_where_inductor_would_call_it(choosing, model, runner):
    choosing(CUDNN)
    assert forms(check(model, *qkv(), compiler=partial(by_default, dynamic=True))) == [f"{runner}: plain"]


@pytest.mark.parametrize(
    ("backend", "sizes", "runner"),
    [
        (CUDNN, {"keys": 64}, "Triton"),
        (CUDNN, {"keys": 65}, "SDPA"),
        (CUDNN, {"queries": 1}, "Triton"),
        (FLASH, {"keys": 64}, "SDPA"),
    ],
)
def test_cudnn_does_not_train_where_its_gradients_can_be_nan(choosing, backend, sizes, runner):
    choosing(backend)
    assert forms(check_training(plain, *qkv(**sizes, train=True), compiler=by_default)) == [f"{runner}: plain"]


@pytest.mark.parametrize(("backend", "grown"), [(CUDNN, {"keys": 64}), (FLASH, {"batch": 6})])
def test_a_symbolic_size_leaves_sdpa_when_it_reaches_a_fault(choosing, monkeypatch, backend, grown):
    choosing(backend)
    monkeypatch.setattr(sdpa_backends, "_LARGEST_GRID", 5)
    fast, calls = by_default(plain, dynamic=True), [{"keys": 11}, {"keys": 12}, {"keys": 12} | grown]
    reports = [check_training(plain, *qkv(**sizes, dim=32, train=True), compiler=lambda _: fast) for sizes in calls]
    assert list(map(forms, reports)) == [["SDPA: plain"], [], ["Triton: plain"]]


@pytest.mark.parametrize(("rate", "runner"), [(0.25, "SDPA"), (0.1, "Triton")])
def test_cudnn_gets_only_dropout_in_sixteenths(choosing, rate, runner):
    choosing(CUDNN)
    q, v = qkv(32, dim=32)[0] * 0, torch.eye(32, dtype=BF16, device=DEVICE).repeat(2, 4, 1, 1)
    with fusepass.record() as report:
        kept = by_default(lambda q, v: F.dropout((q @ q.mT / 8).softmax(-1), rate) @ v)(q, v)
    assert forms(report) == [f"{runner}: dropout"] and abs(kept.eq(0).float().mean() - rate) < 0.02


@pytest.mark.parametrize(
    ("sizes", "runner"),
    [
        ({"keys": 77, "dim": 40}, "SDPA"),
        ({"keys": 24, "dim": 80}, "SDPA"),
        ({"keys": 64}, "Triton"),
        ({"keys": 129}, "Triton"),
        ({"keys": 77, "batch": 1}, "Triton"),
    ],
)
def test_on_hopper_cudnn_gets_many_queries_whose_keys_fit_one_tile(monkeypatch, sizes, runner):
    monkeypatch.setattr(profitability, "has_cudnn", lambda device: True)
    monkeypatch.setattr(profitability, "_LEAST_ROWS", 2 * 4 * 192)
    assert forms(check(plain, *qkv(192, **sizes), compiler=by_default)) == [f"{runner}: plain"]


@pytest.mark.gpu
def test_very_low_scores_train_with_a_half_empty_last_tile():
    q, k, v = qkv(576, 576, batch=16)
    q[..., 0], k[..., 0] = 30, -30
    args = (x.requires_grad_() for x in (q, k, v))
    assert check_training(plain, *args, compiler=partial(torch.compile, backend="fusepass")).fused


@pytest.mark.gpu
@pytest.mark.gigabytes(10)
def test_a_batch_beyond_sdpas_grid_trains():
    args = [torch.randn(70_000, 1, 192, 40, dtype=BF16, device=DEVICE, requires_grad=True) for _ in "qkv"]
    with torch.enable_grad(), fusepass.record() as report:
        (ours,) = torch.autograd.grad(torch.compile(plain, backend="fusepass")(*args).sum(), args[0])
        last = [x[-8:].detach().double().requires_grad_() for x in args]
        (truth,) = torch.autograd.grad(plain(*last).sum(), last[0])
    assert forms(report) == ["Triton: plain"] and relative_error(ours[-8:], truth) < 1e-2
