"""Every kernel stays inside its tensors and fills its results, wherever in memory its operands lie."""

import pytest
import torch
from helpers.layouts import LAYOUTS, far_apart, laid_out
from helpers.memory import faulty_copy, within_bounds
from helpers.offline import launched_kernels
from helpers.scenarios import SCENARIOS, every_scenario
from helpers.support import DEVICE, GLUON
from triton.runtime.errors import InterpreterError

from fusepass.patterns import FUSIONS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("pattern", FUSIONS)
def test_the_scenarios_launch_every_kernel_within_bounds(pattern, launches):
    for scenario in (scenario for scenario in SCENARIOS if scenario.name.startswith(pattern)):
        with within_bounds(), scenario.running() as function:
            scenario.check(function, scenario.tensors())
    assert set(launches) == launched_kernels(pattern, GLUON)


@every_scenario
@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[pytest.mark.gpu] * (name in ("shifted", "transposed"))) for name in LAYOUTS[1:]],
)
def test_inputs_and_gradients_in_any_layout(scenario, layout):
    """After an aligned call, so that a program or a kernel that was built for that one would be wrongly reused."""
    tensors = scenario.tensors()
    moved = [laid_out(x, layout) for x in tensors]
    if scenario.writes and layout == "repeated":
        moved[0] = tensors[0]
    with within_bounds(), scenario.running() as function:
        if layout == "shifted":
            scenario.step(function, tensors)
        scenario.check(function, moved, lambda gradient: laid_out(gradient, layout))


@pytest.mark.gigabytes(20)
@pytest.mark.parametrize("axis", [0, -2, -1])
@pytest.mark.parametrize(
    "name", ["every step", "bf16", "along time", "of channels", "a norm", "an index", "SwiGLU", "three layers"]
)
def test_offsets_past_2_to_the_31(name, axis, large_tiles):
    (scenario,) = (scenario for scenario in SCENARIOS if scenario.name.endswith(name))
    with within_bounds(), scenario.running() as function:
        scenario.check(function, far_apart(scenario.tensors(), axis), lambda gradient: far_apart([gradient], axis)[0])


def test_an_element_that_is_not_written_shows():
    assert faulty_copy([torch.ones(5, device=DEVICE)], 5, 4).isnan().tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(("reads", "writes"), [(6, 5), (5, 6)])
def test_an_overrun_by_one_element_shows(reads, writes):
    with within_bounds(), pytest.raises(InterpreterError, match="_copy reaches outside"):
        faulty_copy([torch.ones(5)], reads, writes)


def test_a_grid_that_no_gpu_takes_is_an_error():
    with pytest.raises(ValueError, match="too large for one launch"):
        faulty_copy([torch.ones(5, device=DEVICE)], 5, 5, 2**31)
