"""`verify`: it passes what is right, catches what is not, and changes nothing."""

import copy
import importlib
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import Block, pair, plain
from helpers.support import BF16, DEVICE, FP16, FP32
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.tools.verify.probe import Probe

pytestmark = pytest.mark.usefixtures("large_tiles")


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("FUSEPASS_FORCE", "1")


def randn(*shape, dtype=FP32):
    return torch.randn(*shape, device=DEVICE, dtype=dtype, requires_grad=torch.is_grad_enabled())


def attention(q, k, v):
    return (q @ k.mT / 4).softmax(-1, dtype=FP32).to(v.dtype) @ v


def conv(x, weight):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), weight, groups=8))


def statistics(x):
    return x.flatten(1).var(1), x.flatten(1).mean(1)


def modulate(x, scale, shift):
    x = x * 2
    for start, stop, row in (0, 3, 1), (3, 8, 0):
        x[start:stop].mul_(1 + scale[row]).add_(shift[row])
    return x


SITES = {
    "trimul": lambda dtype: (Block(plain, dtype=dtype), *pair(dtype=dtype)),
    "attention": lambda dtype: (attention, *(randn(2, 12, 16, dtype=dtype) for _ in range(3))),
    "conv1d": lambda dtype: (conv, randn(2, 8, 20, dtype=dtype), randn(8, 1, 4, dtype=dtype)),
    "var_mean": lambda dtype: (statistics, randn(3, 4, 10, dtype=dtype)),
    "segments": lambda dtype: (modulate, randn(8, 16, dtype=dtype), *(randn(2, 16, dtype=dtype) for _ in range(2))),
}


@pytest.mark.parametrize(("dtype", "training"), [(FP32, False), (BF16, True)])
@pytest.mark.parametrize("pattern", SITES)
@pytest.mark.slow
def test_every_pattern_passes(pattern, dtype, training):
    with torch.set_grad_enabled(training):
        result = fusepass.verify(*SITES[pattern](dtype))
    (check,) = result.checks
    assert result.ok and result and check.passed and [check.site] == result.fused and check.site.pattern == pattern
    low, high = (1e-9, 5e-6) if dtype == FP32 else (1e-4, 5e-2)
    assert low < check.error < high and low < check.eager_error < high and check.difference < high
    assert check.ms > 0 < check.inductor_ms if DEVICE == "cuda" else check.ms is check.inductor_ms is None
    assert f"{pattern}  " in str(result) and str(result).endswith("1 passed")


def spoil(monkeypatch, stage, change):
    module = importlib.import_module(f"fusepass.kernels.conv1d.{stage}")
    run = getattr(module, stage)
    monkeypatch.setattr(module, stage, lambda *args: change(run(*args)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda out: out.mul_(1.0001), "over the bound"),
        (lambda out: out.masked_fill_(out > 1, torch.nan), "not finite"),
    ],
)
def test_a_wrong_result_fails(monkeypatch, change, words):
    spoil(monkeypatch, "forward", change)
    result = fusepass.verify(*SITES["conv1d"](FP32))
    assert not result and not result.ok and result.checks[0].passed is False
    assert result.checks[0].note.startswith("the result") and words in str(result) and "FAILED" in str(result)


def test_a_wrong_gradient_fails(monkeypatch):
    spoil(monkeypatch, "backward", lambda gradients: (gradients[0].mul_(1.0001), gradients)[1])
    assert fusepass.verify(*SITES["conv1d"](FP32))
    with torch.enable_grad():
        assert "gradient of input 0 [2, 8, 20] is over" in fusepass.verify(*SITES["conv1d"](FP32)).checks[0].note


