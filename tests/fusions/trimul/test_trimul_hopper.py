"""The Gluon kernels against the portable ones and against eager, and the calls that they must leave alone."""

from functools import partial

import pytest
import torch
from helpers.offline import barriers_under_other_memory, compiled, needs_of, recording
from helpers.sass import overwritten_operands
from helpers.support import BF16, DEVICE, FP16, FP32, GLUON
from helpers.trimul import LAYOUTS, RANGES, check_op, operands
from helpers.trimul_training import check_gradients, gradients

from fusepass import ops
from fusepass.kernels.runtime import hopper
from fusepass.kernels.runtime.machine_code import is_at_risk
from fusepass.kernels.trimul import config as portable_config
from fusepass.kernels.trimul.hopper import config
from fusepass.ops import _trimul
from fusepass.tools.measure import relative_error

PROJECT, OUTPUT = "fusepass_trimul_in_fwd_sm90", "fusepass_trimul_out_fwd_sm90"
BOTH = {PROJECT, OUTPUT}
CONTRACT = "fusepass_trimul_bmm_fwd_sm90"
OUTPUT_BWD, PROJECT_BWD = "fusepass_trimul_out_bwd_sm90", "fusepass_trimul_in_bwd_sm90"
UNFOLD = "fusepass_trimul_unfold_sm90"
BACKWARD = {OUTPUT_BWD, PROJECT_BWD, UNFOLD}
on_hopper = pytest.mark.skipif(not GLUON, reason="needs an H100, and a Triton that the Gluon kernels were tested with")
builds_here = pytest.mark.skipif(
    not hopper.is_tested_release() or DEVICE == "cuda", reason="needs a tested Triton; a GPU's own tests build them"
)

# C, H, the gate, x's dtype, the products' dtype and precision, further operands, and the Gluon kernels that it takes.
FORMS = {
    "alphafold": (128, 128, "last", BF16, BF16, None, "residual", BOTH),
    "autocast": (128, 128, "last", FP32, BF16, None, "rows residual", BOTH),
    "two masks": (128, 128, "last", BF16, BF16, None, "channels masks select", BOTH),
    "gate first": (128, 128, "first", FP32, FP32, "high", "", BOTH),
    "fp32": (128, 128, "first", FP32, FP32, "highest", "masks", {PROJECT}),
    "no gate": (128, 128, "none", FP16, FP16, None, "channels select", BOTH),
    "wide hidden": (128, 256, "first", BF16, BF16, None, "masks select", {PROJECT}),
    "256": (256, 256, "last", BF16, BF16, None, "residual", BOTH),
    "256 in tf32": (256, 128, "last", FP32, FP32, "high", "channels masks", BOTH),
    "384": (384, 128, "first", FP32, FP32, "high", "", BOTH),
    "384 in bf16": (384, 128, "last", BF16, BF16, None, "rows", BOTH),
    "384 by 256": (384, 256, "last", FP32, FP16, None, "masks", {PROJECT}),
}
TRAINED = ["alphafold", "autocast", "two masks"]  # the forms that take the backward's kernels


def form_of(name, n, batch):
    """A form's operands, and its function of them."""
    dim, hidden, gate, dtype, working, precision, extras, _ = FORMS[name]
    given = operands(n, dim, hidden, dtype, gate, (batch,))
    if gate == "none":
        del given["gate_weight"], given["gate_bias"]
    if "masks" in extras:
        given["left_mask"], given["right_mask"] = given.pop("mask"), torch.rand(n, device=DEVICE)
    if "rows" in extras or "channels" in extras:
        given["keep"] = torch.rand(batch, 1, n, dim if "channels" in extras else 1, device=DEVICE) < 0.8
    if "residual" in extras:
        given["residual"] = given["x"]
    settings = {"working": working, "precision": precision, "dtype": dtype, "gate": gate, "select": "select" in extras}
    return given, partial(_trimul.call, **settings, eps=1e-5, out_eps=1e-5, incoming=dim == 256)


def call_of(name, n, batch):
    given, function = form_of(name, n, batch)
    return partial(function, given)


