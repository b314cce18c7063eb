"""Every pattern as a user meets it: through torch.compile and inductor, forward and backward, and without a warning.

As a script it runs the same steps, so that they can be watched in a new process.
"""

import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.paths import ROOT, with_helpers
from helpers.support import DEVICE, check, check_training, through_inductor
from torch._inductor.utils import fresh_cache, run_and_get_code
from workloads.trimul import trimul

import fusepass
from fusepass._torch import compiler


def attention(q, k, v):
    future = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).triu(1)
    return q + (q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v


def conv1d(x, weight):
    return F.silu(F.conv1d(x.mT, weight, padding=3, groups=8)[..., :-3]).mT.cumsum(1)


def segments(x, scale, shift):
    return torch.cat([x[:3] * (1 + scale[1]) + shift[1], x[3:] * (1 + scale[0]) + shift[0]]).cumsum(0)


def var_mean(x):
    variance, mean = torch.var_mean(x, 0)
    return variance + mean


def leaves(*shapes):
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def pair_update(length):
    with torch.device(DEVICE):
        workload = trimul(1, length, 16, 8, masked=True, gate_last=True)
    return workload.model, workload.args[0].requires_grad_(), workload.args[1]


CALLS = {  # a model and its arguments, for a length
    "trimul": pair_update,
    "attention": lambda length: (attention, *leaves(*[(2, length, 16)] * 3)),
    "conv1d": lambda length: (conv1d, *leaves((2, length, 8), (8, 1, 4))),
    "segments": lambda length: (segments, *leaves((length, 16), (2, 16), (2, 16))),
    "var_mean": lambda length: (var_mean, *leaves((length, 32))),
}


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("run", [check, check_training], ids=["inference", "training"])
@pytest.mark.parametrize("pattern", CALLS)
def test_it_fuses_and_matches_eager(pattern, run):
    report = run(*CALLS[pattern](6), compiler=through_inductor)
    assert [site.pattern for site in report.fused] == [pattern] and not report.declined


def test_a_size_that_becomes_symbolic_is_weighed_without_a_warning():
    """The tests' settings make an error of any warning from fusepass."""
    fast = partial(torch.compile, backend=fusepass.make_backend(interpret=True))
    reports = [check(*CALLS["var_mean"](length), compiler=fast) for length in (8, 9)]
    assert [site.reason.split(":")[0] for report in reports for site in report.declined] == ["too small to pay"] * 2


@pytest.mark.slow
def test_it_all_runs_under_w_error():
    """But for torch's own deprecation of TorchScript, which inductor's imports raise under any backend."""
    command = sys.executable, "-W", "error", "-W", "ignore:`torch.jit.script", __file__
    done = subprocess.run(command, env=with_helpers(ROOT / "bench"), capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, list(CALLS)), done.stderr


if __name__ == "__main__":
    for name, call in CALLS.items():
        function = call(6)[0]
        for force in (False, True):
            torch.compiler.reset()
            compiled = torch.compile(function, backend=fusepass.make_backend(force=force, interpret=True))
            for size in (6, 7):
                compiled(*call(size)[1:]).sum().backward()
        _, x, *others = call(6)
        with torch.no_grad():
            compiled(x * torch.nan, *others)
        fusepass.explain(function, x, *others)
        fusepass.verify(compiled, x, *others)
        print(name)


def test_the_models_own_warnings_are_not_repeated_as_ours():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fusepass.explain(lambda x: torch.var_mean(torch.tensor(x)), torch.randn(4)).declined
    assert caught and not [warning for warning in caught if warning.filename.startswith(fusepass.__path__[0])]


@pytest.mark.slow
def test_a_large_buffer_is_not_kept_for_a_later_layer(monkeypatch):
    def layers(x, weight):
        for _ in range(2):
            narrow = x @ weight[:, :16]
            x = x + attention(narrow, narrow, narrow).repeat(1, 1, 2)
            x = (x @ weight).cumsum(1) @ weight
        return (x @ weight.repeat(1, 64)).sum()  # the peak, which leaves room before it

    def reuses(large_bytes):
        torch.compiler.reset()
        monkeypatch.setattr(compiler, "_LARGE_BYTES", large_bytes)
        with torch.no_grad(), fresh_cache():
            report, (code,) = run_and_get_code(check, layers, x, weight, compiler=through_inductor)
        assert len(report.fused) == 2
        return code.count("# reuse")

    x, weight = torch.randn(1, 8, 32, device=DEVICE), torch.randn(32, 32, device=DEVICE) / 8
    assert 0 < reuses(1) < reuses(1 << 30)
