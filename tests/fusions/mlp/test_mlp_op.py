"""The mlp and projections ops against float64, on ordinary and on hard data."""

import dataclasses

import pytest
import torch
from helpers.cases import ARITHMETICS
from helpers.mlp import BIASES, SWIGLU, mlp, operands, projections
from helpers.offline import recording
from helpers.support import BF16, FLOOR, FP16, FP32, assert_as_accurate

from fusepass.kernels.mlp.reference import normalized, reference
from fusepass.kernels.mlp.spec import ACTIVATIONS, WIDEST, WIDEST_FP32
from fusepass.ops import _mlp, _projections


def check(scenario):
    with scenario.running() as function:
        scenario.check(function, scenario.tensors())


def call(given, working=FP32, activation="silu", norm="layer", eps=1e-5):
    form = {"working": working, "precision": None, "dtype": given["x"].dtype, "norm": norm, "activation": activation}
    return _mlp.call(given, eps=eps, **form)


def check_forward(given, activation="silu", norm="layer", eps=1e-5):
    dtype, wide = given["x"].dtype, {name: tensor.double() for name, tensor in given.items()}
    expected = (reference(tensors, activation, norm, eps) for tensors in (given, wide))
    assert_as_accurate(call(given, dtype, activation, norm, eps), *expected, FLOOR[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_in_every_arithmetic(activation, arithmetic):
    dtype, precision = ARITHMETICS[arithmetic]
    optional = f"{SWIGLU} {BIASES} value_bias" if activation == "silu" else f"norm_weight {BIASES}"
    check(mlp("", dtype, (70,), (32, 80, 32), activation, optional, precision=precision, to_x=True))


@pytest.mark.slow
@pytest.mark.parametrize("size", [3e37, 3.4e38])
def test_a_float32_input_near_its_largest_number(size):
    given = operands((5,), 32, 48, 32, FP32, "")
    given["x"][2, 3], given["up_weight"] = size, given["up_weight"] / 64
    check_forward(given, "relu", "none")


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-36, 1e36])
def test_float32_gradients_keep_their_bits_near_the_ends_of_its_range(size):
    scenario = mlp("", FP32, (70,), (32, 80, 32), "silu", SWIGLU)
    scenario.check(scenario.direct, scenario.tensors(), place=lambda gradient: gradient * size)


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("norm", ["layer", "rms", "none"])
def test_projections_of_every_norm(norm, arithmetic):
    dtype, precision = ARITHMETICS[arithmetic]
    scenario = projections("", dtype, (2, 35), 48, (16, 3, 80), norm, precision)
    check(dataclasses.replace(scenario, trains=norm != "none"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("widths", [(1, 1, 1), (3, 200, WIDEST), (WIDEST, 5, 2), (WIDEST, 64, WIDEST), (96, 130, 96)])
def test_extreme_widths(widths, dtype):
    widths = [WIDEST_FP32 if width == WIDEST and dtype == FP32 else width for width in widths]
    check(mlp("", dtype, (37,), widths, "silu", f"value_weight {BIASES}", "none" if widths[0] == 1 else "layer"))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "sigmoid"])
def test_nearly_closed_units_keep_their_relative_accuracy(activation):
    given = operands((40,), 16, 32, 16, BF16, "up_bias")
    given["up_weight"] *= 0.1
    given["up_bias"].fill_(-4 if activation.startswith("gelu") else -20)
    check_forward(given, activation)


@pytest.mark.parametrize("dim", [16, 24])
def test_constant_tokens_and_a_large_mean(dim):
    given = operands((20,), dim, 32, 16, FP32, SWIGLU)
    check_forward(given | {"x": given["x"] + 1e4})
    check_forward(given | {"x": given["x"][:, :1].expand(-1, dim) * 1e4})
    check_forward(given, eps=0.0)


@pytest.mark.parametrize(("activation", "norm"), [("relu", "layer"), ("sigmoid", "none"), ("silu", "rms")])
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_nan_and_inf_stay_in_their_tokens(dtype, activation, norm):
    given = operands((9,), 20, 40, 20, dtype, "down_bias")
    given["x"][1, 2], given["x"][4, 0] = torch.nan, torch.inf
    check_forward(given, activation, norm)


def test_gradients_have_their_operands_order_of_tokens():
    given = operands((3, 5), 16, 16, 16, FP32, "value")
    given["value"] = given["value"].transpose(0, 1).contiguous().transpose(0, 1)
    inputs = [given[name].requires_grad_() for name in ("x", "value")]
    with torch.enable_grad():
        gradients = torch.autograd.grad(call(given).sum(), inputs)
    assert [gradient.stride() for gradient in gradients] == [tensor.stride() for tensor in inputs]


def test_a_narrow_projection_is_stored_by_channel():
    given = operands((3, 5), 16, 4, 16, FP32, "")
    layers = [(given["up_weight"], None), (given["down_weight"].repeat(1, 4), None)]
    results = _projections.call(given["x"], None, None, layers, working=FP32, precision=None, norm="none")
    assert [result.stride() for result in results] == [(5, 1, 15), (80, 16, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("learns", ["x", "norm_bias", "value_weight", "up_bias", "down_weight", "residual"])
def test_one_operand_alone_learns(learns):
    given = operands((70,), 16, 40, 24, FP32, f"{SWIGLU} {BIASES} residual")
    given[learns].requires_grad_()
    with torch.enable_grad():
        results = call(given), reference(given, "silu")
        ours, eager = (torch.autograd.grad(result.square().sum(), given[learns]) for result in results)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-3)


def test_frozen_weights_need_no_workspace():
    given = {name: tensor.cpu() for name, tensor in operands((70,), 16, 40, 16, BF16, SWIGLU).items()}
    given["x"].requires_grad_()
    with recording(90) as launches, torch.enable_grad():
        torch.autograd.grad(call(given, BF16), given["x"], torch.empty_like(given["x"]))
    assert [launch.name for launch in launches] == ["fusepass_mlp_pack", "fusepass_mlp_fwd", "fusepass_mlp_bwd"]
    assert not any((launches[-1].zs, launches[-1].d_layers, launches[-1].hs))


def test_projections_add_the_gradient_of_the_x_that_they_pass_on():
    given = operands((3, 5), 16, 24, 16, FP32, "")
    x, layers = given["x"].requires_grad_(), [(given["up_weight"], None)]
    form = {"working": FP32, "precision": None, "norm": "layer", "eps": 1e-5, "passes_x": True}
    assert torch.equal(_projections.call(x, None, None, layers, **form)[1], x)
    with torch.enable_grad():
        runs = _projections.call(x, None, None, layers, **form), (normalized(given) @ given["up_weight"].T, x)
        ours, eager = (torch.autograd.grad(y.square().sum() + passed.sin().sum(), x) for y, passed in runs)
    assert runs[0][1].data_ptr() == x.data_ptr()
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_an_x_of_one_channel_is_broadcast_as_the_residual():
    given = operands((5,), 1, 8, 4, FP32, SWIGLU)
    x = given["residual"] = given["x"].requires_grad_()
    with torch.enable_grad():
        runs = call(given, norm="none"), reference(given, "silu", "none", 0.0)
        ours, eager = (torch.autograd.grad(y.square().sum(), x) for y in runs)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_no_tokens():
    given = {name: tensor.requires_grad_() for name, tensor in operands((2, 0), 16, 40, 8, FP32, SWIGLU).items()}
    with torch.enable_grad():
        result = call(given)
        gradients = torch.autograd.grad(result.sum(), list(given.values()))
    assert result.shape == (2, 0, 8) and not any(gradient.any() for gradient in gradients)
