"""`fusepass.ops.trimul`, and through it the kernels: widths, ranges, layouts and bad input."""

import pytest
import torch
from helpers.support import BF16, DEVICE, FLOOR, FP16, FP32, TF32_ERROR, assert_as_accurate, in_float64
from helpers.trimul import (
    LAYOUTS,
    RANGES,
    check_op,
    every_arithmetic,
    operands,
    scaled,
)

from fusepass import ops
from fusepass.kernels.runtime import launch_plan
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.reference import reference
from fusepass.ops import _trimul
from fusepass.tools.measure import matmul_precision, relative_error


@every_arithmetic
@pytest.mark.parametrize(("direction", "gate"), [("outgoing", "first"), ("incoming", "last")])
def test_forms(dtype, precision, direction, gate):
    given = operands(n=19, dtype=dtype, gate=gate, leading=())
    check_op(given | {"residual": given["x"]}, precision, direction=direction, gate=gate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "hidden", "dtype", "precision", "gate"),
    [
        (16, 16, BF16, None, "first"),
        (17, 33, FP32, "highest", "last"),
        (1, 3, FP32, "high", "last"),
        (96, 72, FP16, None, "first"),
        (200, 24, FP32, "high", "last"),
        (24, 300, BF16, None, "first"),
        (400, 16, FP32, "highest", "first"),
    ],
)
def test_widths(dim, hidden, dtype, precision, gate):
    check_op(operands(3, dim, hidden, dtype, gate, leading=()), precision, gate=gate)


@pytest.mark.gpu
@every_arithmetic
@pytest.mark.parametrize(
    ("dim", "hidden", "gate"),
    [(48, 160, "last"), (128, 128, "last"), (256, 256, "last"), (520, 700, "first"), (768, 768, "last")],
)
def test_widths_on_the_gpu(dim, hidden, gate, dtype, precision):
    check_op(operands(77, dim, hidden, dtype, gate), precision, gate=gate, direction="incoming")


@pytest.mark.parametrize("n", [1, 2, 16, 33])
def test_lengths(n):
    check_op(operands(n, dtype=BF16, leading=()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "dtype", "precision", "gate", "projections"),
    [(72, BF16, None, "last", 3), (64, FP32, "highest", "first", 6), (16, FP32, "high", "first", 5)],
)
def test_long_inputs_go_in_pieces(hidden, dtype, precision, gate, projections, monkeypatch, launches):
    monkeypatch.setattr(config, "LONG", 16)
    check_op(operands(17, 16, hidden, dtype, gate, leading=(2 if hidden == 16 else 1,)), precision, gate=gate)
    assert launches.count("fusepass_trimul_in_fwd") == projections


def test_without_biases_mask_or_affine_norms():
    check_op(
        {
            name: tensor
            for name, tensor in operands().items()
            if name == "x" or ("weight" in name and "norm" not in name)
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "gate"), [("highest", "last"), ("high", "first")])
@pytest.mark.parametrize("name", RANGES)
def test_ranges(name, precision, gate):
    check_op(RANGES[name](operands(gate=gate)), precision, gate=gate)


def test_fp16_does_not_overflow_in_the_product():
    given = scaled(left_weight=300, right_weight=300)(operands(dtype=FP16))
    truth, _ = in_float64(reference, given)
    assert not reference(given).isfinite().all()
    assert relative_error(ops.trimul(**given), truth) < 2e-3


@every_arithmetic
def test_nan_and_inf_spread_as_in_eager(dtype, precision):
    given = operands(dtype=dtype)
    given["x"][0, 1, 2, 3], given["x"][1, 4, 4, 0], given["mask"][1, 0, 2] = torch.nan, torch.inf, torch.inf
    assert 0 < reference(given).isnan().float().mean() < 0.6
    check_op(given, precision)


def test_a_zero_eps_does_not_turn_padding_into_nan():
    check_op(operands() | {"mask": torch.ones(6, 6, device=DEVICE)}, eps=0.0)


