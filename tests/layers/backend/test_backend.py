"""The whole way through `torch.compile(backend="fusepass")` and inductor."""

import logging
import subprocess
import sys

import pytest
import torch
from helpers.blocks import Block, finish, outgoing, pair, plain, shaken, sides, with_product
from helpers.support import BF16, DEVICE, FP16, OPTIONS, check, forms, through_inductor
from torch._dynamo.utils import counters

import fusepass
from fusepass._torch import fake_tensor
from fusepass.backend import handover
from fusepass.tools.measure import matmul_precision, relative_error

pytestmark = pytest.mark.usefixtures("large_tiles")

WHOLE = "outgoing, gate last"


def esmfold_pair():
    esm = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    from transformers.models.esm.configuration_esm import TrunkConfig

    config = TrunkConfig(pairwise_state_dim=32, pairwise_head_width=16)
    block = Block(lambda m, x, mask: m.incoming((x := x + m.outgoing(x, mask)), mask) + x)
    block.outgoing, block.incoming = (
        esm.EsmFoldTriangleMultiplicativeUpdate(config, _outgoing=o) for o in (True, False)
    )
    return shaken(block).to(DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE, FP16)],
    ids=["no_grad", "inference_mode", "autocast"],
)
def test_hugging_face_esmfold(mode):
    floor = None if isinstance(mode, type) else 3e-4
    report = check(esmfold_pair(), *pair(), compiler=through_inductor, mode=mode, floor=floor)
    assert forms(report) == [f"{WHOLE}, residual", "incoming, gate last, residual"]
    assert all("modeling_esmfold.py:" in site.source for site in report.fused)