def step_of(name, n, batch, wanted=None):
    given, function = form_of(name, n, batch)
    wanted = wanted or [name for name in given if name.endswith(("x", "weight", "bias", "residual"))]
    return partial(gradients, function, given, torch.randn_like(given["x"]), wanted)


def check_build(kernel, folder):
    """ptxas serialises products if it runs short of registers, and then there is a wait for each."""
    assert needs_of(kernel).fit(90) and not is_at_risk(kernel)
    assert 0 < 4 * kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA")
    assert not barriers_under_other_memory(kernel, 90) and not overwritten_operands(kernel, folder)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(config, "FEWEST_PAIRS", 0)


@pytest.mark.slow
@builds_here
@pytest.mark.parametrize("name", FORMS)
def test_it_builds_with_overlapping_products(name, any_size, tmp_path):
    with recording(90, gluon=True) as launches:
        call_of(name, 16, 1)()
    kernels = {launch.name: compiled(launch, 90) for launch in launches if launch.kernel.is_gluon()}
    assert set(kernels) == FORMS[name][-1] | ({CONTRACT} if name == "fp32" else set())
    for kernel in kernels.values():
        check_build(kernel, tmp_path)


@pytest.mark.slow
@builds_here
@pytest.mark.parametrize("name", TRAINED)
def test_the_backward_builds_with_overlapping_products(name, any_size, tmp_path):
    with recording(90, gluon=True) as launches:
        step_of(name, 16, 1)()
    kernels = {launch.name: compiled(launch, 90) for launch in launches if launch.name in BACKWARD}
    assert set(kernels) == BACKWARD
    check_build(kernels[OUTPUT_BWD], tmp_path)
    check_build(kernels[PROJECT_BWD], tmp_path)


@pytest.mark.skipif(not hopper.is_tested_release(), reason="the Gluon kernels are off with this Triton")
@pytest.mark.parametrize(
    ("name", "wanted", "kernels"),
    [
        ("two masks", ["x"], BACKWARD - {UNFOLD}),
        ("two masks", ["out_weight"], set()),
        ("two masks", ["left_weight"], {OUTPUT_BWD}),
        ("two masks", ["x", "norm_bias"], BACKWARD),
        ("gate first", None, set()),
        ("256", None, set()),
    ],
)
def test_which_backward_takes_them(name, wanted, kernels, any_size):
    with recording(90, gluon=True) as launches:
        step_of(name, 4, 1, wanted)()
    assert {launch.name for launch in launches} & BACKWARD == kernels


def gluon_launches(given):
    with recording(90, gluon=True) as launches:
        ops.trimul(**given)
    return {launch.name for launch in launches} & BOTH


def on_the_cpu(n, dim=128, hidden=128):
    return {name: tensor.cpu() for name, tensor in operands(n, dim, hidden, BF16, leading=(1,)).items()}


@pytest.mark.parametrize(("layout", "kernels"), [(name, BOTH if name == "broadcast" else set()) for name in LAYOUTS])
def test_an_input_that_cannot_be_copied_in_vectors_is_left_alone(layout, kernels, any_size):
    given = on_the_cpu(4)
    assert gluon_launches(given | {"x": LAYOUTS[layout](given["x"])}) == kernels


def test_small_inputs_other_widths_and_pieces_are_left_alone(monkeypatch):
    assert gluon_launches(on_the_cpu(256)) == BOTH
    assert not gluon_launches(on_the_cpu(128)) and not gluon_launches(on_the_cpu(256, 192, 64))
    monkeypatch.setattr(portable_config, "LONG", 16)
    assert gluon_launches(on_the_cpu(256)) == {OUTPUT} and not gluon_launches(on_the_cpu(256, 256))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", FORMS)
