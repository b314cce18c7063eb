"""Whole predictions by the published protein models, after `compile_blocks`, against their own plain paths."""

import re
from collections import defaultdict

import pytest
import torch
from helpers.predictions import seeded, seeded_in_float64
from helpers.proteins import CHUNK, FAMILIES
from helpers.support import FLOOR, FP32, assert_as_accurate

import fusepass

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

LENGTHS = (CHUNK - 2, CHUNK - 1, CHUNK, CHUNK + 1, CHUNK + 4)
LANGUAGE_MODELS = re.compile(r"modeling_esmc?\.py")  # which are not in the table, so only their results count here

# A kind of graph is its block's class, and how many trimul and attention sites fuse in it.
TRIANGLES = {("TriangleMultiplicationOutgoing", 1, 0), ("TriangleMultiplicationIncoming", 1, 0)}
BOLTZ = {("PairformerLayer", 2, 3), ("DiffusionTransformerLayer", 0, 1)}
DIFFUSION_BLOCK, ATTENTION = ("DiffusionTransformerBlock", 0, 1), ("TriangleAttention", 0, 1)
KINDS = {
    "boltz1": {*BOLTZ, *TRIANGLES, ("TriangleAttentionEndingNode", 0, 1), ATTENTION},
    "boltz2": {*BOLTZ, ("PairformerNoSeqLayer", 2, 2)},
    "protenix": {("PairformerBlock", 2, 2), ("PairformerBlock", 2, 3), DIFFUSION_BLOCK},
    "openfold3": {("PairBlock", 2, 2), ("PairFormerBlock", 2, 3), DIFFUSION_BLOCK, *TRIANGLES, ATTENTION},
    "esmfold": {("EsmFoldTriangularSelfAttentionBlock", 2, 3)},
    "esmfold2": {
        ("EsmFold2TriangleMultiplicativeUpdate", 1, 0),
        *((name, 0, 1) for name in ("EsmFold2DiffusionLayer", "EsmFold2AtomLayer")),
    },
}
TRANSITIONS = defaultdict(  # that stand outside any pair block, and lose their chunks
    set, boltz1={"Transition"}, boltz2={"Transition"}, openfold3={"SwiGLUTransition"}, esmfold2={"EsmFold2Transition"}
)
LATER_KINDS = {("openfold3", 8): {DIFFUSION_BLOCK}}  # its atoms fill their windows at 8 tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prediction_at_five_lengths(name, graphs):
    family = FAMILIES[name]
    plain, ours = family.build(False), family.build(True)
    ours.load_state_dict(plain.state_dict())
    fusepass.compile_blocks(ours)
    kinds = {}
    for tokens in LENGTHS:
        inputs = family.inputs(tokens)
        with fusepass.record() as report:
            results, generator = seeded(family.predict, ours, inputs)
        expected, own_generator = seeded(family.predict, plain, inputs)
        truths = seeded_in_float64(family.predict, plain, inputs)
        for key, result in results.items():
            assert_as_accurate(result, expected[key], truths[key], FLOOR[FP32])
        assert torch.equal(generator, own_generator)
        assert not [site for site in report.declined if not LANGUAGE_MODELS.search(site.source)]
        kinds[tokens] = {kind for kind in graphs if kind[0] in {block for block, *_ in KINDS[name]}}
        graphs.clear()
        assert tokens != LENGTHS[0] or TRANSITIONS[name] <= {site.detail.partition(":")[0] for site in report.switched}
    assert kinds == {n: LATER_KINDS.get((name, n), set()) for n in LENGTHS} | {LENGTHS[0]: KINDS[name]}
