"""Hugging Face's own classes, on tiny configurations: every layer fuses."""

import pytest
import torch
import transformers
from helpers.attention import Wrapped
from helpers.support import DEVICE, check, check_training, forms
from transformers.models.esm.modeling_esmfold import EsmFoldTriangleAttention

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32, "use_cache": False}
IMAGE = {"image_size": 8, "patch_size": 2, "num_channels": 1}
QKV = "norm, Q, K, V"  # these models are narrow enough for their projections to fuse
MODELS = {
    "llama": (GROUPED, ["causal, mask"] * 2),
    "gpt2": (TEXT | {"use_cache": False, "bos_token_id": 1, "eos_token_id": 1}, [f"causal, mask; {QKV}"] * 2),
    "bert": (TEXT | {"intermediate_size": 32}, [f"mask; {QKV}"] * 2),
    "t5": (TEXT | {"d_kv": 16, "d_ff": 32}, [f"bias, mask; {QKV}"] * 2),
    "gemma2": (
        GROUPED | {"sliding_window": 3, "attn_logit_softcapping": 2.0},
        ["soft cap, window, mask", "soft cap, causal, mask"],
    ),
    "gpt_oss": (
        GROUPED | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1},
        ["window, mask, sinks", "causal, mask, sinks"],
    ),
    "bloom": (TEXT | {"use_cache": False}, [f"bias, causal, mask; {QKV}"] * 2),
    "vit": (IMAGE | TEXT | {"intermediate_size": 32}, [f"plain; {QKV}"] * 2),
    "swin": (IMAGE | {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 2}, ["bias", "bias, bias"]),
}


def build(kind):
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind][0])
    auto = transformers.AutoModelForTextEncoding if kind == "t5" else transformers.AutoModel
    experts = {"experts_implementation": "batched_mm"} if kind == "gpt_oss" else {}
    model = Wrapped(auto.from_config(config, attn_implementation="eager", **experts))
    if "image_size" in MODELS[kind][0]:
        return model, torch.randn(1, 1, 8, 8, device=DEVICE)
    padded = torch.tensor([[1] * 7, [0, 0, 1, 1, 1, 1, 0]], device=DEVICE)
    return model, torch.randint(2, 32, (2, 7), device=DEVICE), padded


@pytest.mark.parametrize("kind", MODELS)
def test_every_layer_fuses(kind):
    run = check_training if kind in ("llama", "t5", "gpt_oss") else check
    report = run(*build(kind))
    assert forms(report, "attention") == [f"Triton: {form}" for form in MODELS[kind][1]], report
    assert not report.declined, report


@pytest.mark.parametrize("starting", [True, False])
def test_esmfolds_triangle_attention(starting):
    class Triangle(Wrapped):
        def forward(self, x, mask):
            return self.model(x, mask)

    model = Triangle(EsmFoldTriangleAttention(16, 8, 2, starting=starting))
    x, mask = torch.randn(1, 4, 4, 16, device=DEVICE), torch.ones(1, 4, 4, device=DEVICE)
    mask[..., 3, 1:] = 0
    report = (check_training if starting else check)(model, x, mask)
    assert forms(report) == [f"Triton: bias, bias; {QKV}, bias; gate, output layer"]
