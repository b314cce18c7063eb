"""Attention with the layers around it: the projections of a norm, and the gate, output layer and residual."""

import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import shaken
from helpers.support import (
    BF16,
    DEVICE,
    FLOOR,
    FP16,
    FP32,
    check,
    check_training,
    forms,
    rewritten,
    through_inductor,
)
from torch import einsum, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.utils import run_and_get_code
from workloads.attention import GatedAttention

import fusepass
from fusepass.backend.driver import fuse
from fusepass.options import Options
from fusepass.patterns.attention import profitability

C, HEADS, D = 24, 2, 8
FRONT, BACK = "norm, Q, K, V, bias", "gate, output layer"
WHOLE = f"{FRONT}; {BACK}, residual"
slow = pytest.mark.slow


class Layers(nn.Module):
    """A bag of layers, whose forward is `body`."""

    def __init__(self, body, width=C, dtype=FP32):
        super().__init__()
        self.body, self.norm, self.other_norm = body, nn.LayerNorm(width), nn.LayerNorm(width, eps=1e-3)
        self.rms, self.out = nn.RMSNorm(width, eps=1e-4), nn.Linear(HEADS * D, width)
        self.q, self.bias = nn.Linear(width, HEADS * D, bias=False), nn.Linear(width, HEADS, bias=False)
        self.k, self.v, self.gate = (nn.Linear(width, HEADS * D) for _ in range(3))
        self.packed = nn.Linear(width, 4 * HEADS * D)
        shaken(self).to(DEVICE, dtype)

    def forward(self, *args):
        return self.body(self, *args)


def inputs(rows=5, length=5, width=C, dtype=FP32, grad=False, batch=(2,)):
    x, mask = torch.randn(*batch, rows, length, width), torch.rand(*batch, rows, length) < 0.7
    return x.to(DEVICE, dtype).requires_grad_(grad), mask.index_fill(-1, torch.tensor(0), True).to(DEVICE, dtype)


def heads(y):
    return y.unflatten(-1, (HEADS, -1)).transpose(-2, -3)


def merged(o):
    return o.transpose(-2, -3).flatten(-2)


def pair_bias(y):
    return y.movedim(-1, -3).unsqueeze(-4)


def attend(q, k, v, mask, bias=0):
    return (q @ k.mT * D**-0.5 + 1e4 * (mask[..., None, None, :] - 1) + bias).softmax(-1) @ v


def qkv(m, z):
    return [heads(layer(z)) for layer in (m.q, m.k, m.v)]


def attended(m, z, mask):
    return merged(attend(*qkv(m, z), mask, pair_bias(m.bias(z))))


def gated(m, z, o):
    return m.out(o * m.gate(z).sigmoid())


def update(m, z, mask):
    return gated(m, z, attended(m, z, mask))


def starting(m, x, mask):
    return x + update(m, m.norm(x), mask)


def ending(m, x, mask):
    return x + update(m, m.norm(x.transpose(-2, -3)), mask.mT).transpose(-2, -3)


def openfold(m, x, mask):
    """Q is scaled in place, the biases are added in place, and the gate has heads."""
    z = m.norm(x)
    q, k, v = qkv(m, z)
    q /= math.sqrt(D)
    scores = q @ k.mT
    for bias in (1e4 * (mask - 1)[..., None, None, :], pair_bias(m.bias(z))):
        scores += bias
    o = (scores.softmax(-1) @ v).transpose(-2, -3) * m.gate(z).sigmoid().unflatten(-1, (HEADS, D))
    return x + m.out(o.flatten(-2))


def by_einsum(m, x, mask):
    """The ending node as AlphaFold's supplement writes it, without a transpose."""
    z = m.norm(x)
    q, k, v, gate = (layer(z).unflatten(-1, (HEADS, D)) for layer in (m.q, m.k, m.v, m.gate))
    scores = einsum("bijhd,bkjhd->bjhik", q, k) + einsum("bkic,hc->bhik", z, m.bias.weight)[:, None]
    o = einsum("bjhik,bkjhd->bijhd", scores.softmax(-1), v) * gate.sigmoid()
    return x + einsum("bijhd,chd->bijc", o, m.out.weight.unflatten(1, (HEADS, D)))


def msa_row(m, x, mask):
    z, pairs = m.norm(x), m.other_norm(x[:, 0, :, None] * x[:, 1, None])
    return x + gated(m, z, merged(attend(*qkv(m, z), mask, pair_bias(m.bias(pairs)))))


