"""Sites that are too small to pay: the thresholds, `force`, and the one guard under dynamic shapes."""

from unittest import mock

import pytest
import torch
from helpers.support import BF16, DEVICE, FP32, assert_as_accurate, in_float64
from sweep_cases import Shape

import fusepass
from fusepass.backend.driver import fuse
from fusepass.options import Options
from fusepass.patterns.var_mean import profitability
from fusepass.report import publish


def explained(name):
    """Its one site. The tensors have no memory."""
    with torch.device("meta"):
        workload = (shape := Shape.named(name)).build()
    with torch.set_grad_enabled("train" in shape.words):
        report = fusepass.explain(workload.model, *workload.args)
    (site,) = report.fused + report.declined
    return site


THRESHOLDS = [  # a size just short of one, what it needs, and a size that has it
    ("trimul/1x45x256", "a layer of 256 × 256 needs 2,048 pairs, and there are 2,025", "1x46x256"),
    ("trimul/train-fp32-1x90x256", "training with a layer of 256 × 256 needs 8,192 pairs", "1x91x256"),
    ("trimul/1x724x1024", "needs 524,288 pairs", "1x725x1024"),
    ("attention/masked-train-1x15x512x64", "needs 4,194,304 scores at these lengths", "1x16x512x64"),
    ("attention/masked-train-1x1x129x64", "training with bfloat16 heads of 64 channels needs", "1x1x128x64"),
    ("attention/triangle-train-3x8x512x64", "needs 8,388,608 scores", "4x8x512x64"),
    ("attention/masked-train-grouped-1x16x512x64", "needs 8,388,608 scores", "1x32x512x64"),
    ("attention/plain-fp32-1x7x512x128", "needs 2,097,152 scores, and there are 1,835,008", "1x8x512x128"),
    ("attention/masked-1x15x1024x256", "needs 16,777,216 scores", "1x16x1024x256"),
    ("attention/decode-fp32-1x8x1023x128", "needs 8,192 scores", "1x8x1024x128"),
    ("attention/causal-train-fp32-2x8x2047x128", "needs 2,048 keys", "2x8x2048x128"),
    ("attention/plain-train-fp32-1x15x16384x128", "needs 4,294,967,296 scores", "1x16x16384x128"),
    ("attention/sdpa-plain-train-fp32-7x8x1024x128", "needs 67,108,864 scores", "8x8x1024x128"),
    ("mlp/8191x128x512", "needs 8,192 tokens, and there are 8,191", "8192x128x512"),
    ("mlp/16383x256x1024", "an MLP of 256 channels needs 16,384 tokens", "16384x256x1024"),
    ("mlp/1055x2048x8192", "an MLP of 2048 channels needs 1,056 tokens", "1056x2048x8192"),
    ("mlp/1206x4096x14336", "needs 1,207 tokens", "1207x4096x14336"),
    ("mlp/gelu-16895x768x3072", "needs 16,896 tokens", "16896x768x3072"),
    ("var_mean/rows-24414x4096", "needs 100,000,000 elements, and there are 99,999,744", "24415x4096"),
    ("var_mean/rows-train-61035x4096", "training needs 250,000,000 elements", "61036x4096"),
    ("var_mean/rows-131072x1024", "needs 1,025 elements in a row", "131072x1028"),
    ("var_mean/rows-block-fp32-131072x1024", "needs 1,025 elements in a row", "131072x1025"),
    ("var_mean/channels-fp32-4096x1024x7x7", "multiple of 4 adjacent elements, and they have 49", "4096x1024x6x6"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "needs", "enough"), THRESHOLDS, ids=[name for name, *_ in THRESHOLDS])
def test_explain_gives_the_threshold_and_force_overrides_it(name, needs, enough, monkeypatch):
    reason = explained(name).reason
    assert reason.startswith("too small to pay: ") and needs in reason
    assert explained(name.replace("x".join(map(str, Shape.named(name).sizes)), enough)).reason is None
    monkeypatch.setenv("FUSEPASS_FORCE", "1")
    assert explained(name).reason is None


@pytest.mark.parametrize(
    "name",
    [
        "trimul/train-fp32-1x2x128",
        "attention/masked-train-1x2x2x64",
        "attention/textbook-masked-train-1x2x512x256",  # hidden from inductor's rewrite, it would be slower
        "conv1d/train-1x2x2x2x1",
        "segments/indexed-4x8",
        "segments/norm-4x8",
    ],
)
def test_these_pay_at_any_size(name):
    assert explained(name).reason is None


class Counted:
    """A model compiled with dynamic shapes, and how many sites each compilation has fused."""

    def __init__(self, model, **settings):
        self.model, self.fused, self.ran = model, [], []

        def backend(module, example_inputs):
            publish(sites := fuse(module, Options(interpret=True)))
            self.fused.append(count := sum(site.reason is None for site in sites))
            return lambda *args: (self.ran.append(count), module.forward(*args))[1]

        self.fast = torch.compile(model, backend=backend, **settings)

    def check(self, *args):
        truths, _ = in_float64(self.model, *args)
        for result in zip(self.fast(*args), self.model(*args), truths, strict=True):
            assert_as_accurate(*result, 5e-6)


