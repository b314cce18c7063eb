"""The Gluon kernels against the portable ones, and the calls that they must leave alone."""

import pytest
import torch
from helpers.layouts import laid_out
from helpers.mlp import BIASES, GATE, SWIGLU, operands
from helpers.offline import barriers_under_other_memory, compiled, needs_of, recording
from helpers.sass import overwritten_operands
from helpers.support import BF16, DEVICE, FP16, FP32, GLUON

from fusepass.kernels.runtime import hopper
from fusepass.kernels.runtime.machine_code import is_at_risk
from fusepass.ops import _mlp, _projections
from fusepass.tools.measure import relative_error

needs_gluon = pytest.mark.skipif(not hopper.is_tested_release(), reason="the Gluon kernels are off with this Triton")
on_hopper = pytest.mark.skipif(not GLUON, reason="needs an H100, and a Triton that the Gluon kernels were tested with")

# C, H, the activation or None for projections, the norm, the operands' dtype, the products', and further operands.
FORMS = {
    "alphafold 3": (128, 512, "silu", "layer", BF16, BF16, SWIGLU),
    "autocast": (128, 512, "silu", "layer", FP32, BF16, f"{SWIGLU} {BIASES} value_bias keep"),
    "alphafold 2": (64, 200, "relu", "layer", FP16, FP16, f"norm_weight norm_bias {BIASES} residual"),
    "swin": (128, 200, "gelu", "layer", FP16, FP16, f"norm_weight norm_bias {BIASES} scale residual"),
    "narrow swiglu": (64, 256, "silu", "rms", FP16, FP16, "norm_weight value_weight keep"),
    "one chunk": (128, 40, "gelu", "none", BF16, BF16, "scale"),
    "gate": (128, 128, "sigmoid", "layer", BF16, BF16, GATE),
    "gate under autocast": (128, 128, "sigmoid", "layer", FP32, BF16, f"{GATE} {BIASES} keep"),
    "gate with another residual": (128, 128, "sigmoid", "none", FP16, FP16, "value up_bias scale residual"),
    "narrow gate": (64, 64, "sigmoid", "rms", FP16, FP16, "norm_weight value"),
    "projections": (128, 128, None, "layer", BF16, BF16, SWIGLU),
    "projections under autocast": (64, 200, None, "layer", FP32, FP16, f"{SWIGLU} up_bias"),
}


def kernels_of(name):
    if "projections" in name:
        kernels = "projections_fwd projections_bwd"
    elif "gate" in name:
        kernels = "gate_fwd" if name == "narrow gate" else "gate_fwd gate_bwd"
    else:
        kernels = "mlp_fwd" if name == "alphafold 2" else "mlp_fwd mlp_bwd mlp_wgrad"
    return {f"fusepass_{kernel}_sm90" for kernel in kernels.split()}


def step_of(name, leading, device=DEVICE, layout=lambda x: x, learns=None):
    """A function that gives the results, and all gradients or the one that `learns`.

    The residual is x, unless another is named.
    """
    dim, hidden, activation, norm, dtype, working, optional = FORMS[name]
    given = {key: tensor.to(device) for key, tensor in operands(leading, dim, hidden, dim, dtype, optional).items()}
    given["x"] = layout(given["x"])
    if "value" in given:  # as attention gives it
        given["value"] = given["value"].to(working)
    learned = [learns] if learns else [key for key in given if key not in ("keep", "scale")]
    inputs = [given[key].requires_grad_() for key in learned]
    form = {"eps": 1e-5, "working": working, "precision": None, "norm": norm}

    @torch.enable_grad()
    def step():
        if activation:
            results = [
                _mlp.call(
                    given | {"residual": given.get("residual", given["x"])}, dtype=dtype, activation=activation, **form
                )
            ]
        else:
            layers = [
                (given["up_weight"], given.get("up_bias")),
                (given["value_weight"], None),
                (given["down_weight"].T[:4], None),
            ]
            results = _projections.call(
                given["x"], given["norm_weight"], given["norm_bias"], layers, passes_x=dim == 128, **form
            )
        draw = torch.Generator(device).manual_seed(1)
        seeds = [torch.randn(one.shape, generator=draw, device=device).to(one.dtype) for one in results]
        return [*(result.detach() for result in results), *torch.autograd.grad(results, inputs, seeds)]

    return step