def msa_column(m, x, mask):
    z = m.norm(x.transpose(1, 2))
    return x + gated(m, z, merged(attend(*qkv(m, z), mask.mT))).transpose(1, 2)


def with_operands(make):
    """The starting node, with the attention's result from `make(m, z, mask)`."""

    def body(m, x, mask):
        z = m.norm(x)
        return x + gated(m, z, merged(make(m, z, mask)))

    return body


def with_ending(end):
    """The starting node, with its result from `end(m, x, z, o)`."""

    def body(m, x, mask):
        z = m.norm(x)
        return end(m, x, z, attended(m, z, mask))

    return body


def packed(split):
    def body(m, x, mask):
        q, k, v, gate = split(m.packed(m.norm(x)))
        return x + m.out(merged(attend(heads(q), heads(k), heads(v), mask)) * gate.sigmoid())

    return body


def by_sdpa(m, z, mask):
    q, k, v = qkv(m, z)
    biases = pair_bias(m.bias(z)) + 1e4 * (mask[..., None, None, :] - 1)
    return F.scaled_dot_product_attention(q * 0.3, k, v, biases, scale=1.0)


def k_is_returned(m, x, mask):
    z = m.norm(x)
    q, k, v = qkv(m, z)
    return x + gated(m, z, merged(attend(q, k, v, mask))), k


def between_copies(m, x, mask):
    """Protenix's ending node."""
    return starting(m, x.transpose(1, 2).contiguous(), mask.mT).transpose(1, 2).contiguous()


WITHOUT_BIAS = f"norm, Q, K, V; {BACK}, residual"
SPELLINGS = {
    "starting": (starting, WHOLE),
    "ending": (ending, WHOLE),
    "openfold": (openfold, WHOLE),
    "einsum": (by_einsum, WHOLE),
    "transposed after the norm": (
        lambda m, x, mask: x + update(m, m.norm(x).transpose(1, 2), mask).transpose(1, 2),
        WHOLE,
    ),
    "between copies": (between_copies, WHOLE),
    "transposed bias": (
        with_operands(lambda m, z, mask: attend(*qkv(m, z), mask, pair_bias(m.bias(z)).mT)),
        WHOLE,
    ),
    "sdpa": (with_operands(by_sdpa), WHOLE),
    "msa row": (msa_row, f"norm, Q, K, V; norm, bias; {BACK}, residual"),
    "msa column": (msa_column, WITHOUT_BIAS),
    "rms norm": (lambda m, x, mask: x + update(m, m.rms(x), mask), WHOLE),
    "packed": (packed(lambda y: y.chunk(4, -1)), WITHOUT_BIAS),
    "interleaved": (packed(lambda y: y.unflatten(-1, (-1, 4)).unbind(-1)), WITHOUT_BIAS),
    "scaled before its layer": (
        with_operands(lambda m, z, mask: attend(heads(m.q(z * 0.5)), *qkv(m, z)[1:], mask)),
        WITHOUT_BIAS,
    ),
    "one head of K and V": (
        with_operands(lambda m, z, mask: attend(heads(m.q(z)), *(y[:, :, :1] for y in qkv(m, z)[1:]), mask)),
        WITHOUT_BIAS,
    ),
    "dropout mask": (
        with_ending(lambda m, x, z, o: x + (x[:, :, :1, :1] > 0) / 0.75 * gated(m, z, o)),
        f"{FRONT}; {BACK}, scaled, residual",
    ),
    "no residual": (with_ending(lambda m, x, z, o: gated(m, z, o)), f"{FRONT}; {BACK}"),
    "the norm is returned": (with_ending(lambda m, x, z, o: (x + gated(m, z, o), z)), WHOLE),
    "the norm is the residual": (with_ending(lambda m, x, z, o: z + gated(m, z, o)), WHOLE),
    "a gate of another norm": (with_ending(lambda m, x, z, o: x + gated(m, m.other_norm(x), o)), WHOLE),
    "a gate of other tokens": (with_ending(lambda m, x, z, o: x + gated(m, z.transpose(1, 2), o)), WHOLE),
}
PARTS = {
    "no norm": (lambda m, x, mask: x + update(m, x.sin(), mask), f"{BACK}, residual"),
    "no gate": (with_ending(lambda m, x, z, o: x + m.out(o)), FRONT),
    "a gate by tanh": (with_ending(lambda m, x, z, o: m.out(o * m.gate(z).tanh())), FRONT),
    "a gate for each row": (with_ending(lambda m, x, z, o: gated(m, z[:, :, :1], o)), FRONT),
    "some queries go on": (with_ending(lambda m, x, z, o: gated(m, z[:, :, 1:], o[:, :, 1:])), FRONT),
    "the result is returned": (with_ending(lambda m, x, z, o: (x + gated(m, z, o), o)), FRONT),
    "the update is returned": (with_ending(lambda m, x, z, o: (y := gated(m, z, o), x + y)), f"{FRONT}; {BACK}"),
    "K is returned": (k_is_returned, f"norm, Q, V; {BACK}, residual"),
    "Q is changed": (
        with_operands(lambda m, z, mask: attend(heads(m.q(z).cos()), *qkv(m, z)[1:], mask)),
        f"norm, K, V; {BACK}, residual",
    ),
    "scaled before a layer with a bias": (
        with_operands(lambda m, z, mask: attend(heads(m.q(z)), heads(m.k(z * 0.5)), heads(m.v(z)), mask)),
        f"norm, Q, V; {BACK}, residual",
    ),
    "one layer of a norm that stays": (
        with_operands(lambda m, z, mask: attend(*(y.cos() for y in qkv(m, z)[:2]), heads(m.v(z)), mask)),
        f"{BACK}, residual",
    ),
    "a norm over two axes": (lambda m, x, mask: attended(m, F.layer_norm(x, x.shape[-2:]), mask), ""),
}