def rows(length, width=10, **limits):
    x = torch.randn(length, width, dtype=FP32, device=DEVICE)
    torch._dynamo.mark_dynamic(x, 0, **limits)
    return x


@pytest.fixture
def small_threshold(monkeypatch):
    monkeypatch.setattr(profitability, "_LEAST_ELEMENTS", 200)


@pytest.mark.parametrize("lengths", [(5, 30, 19, 20, 6, 40), (30, 5, 20, 19, 40, 6)])
def test_a_dynamic_size_fuses_exactly_where_it_pays(lengths, small_threshold):
    counted = Counted(lambda x: torch.var_mean(x, 1))
    for length in lengths:
        counted.check(rows(length))
    assert counted.ran == [length >= 20 for length in lengths] and len(counted.fused) == 2


@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_many_thresholds_on_many_sizes_add_one_compilation(order, small_threshold):
    def model(x, y):
        return *torch.var_mean(x, 1), *torch.var_mean(x[:, :5], 1), *torch.var_mean(x[:, :2], 1), *torch.std_mean(y, 1)

    counted, sizes = Counted(model), [(3, 4), (25, 4), (3, 25), (50, 4), (50, 25), (120, 4), (120, 25)][::order]
    for first, second in sizes:
        counted.check(rows(first), rows(second))
    assert len(counted.fused) == 2 and [bool(count) for count in counted.ran] == [max(own) >= 20 for own in sizes]


@pytest.mark.parametrize("first", [5, 30])
def test_a_declared_range_is_decided_by_the_first_call(first, small_threshold):
    counted = Counted(lambda x: torch.var_mean(x, 1))
    for length in (first, 7, 40):
        counted.check(rows(length, min=2, max=64))
    assert counted.fused == [first >= 20]


def test_a_threshold_next_to_the_least_size_does_not_fix_the_size(small_threshold):
    counted = Counted(lambda x: torch.var_mean(x, 1))
    for length in (3, 2, 3, 9):
        counted.check(rows(length, 70))
    assert counted.fused == [1, 0]


def attend(q):
    return torch.einsum("hij,hjd->hid", torch.einsum("hid,hjd->hij", q, q).softmax(-1), q)


def decisions(model, *calls, **limits):
    """How many sites each compilation would fuse in training. Each call gives its tensors' heads and lengths."""
    counts = []

    def backend(module, example_inputs):
        counts.append(sum(site.reason is None for site in fuse(module, Options())))
        return lambda *args: [torch.empty(0)] * len(calls[0])

    fast = torch.compile(model, backend=backend)
    for shapes in calls:
        args = [torch.empty(*shape, 64, dtype=BF16, device="meta", requires_grad=True) for shape in shapes]
        for arg in args:
            torch._dynamo.mark_dynamic(arg, 1, **limits)
        with torch.enable_grad(), mock.patch("fusepass.backend.driver.obstacle", return_value=None):
            fast(*args)
    return counts


@pytest.mark.parametrize(("longest", "fused"), [(8192, 0), (65536, 1)])
def test_a_declared_range_that_could_run_out_of_memory_fuses(longest, fused):
    assert decisions(attend, [(8, 256)], [(8, longest)], min=2, max=longest) == [fused]


def test_memory_is_worth_one_more_compilation():
    def model(first, second):
        return attend(first), attend(second)

    calls = [[(64, 300), (8, length)] for length in (256, 8192, 65536)]
    assert decisions(model, *calls[:2]) == [1]
    torch.compiler.reset()
    assert decisions(model, *calls) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "length"), [("inductor", 5), ("fusepass", 5), ("fusepass", 30)])
def test_the_caches_hand_the_guard_to_no_graph_that_cannot_take_it(backend, length, small_threshold, monkeypatch):
    monkeypatch.setenv("FUSEPASS_INTERPRET", "1")
    for name, limits in (("fusepass", {}), (backend, {"min": 2, "max": 64})):
        torch.compiler.reset()
        fast, x = torch.compile(lambda x: torch.std_mean(x, 1), backend=name), rows(length, **limits)
        torch.testing.assert_close(fast(x), torch.std_mean(x, 1))


@pytest.mark.slow
def test_the_guard_outlasts_inductors_caches(small_threshold):
    for _ in range(2):
        torch.compiler.reset()
        fast = torch.compile(lambda x: torch.var_mean(x, 1), backend=fusepass.make_backend(interpret=True))
        with fusepass.record() as report:
            for x in map(rows, (5, 30, 7, 40)):
                torch.testing.assert_close(fast(x), torch.var_mean(x, 1))
        assert (len(report.fused), len(report.declined)) == (1, 1)
