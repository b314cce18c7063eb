"""A spec comes out of an op's schema as it went in."""

import math

import pytest
import torch

from fusepass.kernels.attention import spec as attention
from fusepass.kernels.codec import changed, decode, encode
from fusepass.kernels.segments import spec as segments
from fusepass.kernels.trimul import spec as trimul

STEPS = attention.Step("fill", -1.0, "a tensor", True, (0, 1)), attention.Step("cap")
SPECS = [
    attention.Spec(tuple(step.outline() for step in STEPS), False, True, True, None, (1, 0, 2)),
    segments.Spec(torch.bfloat16, (0,), "bounds", eps=1e-6, updated=("x",)),
    segments.Spec(torch.float32, (), "index", eps=-math.inf),
    trimul.BackwardSpec(
        ("x",), torch.float32, "high", torch.float16, given=(), wanted=(("x", torch.float16),), dim=3, hidden=-1
    ),
]


@pytest.mark.parametrize("spec", SPECS, ids=["named tuples", "defaults", "not finite", "nested dtypes"])
def test_the_round_trip(spec):
    assert repr(decode(type(spec), encode(spec))) == repr(spec)


def test_equal_specs_are_one_object():
    spec = decode(segments.Spec, encode(SPECS[1]))
    assert decode(segments.Spec, encode(spec)) is spec
    assert changed(spec, eps=1.0) is changed(spec, eps=1.0) and changed(spec, eps=1.0).eps == 1


def test_decoding_runs_no_code():
    with pytest.raises(AttributeError):
        decode(segments.Spec, "dtype=print('x')")