def test_every_run_of_a_shared_graph_is_checked(monkeypatch):
    def thrice(x, weight, scale):
        for factor in (1, scale, 1):
            torch._dynamo.graph_break()
            step(x * factor, weight)

    step = torch.compile(conv)
    spoil(monkeypatch, "forward", lambda out: out.clamp_(max=100))
    verdicts = (fusepass.verify(thrice, *SITES["conv1d"](FP32)[1:], scale).checks for scale in (2, 1e4))
    assert [[check.passed for check in checks] for checks in verdicts] == [[True], [False]]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast(DEVICE, FP16)])
def test_it_follows_the_callers_modes(mode):
    site = SITES["attention"](FP32)
    with mode():
        (check,) = fusepass.verify(*site).checks
    assert check.passed and (check.eager_error > 1e-5) == (mode is not torch.inference_mode)


def test_it_looks_into_checkpoints_and_a_step_with_its_backward():
    def step(*args):
        checkpoint(attention, *args, use_reentrant=False).sum().backward()

    with torch.enable_grad():
        _, *args = SITES["attention"](FP32)
        assert [check.passed for check in fusepass.verify(step, *args).checks] == [True]
    assert all(tensor.grad is None for tensor in args)


def test_what_cannot_be_checked_says_why():
    q, k, v = SITES["attention"](FP32)[1:]
    dropped = fusepass.verify(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v, q, k, v)
    assert dropped.checks[0].passed is None and "eval mode" in str(dropped) and "1 not checked" in str(dropped)
    assert "no finite value" in fusepass.verify(attention, q * torch.nan, k, v).checks[0].note


def test_running_out_of_memory_is_reported(monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Probe, "_checked", exhausted)
    assert "smaller inputs" in fusepass.verify(*SITES["conv1d"](FP32)).checks[0].note


def test_it_reports_declined_sites_and_takes_a_compiled_models_options():
    model, *args = SITES["attention"](FP32)
    result = fusepass.verify(torch.compile(model, backend=fusepass.make_backend(disable=["attention"])), *args)
    assert not result.checks and "fusepass.disable" in str(result) and "nothing was checked" in str(result)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm, self.seen = nn.Parameter(torch.randn(8, 1, 4)), nn.BatchNorm1d(8), []
        self.calls = 0

    def forward(self, x, cache):
        self.calls += 1
        self.seen.append(x.shape)
        cache["last"] = x.mul_(2)
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        noise = random.random() + numpy.random.rand() + torch.rand((), device=x.device)
        return conv(self.norm(x), self.weight) * noise


def test_it_leaves_the_model_the_inputs_and_the_random_state_as_they_were():
    def draws():
        return random.random(), numpy.random.rand(), torch.rand(()).item(), torch.rand((), device=DEVICE).item()

    def seed():
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)

    model, x, cache = Stateful().to(DEVICE), randn(2, 8, 20), {}
    before, _ = copy.deepcopy((model.state_dict(), x)), seed()
    expected, _ = draws(), seed()
    with torch.enable_grad():
        assert [check.passed for check in fusepass.verify(model, x, cache=cache).checks] == [True]
    assert draws() == expected
    torch.testing.assert_close((model.state_dict(), x), before, rtol=0, atol=0)
    assert (model.calls, model.seen, cache, model.weight.grad, model.training) == (0, [], {}, None, True)


def test_a_model_that_raises_is_put_back_too():
    def failing(x):
        x.zero_()
        torch._dynamo.graph_break()
        raise KeyError("the model's own")

    with pytest.raises(KeyError, match="the model's own"):
        fusepass.verify(failing, x := torch.ones(2))
    assert x.tolist() == [1, 1]
    with pytest.raises(TypeError, match="module or a function"):
        fusepass.verify(x, x)


@pytest.mark.slow
def test_a_hugging_face_cache_is_left_empty_and_equal_layers_share_a_row():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=20, attn_implementation="eager", **sizes)
    model, cache = transformers.LlamaModel(config).to(DEVICE), transformers.DynamicCache(config=config)
    result = fusepass.verify(model, torch.arange(8, device=DEVICE)[None], past_key_values=cache)
    assert "passed x2" in str(result) and cache.get_seq_length() == 0
