"""Rows whose weights are one-hot, or nearly. The scores' gradient all but vanishes, so any rounding in δ would show."""

import pytest
import torch
from helpers.attention import qkv, randn
from helpers.cases.attention import ON_HOPPER
from helpers.support import BF16, FP16, FP32, GLUON, check_training

from fusepass.ops import attention

ARITHMETICS = [(BF16, None), (FP16, None), (FP32, "high"), (FP32, "highest")]


@torch.enable_grad()
def score_gradients(q, k, v, *bias, **settings):
    """All gradients but V's."""
    tensors = [x.detach().requires_grad_() for x in (q, k, *bias)]
    out = attention(*tensors[:2], v, bias=tensors[2:], **settings)
    return torch.autograd.grad(out, tensors, torch.randn_like(out))


def own_keys(k, score):
    """As both Q and K, these give each query this score with its own key, and far less with the others."""
    return (k * (score * k.shape[-1] ** 0.5) ** 0.5 / k.norm(dim=-1, keepdim=True)).to(k.dtype)


@pytest.mark.parametrize(("dtype", "precision"), ARITHMETICS)
@pytest.mark.parametrize("dropout", [0.0, pytest.param(0.3, marks=pytest.mark.slow)])
def test_one_key_gives_the_scores_no_gradient(dtype, precision, dropout):
    gradients = score_gradients(
        *qkv(20, 1, dtype=dtype), randn(20, 1, dtype=dtype), precision=precision, dropout=dropout
    )
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("lead", [12, 15, 17, 19, 21, 30])
def test_peaked_rows_keep_the_contract(dtype, lead):
    """A softmax in float32 leaves eager least error."""

    def model(q, k, v, bias):
        return (q @ k.mT / 16 + bias).softmax(-1, dtype=torch.promote_types(q.dtype, FP32)).to(q.dtype) @ v

    tensors = [x.requires_grad_() for x in qkv(64, 64, dtype=dtype)]
    assert check_training(model, *tensors, torch.eye(64).to(tensors[0].detach()) * lead).fused


@pytest.mark.slow
def test_split_fp16_too(as_if_large):
    _, k, v = qkv(70, 70, dim=32)
    assert not any(gradient.any() for gradient in score_gradients(own_keys(k, 3000), own_keys(k, 3000), v))


@pytest.mark.gpu
@pytest.mark.skipif(not GLUON, reason="needs sm_90 and a release of Triton whose Gluon is tested")
@pytest.mark.parametrize(
    ("dtype", "dim", "lengths", "kernels"),
    [
        (BF16, 64, (328, 328), {"dq", "dkdv"}),
        (FP16, 64, (328, 328), {"dq", "dkdv"}),
        (FP32, 64, (328, 328), {"dq_split_fp16", "dkdv_split_fp16"}),
        (BF16, 32, (200, 200), {"dq_dbias", "dkdv"}),
        (BF16, 32, (203, 200), {"dq_dbias", "dkdv"}),
        (FP16, 128, (70, 200), {"dq", "dkdv"}),
        (FP16, 96, (70, 200), set()),
    ],
)
def test_on_hopper(monkeypatch, launches, dtype, dim, lengths, kernels):
    """Heads of 32 have a pair bias that chooses the key, with scores for which the forward subtracts no maximum."""
    for patch in ON_HOPPER:
        monkeypatch.setattr(*patch)
    q, k, v = (randn(6, 2, length, dim, dtype=dtype) for length in (*lengths, lengths[1]))
    if dim == 32:
        own = torch.arange(lengths[0])[:, None] % lengths[1] == torch.arange(lengths[1])
        gradients = score_gradients(q, k, v, torch.where(own, 0, -300).to(q).repeat(2, 1, 1))
    else:
        gradients = score_gradients(own_keys(k, 3000)[..., : lengths[0], :], own_keys(k, 3000), v)
    assert not any(gradient.any() for gradient in gradients)
    assert {name for name in launches if "bwd" in name and "sm90" in name} == {
        f"fusepass_attention_bwd_{name}_sm90" for name in kernels
    }
