"""`compile_blocks` on the models of transformers and diffusers, as they ship."""

import copy

import pytest
import torch
from helpers.compiled_blocks import WIDTH, Graphs, Layer, Stack, compiled_names, tokens
from helpers.support import DEVICE
from torch.testing import assert_close

import fusepass

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

LAYERS = 4
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
GPT2 = {"n_embd": 32, "n_head": 2, "n_layer": LAYERS, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES | {"num_key_value_heads": 1}),
    "mistral": ("MistralForCausalLM", SIZES | {"num_key_value_heads": 1, "sliding_window": 4}),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_key_value_heads": 1, "num_local_experts": 3}),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "bert": ("BertForMaskedLM", SIZES),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 16, "d_ff": 16, "num_heads": 2, "num_layers": LAYERS, "decoder_start_token_id": 0},
    ),
}


@pytest.fixture
def graphs(monkeypatch):
    return Graphs(monkeypatch)


def pair(name, options=None, **settings):
    """A compiled model, and an eager one with the same weights."""
    cls, sizes = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    eager = cls(cls.config_class(vocab_size=50, pad_token_id=0, **sizes, **settings)).to(DEVICE).eval()
    return fusepass.compile_blocks(copy.deepcopy(eager), **options or {}), eager


def padded(length):
    ids = torch.randint(3, 50, (2, length), device=DEVICE)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generated(model, inputs, **settings):
    settings |= {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    return model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True).logits


def of_blocks(report):
    return [site.reason for site in report.declined if site.pattern == "block"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "mixtral"])
def test_the_layers_share_one_graph(graphs, name):
    models = pair(name)
    with fusepass.record() as report:
        for inputs in padded(6), padded(9):
            assert_close(*(model(**inputs).logits for model in models))
    assert (len(graphs), graphs.runs, of_blocks(report)) == (1, 2 * LAYERS, [])


@pytest.mark.parametrize(
    ("name", "settings", "most"),
    [
        ("llama", {}, 2),
        ("llama", {"num_beams": 2}, 2),
        ("llama", {"cache_implementation": "static", "disable_compile": True}, 2),
        ("mistral", {}, 3),
        ("gpt2", {}, 2),
        ("t5", {}, 8),  # a stack's first layer is a kind of its own, and the decoder starts with 0 and 1 keys
    ],
)
def test_generate(graphs, name, settings, most):
    models = pair(name)
    with fusepass.record() as report:
        for inputs in padded(6), padded(9):
            assert_close(*(generated(model, inputs, **settings) for model in models))
    assert len(graphs) <= most and not of_blocks(report)
    assert graphs.runs == 2 * LAYERS * (5 if name == "t5" else 4)


def test_a_cache_that_grows_by_a_layer_at_a_time(graphs):
    inputs, caches = padded(6), [transformers.DynamicCache(), transformers.DynamicCache()]
    for model, cache in zip(pair("llama"), caches, strict=True):
        model(**inputs, use_cache=True, cache=cache)
    assert type(caches[0].layers) is list and (len(graphs), graphs.runs) == (1, LAYERS)
    assert_close(*([(layer.keys, layer.values) for layer in cache.layers] for cache in caches))


@pytest.mark.parametrize(("name", "attentions"), [("llama", False), ("bert", True)])
def test_hidden_states_and_attentions(graphs, name, attentions):
    models, counts = pair(name, attn_implementation="eager"), []
    for inputs, wanted in (padded(6), True), (padded(9), True), (padded(7), False):
        flags = {"output_hidden_states": wanted, "output_attentions": wanted and attentions}
        outputs = [model(**inputs, **flags) for model in models]
        assert_close(*((output.logits, output.hidden_states, output.attentions) for output in outputs))
        counts.append(len(graphs))
    # Newer torch traces the hook that appends the attentions to a list, and guards that list's length.
    most = LAYERS + 1 if attentions else 2
    assert counts[0] == counts[1] and 1 <= sum("softmax" in graph.code for graph in graphs) <= most


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training(graphs, checkpointing):
    inputs, models = padded(6), pair("llama")
    for model in models:
        if checkpointing:
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        with torch.enable_grad():
            model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))
    assert (len(graphs), graphs.runs) == (1, LAYERS)


