"""Hugging Face's own classes, on tiny configurations: every narrow convolution fuses."""

import pytest
import torch
import transformers
from helpers.attention import Wrapped
from helpers.support import DEVICE, check, check_training, forms, rewritten

import fusepass

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0, "use_cache": False}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
LINEAR = {f"linear_{side}_head_dim": 8 for side in ("key", "value")} | {"layer_types": ["linear_attention"] * 2}
SPEECH = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
MAMBA = "4 taps, bias, SiLU, channels last"
MODELS = {
    "mamba": (TEXT | {"state_size": 4}, MAMBA),
    "mamba2": (TEXT | {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4}, MAMBA),
    "qwen3_next": (
        TEXT | HEADS | LINEAR | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mlp_only_layers": [0, 1]},
        "4 taps, SiLU, channels last",
    ),
    "lfm2": (TEXT | HEADS | {"layer_types": ["conv"] * 2}, "3 taps, channels last"),
    "wav2vec2-conformer": (
        SPEECH | {"conv_dim": [16], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embedding_groups": 1},
        "31 taps, time-contiguous",
    ),
    "wav2vec2-bert": (SPEECH | {"feature_projection_input_dim": 8}, "31 taps, channels last"),
}
INPUTS = {"wav2vec2-conformer": (1, 24), "wav2vec2-bert": (1, 9, 8)}


def convolutions(report):
    return fusepass.Report([site for site in report.fused + report.declined if site.pattern == "conv1d"])


@pytest.mark.parametrize("kind", MODELS)
def test_every_layer_fuses(kind):
    model = Wrapped(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **MODELS[kind][0])))
    given = torch.randn(INPUTS[kind], device=DEVICE) if kind in INPUTS else torch.randint(2, 32, (2, 6), device=DEVICE)
    report = convolutions((check_training if kind == "mamba2" else check)(model, given))
    expected = [MODELS[kind][1], *["4 taps, bias, SiLU, time-contiguous"] * (kind == "mamba2")]  # in older releases
    assert forms(report) in ([form] * 2 for form in expected) and not report.declined, report


@pytest.mark.parametrize("force", [True, False])
def test_mambas_generate_gives_eagers_tokens(force):
    config = transformers.AutoConfig.for_model("mamba", **MODELS["mamba"][0] | {"use_cache": True})
    model = Wrapped(transformers.AutoModelForCausalLM.from_config(config)).model
    prompt = torch.randint(2, 32, (2, 5), device=DEVICE)
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **settings)
    model.forward = rewritten(model.forward, force=force)
    with fusepass.record() as report:
        result = model.generate(prompt, **settings)
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert forms(report)[:2] == [MAMBA] * 2 and not report.declined, report
    assert [form.endswith("for inductor") for form in forms(report)[2:4]] == [not force] * 2
