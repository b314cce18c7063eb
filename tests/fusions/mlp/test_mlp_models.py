"""Unmodified layers of transformers, in inference and in training."""

import pytest
import torch
from helpers.blocks import shaken
from helpers.support import DEVICE, check, check_training, forms
from torch import nn

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")


class Features(nn.Module):
    """A model's last hidden state."""

    def __init__(self, config):
        super().__init__()
        self.model = shaken(transformers.AutoModel.from_config(config)).to(DEVICE)

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state


def swin():
    return transformers.SwinConfig(image_size=16, embed_dim=16, depths=[2], num_heads=[1], window_size=2)


def convnext():
    return transformers.ConvNextConfig(num_stages=1, hidden_sizes=[16], depths=[2])


@pytest.mark.parametrize(
    ("config", "run", "form"),
    [
        (swin, check, "LayerNorm, GELU, residual"),
        (swin, check_training, "LayerNorm, GELU, residual"),
        (convnext, check, "LayerNorm, GELU, scaled, residual"),
        (convnext, check_training, "LayerNorm, GELU"),  # its layer scale needs a gradient
    ],
)
def test_every_mlp_fuses(config, run, form):
    pixels = torch.randn(2, 3, 16, 16, device=DEVICE).contiguous(memory_format=torch.channels_last)
    assert forms(run(Features(config()), pixels), "mlp") == [form] * 2