def layers_of(report):
    """What came with the one site."""
    (form,) = forms(report)
    assert not report.declined
    return form.partition("; ")[2]


def cases(table, quick=()):
    return [pytest.param(*case, id=name, marks=() if name in quick else slow) for name, case in table.items()]


@pytest.mark.parametrize(("body", "form"), cases(SPELLINGS | PARTS, quick=["ending", "openfold"]))
def test_spellings(body, form):
    assert layers_of(check(Layers(body), *inputs())) == form


TRAINED = ["ending", "openfold", "sdpa", "msa row", "packed", "rms norm", "dropout mask", "no residual"]


@slow
@pytest.mark.parametrize("name", [*TRAINED, "a gate of other tokens", "the norm is the residual"])
def test_gradients(name):
    body, form = SPELLINGS[name]
    assert layers_of(check_training(Layers(body), *inputs(grad=True, batch=(1,)))) == form


@slow
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_half_precision(dtype):
    assert layers_of(check_training(Layers(ending, dtype=dtype), *inputs(dtype=dtype, grad=True, batch=()))) == WHOLE


@slow
def test_a_float32_stream_under_autocast():
    mode = partial(torch.autocast, DEVICE, BF16)
    assert layers_of(check_training(Layers(openfold), *inputs(grad=True), mode=mode, floor=FLOOR[BF16])) == WHOLE


@slow
def test_a_scale_in_float32_before_autocasts_cast():
    def make(m, z, mask):
        return attend(heads(m.q(z * 0.5)), heads(z @ m.k.weight.T + m.k.bias) / 2.5, heads(m.v(z)), mask)

    mode = partial(torch.autocast, DEVICE, BF16)
    assert layers_of(check(Layers(with_operands(make)), *inputs(), mode=mode, floor=FLOOR[BF16])) == WITHOUT_BIAS


@slow
def test_an_update_in_place():
    report = check(Layers(lambda m, x, mask: x.add_(update(m, m.norm(x), mask))), *inputs())
    assert layers_of(report) == WHOLE


@slow
def test_one_graph_serves_any_length():
    model = Layers(msa_column)
    compiled = rewritten(model, dynamic=True)
    reports = [check(model, *inputs(*sizes), compiler=lambda _: compiled) for sizes in ((3, 5), (7, 4))]
    assert layers_of(reports[0]) == WITHOUT_BIAS and not reports[1].fused


@slow
def test_wide_layers_stay():
    assert layers_of(check(Layers(starting, width=264), *inputs(3, 3, 264))) == ""


@slow
def test_windows_of_an_image_keep_their_layers():
    """Q, K and V would each need a copy, where the model makes one of the norm's result."""

    def body(m, x, mask):
        z = m.norm(x).view(2, 2, 2, 2, 2, C).transpose(2, 3).reshape(2, 4, 4, C)
        return attend(*qkv(m, z), mask)

    assert layers_of(check(Layers(body), *inputs(4, 4))) == ""


def details(model, *args):
    """What fuses without `force`. Nothing runs."""
    sites = []

    def backend(module, example_inputs):
        sites.extend(fuse(module, Options(interpret=True)))
        return lambda *args: [None]

    torch.compile(model, backend=backend, dynamic=False)(*args)
    return [site.detail.removeprefix("Triton: bias") for site in sites]


