"""One past each stated limit, a pattern declines and a direct function raises, before any kernel is built.

The patterns only decide here, on meta tensors, so the sizes can be the real limits.
"""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import outgoing
from helpers.segments_spellings import gate_, joined_gate
from helpers.sites import attention, gathered, trimul
from helpers.support import DEVICE, forms, rewritten

import fusepass
from fusepass import ops
from fusepass.backend.driver import decide
from fusepass.graph.rewrite.edit import rewrite
from fusepass.kernels.runtime.launch_plan import LaunchPlan
from fusepass.options import Options
from fusepass.patterns.segments.match import segments
from fusepass.report import publish

meta = partial(torch.empty, device="meta")
LONGEST = 2**30 - 1


def deciding(model, **settings):
    """It gives the report of a call, and runs nothing. `graphs` counts what was compiled."""

    def backend(module, example_inputs):
        decision = decide(module, Options(force=True), lambda device, interpret: None)
        for arguments in decision.rewrites:
            rewrite(*arguments)  # this adds the guards
        publish(decision.sites)
        call.graphs += 1
        return lambda *inputs: [None] * len(module.graph.output_node().args[0])

    def call(*args):
        with fusepass.record() as report:
            compiled(*args)
        return report

    compiled, call.graphs = torch.compile(model, backend=backend, fullgraph=True, **settings), 0
    return call


def trimul_args(n=6, c=32, h=16):
    return meta(n, n, c), meta(2, h, c), meta(2, h, c), meta(c, h)


def trimul_back(a, b, out):
    t = outgoing(a, b)
    return F.linear(F.layer_norm(t, t.shape[-1:]), out)


def attention_args(queries=5, keys=7, dim=16, value_dim=24):
    return meta(2, queries, dim), meta(2, keys, dim), meta(2, keys, value_dim)


def conv1d(x, weight):
    return F.conv1d(x, weight, groups=2)


def conv1d_args(taps=3, inputs=2, outputs=5):
    return meta(3, 2 * inputs, 40), meta(2 * outputs, inputs, taps)


def gathered_args(table_rows=3, width=24):
    return meta(9, width), meta(table_rows, width), meta(9, dtype=torch.int64)


