"""Data that fp16's range cannot hold: the range checks find it, and the fallback keeps the contract."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import Block, H, outgoing, sides
from helpers.support import BF16, DEVICE, FLOOR, FP16, FP32, assert_as_accurate, check, check_training, forms
from helpers.trimul import operands, scaled
from helpers.trimul_training import FORMS, InTF32, check_gradients, trained

from fusepass import ops
from fusepass.kernels.runtime.launch_plan import LaunchPlan
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.fallback import fusepass_trimul_fallback_fwd
from fusepass.kernels.trimul.range_checks import REDO
from fusepass.kernels.trimul.reference import reference


@pytest.fixture
def fell_back(monkeypatch):
    """For each forward, whether it did."""
    flags, launch = [], LaunchPlan.launch

    def noting(plan, kernel, grid, *args, **options):
        launch(plan, kernel, grid, *args, **options)
        if kernel is fusepass_trimul_fallback_fwd:
            table, at = args[kernel.arg_names.index("table")], args[-1].status_at + REDO.value
            plan.call(lambda table: flags.append(bool(table[at])), table)

    monkeypatch.setattr(LaunchPlan, "launch", noting)
    return flags


def unbiased(*args, **settings):
    """A bias would hide a tiny result."""
    return {name: tensor for name, tensor in operands(*args, **settings).items() if not name.endswith("bias")}


def closed_by_a_channel(*gates, weight=-5.0, residues=None, channels=slice(None), **factors):
    """x's first channel is so large, in the pairs of the first `residues`, that it alone decides these gates."""

    def spoil(given):
        chosen = torch.zeros_like(given["mask"])
        chosen[:, :residues] = chosen[:, :, :residues] = 1
        given["x"][..., 0] += 50 * chosen
        given["norm_weight"][0] = 1
        for gate in gates:
            given[f"{gate}_weight"][channels, 0] = weight * (32 / given["x"].shape[-1]) ** 0.5
        return scaled(**factors)(given)

    return spoil


def times(name, index, factor):
    def spoil(given):
        given[name][index] *= factor
        return given

    return spoil


def both(first, second):
    return lambda given: second(first(given))


def alike_channels(spread):
    """All channels of t are about equal, so that its norm is a small difference of large numbers."""

    def spoil(given):
        for side in ("left", "right"):
            given[f"{side}_bias"] = torch.ones_like(given[f"{side}_weight"][:, 0])
            given[f"{side}_weight"] *= spread
            given[f"{side}_gate_weight"] *= spread
        return given

    return spoil


def open_only_where_the_output_is_small(given):
    even = slice(0, None, 2)
    given = closed_by_a_channel("gate", channels=even)(given)
    is_last = given["gate_weight"].shape[0] != given["out_weight"].shape[1]
    return times("out_weight", even if is_last else (slice(None), even), 1e12)(given)


EXTREMES = {
    "gates closed": closed_by_a_channel("left_gate", "right_gate", weight=-2.5),
    "gates closed before large weights": closed_by_a_channel("left_gate", left_weight=1e12),
    "gates closed for two residues": closed_by_a_channel("left_gate", residues=2, right_weight=1e12),
    "gates closed by turns": both(
        closed_by_a_channel("left_gate", channels=slice(0, None, 2)),
        closed_by_a_channel("right_gate", channels=slice(1, None, 2)),
    ),
    "tiny x": scaled(x=1e-8),
    "tiny x before large weights": scaled(x=1e-25, norm_weight=1e22),
    "tiny x in one item": times("x", 0, 1e-10),
    "tiny weights": scaled(left_weight=1e-12, right_weight=1e-12),
    "tiny mask": scaled(mask=1e-10),
    "the other item's mask": times("mask", 1, 1e8),
    "one entry of the mask": lambda given: given | {"mask": given["mask"].index_put((torch.tensor(0),) * 3, HUGE)},
    "alike channels": alike_channels(1e-2),
    "equal channels": alike_channels(0),
}
HUGE = torch.tensor(1e8, device=DEVICE)
# These underflow only where the gate comes first.
OUTPUT_GATES = {"all closed": closed_by_a_channel("gate"), "closed by turns": open_only_where_the_output_is_small}


def check_rows(given, precision, **form):
    """Each row of pairs keeps the contract by itself, however small it is beside the others."""
    result = ops.trimul(**given, **form, precision=precision)
    with InTF32() if precision == "high" else nullcontext():
        eager = reference(given, **form)
    truth = reference({name: tensor.double() for name, tensor in given.items()}, **form)
    floor = FLOOR[FP16 if precision == "high" else result.dtype]
    assert_as_accurate(result, eager, truth, floor)
    ours, eagers, size = (rows.nan_to_num().norm(dim=(-2, -1)) for rows in (result - truth, eager - truth, truth))
    assert (ours <= 2 * eagers + floor * size).all()


