"""`explain`, `record` and the report's table."""

import pytest
import torch
from helpers.blocks import Block, pair, plain
from helpers.support import check, forms, through_inductor
from typing_extensions import TypedDict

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


def attend(z):
    return (z @ z.mT).softmax(-1) @ z


class Attend(torch.nn.Module):
    def forward(self, z):
        return attend(z)


class Output(TypedDict):
    z: torch.Tensor


@pytest.mark.parametrize("tool", [fusepass.explain, fusepass.verify])
class TestRealModels:
    def test_a_typed_dict(self, tool):
        assert len(tool(lambda z: Output(z=attend(z)), torch.randn(2, 6, 8)).fused) == 1

    def test_a_compiled_part_that_is_not_called_hides_nothing(self, tool):
        model = Attend()
        model.average = torch.compile(Attend())
        assert len(tool(model, torch.randn(2, 6, 8)).fused) == 1

    @pytest.mark.parametrize("backend", ["fusepass", "inductor"])
    @pytest.mark.parametrize("in_place", [False, True])
    def test_only_the_compiled_blocks_are_traced(self, tool, backend, in_place):
        model = torch.nn.Sequential(Attend(), Attend() if in_place else torch.compile(Attend(), backend=backend))
        model[0].forward = lambda z: z[None, None, 9] if torch.compiler.is_compiling() else attend(z)
        if in_place:
            model[1].compile(backend=backend)
        assert len(tool(model, torch.randn(2, 6, 8)).fused) == 1


@pytest.mark.parametrize("setting", ["recompile_limit", "accumulated_recompile_limit"])
def test_the_report_tells_of_the_recompile_limit(setting, monkeypatch):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, module, inputs: module.forward)
    fast = through_inductor(attend, dynamic=False)
    with torch._dynamo.config.patch({setting: 2}), fusepass.record() as report:
        for length in range(2, 6):
            fast(torch.randn(2, length, 8))
    (site,) = report.declined
    assert len(report.fused) == 2 and (site.pattern, site.source) == ("attention", report.fused[0].source)
    assert "`attend` reached Dynamo's recompile limit" in site.reason and f"config.{setting} " in site.reason
    assert "fusepass.compile_blocks" in site.reason
