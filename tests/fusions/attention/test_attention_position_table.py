"""A bias that is looked up in a small learned table, as T5's is."""

import pytest
import torch
import torch.nn.functional as F
from helpers.support import BF16, DEVICE, FP32, check, check_training, forms, rewritten, through_inductor
from torch import nn

LENGTH = 64


class Layers(nn.Module):
    """Two layers that share one lookup."""

    def __init__(self, rows=3, indices=torch.int64, **settings):
        super().__init__()
        self.table, self.indices = nn.Embedding(rows, 2, **settings), indices

    def forward(self, x):
        at = torch.arange(x.size(-2), device=x.device, dtype=self.indices)
        bias = self.table((at[:, None] - at).abs().clamp(max=2)).permute(2, 0, 1)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, bias[None])
        return x


def arguments(model, dtype=FP32):
    return model.to(DEVICE, dtype), torch.randn(1, 2, LENGTH, 16, device=DEVICE, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(
    ("dtype", "indices", "compiler"),
    [
        (FP32, torch.int64, rewritten),
        pytest.param(BF16, torch.int32, rewritten, marks=pytest.mark.slow),
        pytest.param(FP32, torch.int64, lambda model: through_inductor(model, dynamic=True), marks=pytest.mark.slow),
    ],
)
def test_the_table_gets_its_gradient(dtype, indices, compiler):
    report = check_training(*arguments(Layers(indices=indices), dtype), compiler=compiler)
    assert forms(report) == ["Triton: bias, position table"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"rows": 64}, {"padding_idx": 1}, {"scale_grad_by_freq": True}], ids=str)
def test_other_lookups_stay(settings):
    assert forms(check_training(*arguments(Layers(**settings)))) == ["Triton: bias"] * 2


@pytest.mark.slow
def test_inference_keeps_the_lookup():
    model, x = arguments(Layers())
    assert forms(check(model, x.detach(), mode=torch.no_grad)) == ["Triton: bias"] * 2