every_form = pytest.mark.parametrize(
    ("precision", "form"),
    [("highest", {"gate": "last"}), ("high", {"gate": "first", "direction": "incoming"})],
    ids=["fp32", "tf32"],
)


def all_but_one_slow(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * bool(at)) for at, name in enumerate(names)]


@every_form
@pytest.mark.parametrize("name", all_but_one_slow(EXTREMES))
def test_the_result(name, precision, form, fell_back):
    check_rows(EXTREMES[name](unbiased(gate=form["gate"])), precision, **form)
    assert fell_back == [True]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "gate"), [("highest", "first"), ("high", "last")])
@pytest.mark.parametrize("name", EXTREMES)
def test_the_gradients(name, precision, gate):
    given = EXTREMES[name](unbiased(5, gate=gate))
    seed = torch.randn_like(given["x"])
    seed[1] = 0  # the other item is not to spoil the first
    check_gradients(given, precision, seed=seed, gate=gate, direction="incoming" if gate == "last" else "outgoing")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("gate", ["first", "last"])
@pytest.mark.parametrize("name", OUTPUT_GATES)
def test_the_output_gate(name, gate, precision, fell_back):
    given = OUTPUT_GATES[name](unbiased(4, gate=gate))
    check_rows(given, precision, gate=gate)
    check_gradients(given, precision, gate=gate)
    assert fell_back == [gate == "first"] * 2


def closed_by_all_channels(given):
    """Eager's roundings average out over such a sum, and that of one stored logit would not."""
    common = torch.randn_like(given["norm_weight"])
    given["x"] += 3 * common
    given["gate_weight"] -= 25 * common / len(common)
    return given | {"norm_weight": 1 + given["norm_weight"] / 10}


@pytest.mark.slow
@pytest.mark.parametrize("bias", [0, 25], ids=["closed", "opened by the bias"])
@pytest.mark.parametrize(("dtype", "gate"), [(FP32, "first"), (FP32, "last"), (FP16, "last"), (BF16, "last")])
def test_large_logits_keep_their_bits(dtype, gate, bias):
    """A few open gates make up each gradient, so the errors of one input scatter."""
    inputs = [closed_by_all_channels(unbiased(4, 160, dtype=dtype, gate=gate, leading=(1,))) for _ in range(4)]
    for given in inputs:
        given["gate_bias"] = torch.full_like(given["gate_weight"][:, 0], max(bias, 20 * (dtype == FP16)))
    precision = "high" if dtype == FP32 else None
    check_rows(inputs[0], precision, gate=gate)
    check_gradients(inputs, precision, gate=gate)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_zero_weights_get_their_gradient_from_channels_that_t_does_not_show(precision):
    even = slice(0, None, 2)
    given = closed_by_a_channel("left_gate", channels=even)(unbiased(4, leading=(1,)))
    check_gradients(
        times("right_weight", even, 0)(times("left_weight", even, 1e12)(given)), precision, ["right_weight"]
    )


