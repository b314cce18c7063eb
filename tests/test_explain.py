"""`explain`, `record` and the report's table."""

import pytest
import torch
from blocks import Block, pair, plain
from support import check, forms

import fusepass
from fusepass.report import publish


def on_cpu(body=plain):
    return Block(body).cpu(), *(tensor.cpu() for tensor in pair())


def test_it_needs_no_gpu_and_prints_a_table():
    report = fusepass.explain(*on_cpu())
    header, row = str(report).splitlines()
    assert header.split()[:3] == ["pattern", "decision", "source"]
    assert row.split(maxsplit=3) == ["trimul", "fused", report.fused[0].source, "outgoing, gate last"]


def test_it_follows_the_grad_mode():
    block, x, mask = on_cpu(lambda m, x, mask: plain(m, x, mask))
    with torch.enable_grad():
        assert "mask needs a gradient" in str(fusepass.explain(torch.compile(block), x, mask.requires_grad_()))
    assert "mask needs a gradient" not in str(fusepass.explain(torch.compile(block), x, mask))


def test_it_sees_through_module_compile_and_takes_sparse_arguments():
    block, x, mask = on_cpu(lambda m, x, mask, unused: plain(m, x, mask))
    block.compile(backend="fusepass")
    assert fusepass.explain(block, x, mask, mask.to_sparse()).fused


def test_it_takes_functions_and_keywords():
    assert str(fusepass.explain(lambda x, *, model: x + model, torch.ones(2), model=1)) == "fusepass found no site"


def test_it_leaves_inputs_buffers_and_the_random_state_alone():
    def body(m, x, mask):
        m.calls += 1
        return x.add_(plain(m, x, mask) * torch.rand(()))

    block, x, mask = on_cpu(body)
    block.register_buffer("calls", torch.zeros(()))
    before, state = x.clone(), torch.get_rng_state()
    assert fusepass.explain(block, x, mask).fused
    assert torch.equal(x, before) and block.calls == 0 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_it_does_not_use_up_the_recompile_limit():
    block, args = Block(plain), pair()
    with torch._dynamo.config.patch(recompile_limit=2):
        assert all(fusepass.explain(block, *pair(n)).fused for n in (3, 4, 5))
        assert forms(check(block, *args)) == ["outgoing, gate last"]


def test_records_nest_and_end():
    fused, declined = fusepass.Site("trimul", "a.py:1"), fusepass.Site("trimul", "a.py:2", "why")
    with fusepass.record() as outer:
        publish([fused])
        with fusepass.record() as inner:
            publish([declined])
    publish([fused])
    assert (outer.fused, outer.declined, inner.fused, inner.declined) == ([fused], [declined], [], [declined])
