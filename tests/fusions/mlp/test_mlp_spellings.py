"""The ways to write an MLP. Each fuses in the stated form, and gives eager's result."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.mlp_spellings import C, H, Layers, swiglu, tokens, transition, update, with_hidden, with_norm
from helpers.support import BF16, DEVICE, FLOOR, FP16, check, check_training, forms, rewritten, through_inductor
from torch import nn

import fusepass

PLAIN = "LayerNorm, SwiGLU"
WHOLE = f"{PLAIN}, scaled, residual"


def gelu_new(u):
    return 0.5 * u * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (u + 0.044715 * torch.pow(u, 3.0))))


def gelu_fast(u):
    return 0.5 * u * (1.0 + torch.tanh(u * 0.7978845608 * (1.0 + 0.044715 * u * u)))


def chunked(m, z):
    value, gate = m.both(z).chunk(2, -1)
    return value * F.silu(gate)


def in_place(m, z):
    gate, value = F.silu(m.up(z), inplace=True), m.value(z)
    value *= gate
    return value


HIDDEN = {
    "relu": (lambda m, z: m.up(z).relu(), "ReLU"),
    "relu in place": (lambda m, z: F.relu(m.up(z), inplace=True), "ReLU"),
    "clamp": (lambda m, z: m.up(z).clamp(min=0), "ReLU"),
    "gelu": (lambda m, z: F.gelu(m.up(z)), "GELU"),
    "gelu by erf": (lambda m, z: (u := m.up(z)) * 0.5 * (1 + torch.erf(u / math.sqrt(2))), "GELU"),
    "tanh gelu": (lambda m, z: F.gelu(m.up(z), approximate="tanh"), "tanh GELU"),
    "gelu_new": (lambda m, z: gelu_new(m.up(z)), "tanh GELU"),
    "gated gelu_fast": (lambda m, z: gelu_fast(m.up(z)) * m.value(z), "tanh GEGLU"),
    "silu written out": (lambda m, z: (u := m.up(z)).sigmoid() * u, "SiLU"),
    "swiglu written out": (lambda m, z: m.value(z) * (u := m.up(z)) * u.sigmoid(), "SwiGLU"),
    "swiglu in float32": (lambda m, z: (F.silu(m.up(z).float()) * m.value(z)).to(z.dtype), "SwiGLU"),
    "geglu": (lambda m, z: m.value(z) * F.gelu(m.up(z)), "GEGLU"),
    "glu": (lambda m, z: F.glu(m.both(z)), "GLU"),
    "chunked": (chunked, "SwiGLU"),
    "interleaved": (lambda m, z: F.silu((u := m.both(z))[..., ::2]) * u[..., 1::2], "SwiGLU"),
    "in place": (in_place, "SwiGLU"),
    "matmul": (lambda m, z: (z @ m.up.weight.T + m.up.bias).relu(), "ReLU"),
    "einsum": (lambda m, z: F.silu(torch.einsum("...c,hc->...h", z, m.up.weight)) * m.value(z), "SwiGLU"),
    "flattened": (lambda m, z: swiglu(m, z.reshape(-1, C)).view(*z.shape[:-1], H), "SwiGLU"),
    "dropout in evaluation": (lambda m, z: F.dropout(m.up(z).relu(), 0.5, False), "ReLU"),
}


def llama_norm(m, x):
    wide = x.float()
    return m.norm.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-2)).to(x.dtype)


NORMS = {
    "none": (lambda m, x: x, "SwiGLU"),
    "without weights": (lambda m, x: F.layer_norm(x, [C]), PLAIN),
    "weights afterwards": (lambda m, x: F.layer_norm(x, [C]) * m.scale + m.norm.bias, PLAIN),
    "rms": (lambda m, x: F.rms_norm(x, [C], m.scale, 1e-2), "RMSNorm, SwiGLU"),
    "llama's": (llama_norm, "RMSNorm, SwiGLU"),
    "adaptive": (lambda m, x: m.norm(x) * x.sigmoid(), "SwiGLU"),
    "over two axes": (lambda m, x: F.layer_norm(x, x.shape[-2:]), "SwiGLU"),
    "transposed input": (lambda m, x: m.norm(x.transpose(1, 2)), PLAIN),
    "sliced afterwards": (lambda m, x: m.norm(x)[:, 1:], "SwiGLU"),
}


def added_twice(m, x, mask):
    x += update(m, x)
    x = x.transpose(1, 2)
    x += update(m, x) * mask
    return x


def assigned(m, x, mask):
    """As in Protenix."""
    flat = x.reshape(-1, C)
    result = torch.empty_like(flat)
    result[0 : len(flat)] = update(m, flat.chunk(1)[0])
    return x + result.reshape(x.shape)


def like_convnext(m, x, mask):
    image = x.permute(0, 3, 1, 2)
    return image + (m.scale * update(m, image.sin().permute(0, 2, 3, 1))).permute(0, 3, 1, 2).div(0.8) * mask[:, :1, :1]


def row_dropout(m, x, mask):
    y = update(m, x)
    return x + y * F.dropout(y.new_ones(2, 1, 3, C), 0.25, False)


TAILS = {
    "residual": (lambda m, x, mask: update(m, x) + x, [f"{PLAIN}, residual"]),
    "boolean mask": (lambda m, x, mask: (mask > 0) * update(m, x), [f"{PLAIN}, scaled"]),
    "two masks": (lambda m, x, mask: x + update(m, x) * mask[:, :1] * mask[:, :, :1], [WHOLE]),
    "half step": (lambda m, x, mask: x + 0.5 * update(m, x), [WHOLE]),
    "row dropout": (row_dropout, [WHOLE]),
    "convnext": (like_convnext, [WHOLE]),
    "another residual": (lambda m, x, mask: update(m, x) + x[:1].transpose(1, 2), [f"{PLAIN}, residual"]),
    "norm first": (lambda m, x, mask: (z := m.norm(x)) + m.down(swiglu(m, z)), ["SwiGLU, residual"]),
    "into the input": (lambda m, x, mask: x.add_(update(m, x)), [f"{PLAIN}, residual"]),
    "into the update": (lambda m, x, mask: update(m, x).mul_(mask).add_(x), [WHOLE]),
    "added twice": (added_twice, [f"{PLAIN}, residual", WHOLE]),
    "assigned": (assigned, [f"{PLAIN}, residual"]),
    "transposed": (lambda m, x, mask: x + update(m, x.transpose(1, 2)).transpose(1, 2), [f"{PLAIN}, residual"]),
    # Inductor keeps these endings.
    "channels first": (lambda m, x, mask: x.mT.contiguous() + update(m, x).mT, [PLAIN]),
    "masked_fill": (lambda m, x, mask: x + update(m, x).masked_fill(mask == 0, 0), [PLAIN]),
    "gated": (lambda m, x, mask: x + update(m, x) * x.sigmoid(), [PLAIN]),
    "a computed factor": (lambda m, x, mask: x + update(m, x) * x.cos(), [PLAIN]),
    "alpha": (lambda m, x, mask: torch.add(x, update(m, x), alpha=2), [PLAIN]),
    "wider residual": (lambda m, x, mask: torch.stack([x, -x]) + update(m, x), [PLAIN]),
    "update returned": (lambda m, x, mask: (y := update(m, x), x + y), [PLAIN]),
}


def test_a_transition_and_its_gradients():
    assert forms(check_training(Layers(transition), *tokens(grad=True))) == [WHOLE]


@pytest.mark.slow
@pytest.mark.parametrize("name", HIDDEN)
def test_hidden(name):
    make, form = HIDDEN[name]
    report = check(Layers(with_hidden(make)), *tokens())
    assert [site.detail for site in report.fused] == [f"LayerNorm, {form}"] and not report.declined


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    make, form = NORMS[name]
    assert [site.detail for site in check(Layers(with_norm(make), dtype=BF16), *tokens(dtype=BF16)).fused] == [form]


@pytest.mark.slow
@pytest.mark.parametrize("name", TAILS)
def test_tails(name):
    body, expected = TAILS[name]
    assert forms(check(Layers(body), *tokens())) == expected


@pytest.mark.slow
def test_additions_in_place_through_inductor():
    assert forms(check(Layers(added_twice), *tokens(), compiler=through_inductor)) == TAILS["added twice"][1]


@pytest.mark.slow
def test_a_learned_scale_is_left_to_inductor_in_training():
    report = check_training(Layers(like_convnext), *tokens(grad=True))
    assert [site.detail for site in report.fused] == [PLAIN]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_autocast_keeps_a_float32_residual_stream(dtype):
    mode = partial(torch.autocast, DEVICE, dtype)
    assert forms(check_training(Layers(transition), *tokens(grad=True), mode=mode, floor=FLOOR[dtype])) == [WHOLE]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 2, 2, 2, 2)], ids=str)
def test_any_leading_axes(shape):
    x, mask = tokens(shape)
    x = x.permute(*reversed(range(len(shape))), -1).contiguous().permute(*reversed(range(len(shape))), -1)
    assert forms(check(Layers(transition), x, mask)) == [WHOLE]


@pytest.mark.slow
def test_one_graph_serves_all_lengths_and_each_width_has_its_own():
    def function(x, up, down):
        return x + F.linear(gelu_new(F.linear(F.layer_norm(x, x.shape[-1:]), up)), down)

    fast, counts = rewritten(function, dynamic=True), []
    for length, dim, hidden in [(5, C, H), (7, C, H), (7, C, 24), (7, 8, 24)]:
        args = (torch.randn(shape, device=DEVICE) for shape in [(3, length, dim), (hidden, dim), (dim, hidden)])
        counts.append(len(check(function, *args, compiler=lambda _: fast).fused))
    assert counts == [1, 0, 1, 1]


def drawn_between(m, x, mask):
    return F.dropout(update(m, x), 0.25) * torch.rand_like(mask) + x


def size_read_later(m, x, mask):
    y = F.dropout(update(m, x), 0.25)
    return x + y, y.new_ones(3)


DROPOUTS = {
    "before the residual": (lambda m, x, mask: x + F.dropout(update(m, x), 0.25), f"{PLAIN}, dropout, residual"),
    "with symbolic sizes": (lambda m, x, mask: F.dropout(update(m, x), 0.25) + x, f"{PLAIN}, dropout, residual"),
    "in place": (lambda m, x, mask: x + F.dropout(update(m, x), 0.25, inplace=True), PLAIN),
    "in another order": (lambda m, x, mask: x + F.dropout(update(m, x), 0.25).transpose(1, 2), f"{PLAIN}, dropout"),
    "a draw between": (drawn_between, f"{PLAIN}, dropout"),
    "its size is read later": (size_read_later, f"{PLAIN}, dropout"),
    "by rows": (lambda m, x, mask: x + (y := update(m, x)) * F.dropout(y.new_ones(2, 1, 3, C), 0.25), WHOLE),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DROPOUTS)
def test_live_dropout_draws_eagers_masks(name):
    body, form = DROPOUTS[name]
    model, (x, mask), runs = Layers(lambda *args: (body(*args), torch.rand(3, device=DEVICE))), tokens(grad=True), []
    with torch.enable_grad(), fusepass.record() as report, torch._inductor.config.patch(fallback_random=True):
        for function in (model, through_inductor(model, dynamic=name == "with symbolic sizes")):
            torch.manual_seed(1)
            results = torch.utils._pytree.tree_leaves(function(x, mask))
            runs.append([*results, *torch.autograd.grad(results[0].square().sum(), [x, model.up.weight])])
    assert forms(report) == [form]
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


def drawn_by_hand(m, x, mask):
    """The ops of a dropout on a CPU, but in the mask's own order, and before another draw."""
    noise, other = x.new_empty(x.shape).transpose(1, 2).bernoulli_(0.5).div_(0.5), torch.rand_like(mask)
    return x + update(m, x) * noise, other


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", [drawn_by_hand, lambda m, x, mask: x + F.dropout(update(m, x), 1.0)], ids=["by hand", "at a rate of 1"]
)
def test_a_dropout_that_cannot_be_drawn_again_stays(body):
    model, args, runs = Layers(body), tokens(), []
    with fusepass.record() as report:
        for function in (model, rewritten(model)):
            torch.manual_seed(1)
            runs.append(function(*args))
    assert forms(report) == [PLAIN]
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(C, 2, H, batch_first=True, norm_first=norm_first, device=DEVICE).eval()
    report = check(layer, tokens((2, 5))[0])
    assert "LayerNorm, " * norm_first + "ReLU, residual" in forms(report)


@pytest.mark.slow
def test_verify_checks_additions_in_place(monkeypatch):
    monkeypatch.setenv("FUSEPASS_FORCE", "1")
    result = fusepass.verify(Layers(added_twice), *tokens())
    assert [check.passed for check in result.checks] == [True, True], result
