"""Bounds that change from call to call, and bounds that do not tile the rows."""

from functools import partial

import pytest
import torch
from support import FP32, check_bits, check_training, through_inductor
from test_segments_spellings import args, assigned, assigned_gate, gate_, joined, modulate_, on_a_copy, reassigned

import fusepass

ODD = {
    "gaps": [(2, 5, 1), (9, 12, 0), (13, 20, 2)],
    "overlaps": [(0, 12, 1), (8, 20, 0), (10, 23, 2)],
    "empty": [(0, 9, 1), (9, 9, 0), (9, 23, 2)],
    "backwards": [(15, 23, 1), (9, 4, 0), (0, 15, 2)],
    "negative and past the end": [(0, -9, -1), (-9, -3, 0), (-3, 99, 2)],
}
MODELS = [modulate_, gate_, reassigned, assigned, assigned_gate, joined]


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("model", MODELS, ids=lambda f: f.__name__)
def test_odd_bounds_give_eagers_answer(model, name):
    model = partial(model, spans=ODD[name])
    assert check_bits(model, *args()).fused
    if model.func is not reassigned:  # eager cannot differentiate it
        assert check_training(on_a_copy(model), *args(FP32, train=True)).fused


def calls():
    """Rows and spans: tilings first, so that the bounds are symbols by the time that they turn odd."""
    yield from ((rows, [(0, a, 2), (a, b, row), (b, rows, 3)]) for rows, a, b, row in TILINGS)
    yield from ((23, spans) for spans in ODD.values())


TILINGS = [(23, 5, 9, 2), (30, 7, 20, 4), (48, 16, 32, 3), (19, 3, 17, 2)]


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
