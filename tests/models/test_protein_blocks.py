"""Single blocks of the published protein models after `compile_blocks`: training, writes in place and atom windows."""

import copy
import gc
import re
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers.predictions import FP64, AllInFloat64
from helpers.proteins import CHUNK, FAMILIES
from helpers.support import BF16, DEVICE, FLOOR, check, check_training, forms
from torch import nn

import fusepass
from fusepass.patterns.mlp import profitability

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


class Caller(nn.Module):
    """A part of a family's model, and how it is called. Each call draws the same dropout masks."""

    def __init__(self, family, path, call):
        super().__init__()
        self.part, self.call = FAMILIES[family].build(False).get_submodule(path), call

    def forward(self, *args):
        torch.manual_seed(0)
        with AllInFloat64() if args[0].dtype == FP64 else nullcontext():
            return self.call(self.part, *args)


def compiler_of(model):
    """A `compiler` for `check` that compiles one copy of the model, and so leaves the model itself as the yardstick."""
    compiled = fusepass.compile_blocks(copy.deepcopy(model))
    return lambda model: compiled


def random(*shape, grad=False):
    return torch.randn(shape, device=DEVICE, requires_grad=grad)


def padding(tokens):
    """The masks of the tokens and of their pairs, with the last token as padding."""
    mask = (torch.arange(tokens, device=DEVICE)[None] < tokens - 1).float()
    return mask, mask[:, :, None] * mask[:, None]


def with_both_masks(block, s, z, mask, pair_mask):
    return block(s, z, mask, pair_mask)


# The block, the widths of `s` and `z`, its call, and how many trimul and attention sites its graphs have.
PAIR_BLOCKS = {
    "boltz1": ("pairformer_module.layers.0", 32, 16, with_both_masks, (2, 3)),
    "boltz2": ("pairformer_module.layers.0", 32, 16, with_both_masks, (2, 3)),
    "protenix": ("pairformer_stack.blocks.0", 32, 32, lambda block, s, z, _, pairs: block(s, z, pairs), (2, 3)),
    "openfold3": ("pairformer_stack.blocks.0", 16, 16, with_both_masks, (2, 3)),
    "esmfold": ("trunk.blocks.0", 32, 16, lambda block, s, z, mask, _: block(s, z, mask, chunk_size=4), (2, 3)),
    "esmfold2": ("folding_trunk.layers.0", 1, 16, lambda block, s, z, _, pairs: (s.sin(), block(z, pairs)), (2, 0)),
}


@pytest.mark.parametrize("name", PAIR_BLOCKS)
def test_a_training_step(name, graphs):
    path, single, pair, call, sites = PAIR_BLOCKS[name]
    model, tokens = Caller(name, path, call).train(), 5
    if name.startswith("boltz"):
        model.part.dropout = 0.25
    s, z = random(1, tokens, single, grad=True), random(1, tokens, tokens, pair, grad=True)
    report = check_training(model, s, z, *padding(tokens), compiler=fusepass.compile_blocks)
    assert not report.declined and tuple(map(sum, list(zip(*graphs, strict=True))[1:])) == sites
    assert_ends_in_the_residuals(name, report)


@pytest.mark.parametrize("name", PAIR_BLOCKS)
def test_inference_under_autocast(name, graphs, any_device_autocast):
    path, single, pair, call, _ = PAIR_BLOCKS[name]
    model, tokens, mode = Caller(name, path, call).eval(), 5, partial(torch.autocast, DEVICE, BF16)
    args = random(1, tokens, single), random(1, tokens, tokens, pair), *padding(tokens)
    report = check(model, *args, compiler=compiler_of(model), mode=mode, floor=FLOOR[BF16])
    assert not report.declined
    assert_ends_in_the_residuals(name, report)


def test_only_inference_needs_a_pair_blocks_transition(graphs, monkeypatch):
    """Without `force`, it fuses at any size in float32 inference, and at none in training."""
    monkeypatch.delenv("FUSEPASS_FORCE")
    monkeypatch.setitem(profitability._WIDEST, "highest", (128, 8))  # the small model stands for one of 128 channels
    model = Caller("openfold3", "pairformer_stack.blocks.0", with_both_masks)
    args = random(1, 5, 16, grad=True), random(1, 5, 5, 16, grad=True), *padding(5)
    training = check_training(model, *args, compiler=fusepass.compile_blocks)
    assert {site.pattern for site in training.declined} == {"mlp"} and graphs == [("PairFormerBlock", 2, 3)]
    assert forms(check(model, *args, compiler=compiler_of(model)), "mlp")
    monkeypatch.setenv("FUSEPASS_DISABLE", "mlp")
    unfused = check(model, *args, compiler=compiler_of(model))
    assert any("PairFormerBlock keeps its own path, since 0 of its 1 mlp" in site.reason for site in unfused.declined)