# The model, its arguments for a size, the largest size, and the reason for declining the next.
PATTERNS = {
    "trimul C": (trimul, lambda c: trimul_args(c=c), 1024, "wider than 1024"),
    "trimul H": (trimul, lambda h: trimul_args(h=h), 1024, "wider than 1024"),
    "trimul N": (trimul, trimul_args, 32768, "N is above 32768"),
    "attention D": (attention, lambda dim: attention_args(dim=dim), 256, "wider than 256"),
    "attention Dv": (attention, lambda dim: attention_args(value_dim=dim), 256, "wider than 256"),
    "attention Lq": (attention, attention_args, LONGEST, f"over {LONGEST} queries or keys"),
    "attention Lk": (attention, partial(attention_args, 5), LONGEST, f"over {LONGEST} queries or keys"),
    "conv1d taps": (conv1d, conv1d_args, 32, "over 32 taps"),
    "conv1d inputs": (conv1d, lambda inputs: conv1d_args(inputs=inputs), 8, "over 8 channels"),
    "conv1d outputs": (conv1d, lambda outputs: conv1d_args(outputs=outputs), 8, "over 8 channels"),
    "segments table rows": (gathered, gathered_args, 256, "over 256 rows"),
}


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setattr(LaunchPlan, "__init__", lambda *args: pytest.fail("a launch plan was built"))


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_declines_past_its_limit(name):
    model, make, limit, reason = PATTERNS[name]
    report = deciding(model)(*make(limit + 1))
    assert not report.fused and reason in report.declined[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("name", PATTERNS)
def test_one_dynamic_graph_serves_up_to_the_limit_and_no_further(name):
    model, make, limit, reason = PATTERNS[name]
    call = deciding(model, dynamic=True)
    assert call(*make(limit - 1)).fused
    for size in (limit, limit // 2):
        call(*make(size))
    assert call.graphs == 1
    report = call(*make(limit + 1))
    assert not report.fused and reason in report.declined[0].reason


def test_the_back_of_trimul_alone_has_the_same_limit():
    call = deciding(trimul_back, dynamic=True)
    first, last, past = (call(meta(n, 7, 16), meta(n, 7, 16), meta(32, 16)) for n in (11, 32768, 32769))
    assert first.fused and call.graphs == 2 and not last.declined and past.declined and not past.fused


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_norm_past_its_limit_is_left_out(dynamic):
    call = deciding(lambda x, *others: gathered(F.rms_norm(x, x.shape[-1:]), *others), dynamic=dynamic)
    with_norm, without = (forms(call(*gathered_args(width=width))) for width in (16384, 16385))
    assert len(with_norm) == len(without) == 1 and "RMSNorm" in with_norm[0] and "Norm" not in without[0]


def segments_args(count):
    return meta(count, 8), meta(count, 8), None, meta(3, 8), [(at, at + 1, at % 3) for at in range(count)]


@pytest.mark.slow
def test_a_cat_of_513_segments_is_declined():
    report = deciding(joined_gate)(*segments_args(513))
    assert not report.fused and "over 512 segments" in report.declined[0].reason


def test_a_longer_loop_is_cut_at_the_limit(monkeypatch):
    monkeypatch.setattr(segments, "MOST_SEGMENTS", 4)  # Dynamo takes seconds to trace 513 steps
    report = deciding(gate_)(*segments_args(7))
    assert [form.split(", ")[1] for form in forms(report)] == ["4 segments", "3 segments"]


def huge(*shape):
    """Of one element in memory."""
    return torch.zeros((), device=DEVICE).expand(shape)


def trimul_call(n=2, c=8, h=4):
    weights = {f"{name}_weight": huge(h, c) for name in ("left", "left_gate", "right", "right_gate")}
    return partial(ops.trimul, huge(n, n, c), **weights, gate_weight=huge(c, c), out_weight=huge(c, h))


@pytest.mark.parametrize(("name", "axes"), [("trimul N", [0, 1]), ("attention Lq", [1])])
def test_a_declared_range_may_pass_the_limit_and_the_op_then_raises(name, axes):
    model, make, limit, _ = PATTERNS[name]
    first, *others = (huge(*tensor.shape) for tensor in make(11))
    torch._dynamo.mark_dynamic(first, axes, min=2, max=2 * limit)
    compiled = rewritten(model)
    with mock.patch.object(LaunchPlan, "__init__", side_effect=InterruptedError), pytest.raises(InterruptedError):
        compiled(first, *others)  # it has fused, and gets as far as the kernels
    with pytest.raises(ValueError, match=f"up to {limit}"):
        compiled(huge(*make(limit + 1)[0].shape), *others)


def direct(function, args):
    return partial(function, *(huge(*tensor.shape) for tensor in args))


def mlp_call(c=8, o=8):
    return partial(ops.mlp, huge(2, c), up_weight=huge(4, c), down_weight=huge(o, 4))


FUNCTIONS = {
    "x has 257 channels, and mlp takes from 1 to 256": mlp_call(c=257),
    "down_weight has 257 rows, and mlp takes from 1 to 256": mlp_call(o=257),
    "x has 129 channels and down_weight 8 rows, and in float32 mlp takes up to 128: use half precision or autocast": (
        mlp_call(c=129)
    ),
    "x has 1025 channels, and trimul takes from 1 to 1024": trimul_call(c=1025),
    "left_weight has 1025 rows, and trimul takes from 1 to 1024": trimul_call(h=1025),
    "x has N = 32769, and trimul takes N up to 32768": trimul_call(n=32769),
    "query has 257 channels, and attention takes 1 to 256": direct(ops.attention, attention_args(dim=257)),
    "value has 257 channels, and attention takes 1 to 256": direct(ops.attention, attention_args(value_dim=257)),
    f"query has length {2**30}, and attention takes up to {LONGEST}": direct(ops.attention, attention_args(2**30)),
    f"key has length {2**30}, and attention takes up to {LONGEST}": direct(ops.attention, attention_args(5, 2**30)),
    "weight has 33 taps, and conv1d takes 1 to 32": direct(ops.conv1d, conv1d_args(taps=33)),
    "weight of shape [10, 9, 3] makes groups of over 8 channels": direct(ops.conv1d, conv1d_args(inputs=9)),
    "weight of shape [18, 2, 3] makes groups of over 8 channels": direct(ops.conv1d, conv1d_args(outputs=9)),
}


@pytest.mark.parametrize("message", FUNCTIONS)
def test_a_direct_function_raises_past_its_limit(message):
    with pytest.raises(ValueError) as caught:
        FUNCTIONS[message]()
    assert str(caught.value) == message


def test_a_dilation_past_its_limit_is_declined():
    def reasons(dilation):
        report = deciding(lambda x, w: F.conv1d(x, w, dilation=dilation, groups=2))(meta(1, 2, 2**26), meta(2, 1, 2))
        return [site.reason for site in report.fused + report.declined]

    assert reasons(2**24) == [None] and reasons(2**24 + 1) == [f"the dilation is above {2**24}"]


def test_a_direct_function_exports_with_an_unbounded_length():
    class Model(torch.nn.Module):
        def forward(self, q):
            return ops.attention(q, q, q)

    shapes = {"q": {1: torch.export.Dim("length")}}
    exported = torch.export.export(Model(), (torch.empty(2, 5, 16, device=DEVICE),), dynamic_shapes=shapes)
    assert "fusepass.attention" in exported.graph_module.code