def test_it_agrees_with_the_portable_kernels(name, any_size, portably, launches):
    """From fewer tiles than programs to many for each. Only the order of the fp32 sums differs."""
    for n, batch in [(3, 2), (37, 3), (203, 2)]:
        call = call_of(name, n, batch)
        expected = portably(call)
        launches.clear()
        results = [call() for _ in range(3)]
        assert set(launches) & BOTH == FORMS[name][-1] and (CONTRACT in launches) == (name == "fp32")
        assert relative_error(results[0], expected) < (2e-6 if name == "fp32" else 1e-3)
        assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("dim", "precision", "gate"), [(128, "highest", "first"), (128, "high", "first"), (384, "high", "first")]
)
def test_ranges(dim, precision, gate, any_size, launches):
    for name in RANGES.keys() - {"at the bound"}:
        check_op(RANGES[name](operands(6, dim, 128, gate=gate)), precision, gate=gate)
    assert PROJECT in launches and "fusepass_trimul_in_fwd" not in launches


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("dim", [128, 256])
def test_nan_inf_zero_eps_and_strides(dim, any_size, launches):
    given = operands(21, dim, dim, BF16)
    given["residual"] = given["x"]
    check_op(given, eps=0.0)
    wider = torch.cat([given["x"] * torch.nan, given["x"]], -1)
    check_op(given | {"x": wider.transpose(1, 2)[..., dim:]})
    given["x"][0, 1, 2, 3], given["x"][1, 4, 4, 0], given["mask"][1, 0, 2] = torch.nan, torch.inf, torch.inf
    check_op(given)
    assert set(launches) == {"fusepass_trimul_pack", *BOTH}


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_the_contraction_at_fp32_accuracy_in_pieces(direction, any_size, launches, monkeypatch):
    monkeypatch.setattr(portable_config, "LONG", 16)
    check_op(operands(141, 24, 70), "highest", direction=direction)
    assert launches.count(CONTRACT) == 3


@pytest.mark.gpu
@on_hopper
def test_the_backward_reads_what_they_save(any_size, launches):
    check_gradients(operands(19, 256, 256, BF16), direction="incoming")
    assert set(launches) > BOTH


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(
    ("name", "wanted"), [*((name, None) for name in TRAINED), ("two masks", ["x", "out_norm_weight", "right_bias"])]
)
def test_the_backward_agrees_with_the_portable_kernels(name, wanted, any_size, portably, launches):
    """They round at other places, so they differ as two bfloat16 results do."""
    for n, batch in [(3, 2), (37, 3), (203, 3)]:
        step = step_of(name, n, batch, wanted)
        expected = portably(step)
        launches.clear()
        first, second = step(), step()
        assert set(launches) > BACKWARD
        for leaf, gradient in first.items():
            assert relative_error(gradient, expected[leaf]) < 1e-2 and torch.equal(gradient, second[leaf]), leaf


@pytest.mark.gpu
@on_hopper
def test_gradients_at_awkward_ranges(any_size, launches):
    for name in ("heavy tails", "constant tokens", "large weights", "large mask", "closed gates", "zero weights"):
        check_gradients(RANGES[name](operands(19, 128, 128, BF16)))
    given = operands(19, 128, 128, BF16)
    given["norm_weight"][::3] = given["out_norm_weight"][::5] = 0  # dγ is not found by dividing by γ
    check_gradients(given)
    assert set(launches) > {CONTRACT, *BACKWARD} and "fusepass_trimul_layer_norm_bwd" not in launches
    launches.clear()  # a sum's gradient cannot be copied in vectors, but can be added to x's
    check_gradients(given | {"residual": given["x"]}, seed=given["x"].new_ones(()).expand_as(given["x"]))
    assert PROJECT_BWD in launches and OUTPUT_BWD not in launches


@pytest.mark.gpu
@on_hopper
def test_a_kernel_that_starts_early_sees_what_those_before_it_wrote(launches):
    """Each call's input and weights come from the launch just before it, in plain calls and in a CUDA graph."""
    given, graph = operands(250, 128, 128, BF16, leading=(1,)), torch.cuda.CUDAGraph()

    def chain(pause):
        x = given["x"]
        for factor in (1, -2, 3, -4):
            pause()
            x = ops.trimul(**given | {"x": x, "left_weight": given["left_weight"] * factor, "residual": x})
        return x

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert torch.equal(chain(lambda: None), expected) and set(launches) > BOTH
    with torch.cuda.graph(graph):
        captured = chain(lambda: None)
    graph.replay()
    assert torch.equal(captured, expected)
