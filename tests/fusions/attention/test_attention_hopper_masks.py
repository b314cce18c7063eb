"""Attention's Gluon kernels under a boolean mask: which calls they take anywhere, and their results on an H100."""

import math
from functools import partial

import pytest
import torch
from helpers.attention import assert_well_built, randn, sdpa
from helpers.cases.attention import AS_IF_LARGE, ON_HOPPER
from helpers.offline import recording
from helpers.support import BF16, DEVICE, FP16, check, check_training, forms, rewritten

from fusepass.kernels.attention.hopper import config
from fusepass.kernels.attention.spec import UNLIMITED, Step
from fusepass.kernels.runtime import hopper, launch_plan
from fusepass.ops import _attention

FORWARD, QUERIES, KEYS = STEP = [f"fusepass_attention_{name}_sm90" for name in ("fwd", "bwd_dq", "bwd_dkdv")]
KINDS = [(BF16, 128, False), (FP16, 128, False), (BF16, 128, True), (FP16, 128, True), (BF16, 64, True)]
CAUSAL, WINDOW = (-UNLIMITED, 0), (-1500, 0)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def expected_for(dim, train):
    return [KEYS] if dim == 64 else STEP if train else [FORWARD]


def launches_of(keep, band=None, dim=128, dtype=BF16, train=False, length=2048, step=None, **settings):
    """The Gluon launches for four sequences, with four heads to each of eight heads of K and V."""
    tensors = [empty(4, 8, group, length, dim, dtype=dtype).requires_grad_(train) for group in (4, 1, 1)]
    steps = [Step("fill", -math.inf, empty(*keep, dtype=torch.bool), band=band)._replace(**step or {})]
    settings = {"safe_softmax": True, "saves_copy": False, "rounds": dtype == BF16} | settings
    with recording(90, gluon=True) as launches, torch.set_grad_enabled(train):
        out = _attention.call(*tensors, steps, scale=0.1, precision=None, order=range(5), **settings)
        if train:
            torch.autograd.grad(out, tensors, torch.empty_like(out))
    return [launch for launch in launches if launch.name in STEP]


PADDING, DENSE = (4, 1, 1, 1, 2048), (4, 1, 1, 2048, 2048)


@pytest.mark.parametrize(
    ("keep", "settings", "expected"),
    [
        (PADDING, {"band": CAUSAL}, STEP),
        (PADDING, {"band": WINDOW}, STEP),
        (PADDING, {"dim": 64}, [KEYS]),
        (DENSE, {"summarized": 0}, STEP),
        (PADDING, {"band": (-64, 64)}, []),  # their tiles would reach far beyond the band
        ((4, 8, 4, 1, 2048), {}, []),  # the heads of a group have masks of their own
        ((4, 1, 1, 2048, 1), {}, []),
        (PADDING, {"safe_softmax": False}, []),  # a row without a key is NaN, which spreads to the removed blocks
        (PADDING, {"step": {"number": torch.finfo(BF16).min}}, []),  # and here it is an even mix of all keys
        (PADDING, {"saves_copy": True}, []),
        (PADDING, {"dim": 96}, []),
    ],
)
def test_which_masks_they_take(keep, settings, expected):
    assert [launch.name for launch in launches_of(keep, train=True, **settings)] == expected


@pytest.mark.slow
@pytest.mark.skipif(not hopper.is_tested_release(), reason="needs a Triton whose Gluon is tested")
@pytest.mark.parametrize(("dtype", "dim", "train"), KINDS)
def test_they_build(dim, dtype, train, tmp_path):
    launches = launches_of((4, 1, 1, 1, 4088), (-3000, 0), dim, dtype, train, length=4088)
    assert [launch.name for launch in launches] == expected_for(dim, train)
    for launch in launches:
        assert_well_built(launch, "st.global.v4" if launch.name == FORWARD else "bulk_group", tmp_path)


def with_padding(lower, upper, q, k, v, keep):
    """As in transformers, but for the band's limits."""
    i, j = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    band = (j <= i[:, None] + upper) & (j >= i[:, None] + lower) if lower else j <= i[:, None] + upper
    k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    return sdpa(q, k, v, band & keep[:, None, None]).transpose(1, 2).contiguous()