def test_a_scale_for_each_layer():
    inputs, models = padded(6), pair("gpt2", scale_attn_by_inverse_layer_idx=True, initializer_range=0.5)
    with torch.compiler.set_stance(force_backend="eager"):
        assert_close(*(model(**inputs).logits for model in models))


USES = {
    "arithmetic": lambda layer, cache: layer.layer_idx / (layer.layer_idx + 2),
    "a branch": lambda layer, cache: 2 if layer.layer_idx % 2 else 3,
    "the first": lambda layer, cache: cache.layers[0].keys.sum(),
    "the one before": lambda layer, cache: cache.layers[layer.layer_idx - 1].get_seq_length(),
    "the last": lambda layer, cache: cache.layers[-1].get_seq_length(),
    "a slice": lambda layer, cache: sum(entry.get_seq_length() for entry in cache.layers[2:]),
    "the count": lambda layer, cache: len(cache),
}


class Cached(Layer):
    def __init__(self, index, use):
        super().__init__()
        self.layer_idx, self.use = index, use

    def forward(self, x, cache):
        keys, _ = cache.update(self.up(x)[:, None], self.down(x)[:, None], self.layer_idx)
        return x + keys.mean(2) + self.use(self, cache)


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("use", USES)
def test_other_uses_of_the_index_and_the_cache(graphs, use, grows):
    eager = Stack(Cached(index, USES[use]) for index in range(LAYERS))
    config = None if grows else transformers.LlamaConfig(**SIZES)
    runs = [(model, transformers.DynamicCache(config=config)) for model in (copy.deepcopy(eager), eager)]
    fusepass.compile_blocks(runs[0][0])
    for x in tokens(5), tokens(3):
        assert_close(*(model(x, cache) for model, cache in runs))
    assert graphs.runs == 2 * LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_generate_through_inductor(name, mode):
    models = pair(name, {"force": True, "mode": mode})
    with fusepass.record() as report:
        for inputs in padded(6), padded(6), padded(9):
            assert_close(*(generated(model, inputs) for model in models), rtol=1e-4, atol=1e-4)
    assert report.fused and not of_blocks(report)


def test_a_diffusion_transformer(graphs):
    sizes = {"num_attention_heads": 2, "attention_head_dim": WIDTH, "num_layers": 3, "norm_num_groups": 2}
    eager = pytest.importorskip("diffusers").DiTTransformer2DModel(**sizes, sample_size=8).to(DEVICE).eval()
    models, steps = (fusepass.compile_blocks(copy.deepcopy(eager)), eager), torch.tensor([3, 4], device=DEVICE)
    for side in 8, 12:
        x = torch.randn(2, 4, side, side, device=DEVICE)
        assert_close(*(model(x, steps, steps).sample for model in models))
    assert (len(graphs), graphs.runs) == (2, 6)  # the first layer gets a transposed tensor


def test_a_unet(graphs):
    eager = pytest.importorskip("diffusers").UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        block_out_channels=[16],
        norm_num_groups=4,
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
    )
    models, counts = (fusepass.compile_blocks(copy.deepcopy(eager.to(DEVICE).eval())), eager), []
    for side, text in (6, tokens(5)), (10, tokens(7)):
        x = torch.randn(2, 4, side, side, device=DEVICE)
        assert_close(*(model(x, 3, text).sample for model in models))
        counts.append(len(graphs))
    blocks = [models[0].get_submodule(name) for name in compiled_names(models[0])]
    assert {type(block).__name__ for block in blocks} == {"ResnetBlock2D", "Transformer2DModel"}
    assert counts[0] == counts[1] <= 5 and graphs.runs == 2 * len(blocks)