def one_layer(m, x, mask):
    q, k, v, _ = map(heads, m.packed(m.norm(x)).chunk(4, -1))
    return attend(q, k, v, mask)


@slow
@pytest.mark.parametrize(
    ("body", "rows", "width", "dtype", "trains", "said"),
    [
        (msa_column, 64, 128, FP32, True, f"; {WITHOUT_BIAS}$"),
        (msa_column, 63, 128, BF16, False, "^ .*they need 2,048 tokens, and there are 2,016"),
        (msa_column, 512, 256, BF16, False, f"; {WITHOUT_BIAS}$"),
        (msa_column, 511, 256, BF16, False, "^ .*they need 16,384 tokens"),
        (msa_column, 512, 256, BF16, True, "^ .*in training for bfloat16 layers of over 128 channels"),
        (msa_column, 512, 256, FP32, False, "^ .*for float32 layers of over 128 channels"),
        (msa_row, 64, 128, BF16, False, f"; {WITHOUT_BIAS} .*there are 1,024"),
        (one_layer, 64, 128, BF16, False, "^ .*as fast for a single layer"),
    ],
)
def test_layers_fuse_only_where_they_pay(body, rows, width, dtype, trains, said):
    with torch.set_grad_enabled(trains):
        (detail,) = details(Layers(body, width, dtype), *inputs(rows, 32, width, dtype, batch=(1,)))
    assert re.search(said, detail), detail


@slow
def test_a_call_that_stays_with_torch_still_gets_its_layers(monkeypatch):
    def body(m, x, mask):
        z = m.norm(x)
        return x + gated(m, z, merged(F.scaled_dot_product_attention(*qkv(m, z))))

    model, args = Layers(body, dtype=BF16), inputs(dtype=BF16, grad=True, batch=())
    (site,) = check(model, *args, compiler=partial(rewritten, force=False)).declined
    assert "torch's own kernel" in site.reason
    monkeypatch.setattr(profitability, "_LEAST_TOKENS", (1, 1))
    report = check_training(model, *args, compiler=partial(rewritten, force=False))
    assert forms(report) == [f"SDPA: plain; {WITHOUT_BIAS}"]


@slow
def test_verify_checks_the_whole_site(monkeypatch):
    monkeypatch.setenv("FUSEPASS_FORCE", "1")
    with torch.enable_grad():
        (result,) = fusepass.verify(Layers(ending), *inputs(grad=True)).checks
    assert result.passed and result.site.detail.endswith(WHOLE)


@slow
def test_both_nodes_are_three_passes_each():
    """Inductor has nothing left to do but the masks and the first sum, which two passes read."""
    model = Layers(lambda m, x, mask: ending(m, starting(m, x + x.flip(0), mask), mask))
    _, (code,) = run_and_get_code(through_inductor(model), *inputs())
    assert re.findall(r"= torch\.ops\.fusepass\.(\w+)", code) == ["projections", "attention", "mlp"] * 2
    assert re.findall(rf"empty_strided_\w+\(\([^)]*\b({C}|{HEADS * D}|{D})\)", code) == [str(C)]


@slow
@pytest.mark.parametrize("body", [starting, ending, between_copies])
def test_the_gradients_of_x_need_no_sum_of_their_own(body):
    graphs = []

    def keep(module, example_inputs):
        graphs.append(module.graph)
        return make_boxed_func(module.forward)

    def backend(module, example_inputs):
        fuse(module, Options(force=True, interpret=True))
        return aot_autograd(fw_compiler=keep, bw_compiler=keep)(module, example_inputs)

    with torch.enable_grad():
        torch.compile(Layers(body), backend=backend)(*inputs(grad=True, batch=(1,))).sum().backward()
    sums = graphs[1].find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)
    assert [node.meta["val"].shape for node in sums] == [(C,)] * 2  # the norm's weight and bias


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "autocast"), [(False, False), (True, False), (True, True)])
def test_a_triangle_attention_of_real_size(columns, autocast):
    """Without `force`, and through inductor."""
    dtype, compiler = FP32 if autocast else BF16, partial(torch.compile, backend="fusepass")
    model = shaken(GatedAttention(128, pair_bias=True, columns=columns)).to(DEVICE, dtype)
    args = inputs(160, 160, 128, dtype, grad=True, batch=())
    settings = {"compiler": compiler, "mode": partial(torch.autocast, DEVICE, BF16, autocast), "floor": FLOOR[BF16]}
    assert layers_of(check_training(model, *args, **settings)) == WHOLE
    assert layers_of(check(model, *args, **settings)) == WHOLE