def heads(queries, keys, dim, dtype=BF16, train=False, group=3):
    shapes = (queries, 2 * group), (keys, 2), (keys, 2)
    return [randn(4, *shape, dim, dtype=dtype).transpose(1, 2).requires_grad_(train) for shape in shapes]


def padding(keys):
    """None, on the right, on the left, and in a gap."""
    j = torch.arange(keys, device=DEVICE)
    return torch.stack([j >= 0, j < 100, j >= keys - 190, (j < 140) | (j >= 300)])


def dense(queries, keys):
    """A random mask, a window, packed sequences, and one that keeps nothing."""
    i, j = torch.arange(queries, device=DEVICE)[:, None], torch.arange(keys, device=DEVICE)
    kinds = randn(queries, keys) > 0, (j <= i) & (i - j < 300), i // 270 == j // 270, i + j < 0
    return torch.stack(kinds)[:, None]


@pytest.mark.gpu
class TestOnHopper:
    @pytest.fixture
    def agree(self, launches, monkeypatch):
        """Holds a call to the contract, on the Gluon kernels."""
        if not hopper.runs_on(DEVICE, launch_plan.capability(torch.device(DEVICE))):
            pytest.skip("needs sm_90 and a release of Triton whose Gluon is tested")
        for patch in (*ON_HOPPER, *AS_IF_LARGE):
            monkeypatch.setattr(*patch)

        def run(model, *args, form, expected=None):
            launches.clear()
            train = args[0].requires_grad
            assert forms((check_training if train else check)(model, *args)) == [f"Triton: {form}"]
            assert [name for name in launches if name in STEP] == (expected or expected_for(args[0].shape[-1], train))

        return run

    @pytest.mark.parametrize(("dtype", "dim", "train"), KINDS)
    def test_a_causal_mask_and_padding(self, agree, dtype, dim, train):
        for queries, keys, upper in ((648, 648, 0), (136, 901, 765), (333, 333, -70)):
            model = partial(with_padding, None, upper)
            agree(model, *heads(queries, keys, dim, dtype, train), padding(keys), form="causal, mask")

    @pytest.mark.parametrize("dim", [64, 128])
    def test_a_window_and_padding(self, agree, dim):
        for lower, upper in ((-300, 0), (-20, 37)):
            model = partial(with_padding, lower, upper)
            agree(model, *heads(648, 648, dim, train=True), padding(648), form="window, mask")

    @pytest.mark.parametrize(("dim", "train"), [(128, False), (128, True), (64, True)])
    def test_masks_without_a_band(self, agree, dim, train):
        by_head = dense(648, 709).view(2, 2, 648, 709).repeat(2, 1, 1, 1)
        for keep in (dense(648, 709), by_head, padding(709)[:, None, None]):
            agree(sdpa, *heads(648, 709, dim, train=train, group=1), keep, form="mask")

    def test_the_portable_backward_after_their_forward(self, agree, monkeypatch):
        monkeypatch.setattr(config, "pays", lambda kind, *work: kind == "listed")
        tensors = *heads(333, 333, 128, train=True), padding(333)
        agree(partial(with_padding, None, 0), *tensors, form="causal, mask", expected=[FORWARD])

    @pytest.mark.parametrize("dim", [64, 128])
    def test_a_masked_score_that_would_overflow_adds_nothing(self, agree, dim):
        q, k, v = heads(648, 648, dim)
        q[..., 0], k[..., 0] = 8, torch.where(padding(648), 0, 500)[:, None]
        tensors = [x.requires_grad_() for x in (q, k, v)]
        agree(partial(with_padding, None, 0), *tensors, padding(648), form="causal, mask")

    @pytest.mark.parametrize("dim", [64, 128])
    def test_the_bits_do_not_depend_on_which_program_takes_a_tile(self, agree, launches, dim):
        tensors, keep, model = heads(648, 648, dim, train=True), padding(648), rewritten(partial(with_padding, None, 0))
        with torch.enable_grad():
            out = model(*tensors, keep)
        gradients = partial(torch.autograd.grad, out, tensors, out.detach().cos(), retain_graph=True)
        first = gradients()
        assert sum((a != b).sum() for _ in range(100) for a, b in zip(first, gradients(), strict=True)) == 0
        assert KEYS in launches