def assert_ends_in_the_residuals(name, report):
    """Each part of the block is one site. ESMFold2 has no attention, and adds its updates outside any block."""
    triangles = [s for s in report.fused if re.search("norm, Q, K, V, bias; gate, output layer.*residual$", s.detail)]
    assert len(triangles) >= 2 or name == "esmfold2", report
    updates, transitions = ([s.detail for s in report.fused if s.pattern == pattern] for pattern in ("trimul", "mlp"))
    assert transitions and all(re.fullmatch("LayerNorm, .*residual", form) for form in transitions), report
    assert name == "esmfold2" or all(re.fullmatch("(outgoing|incoming), .*residual", form) for form in updates), report


@pytest.mark.parametrize("graphs", ["inductor"], indirect=True)
def test_a_template_is_written_in_place(graphs):
    """The block returns its argument, and relies on the writes to each template's slice of it."""

    def call(block, templates, mask):
        assert block(templates, mask, chunk_size=CHUNK, inplace_safe=True) is templates
        return templates

    model = Caller("openfold3", "template_embedder.template_pair_stack.blocks.0", call)
    compiler = compiler_of(model)
    for tokens in (5, CHUNK + 1):
        mask = padding(tokens)[1].expand(1, 2, -1, -1)
        assert not check(model, random(1, 2, tokens, tokens, 16), mask, compiler=compiler).declined
        assert sorted(sites for _, *sites in graphs) == [[0, 0], [0, 1], [0, 1], [1, 0], [1, 0]]


def test_a_pair_block_writes_its_arguments_and_keeps_none(graphs):
    """The model asserts that they are freed once it drops them, which may be just after a compilation."""
    model = Caller("openfold3", "pairformer_stack.blocks.0", lambda block, *args: block(*args, inplace_safe=True))
    compiler = compiler_of(model)
    args = [random(1, 5, 16), random(1, 5, 5, 16)]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in args]
    gc.disable()
    try:
        compiler(model)(*args, *padding(5))
        args.clear()
        assert not any(storage() for storage in storages)
    finally:
        gc.enable()
    check(model, random(1, 6, 16), random(1, 6, 6, 16), *padding(6), compiler=compiler)
    assert graphs == [("PairFormerBlock", 2, 3)]


def protenix_atoms(transformer, a, s, z):
    return transformer(a, s, z, chunk_size=2)


def openfold3_atoms(transformer, a, s, z):
    return transformer(a, s, z, mask=torch.ones_like(s[..., 0]), use_high_precision_attention=True)


def atom_inputs(atoms, width, grad=False):
    """For two samples."""
    shapes = (2, atoms, width), (1, atoms, width), (1, -(-atoms // 32), 32, 128, 16)
    return [random(*shape, grad=grad) for shape in shapes]


@pytest.mark.parametrize("graphs", ["inductor"], indirect=True)
@pytest.mark.parametrize(
    ("name", "path", "call", "width", "counts"),
    [
        ("protenix", "diffusion_module.atom_attention_decoder.atom_transformer", protenix_atoms, 32, (40, 64, 97)),
        ("openfold3", "diffusion_module.atom_attn_dec.atom_transformer", openfold3_atoms, 16, (40, 70, 97)),
    ],
    ids=["protenix", "openfold3"],
)
def test_one_graph_serves_any_number_of_windows(name, path, call, width, counts, graphs):
    model = Caller(name, path, call)
    compiler = compiler_of(model)
    for atoms in counts:
        assert not check(model, *atom_inputs(atoms, width), compiler=compiler).declined
    assert graphs == [("DiffusionTransformerBlock", 0, 1)]


def test_the_gradients_of_protenixs_windows(graphs):
    model = Caller("protenix", "diffusion_module.atom_attention_decoder.atom_transformer", protenix_atoms).train()
    model.part.diffusion_transformer.blocks_per_ckpt = None  # the float64 run cannot be recomputed outside its mode
    check_training(model, *atom_inputs(40, 32, grad=True), compiler=fusepass.compile_blocks)
    assert graphs == [("DiffusionTransformerBlock", 0, 1)]
