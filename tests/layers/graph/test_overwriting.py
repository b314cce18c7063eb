"""Programs that inductor gets wrong if an opaque op writes in place, for every op of ours that can."""

import pytest
import torch
from helpers.conv1d_spellings import causal
from helpers.segments_spellings import H, args, gate_, index_of, modulate_
from helpers.support import FP32, check, forms, rewritten, through_inductor

from fusepass.ops import fused_modulate_

pytestmark = pytest.mark.slow


def segments(x, u, shift, scale):
    return modulate_(x, u, shift, scale)


def conv1d(x, u, shift, scale):
    return x.copy_(causal(u, scale.T[:, None, :4].contiguous()).mT)


def direct(x, u, shift, scale):
    if torch.compiler.is_compiling():
        return fused_modulate_(x, shift, scale, index_of())
    return modulate_(x, u, shift, scale)


def copy_of_a_written_input(write, x, *others):
    y = x.clone()
    x.neg_()
    return write(y, *others)


def copy_between_two_writes(write, x, *others):
    y = write(x, *others).clone()
    x.neg_()
    return y


def product_with_ones_between_two_writes(write, x, *others):
    y = write(x, *others) * torch.ones_like(x)
    x.neg_()
    return y


def read_before_and_after(write, x, u, *others):
    y = x * 2
    return write(x, u + y.sum(-1, keepdim=True), *others).sin() + y


def stored_in_an_input(write, x, u, *others):
    x = x @ u.mT @ u
    y = x * 2
    write(x, u, *others)
    u.copy_(y)
    return x


def put_back(write, x, *others):
    y = -x
    total = write(x, *others).sum(0)
    x.copy_(y)
    return total


PROGRAMS = [
    *(copy_of_a_written_input, copy_between_two_writes, product_with_ones_between_two_writes),
    *(read_before_and_after, stored_in_an_input, put_back),
]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("write", [segments, conv1d, direct])
def test_the_values_are_eagers(write, program):
    report = check(lambda *tensors: program(write, *tensors), *args(FP32, batch=[2]), compiler=through_inductor)
    assert len(report.fused) == (write is not direct)


def test_a_residual_stream_is_still_written_in_place():
    def blocks(x, u, shift, scale):
        for _ in range(2):
            h = modulate_(torch.nn.functional.rms_norm(x, [H]), u, shift, scale) @ u.T
            gate_(x, h @ u / H, shift, scale)
        return x, h

    assert forms(check(blocks, *args(FP32), compiler=rewritten))[1::2] == ["gate, 4 segments, in place, bit-exact"] * 2
