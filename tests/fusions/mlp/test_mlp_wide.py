"""A wide MLP's hidden tensor: its spellings and refusals, and the Gluon kernel."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import shaken
from helpers.cases.mlp import WIDE_ON_HOPPER
from helpers.layouts import laid_out
from helpers.mlp import hidden
from helpers.mlp_spellings import Layers, swiglu, tokens, transition, with_hidden
from helpers.offline import barriers_under_other_memory, compiled, needs_of, recording
from helpers.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    GLUON,
    check,
    check_training,
    forms,
    rewritten,
    through_inductor,
)
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.backend import driver
from fusepass.kernels.mlp.spec import ACTIVATIONS, least_wide_tokens
from fusepass.kernels.runtime import hopper, launch_plan
from fusepass.patterns.mlp import wide

KERNEL, C, H = "fusepass_mlp_hidden_sm90", 264, 40


def layers(body, dtype=BF16, hidden=H, **settings):
    return Layers(body, dim=C, hidden=hidden, dtype=dtype, **settings)


def inputs(shape=(2, 5), dtype=BF16, **settings):
    return tokens(shape, dim=C, dtype=dtype, **settings)


def chunked(m, z):
    gate, value = m.both(z).chunk(2, -1)
    return value * F.gelu(gate)


def interleaved(m, z):
    both = m.both(z)
    return F.silu(both[..., ::2]) * both[..., 1::2]


def weights_by_column(m, z):
    u = torch.addmm(m.up.bias, z.view(-1, C), m.up.weight.T.contiguous()).view(*z.shape[:-1], -1)
    return 0.5 * u * (1.0 + torch.tanh((2 / torch.pi) ** 0.5 * (u + 0.044715 * torch.pow(u, 3.0))))


SPELLINGS = {
    "two layers": (swiglu, "SwiGLU"),
    "one layer in chunks": (chunked, "GEGLU"),
    "interleaved": (interleaved, "SwiGLU"),
    "weights by column": (weights_by_column, "tanh GELU"),
    "in place": (lambda m, z: m.up(z).relu_(), "ReLU"),
    "gated in place": (lambda m, z: F.silu(m.up(z), inplace=True).mul_(m.value(z)), "SwiGLU"),
    "activated in float32": (lambda m, z: (F.silu(m.up(z).float()) * m.value(z)).to(z.dtype), "SwiGLU"),
    "a dropout that is off": (lambda m, z: F.dropout(F.gelu(m.up(z)), 0.1, training=False), "GELU"),
    "glu": (lambda m, z: F.glu(m.both(z)), "GLU"),
    "tokens transposed": (lambda m, z: swiglu(m, z.transpose(0, 1)).transpose(0, 1), "SwiGLU"),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "two layers")) for n in SPELLINGS])
def test_spellings(name):
    make, form = SPELLINGS[name]
    report = check(layers(with_hidden(make)), *inputs())
    assert forms(report) == [f"wide {form}, without the projection down"] and not report.declined


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_under_autocast_through_inductor(dtype):
    mode = partial(torch.autocast, DEVICE, dtype)
    model, args = layers(lambda m, x, mask: m.down(swiglu(m, x)), FP32), inputs(dtype=FP32)
    assert len(check(model, *args, compiler=through_inductor, mode=mode).fused) == 1


@pytest.mark.slow
def test_a_hidden_tensor_that_is_returned_fuses_too():
    model = layers(lambda m, x, mask: (m.down(h := swiglu(m, x)), h))
    assert len(check(model, *inputs()).fused) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "hidden", "reason"),
    [
        (lambda m, x, mask: (m.down(F.silu(u := m.up(x))), u), H, "an intermediate result is returned"),
        (with_hidden(lambda m, z: F.mish(m.up(z))), H, "the activation is `mish`"),
        (with_hidden(swiglu), H + 4, "multiples of 8"),
    ],
)
def test_declined(body, hidden, reason):
    report = check(layers(body, hidden=hidden), *inputs())
    assert not report.fused and reason in report.declined[0].reason


@pytest.mark.parametrize(("run", "dtype"), [(check, FP32), (check_training, BF16)])
def test_float32_and_training_are_not_even_traced(monkeypatch, run, dtype):
    monkeypatch.setattr(driver, "shadow", lambda module: pytest.fail("traced"))
    report = run(layers(transition, dtype, hidden=304), *inputs(dtype=dtype))
    assert not report.fused and not report.declined


def beside_attention(m, x, mask):
    """So the graph is traced in training too."""
    head = x[..., :16]
    return (head @ head.mT).softmax(-1) @ head, m.down(swiglu(m, x))


def with_a_reader_that_learns_nothing(m, x, mask):
    h = swiglu(m, x)
    with torch.no_grad():
        frozen = m.down(h)
    return m.down(h) + frozen


@pytest.mark.parametrize(
    "body",
    [
        beside_attention,
        pytest.param(lambda *args: checkpoint(beside_attention, *args, use_reentrant=False), marks=pytest.mark.slow),
        pytest.param(with_a_reader_that_learns_nothing, marks=pytest.mark.slow),
    ],
)
def test_a_hidden_tensor_that_needs_a_gradient_is_left_alone(body):
    report = check_training(layers(body, hidden=304), *inputs(grad=True))
    assert "mlp" not in {site.pattern for site in (*report.fused, *report.declined)}


@pytest.mark.slow
def test_frozen_projections_up_fuse_before_one_down_that_learns():
    model = layers(beside_attention).requires_grad_(False)
    model.down.requires_grad_()
    x, mask = inputs()
    assert forms(check_training(lambda *args: model(x, mask)[1] * args[0], x.clone().requires_grad_()), "mlp")


@torch.enable_grad()
def test_the_op_refuses_an_operand_that_needs_a_gradient():
    scenario = hidden("", BF16, (5, C, H), "relu", "")
    with pytest.raises(NotImplementedError, match="no gradient"):
        scenario.direct(*(x.requires_grad_() for x in scenario.tensors()))


@pytest.mark.slow
def test_two_readers_make_one_row():
    report = check(layers(lambda m, x, mask: m.down(h := swiglu(m, x)) + h @ m.up.weight), *inputs())
    assert len(report.fused) == 1 and not report.declined


@pytest.mark.slow
def test_a_symbolic_width_is_declined_and_not_guarded():
    model = layers(lambda m, x, mask: m.down.weight @ F.gelu(m.up.weight @ x.T))  # its tokens come last
    fast = rewritten(model)
    with fusepass.record() as report:
        for count in (16, 17):
            x, _ = inputs((count,))
            torch._dynamo.mark_dynamic(x, 0, min=2, max=64)
            torch.testing.assert_close(fast(x, None), model(x, None))
    assert not report.fused and len(report.declined) == 1 and "fixed multiples" in report.declined[0].reason


@pytest.mark.slow
def test_it_is_none_of_the_sites_that_a_block_needs(monkeypatch):
    monkeypatch.setattr(driver, "needed_sites", lambda: {"mlp": 1})
    report = check(layers(transition), *inputs())
    assert not report.fused and not report.declined


@pytest.mark.slow
def test_another_gpu_is_left_to_cublas(monkeypatch):
    monkeypatch.setattr(wide, "lacks_gluon", lambda device: True)
    report = check(layers(transition), *inputs(), compiler=partial(rewritten, force=False))
    assert not report.fused and "only on Hopper" in report.declined[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(30, 5), (5, 30)])
def test_the_first_sizes_decide_and_no_other_compiles_again(monkeypatch, lengths):
    monkeypatch.setattr(wide, "lacks_gluon", lambda device: False)
    monkeypatch.setattr(wide, "least_wide_tokens", lambda *sizes, gated: 40)
    model = layers(transition)
    fast = rewritten(model, force=False, dynamic=True)
    with fusepass.record() as report:
        for length in lengths:
            check(model, *inputs((2, length)), compiler=lambda _: fast)
    assert (len(report.fused), len(report.declined)) == ((1, 0) if lengths[0] == 30 else (0, 1))
    assert all("needs 40 tokens, and there are 10" in site.reason for site in report.declined)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("llama", "SwiGLU"),
        ("phi3", "SwiGLU"),
        ("gemma", "tanh GEGLU"),
        ("lfm2", "SwiGLU"),
        ("bert", "GELU"),
        ("modernbert", "GEGLU"),
        ("gpt2", "tanh GELU"),
        ("t5", "ReLU"),
    ],
)
def test_unmodified_models(kind, form):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 288, "num_hidden_layers": 1, "num_attention_heads": 9, "num_key_value_heads": 9}
    sizes |= dict.fromkeys(["intermediate_size", "d_ff", "n_inner"], 64)
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, pad_token_id=0, use_cache=False, **sizes)
    auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
    model = shaken(auto.from_config(config)).to(DEVICE, BF16).eval()
    outer = torch.nn.Sequential(model)
    outer.register_forward_hook(lambda module, args, result: result[0])
    report = check(outer, torch.randint(1, 50, (2, 9), device=DEVICE))
    assert forms(report, "mlp") == [f"wide {form}, without the projection down"]


def launches_for(tensors, scenario):
    with recording(90, gluon=True) as launches:
        scenario.direct(*tensors)
    return launches


def by_column(tensors):
    return [tensors[0], *(x.T.contiguous().T if x.ndim == 2 else x for x in tensors[1:])]


@pytest.fixture
def at_any_size(monkeypatch):
    for patch in WIDE_ON_HOPPER:
        monkeypatch.setattr(*patch)


def test_the_kernel_takes_only_enough_tokens_in_rows_that_tma_reads():
    scenario = hidden("", BF16, (8, 2048, 8192), "silu", "value_weight")
    least = least_wide_tokens(2048, 8192, "silu", gated=True)
    weight = torch.empty(8192, 2048, dtype=BF16)

    def takes(count=least, x=lambda x: x, value=weight):
        tensors = x(torch.empty(count, 2048, dtype=BF16)), weight, value
        return [launch.name for launch in launches_for(tensors, scenario)] == [KERNEL]

    assert takes() and not takes(least - 1) and not takes(value=weight.view(2048, 8192).T)
    assert not takes(x=lambda x: laid_out(x, "shifted")) and not takes(x=lambda x: x[:1].expand_as(x))


# The dtype, the activation, the further operands, and whether the weights lie by column.
FORMS = [
    (BF16, "silu", "value_weight", False),
    (BF16, "gelu", "up_bias", False),
    (BF16, "relu", "", False),
    (FP16, "gelu_tanh", "up_bias", True),
    (FP16, "gelu", "value_weight value_bias", False),
    (BF16, "sigmoid", "value_weight up_bias value_bias", True),
]
assert {form[1] for form in FORMS} == set(ACTIVATIONS)


@pytest.mark.slow
@pytest.mark.skipif(not hopper.is_tested_release(), reason="the Gluon kernels are off with this Triton")
@pytest.mark.parametrize(("dtype", "activation", "optional", "transposed"), FORMS)
def test_the_kernel_builds(at_any_size, dtype, activation, optional, transposed):
    scenario = hidden("", dtype, (300, C, 200), activation, optional)
    tensors = [x.cpu() for x in scenario.tensors()]
    (launch,) = launches_for(by_column(tensors) if transposed else tensors, scenario)
    kernel = compiled(launch, 90)
    sass = kernel.asm["sass"]
    assert needs_of(kernel).fit(90) and not barriers_under_other_memory(kernel, 90) and "STL" not in sass
    assert 0 < sass.count("WARPGROUP.DEPBAR") <= sass.count("HGMMA") // 4, "serialised"


@pytest.mark.gpu
@pytest.mark.skipif(not GLUON, reason="needs an H100, and a Triton that the Gluon kernels were tested with")
@pytest.mark.usefixtures("at_any_size")
class TestOnHopper:
    @pytest.mark.parametrize(("dtype", "activation", "optional", "transposed"), FORMS)
    def test_ragged_sizes(self, launches, dtype, activation, optional, transposed):
        """The last has more than one band of tiles."""
        for sizes in ((1, C, 8), (300, 776, 200), (257, 1024, 512), (2500, 328, 1160)):
            scenario = hidden("", dtype, sizes, activation, optional)
            scenario.check(scenario.direct, by_column(scenario.tensors()) if transposed else scenario.tensors())
        assert launches == [KERNEL] * 4

    @pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
    @pytest.mark.parametrize(("dtype", "activation", "optional"), [form[:3] for form in FORMS[:3]])
    def test_nan_and_inf_fall_where_eagers_do(self, launches, dtype, activation, optional, value):
        scenario = hidden("", dtype, (300, 776, 200), activation, optional)
        tensors = scenario.tensors()
        tensors[0][131, 775] = tensors[1][199, 0] = value
        scenario.check(scenario.direct, tensors)
        assert launches == [KERNEL]

    @pytest.mark.parametrize(("dtype", "activation", "optional"), [form[:3] for form in FORMS[:3]])
    def test_no_store_overtakes_another_from_its_slot(self, monkeypatch, launches, dtype, activation, optional):
        monkeypatch.setattr(launch_plan, "processors", lambda device: 132)
        scenario = hidden("", dtype, (9000, C, 2048), activation, optional)
        tensors = scenario.tensors()
        first = scenario.direct(*tensors)
        assert sum((first != scenario.direct(*tensors)).sum() for _ in range(100)) == 0 and KERNEL in launches

    def test_a_result_of_over_2_to_the_31_elements(self, monkeypatch, launches):
        monkeypatch.setattr(launch_plan, "processors", lambda device: 132)
        scenario = hidden("", BF16, (2**17 + 9, C, 2**14), "relu", "")
        x, weight = scenario.tensors()
        torch.testing.assert_close(scenario.direct(x, weight)[-200:], scenario.eager(x[-200:], weight))
        assert launches == [KERNEL]

    @pytest.mark.parametrize("layout", ["shifted", "transposed"])
    def test_what_tma_cannot_read_goes_to_cublas(self, launches, layout):
        scenario = hidden("", BF16, (300, C, 200), "silu", "value_weight up_bias")
        x, *parameters = scenario.tensors()
        scenario.check(scenario.direct, [laid_out(x, layout), *parameters])
        assert launches == ["fusepass_mlp_activation"]


@pytest.mark.gpu
@pytest.mark.skipif(not GLUON, reason="needs an H100, and a Triton that the Gluon kernels were tested with")
@pytest.mark.parametrize("name", ["two layers", "one layer in chunks", "interleaved"])
def test_a_large_site_takes_the_kernel_unasked(launches, name):
    model = Layers(with_hidden(SPELLINGS[name][0]), dim=768, hidden=3072, dtype=BF16, bias=name != "interleaved")
    report = check(model, *tokens((4, 1500), dim=768, dtype=BF16), compiler=partial(torch.compile, backend="fusepass"))
    assert len(report.fused) == 1 and launches == [KERNEL]