def test_a_boolean_mask_hides_nan():
    given = operands()
    given["mask"] = given["mask"].bool()
    expected = reference(given)
    given["x"][~given["mask"]] = torch.nan
    torch.testing.assert_close(ops.trimul(**given)[given["mask"]], expected[given["mask"]], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(name):
    given = operands(4, dtype=BF16, leading=(2, 2))
    given["residual"] = torch.randn_like(given["x"])
    ops.trimul(**given)  # the same shapes in the usual layout come first
    check_op({key: LAYOUTS[name](tensor) for key, tensor in given.items()})


def test_nothing_is_kept_between_calls():
    given = operands(dtype=BF16)
    first = ops.trimul(**given)
    kept = first.clone()
    for tensor in given.values():
        tensor.mul_(-1.5)
    check_op(given)
    assert torch.equal(first, kept)


def test_a_layout_is_planned_once_even_if_a_tensor_is_given_twice(monkeypatch):
    given = operands(2, dtype=BF16, leading=())
    given |= {"residual": given["x"], "right_weight": given["left_weight"]}
    first = ops.trimul(**given)
    monkeypatch.setattr(launch_plan, "LaunchPlan", None)
    assert torch.equal(ops.trimul(**given), first)


def test_forward_mode_raises():
    given = operands()
    with pytest.raises(RuntimeError, match="x has a tangent"):
        torch.func.jvp(lambda x: ops.trimul(**given | {"x": x}), (given["x"],), (given["x"],))


def test_precision_follows_torch():
    given = operands()
    with matmul_precision("high"):
        default = ops.trimul(**given)
    assert torch.equal(default, ops.trimul(**given, precision="high"))
    assert not torch.equal(default, ops.trimul(**given))


def test_fp16_accumulation_in_cublas_is_avoided(monkeypatch):
    given = operands()
    expected = reference(given)
    monkeypatch.setattr(torch.Tensor, "baddbmm_", None)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert relative_error(ops.trimul(**given, precision="high"), expected) < TF32_ERROR
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_autocast():
    given = operands()
    with torch.autocast(DEVICE, BF16):
        result, eager = ops.trimul(**given), reference(given)
    assert_as_accurate(result, eager, in_float64(reference, given)[0], FLOOR[BF16])


@pytest.mark.parametrize(("n", "leading"), [(0, (2,)), (5, (0,))])
def test_empty(n, leading):
    assert ops.trimul(**operands(n, leading=leading)).shape == (*leading, n, n, 32)


def test_it_compiles_into_one_graph():
    given = operands(dtype=BF16)
    assert torch.equal(torch.compile(ops.trimul, fullgraph=True, dynamic=True)(**given), ops.trimul(**given))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "training"), [("whole", False), ("front", False), ("back", False), ("whole", True)], ids=str
)
def test_opcheck(part, training, monkeypatch):
    given = operands(3, dtype=BF16, leading=(1,))
    given["x"].requires_grad_(training)
    if part == "front":
        given = {name: tensor for name, tensor in given.items() if not name.startswith(("out", "gate"))}
    if part == "back":
        t = torch.randn(1, 16, 3, 3, device=DEVICE, dtype=BF16)
        given = {"t": t, "logits": given["x"]} | {
            name: tensor for name, tensor in given.items() if name.startswith("out")
        }
    gate = "none" if part == "front" else "last"
    op, settings = _trimul._TRIMUL, {"eps": 1e-5, "out_eps": 1e-5, "gate": gate}
    monkeypatch.setattr(_trimul, "_TRIMUL", lambda *args: args)
    args = _trimul.call(given, working=BF16, precision=None, dtype=BF16, **settings)
    with torch.set_grad_enabled(training):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


BAD = [
    ({"x": torch.zeros(5, 6, 32)}, ValueError, r"x must have shape \[..., N, N, C\]"),
    ({"x": torch.zeros(6, 6, 32, dtype=torch.float64)}, TypeError, "x must be float32, bfloat16 or float16"),
    ({"x": [1.0]}, TypeError, "x must be a tensor, not list"),
    ({"x": torch.zeros(6, 6, 2000)}, ValueError, "from 1 to 1024"),
    (
        {"right_weight": torch.zeros(32, 16)},
        ValueError,
        r"right_weight must have shape \[16, 32\] to fit x and left_weight, not \[32, 16\]",
    ),
    ({"out_weight": None}, TypeError, "out_weight must be a tensor"),
    ({"gate": "first"}, ValueError, r"gate_weight must have shape \[16, 32\]"),
    ({"out_norm_bias": torch.zeros(32)}, ValueError, "out_norm_bias must have shape"),
    ({"left_bias": torch.zeros(16, device="meta")}, ValueError, "left_bias is on meta"),
    ({"mask": torch.zeros(2, 6, 6, 1)}, ValueError, r"mask must broadcast to \[2, 6, 6\]"),
    ({"mask": torch.zeros(6, 6, dtype=torch.complex64)}, TypeError, "mask must be boolean or real"),
    ({"residual": torch.zeros(3, 6, 6, 32)}, ValueError, "residual must broadcast"),
    ({"direction": "in"}, ValueError, "'outgoing' or 'incoming'"),
    ({"precision": "medium"}, ValueError, "'highest'.*'high'"),
    ({"eps": -1.0}, ValueError, "eps must be"),
    ({"mask": torch.zeros(6, 6, requires_grad=True)}, RuntimeError, "mask needs a gradient"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[message for _, _, message in BAD])
def test_bad_input(change, error, message):
    with torch.enable_grad(), pytest.raises(error, match=message):
        moved = {k: v.to(DEVICE) if torch.is_tensor(v) and not v.is_meta else v for k, v in change.items()}
        ops.trimul(**operands() | moved)
