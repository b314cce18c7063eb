"""The MiniMax H3 block of diffusers, on a tiny configuration."""

import pytest
import torch
from helpers.segments import randn
from helpers.support import BF16, DEVICE, FP32, check, check_training, forms, through_inductor

pytestmark = pytest.mark.slow

h3 = pytest.importorskip("diffusers.models.transformers.transformer_minimax_h3")
MODULATE, GATE = "modulate, gathered, with RMSNorm, so within tolerance", "gate, gathered, bit-exact"
SITES = [MODULATE, "Triton: plain", GATE, MODULATE, GATE]  # the second is its call of SDPA


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 48}
        self.block = h3.MiniMaxH3TransformerBlock(**sizes, time_embed_dim=8, norm_eps=1e-5, qk_norm_eps=1e-5)

    def forward(self, x, time, index, angles):
        return self.block(x, time, index, (angles.cos(), angles.sin()))


@pytest.mark.parametrize(("run", "dtype"), [(check, BF16), (check_training, FP32)])
def test_its_modulations_and_gates_fuse(run, dtype):
    x, time = (randn(shape, dtype=dtype).requires_grad_(run is check_training) for shape in ((1, 20, 32), (2, 8)))
    index = torch.tensor([1] * 4 + [3] * 11 + [5] * 5, device=DEVICE)
    report = run(Block().to(DEVICE, dtype), x, time, index, randn(20, 12), compiler=through_inductor)
    assert [form for form in forms(report) if "GLU" not in form] == SITES and not report.declined, report