def transposed(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def gluon_launches(step):
    with recording(90, gluon=True) as launches:
        step()
    return {launch.name: launch for launch in launches if launch.kernel.is_gluon()}


@pytest.mark.slow
@needs_gluon
@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU's own tests build them")
@pytest.mark.parametrize("name", FORMS)
def test_it_builds_with_overlapping_products(name, tmp_path):
    """ptxas serialises them if it runs short of registers, and then there is a wait for each."""
    launches = gluon_launches(step_of(name, (3, 50), layout=transposed))
    assert set(launches) == kernels_of(name)
    for kernel in (compiled(launch, 90) for launch in launches.values()):
        assert needs_of(kernel).fit(90) and not is_at_risk(kernel)
        assert 0 < 3 * kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA")
        assert not barriers_under_other_memory(kernel, 90) and not overwritten_operands(kernel, tmp_path)


@needs_gluon
@pytest.mark.parametrize(("name", "left"), [("alphafold 3", {"mlp_bwd", "mlp_wgrad"}), ("gate", set())])
def test_an_input_that_cannot_be_copied_in_vectors_takes_portable_kernels(name, left):
    step = step_of(name, (2, 5), "cpu", lambda x: laid_out(x, "shifted"))
    assert set(gluon_launches(step)) == {f"fusepass_{kernel}_sm90" for kernel in left}


@needs_gluon
def test_frozen_weights_need_neither_z_nor_their_kernel():
    launches = gluon_launches(step_of("autocast", (2, 5), "cpu", learns="x"))
    backward = launches["fusepass_mlp_bwd_sm90"]
    assert "fusepass_mlp_wgrad_sm90" not in launches and not (backward.zs or backward.d_updates)


def assert_close(name, results, expected):
    """Only where a sum is rounded differs."""
    bound = 6e-3 if FORMS[name][5] == BF16 else 8e-4
    errors = [relative_error(ours, theirs) for ours, theirs in zip(results, expected, strict=True)]
    assert all(error < bound for error in errors), errors


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", FORMS)
def test_it_agrees_with_the_portable_kernels(name, portably, launches):
    """From less than a tile to many for each program."""
    for leading in [(2, 3), (3, 1237), (7, 10_003)]:
        step = step_of(name, leading, layout=transposed)
        expected = portably(step)
        launches.clear()
        first, *others = (step() for _ in range(3))
        assert {launch for launch in launches if launch.endswith("sm90")} == kernels_of(name)
        assert_close(name, first, expected)
        assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("learns", ["x", "down_weight"])
@pytest.mark.parametrize("name", ["alphafold 3", "gate"])
def test_one_operand_alone_learns(name, learns, portably):
    step = step_of(name, (3, 1237), learns=learns)
    assert_close(name, step(), portably(step))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("tokens", [5, 1500, 5000])
def test_an_infinite_gradient_reaches_one_row_of_the_weight_down_as_inf(tokens):
    given = operands((tokens,), 128, 512, 128, BF16, SWIGLU)
    weight, dy = given["down_weight"].requires_grad_(), torch.ones_like(given["x"])
    dy[0, 7] = torch.inf
    with torch.enable_grad():
        result = _mlp.call(given, eps=1e-5, working=BF16, precision=None, norm="layer", dtype=BF16, activation="silu")
    (gradient,) = torch.autograd.grad(result, weight, dy)
    assert gradient[7].isinf().all() and gradient.isfinite().sum() == 127 * 512
