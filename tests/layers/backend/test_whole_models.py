"""torch's and Hugging Face's own ways to run a model."""

import cProfile
import importlib.util
import pstats

import matching
import pytest
import torch
from helpers.blocks import shaken
from helpers.support import BF16, DEVICE, OPTIONS, check, check_training, rewritten, through_inductor
from torch import nn
from torch._dynamo.utils import counters

import fusepass
from fusepass.backend.driver import fuse
from fusepass.options import Options

pytestmark = pytest.mark.slow


class Attending(nn.Module):
    def __init__(self, call, **settings):
        super().__init__()
        self.call, self.attention = call, shaken(nn.MultiheadAttention(32, 2, **settings)).to(DEVICE)

    def forward(self, *args):
        return self.call(self.attention, *args)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def padding(*shape):
    return (torch.rand(*shape, device=DEVICE) < 0.3).index_fill(-1, torch.tensor([0], device=DEVICE), False)


MULTIHEAD = {
    "self": lambda: (Attending(lambda m, x: m(x, x, x)[0]), randn(9, 2, 32)),
    "unbatched": lambda: (Attending(lambda m, x: m(x, x, x)[0], bias=False), randn(9, 32)),
    "batch first, masked": lambda: (
        Attending(lambda m, x, *masks: m(x, x, x, masks[0], attn_mask=masks[1])[0].contiguous(), batch_first=True),
        *(randn(2, 9, 32), padding(2, 9), padding(9, 9)),
    ),
    "cross, with a bias for each head": lambda: (
        Attending(lambda m, x, y, bias: m(x, y, y, attn_mask=bias)[0], kdim=8, vdim=8),
        *(randn(9, 2, 32), randn(5, 2, 8), randn(4, 9, 5)),
    ),
    "extra keys": lambda: (
        Attending(lambda m, x, y, mask: m(x, y, y, mask)[0], add_bias_kv=True, add_zero_attn=True),
        *(randn(9, 2, 32), randn(5, 2, 32), padding(2, 5)),
    ),
}


@pytest.mark.parametrize("checker", [check, check_training])
@pytest.mark.parametrize("case", MULTIHEAD.values(), ids=MULTIHEAD)
def test_multihead_attention_with_unused_weights(case, checker):
    (site,) = checker(*case()).fused
    assert site.pattern == "attention" and site.source.startswith(__file__)


def test_multihead_attention_through_inductor_at_changing_lengths():
    model, _ = MULTIHEAD["self"]()
    fast = through_inductor(model, dynamic=True)
    assert [len(check(model, randn(n, 2, 32), compiler=lambda _: fast).fused) for n in (9, 20)] == [1, 0]


def test_multihead_attention_twice_in_a_row_and_under_vmap():
    def call(m, x):
        for _ in range(2):
            x = m(x, x, x)[0]
        return torch.vmap(lambda x: m(x, x, x)[0])(x)

    assert len(check(Attending(call), randn(9, 2, 32)).fused) == 2


def test_multihead_attention_stays_whole_if_its_weights_are_used():
    def backend(module, inputs):
        code = module.code
        assert "is also used" in fuse(module, Options(interpret=True))[0].reason
        assert module.code.count("\n") == code.count("\n") and "multi_head_attention_forward" in module.code
        return module.forward

    model = Attending(lambda m, x: m(x, x, x))
    check(model, randn(9, 2, 32), compiler=lambda model: torch.compile(model, backend=backend))


def llama(layers):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=layers, attn_implementation="eager", **sizes)
    return shaken(transformers.LlamaForCausalLM(config)).to(DEVICE)


def generate(model, **settings):
    prompts = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 9, 8]], device=DEVICE)
    settings |= {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(
        prompts, attention_mask=prompts > 0, pad_token_id=0, cache_implementation="static", **settings
    )


def assert_same_generation(ours, eager):
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-4, atol=1e-4)


def test_generate_with_a_static_cache_and_a_compiled_forward():
    model = llama(2)
    eager = generate(model, disable_compile=True)
    model.forward = through_inductor(model.forward, fullgraph=True)
    with fusepass.record() as report:
        assert_same_generation(generate(model, disable_compile=True), eager)
    assert (len(report.fused), report.declined) == (8, [])  # two sites a layer, for the prompt and for all later steps


