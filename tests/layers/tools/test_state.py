"""What a trial run changes is put back, wherever the model keeps it."""

import copy
import dataclasses
import functools
import random

import numpy
import pytest
import torch
from torch import nn

import fusepass

pytestmark = pytest.mark.parametrize("tool", [fusepass.explain, fusepass.verify])

NORM = nn.BatchNorm1d(2)


def normalise(x, times=1):
    return sum(NORM(x) for _ in range(times))


class Trainer:
    def run(self, x):
        return self.helper(x)

    def helper(self, x):
        return NORM(x)


@pytest.mark.parametrize(
    "model", [functools.partial(normalise, times=2), Trainer().run, lambda x, m=NORM: m(x), torch.compile(normalise)]
)
def test_a_model_behind_a_global(tool, model):
    tool(model, torch.randn(4, 2))
    assert NORM.num_batches_tracked == 0 and not NORM.running_mean.any()


@pytest.mark.slow
def test_a_whole_training_step(tool):
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu", growth_interval=1)
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.Adam(model.parameters()), 1)

    def step(x):
        scaler.scale(model(x).sum()).backward()
        scaler.step(scheduler.optimizer)
        scaler.update()
        scheduler.step()

    def state():
        optimizer = scheduler.optimizer.state_dict()
        numbers = optimizer["param_groups"], scheduler.state_dict(), scaler.state_dict()
        return copy.deepcopy(((model.state_dict(), optimizer["state"], model.weight.grad), numbers))

    with torch.enable_grad():
        for _ in range(2):  # with and without the optimizer's moments
            tensors, numbers = state()
            tool(step, torch.randn(4, 2))
            torch.testing.assert_close(state()[0], tensors, rtol=0, atol=0)
            assert state()[1] == numbers
            step(torch.randn(4, 2))


@dataclasses.dataclass(slots=True)
class Batch:
    x: torch.Tensor
    seen: int = 0


def test_slots_rebound_data_shapes_and_modes(tool):
    @torch.compiler.disable
    def model(batch, weight):
        batch.seen += 1
        batch.x.add_(1).unsqueeze_(0).requires_grad_()
        weight.data = weight.data * 2
        torch.set_grad_enabled(True)

    tool(lambda *args: model(*args), batch := Batch(torch.zeros(2)), weight := nn.Parameter(torch.ones(2)))
    assert (batch.seen, batch.x.tolist(), batch.x.requires_grad, weight.tolist()) == (0, [0, 0], False, [1, 1])
    assert not torch.is_grad_enabled()


def test_arrays_and_generators(tool):
    def draw(array, *generators):
        array += 1
        return array.tolist(), [generator.random() for generator in generators]

    given = numpy.zeros(2), random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)
    expected = draw(*copy.deepcopy(given))
    tool(draw, *given)
    assert draw(*given) == expected


def test_a_backward_that_is_still_to_come(tool):
    model, leaf, gradients = nn.BatchNorm1d(2), torch.randn(4, 2, requires_grad=True), []
    with torch.enable_grad():
        for interruption in (lambda *args: None, tool):
            x = leaf.exp()
            loss = model(x).pow(3).sum() + x.sum()
            interruption(lambda x: model(x.mul_(2)).sum().backward(), x)
            gradients += torch.autograd.grad(loss, leaf)
    assert torch.equal(*gradients) and leaf.grad is None