def normed_by_channel(m, x, mask):
    return F.instance_norm(outgoing(*sides(m, m.norm(x), mask)).movedim(-1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["none", "a pruned channel", "a closed channel"])
def test_where_t_is_the_result_each_channel_counts(change, fell_back):
    block, (x, mask) = Block(normed_by_channel, bias=False), trained()
    if change == "a pruned channel":
        block.left.weight[3] = 0
    if change == "a closed channel":
        x[..., 0] += 50
        block.norm.weight[0], block.left_gate.weight[3, 0] = 1, -5
        block.left.weight *= 1e14
    assert forms(check(block, x.detach(), mask)) == ["outgoing, up to the product"]
    assert fell_back == [change == "a closed channel"]


@pytest.mark.slow
def test_a_closed_first_gate_on_the_bias_of_masked_pairs():
    given = OUTPUT_GATES["all closed"](unbiased(4, gate="first"))
    check_rows(scaled(mask=0)(given) | {"out_norm_bias": given["out_norm_weight"]}, "highest", gate="first")


@pytest.mark.slow
def test_a_model_in_fp16(fell_back):
    given = closed_by_a_channel("left_gate", "right_gate", weight=-1.8, left_weight=300, right_weight=300)
    check_rows(given := given(unbiased(dtype=FP16)), None)
    check_gradients(given)
    assert fell_back == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("long", [False, True], ids=["at once", "in pieces"])
def test_several_blocks_with_ragged_widths_biases_and_a_residual(long, fell_back, monkeypatch):
    monkeypatch.setattr(config, "LONG", 16 if long else config.LONG)
    given = times("mask", (0, 3), 1e8)(operands(19, 20, 70, gate="first", leading=(1,)))
    check_rows(given | {"residual": given["x"]}, "high", gate="first")
    assert fell_back == [True]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_every_form(name, fell_back):
    body, expected = FORMS[name]
    block, (x, mask) = Block(body), trained()
    for parameter_name, parameter in block.named_parameters():
        parameter *= not parameter_name.endswith("bias")
    args = (x.detach() * 1e-9).requires_grad_(), mask
    in_inference = (
        [f"{expected[0]}, scaled, residual"] if name == "learned scale" else expected
    )  # it learns nothing there
    assert forms(check(block, *args)) == in_inference and forms(check_training(block, *args)) == expected
    assert fell_back and all(fell_back)


def in_fp32_from_the_product_on(m, x, mask):
    z = m.norm(x)
    a, b = sides(m, z, mask)
    normed = F.layer_norm(outgoing(a.float(), b.float()), (H,))
    return m.out(normed.to(x.dtype))


@pytest.mark.slow
@pytest.mark.parametrize("alike", [False, True])
def test_a_bf16_model_that_keeps_t_in_fp32(alike, fell_back):
    """Its norm sees differences between the channels that a t in bf16 would lose."""
    block, (x, mask) = Block(in_fp32_from_the_product_on, dtype=BF16), trained(12, dtype=BF16)
    for name, parameter in block.named_parameters():
        if alike and name.startswith(("left", "right")):
            parameter.fill_(1) if name.endswith("bias") else parameter.mul_(0.03)
    assert forms(check_training(block, x, torch.ones_like(mask))) == ["outgoing, no gate"]
    assert fell_back == [alike]


@pytest.mark.parametrize("precision", ["highest", pytest.param("high", marks=pytest.mark.slow)])
def test_an_infinite_gradient_stays_infinite(precision):
    given = operands(3, leading=())
    seed = torch.randn_like(given["x"])
    seed[1, 2, 3] = torch.inf
    check_gradients(given, precision, seed=seed)


def test_nan_falls_where_eagers_does(fell_back):
    given = scaled(x=1e-8)(unbiased(4))
    given["x"][0, 1, 2, 3] = torch.nan
    check_rows(given, "highest")
    assert fell_back == [True]


def with_mask(make):
    def change(given):
        at = torch.arange(given["x"].shape[-2], device=DEVICE)
        return given | {"mask": make(at[:, None], at[None, :], len(at)).float()}

    return change


ORDINARY = {
    "padded": with_mask(lambda i, j, n: (i < n // 2) & (j < n // 2)),
    "chains": with_mask(lambda i, j, n: i % 3 == j % 3),
    "neighbours": with_mask(lambda i, j, n: (j - i >= 1) & (j - i <= 2)),
    "empty": scaled(mask=0),
    "a new model's zeros": scaled(out_weight=0, gate_weight=0, left_gate_weight=0, right_gate_weight=0),
    "small x": scaled(x=1e-3),
    "heavy tails": lambda given: given | {"x": given["x"] / (torch.rand_like(given["x"]) + 1e-7)},
    "gates at a thirtieth": closed_by_a_channel("left_gate", "right_gate", "gate", weight=-0.6),
    "a dead channel": times("left_weight", 3, 1e-35),
}


@every_form
@pytest.mark.parametrize("name", all_but_one_slow(ORDINARY))
def test_ordinary_data_does_not_fall_back(name, precision, form, fell_back):
    check_rows(ORDINARY[name](unbiased(gate=form["gate"], leading=(1,))), precision, **form)
    assert fell_back == [False]


@pytest.mark.slow
def test_nor_does_a_with_itself(fell_back):
    given = unbiased(32, 64, 32, leading=(1,)) | {"norm_weight": torch.ones(64, device=DEVICE)}
    tied = {"right_weight": given["left_weight"], "right_gate_weight": given["left_gate_weight"]}
    check_rows(given | tied | {"mask": torch.ones_like(given["mask"])}, "high")
    assert fell_back == [False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "precision", "gate"),
    [
        (128, "highest", "last"),
        (384, "highest", "first"),
        (128, "high", "last"),
        (384, "high", "first"),
        (256, "high", "last"),
    ],
)
def test_at_full_size(dim, precision, gate, fell_back):
    """Many programs share the fallback's tasks. On Hopper, the checks are those in the Gluon kernels."""
    make = partial(unbiased, 250, dim, 128, gate=gate)
    for direction in ("outgoing", "incoming"):
        for name, change in (ORDINARY | EXTREMES | (OUTPUT_GATES if gate == "first" else {})).items():
            check_rows(change(make()), precision, gate=gate, direction=direction)
            assert fell_back.pop() != (name in ORDINARY), name
    for change in (ORDINARY["padded"], EXTREMES["gates closed"], EXTREMES["tiny x before large weights"]):
        check_gradients(change(make()), precision, gate=gate)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "hidden"), [(160, 16), (330, 8), (8, 330)])
def test_widths_whose_padding_fills_a_chunk_of_the_fallbacks(dim, hidden, fell_back):
    given = scaled(x=1e-8)(unbiased(2, dim, hidden, leading=(1,)))
    check_gradients(given, "highest")
    assert fell_back == [True]