def test_generate_with_its_own_compile_config():
    model = llama(1)
    chosen = fusepass.make_backend(force=True, interpret=True)
    config = pytest.importorskip("transformers").CompileConfig(backend=chosen)  # with CUDA graphs
    config._compile_all_devices = True
    eager = generate(model, disable_compile=True)
    with fusepass.record() as report:
        for _ in range(2):
            assert_same_generation(generate(model, compile_config=config), eager)
    assert (len(report.fused), report.declined) == (2, [])


@pytest.mark.parametrize("training", [False, True])
def test_regional_compilation_compiles_equal_blocks_once(training):
    model, tokens = llama(3), torch.arange(10, device=DEVICE).view(2, 5)

    def step():
        with torch.set_grad_enabled(training):
            logits = model(tokens, use_cache=False).logits
            return logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()]) if training else ()

    eager = step()
    for layer in model.model.layers:
        layer.compile(backend="fusepass", options=OPTIONS)
    with fusepass.record() as report:
        torch.testing.assert_close(step(), eager, rtol=1e-4, atol=1e-4)
    assert (len(report.fused), report.declined) == (2, [])


def test_an_esmfold_block_fuses_whole_although_it_asks_for_deepspeed():
    """It asks only in bf16."""
    esm = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    from transformers.models.esm.configuration_esm import TrunkConfig

    widths = {"sequence_state_dim": 32, "pairwise_state_dim": 32, "sequence_head_width": 16, "pairwise_head_width": 16}
    block = shaken(esm.EsmFoldTriangularSelfAttentionBlock(TrunkConfig(**widths))).to(DEVICE, BF16)
    args = [x.to(BF16) for x in (randn(1, 4, 32), randn(1, 4, 4, 32), torch.ones(1, 4, device=DEVICE))]
    report = check(block, *args, compiler=through_inductor)
    assert sorted(site.pattern for site in report.fused) == ["attention"] * 3 + ["mlp"] * 2 + ["trimul"] * 2


def by_spec():
    return importlib.util.find_spec("no_such_package") is not None


def by_import():
    try:
        import no_such_package.part  # noqa: F401
    except ImportError:
        return False
    return True


@pytest.mark.parametrize("probe", [by_spec, by_import])
def test_asking_for_a_package_cuts_no_site_and_leaves_other_backends_alone(probe):
    def model(x):
        scores = x @ x.mT
        return (scores if probe() else scores.softmax(-1)) @ x

    assert check(model, randn(8, 16), compiler=through_inductor).fused
    counters.clear()
    torch.compile(model, backend="eager")(randn(8, 16))
    traced_by_torch = probe is by_spec and torch.__version__ >= "2.14"
    assert bool(counters["graph_break"] or counters["unimplemented"]) != traced_by_torch


def test_an_import_that_fails_for_good_still_raises():
    def model(x):
        x = x + 1
        import no_such_package

        return no_such_package.f(x)

    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        through_inductor(model)(randn(2))


@pytest.mark.parametrize("overwrites", [False, True])
def test_layers_share_one_copy_of_a_bias_unless_it_changes(overwrites):
    def model(x, table):
        bias = (table * 2).permute(2, 0, 1)
        for _ in range(2):
            x = (x @ x.mT + bias).softmax(-1) @ x
            bias = bias.neg_() if overwrites else bias
        return x

    def backend(module, inputs):
        assert len(fuse(module, Options(force=True, interpret=True))) == 2
        assert module.code.count(".contiguous()") == 1 + overwrites
        return module.forward

    args = randn(3, 2, 8, 16), randn(8, 8, 2)
    check(model, *args, compiler=lambda model: torch.compile(model, backend=backend))
    assert len(check(model, *args, compiler=rewritten).fused) == 2


def test_the_work_of_matching_grows_linearly():
    """Counted in calls, which do not depend on the machine's load."""
    counts = []

    def backend(module, inputs):
        with cProfile.Profile() as profile:
            assert len(fuse(module, Options(interpret=True))) == 2 * layers
        counts.append(pstats.Stats(profile).total_calls)
        return lambda *inputs: [None]

    for layers in (2, 2, 20):  # the first fills caches
        torch.compiler.reset()
        torch.compile(matching.llama(layers), backend=backend, fullgraph=True)()
    assert counts[2] < 10 * counts[1]
