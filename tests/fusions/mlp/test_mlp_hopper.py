"""The Gluon kernels against the portable ones, and the calls that they must leave alone."""

import pytest
import torch
from helpers.layouts import laid_out
from helpers.mlp import BIASES, GATE, SWIGLU, operands
from helpers.offline import barriers_under_other_memory, compiled, needs_of, recording
from helpers.sass import overwritten_operands
from helpers.support import BF16, DEVICE, FP16, FP32, GLUON

from fusepass.kernels.mlp import config
from fusepass.kernels.runtime import hopper
from fusepass.kernels.runtime.machine_code import is_at_risk
from fusepass.ops import _mlp, _projections
from fusepass.tools.measure import relative_error

MLP = {"fusepass_mlp_fwd_sm90", "fusepass_mlp_bwd_sm90"}
on_hopper = pytest.mark.skipif(not GLUON, reason="needs an H100, and a Triton that the Gluon kernels were tested with")

# C, H, the activation or None for projections, the norm, the operands' dtype, the products', and further operands.
FORMS = {
    "alphafold 3": (128, 512, "silu", "layer", BF16, BF16, SWIGLU),
    "autocast": (128, 512, "silu", "layer", FP32, BF16, f"{SWIGLU} {BIASES} value_bias keep"),
    "alphafold 2": (64, 200, "relu", "layer", FP16, FP16, f"norm_weight norm_bias {BIASES} residual"),
    "one chunk": (128, 40, "gelu", "none", BF16, BF16, "scale"),
    "gate": (128, 128, "sigmoid", "layer", BF16, BF16, GATE),
    "gate under autocast": (128, 128, "sigmoid", "layer", FP32, BF16, f"{GATE} {BIASES} keep"),
    "narrow gate": (64, 64, "sigmoid", "rms", FP16, FP16, "norm_weight value"),
    "projections": (128, 128, None, "layer", BF16, BF16, SWIGLU),
    "projections under autocast": (64, 200, None, "layer", FP32, FP16, f"{SWIGLU} up_bias"),
}


def kernels_of(name):
    if "projections" in name:
        return {"fusepass_projections_bwd_sm90"}
    return {"fusepass_mlp_fwd_sm90"} if "gate" in name or name == "alphafold 2" else MLP


def step_of(name, leading, device=DEVICE, layout=lambda x: x):
    """A function that gives the results and all gradients. The residual is x, unless another is named."""
    dim, hidden, activation, norm, dtype, working, optional = FORMS[name]
    given = {key: tensor.to(device) for key, tensor in operands(leading, dim, hidden, dim, dtype, optional).items()}
    given["x"] = layout(given["x"])
    inputs = [tensor.requires_grad_() for key, tensor in given.items() if key not in ("keep", "scale")]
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


def gluon_launches(step):
    with recording(90, gluon=True) as launches:
        step()
    return {launch.name: launch for launch in launches if launch.kernel.is_gluon()}


@pytest.mark.slow
@pytest.mark.skipif(not hopper.is_tested_release(), reason="the Gluon kernels are off with this Triton")
@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU's own tests build them")
@pytest.mark.parametrize("name", FORMS)
def test_it_builds_with_overlapping_products(name, tmp_path):
    """ptxas serialises them if it runs short of registers, and then there is a wait for each."""
    launches = gluon_launches(step_of(name, (3, 50)))
    assert set(launches) == kernels_of(name)
    for kernel in (compiled(launch, 90) for launch in launches.values()):
        assert needs_of(kernel).fit(90) and not is_at_risk(kernel)
        assert 0 < 3 * kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA")
        assert not barriers_under_other_memory(kernel, 90) and not overwritten_operands(kernel, tmp_path)


@pytest.mark.skipif(not hopper.is_tested_release(), reason="the Gluon kernels are off with this Triton")
def test_an_input_that_cannot_be_copied_in_vectors_takes_the_portable_forward():
    step = step_of("alphafold 3", (2, 5), "cpu", lambda x: laid_out(x, "shifted"))
    assert set(gluon_launches(step)) == {"fusepass_mlp_bwd_sm90"}


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", FORMS)
def test_it_agrees_with_the_portable_kernels(name, portably, launches, monkeypatch):
    """From less than a tile to many for each program, in several pieces. Only where a sum is rounded differs."""
    monkeypatch.setattr(config, "LEAST_WORKSPACE", 0)
    for leading in [(1, 3), (3, 1237), (7, 10_003)]:
        step = step_of(name, leading, layout=lambda x: x.transpose(0, 1).contiguous().transpose(0, 1))
        expected = portably(step)
        launches.clear()
        first, *others = (step() for _ in range(3))
        assert {launch for launch in launches if launch.endswith("sm90")} == kernels_of(name)
        bound = 6e-3 if FORMS[name][5] == BF16 else 8e-4
        assert all(relative_error(ours, theirs) < bound for ours, theirs in zip(first, expected, strict=True))
        assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))