def test_the_op_runs_in_place_of_every_product():
    fast, args = through_inductor(Block(plain, dtype=BF16)), pair(dtype=BF16)
    fast(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(*args)
    names = [event.name for event in profile.events()]
    assert names.count("fusepass::trimul") == names.count("aten::baddbmm_") == 1
    assert not {"aten::mm", "aten::addmm"} & set(names)


@pytest.mark.slow
def test_ten_lengths_compile_one_graph():
    block = Block(plain, dtype=BF16)
    fast = through_inductor(block, dynamic=True)
    counters.clear()
    with fusepass.record() as report:
        for n in (5, 2, 3, 7, 8, 11, 15, 16, 17, 32):
            check(block, *pair(n, leading=(1,), dtype=BF16), compiler=lambda _: fast)
    assert forms(report) == [WHOLE]
    assert sum(counters["frames"].values()) <= 2 * 2  # "total" and "ok", and Dynamo may start over once for eps


@pytest.mark.slow
def test_graph_breaks_between_and_inside_sites():
    def body(m, x, mask):
        x = plain(m, x, mask)
        torch._dynamo.graph_break()
        z = m.norm(x)
        t = outgoing(*sides(m, z, mask))
        torch._dynamo.graph_break()
        return finish(m, z, t)

    assert forms(check(Block(body), *pair(), compiler=through_inductor)) == [WHOLE, "outgoing, up to the product"]


def elementwise_product(m, x, mask):
    return with_product(lambda a, b: a * b.transpose(1, 2))(m, x, mask)


def near_miss(m, x, mask):
    return torch.einsum("bikd,bkjd->bijd", *sides(m, m.norm(x), mask))


@pytest.mark.slow
@pytest.mark.parametrize(("body", "reported"), [(elementwise_product, 0), (near_miss, 1)])
def test_without_a_fusion_the_result_is_exactly_inductors(body, reported):
    block, args = Block(body), pair()
    with fusepass.record() as report:
        assert torch.equal(through_inductor(block)(*args), torch.compile(block)(*args))
    assert (len(report.fused), len(report.declined)) == (0, reported)


@pytest.mark.slow
def test_training_fuses_and_gives_eagers_gradients():
    block, args = Block(plain), pair()
    with torch.enable_grad(), fusepass.record() as report:
        ours, eager = (torch.autograd.grad(f(*args).sum(), block.norm.weight) for f in (through_inductor(block), block))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert forms(report) == [WHOLE]


@pytest.mark.slow
def test_fallback_random_draws_the_dropout_masks_in_eagers_order():
    def body(m, x, mask):
        for _ in range(2):
            x = x + (torch.rand(x[..., :1, :1].shape, device=x.device) > 0.5) * plain(m, x, mask)
        return x

    block, args, results = Block(body), pair(), []
    with torch._inductor.config.patch(fallback_random=True), fusepass.record() as report:
        for function in (through_inductor(block), block):
            torch.manual_seed(1)
            results.append(function(*args))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert forms(report) == [f"{WHOLE}, scaled, residual"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead_replays_with_new_values(dynamic):
    block = Block(plain, dtype=BF16)
    chosen = fusepass.make_backend(force=True, interpret=True)
    fast = torch.compile(block, backend=chosen, mode="reduce-overhead", dynamic=dynamic)
    counters.clear()
    with fusepass.record() as report:
        for _ in range(4):
            block.left.weight.neg_()
            check(block, *pair(dtype=BF16), compiler=lambda _: fast)
    assert forms(report) == [WHOLE]
    if DEVICE == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert not counters["inductor"]["cudagraph_skips"] and list(get_manager(0, False).get_roots())
        torch.compiler.reset()
        assert get_manager(0, False) is None


@pytest.fixture
def handed_over(monkeypatch):
    """Inductor's configuration for each graph, which then runs uncompiled."""
    configs = []

    def run(inductor, module, example_inputs):
        configs.append(inductor.config)
        return module.forward

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", run)
    return configs


def test_modes_and_other_options_reach_inductor(handed_over):
    x = torch.ones(2, device=DEVICE)
    torch.compile(lambda x: x + 1, backend="fusepass", mode="max-autotune")(x)
    torch.compile(lambda x: x + 2, backend="fusepass", options={"epilogue_fusion": False, **OPTIONS})(x)
    assert handed_over == [torch._inductor.list_mode_options("max-autotune"), {"epilogue_fusion": False}]


def forced(model, **keywords):
    return torch.compile(model, backend=fusepass.make_backend(force=True, interpret=True, **keywords))


def test_the_cache_key_holds_the_source_and_the_options(handed_over, monkeypatch):
    def key(**options):
        forced(Block(plain, dtype=BF16), **options)(*pair(2, leading=(), dtype=BF16))
        return handed_over[-1]["unsafe_marked_cacheable_functions"]["fusepass"]

    keys = [key(), key(), key(precision="high")]
    monkeypatch.setattr(handover, "source_hash", lambda: "edited")
    assert keys[0] == keys[1] and len({*keys, key()}) == 3


@pytest.mark.slow
def test_a_second_compile_hits_the_cache_unless_the_source_changed(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    block, args = Block(plain, dtype=BF16), pair(2, leading=(), dtype=BF16)
    hits = []
    for source in ("first", "first", "edited"):
        monkeypatch.setattr(handover, "source_hash", lambda source=source: source)
        torch.compiler.reset()
        counters.clear()
        assert forms(check(block, *args, compiler=forced)) == [WHOLE]
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


@pytest.mark.parametrize(
    ("torch_says", "option", "exact"),
    [("highest", None, True), ("high", None, False), ("high", "highest", True), ("highest", "high", False)],
)
def test_precision(handed_over, torch_says, option, exact):
    block, args = Block(plain), pair(leading=())
    expected = block(*args)
    with matmul_precision(torch_says), fusepass.record() as report:
        result = torch.compile(block, backend="fusepass", options={**OPTIONS, "fusepass.precision": option})(*args)
    error = relative_error(result, expected)
    assert report.fused and (error < 5e-6 if exact else 2e-5 < error < 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "switch",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_every_tf32_switch_is_followed(switch):
    """In a process of its own, since torch forbids mixing the switches."""
    code = f"import torch; from fusepass._torch.precision import torch_precision as p; print(p()); {switch}; print(p())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["highest", "high"]


@pytest.mark.slow
def test_changing_torchs_precision_recompiles(handed_over):
    block, args = Block(plain), pair(leading=())
    fast = through_inductor(block)
    with matmul_precision("high"):
        fast(*args)
    assert relative_error(fast(*args), block(*args)) < 5e-6


def declined_for(**options):
    block, args = Block(plain).cpu(), [tensor.cpu() for tensor in pair()]
    with fusepass.record() as report:
        assert torch.equal(torch.compile(block, backend=fusepass.make_backend(**options))(*args), block(*args))
    assert not report.fused
    (site,) = (site for site in report.declined if site.pattern == "trimul")
    return site.reason


def test_disable(handed_over):
    assert "fusepass.disable" in declined_for(disable=["trimul"], interpret=True, force=True)


def test_cpu_graphs_go_to_inductor(handed_over):
    assert "on the CPU" in declined_for()


def test_graphs_without_an_anchor_are_not_traced(handed_over, monkeypatch):
    monkeypatch.setattr(fake_tensor, "faking", None)
    assert through_inductor(lambda x: x.sigmoid())(torch.zeros(1)) == 0.5


def test_the_logger_tells_both_decisions(handed_over, caplog):
    with caplog.at_level(logging.INFO, logger="fusepass"):
        through_inductor(Block(plain))(*pair(2, leading=()))
        declined_for()
    fused, declined = (record.getMessage() for record in caplog.records if record.name == "fusepass")
    assert fused.startswith("fused trimul at ") and declined.startswith("declined trimul at ")


@pytest.mark.slow
def test_the_backend_needs_no_import_and_loads_no_triton_kernel():
    code = """
import sys, torch
assert torch.compile(lambda x: x, backend="fusepass")(1) == 1
print("fusepass.backend" in sys.modules, "fusepass.kernels.runtime.launch_plan" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]
