"""Bounds that change from call to call, and bounds that do not tile the rows."""

from functools import partial

import pytest
import torch
from helpers.segments import ODD, calls
from helpers.segments_spellings import args, assigned, assigned_gate, gate_, joined, modulate_, on_a_copy, reassigned
from helpers.support import FP32, check_bits, check_training, through_inductor

import fusepass

MODELS = [modulate_, gate_, reassigned, assigned, assigned_gate, joined]


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("model", MODELS, ids=lambda f: f.__name__)
def test_odd_bounds_give_eagers_answer(model, name):
    model = partial(model, spans=ODD[name])
    assert check_bits(model, *args()).fused
    if model.func is not reassigned:  # eager cannot differentiate it
        assert check_training(on_a_copy(model), *args(FP32, train=True)).fused


def counted(backend):
    def counting(module, inputs):
        counting.graphs += 1
        return backend(module, inputs)

    counting.graphs = 0
    return counting


@pytest.mark.slow
@pytest.mark.parametrize(("model", "train"), [(modulate_, False), (assigned_gate, False), (joined, True)])
def test_new_bounds_need_no_more_graphs_than_inductor(model, train):
    """Inductor's guards include those of `aot_eager`, which compiles nothing."""
    counts = []
    for backend in (fusepass.make_backend(interpret=True), torch._dynamo.lookup_backend("aot_eager")):
        torch.compiler.reset()
        counting = counted(backend)
        fast = torch.compile(model, backend=counting)
        with fusepass.record() as report:
            for rows, spans in calls():
                given = args(FP32, rows=rows, train=train)
                (check_training if train else check_bits)(model, *given, spans, compiler=lambda _, fast=fast: fast)
        counts.append((counting.graphs, len(report.fused)))
    assert counts[0][1] == counts[0][0] <= counts[1][0]


@pytest.mark.slow
def test_dynamic_from_the_start():
    fast = through_inductor(gate_, dynamic=True)
    reports = [check_bits(gate_, *args(rows=rows), spans, compiler=lambda _: fast) for rows, spans in calls()]
    assert reports[0].fused and not any(report.declined for report in reports)


def test_a_table_row_out_of_range_is_an_error():
    fast, given = through_inductor(modulate_, dynamic=True), args()
    fast(*given, [(0, 5, 2), (5, 23, 3)])
    before = given[0].clone()
    with pytest.raises((IndexError, RuntimeError), match="out of range"):  # a newer Dynamo raises it itself
        fast(*given, [(0, 5, 2), (5, 23, 5)])
    assert torch.equal(given[0], before)
