"""trimul's gradients: through the op for the kernels, and through the backend for the forms and modes."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import Block, finish, outgoing, pair, plain, sides, with_product
from helpers.support import (
    BF16,
    DEVICE,
    FLOOR,
    FP16,
    FP32,
    check_training,
    forms,
    rewritten,
    through_inductor,
)
from helpers.trimul import LAYOUTS, RANGES, every_arithmetic, operands
from helpers.trimul_training import (
    FORMS,
    OUT,
    check_gradients,
    gradients,
    trained,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass import ops
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.reference import reference
from fusepass.tools.measure import matmul_precision


@every_arithmetic
@pytest.mark.parametrize(("direction", "gate"), [("outgoing", "first"), ("incoming", "last")])
@pytest.mark.slow
def test_forms(dtype, precision, direction, gate):
    given = operands(9, dtype=dtype, gate=gate, leading=())
    check_gradients(given | {"residual": given["x"]}, precision, direction=direction, gate=gate)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("n", [4, 5])
def test_only_long_planes_go_to_cublas(n, direction, monkeypatch, launches):
    monkeypatch.setattr(config, "SHORT", 4)
    check_gradients(operands(n, dtype=BF16, leading=()), direction=direction)
    ours = ["fusepass_trimul_bmm_fwd", "fusepass_trimul_bmm_bwd_bf16"]
    assert [name for name in launches if "bmm" in name] == ours * (n == 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "hidden", "dtype", "precision", "gate"),
    [(17, 33, FP32, "highest", "last"), (150, 8, FP16, None, "last"), (8, 136, FP32, "high", "first")],
)
def test_widths(dim, hidden, dtype, precision, gate):
    check_gradients(operands(3, dim, hidden, dtype, gate, leading=()), precision, gate=gate)


@pytest.mark.gpu
@every_arithmetic
@pytest.mark.parametrize(
    ("dim", "hidden", "gate"),
    [(48, 160, "last"), (128, 128, "last"), (256, 256, "last"), (384, 128, "first"), (520, 700, "first")],
)
def test_widths_on_the_gpu(dim, hidden, gate, dtype, precision):
    check_gradients(operands(77, dim, hidden, dtype, gate), precision, gate=gate, direction="incoming")


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("n", [config.SHORT - 120, config.SHORT + 1])
def test_planes_of_many_tiles(n, direction):
    """With biases, one channel would dominate each gradient at this length, and either side's error be one draw."""
    given = {name: tensor for name, tensor in operands(n, dtype=BF16).items() if not name.endswith("bias")}
    check_gradients(given, direction=direction)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heavy tails", "large weights", "tiny beside large", "large mask", "closed gates"])
def test_ranges(name):
    check_gradients(RANGES[name](operands(4, leading=())), "high")


@pytest.mark.parametrize(("scale", "precision"), [(1e-20, "highest"), (1e-35, "highest"), (1e20, "high")])
def test_gradients_need_no_loss_scale(scale, precision):
    given = operands(4, leading=())
    check_gradients(given, precision, seed=torch.randn_like(given["x"]) * scale)


def test_an_overflow_reaches_the_parameters_so_that_a_loss_scaler_sees_it():
    given = operands(4, dtype=FP16, leading=())
    seed = torch.ones_like(given["x"])
    seed[1, 2, 3] = torch.inf
    assert not any(g.isfinite().all() for g in gradients(lambda g: ops.trimul(**g), given, seed).values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reversed", "misaligned", "broadcast"])
def test_any_strides(name):
    given = operands(3, dtype=BF16, leading=(2, 2))
    given["residual"], seed = torch.randn_like(given["x"]), LAYOUTS[name](torch.randn_like(given["x"]))
    check_gradients({key: LAYOUTS[name](tensor) for key, tensor in given.items()}, seed=seed)


@pytest.mark.parametrize(
    ("wanted", "absent"),
    [
        (["x"], {"fusepass_wgrad", "fusepass_wgrad_reduce"}),
        (["out_weight"], {"fusepass_trimul_layer_norm_bwd", "fusepass_trimul_in_gate_bwd"}),
        (["gate_bias", "out_norm_bias"], set()),
        (["residual"], {"fusepass_trimul_out_gate_bwd"}),
    ],
    ids=lambda names: "+".join(sorted(names)),
)
def test_only_what_is_wanted_is_computed(wanted, absent, launches):
    given = operands(4, dtype=BF16, leading=())
    check_gradients(given | {"residual": given["x"][:1].float()}, wanted=wanted)
    assert not absent & set(launches)


def test_an_empty_batch_gives_zeros():
    given = operands(leading=(0,))
    found = gradients(lambda given: ops.trimul(**given), given, given["x"])
    assert all(gradient.shape == given[name].shape and not gradient.any() for name, gradient in found.items())


def test_a_second_backward_needs_retain_graph_and_gives_the_same_bits():
    given = operands(3, dtype=BF16, leading=())
    with torch.enable_grad():
        total = ops.trimul(**given | {"x": (x := given["x"].requires_grad_())}).sum()
        assert torch.equal(*torch.autograd.grad(total, x, retain_graph=True), *torch.autograd.grad(total, x))
        with pytest.raises(RuntimeError, match="second time"):
            total.backward()


def test_the_backward_keeps_the_forwards_precision():
    given = operands(3, leading=())
    x, seed = given["x"].requires_grad_(), torch.randn_like(given["x"])
    with torch.enable_grad():
        with matmul_precision("high"):
            result = ops.trimul(**given)
        expected = torch.autograd.grad(ops.trimul(**given, precision="high"), x, seed)
        assert torch.equal(*torch.autograd.grad(result, x, seed), *expected)


@pytest.mark.slow
@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_has_a_backward(name, dtype):
    body, expected = FORMS[name]
    assert forms(check_training(Block(body, dtype=dtype), *trained(dtype=dtype))) == expected


def test_a_mask_that_needs_a_gradient_leaves_the_front_to_inductor():
    x, mask = trained()
    report = check_training(Block(plain), x, (mask + 0.5).requires_grad_())
    assert forms(report) == ["from the product on, gate last"] and "mask needs a gradient" in report.fused[0].detail


def written_through_data(a, b):
    a.data[:] = outgoing(a, b)
    return a


def cut_in_the_middle(m, x, mask):
    z = m.norm(x)
    z.detach_()
    return x + finish(m, z, outgoing(*sides(m, z, mask)))


def cut_afterwards(m, x, mask):
    update = plain(m, x, mask)
    result = x + update.tanh()
    update.detach_()
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (with_product(written_through_data), []),
        (cut_in_the_middle, ["from the product on, gate last, residual"]),
        (cut_afterwards, [OUT]),
    ],
    ids=["data", "in the middle", "afterwards"],
)
def test_cuts_in_place_stop_the_gradients_that_eagers_do(body, expected):
    assert forms(check_training(Block(body), *trained())) == expected


@pytest.mark.slow
def test_overwriting_a_viewed_activation_before_the_backward_is_an_error():
    block, (x, mask) = Block(lambda m, x, mask: plain(m, x.transpose(1, 2), mask)), trained(3)
    with torch.enable_grad():
        x = x * 1
        x += through_inductor(block)(x, mask)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            x.sum().backward()


@pytest.mark.slow
def test_compiled_autograd_with_x_as_the_residual():
    given = operands(3, leading=())
    x = given["residual"] = given["x"].requires_grad_()
    with torch.enable_grad():
        expected, loss = torch.autograd.grad(reference(given).sum(), x), ops.trimul(**given).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    torch.testing.assert_close(x.grad, *expected, rtol=1e-4, atol=1e-4)


def twice(m, x, mask):
    return plain(m, x + plain(m, x, mask), mask)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast(dtype):
    settings = {"compiler": through_inductor, "mode": partial(torch.autocast, DEVICE, dtype), "floor": FLOOR[dtype]}
    assert forms(check_training(Block(twice), *trained(), **settings)) == [f"{OUT}, residual", OUT]


@pytest.mark.slow
@pytest.mark.parametrize("outside", [False, True], ids=["inside the graph", "around it"])
def test_checkpointing_runs_the_forward_again(outside, launches):
    def around(model):
        return partial(checkpoint, through_inductor(model), use_reentrant=False)

    block = Block(plain if outside else lambda m, x, mask: checkpoint(plain, m, x, mask, use_reentrant=False))
    assert forms(check_training(block, *trained(), compiler=around if outside else through_inductor)) == [OUT]
    assert launches.count("fusepass_trimul_in_fwd") == 2


@pytest.mark.slow
def test_symbolic_sizes():
    block = Block(plain)
    with fusepass.record() as report:
        for n, batch in ((3, 2), (17, 3) if DEVICE == "cuda" else (4, 3)):
            check_training(block, *trained(n, (batch,)), compiler=partial(through_inductor, dynamic=True))
    assert forms(report) == [OUT]


def test_a_frozen_front_before_a_trained_back():
    block = Block(plain).requires_grad_(False)
    block.out.requires_grad_()
    with torch.enable_grad(), fusepass.record() as report:
        x, mask = pair(4)
        ours, eager = (
            torch.autograd.grad(f(x, mask).square().sum(), block.out.weight) for f in (rewritten(block), block)
        )
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert forms(report) == [OUT]


class PairStack(nn.Module):
    def __init__(self, dim, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block(plain, dim, dim) for _ in range(depth))

    def forward(self, x, mask):
        for block in self.blocks:
            x = (x + block(x, mask)).transpose(1, 2)
        return x


def loss_curve(model, compiler, x, mask, target, dtype):
    model = copy.deepcopy(model)
    function, optimiser, losses = compiler(model), torch.optim.Adam(model.parameters(), 5e-3), []
    for _ in range(50):
        with torch.enable_grad():
            with torch.autocast(DEVICE, BF16, enabled=dtype == BF16):
                loss = F.mse_loss(function(x, mask), target)
            optimiser.zero_grad()
            loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 1e-4), (BF16, 1e-2)])
def test_fifty_steps_follow_eagers_loss_curve(dtype, tolerance, mode):
    """The target is another stack's result. Under CUDA graphs, every replay sees new weights."""
    model, (x, mask) = PairStack(64, 4), pair(48, 64)
    data = x, mask, PairStack(64, 4)(x, mask), dtype
    with fusepass.record() as report:
        ours = loss_curve(model, partial(torch.compile, backend="fusepass", mode=mode), *data)
    eager = loss_curve(model, lambda model: model, *data)
    print(f"loss {eager[0]:.3f} to {eager[-1]:.3f}, largest relative distance {(ours / eager - 1).abs().max():.1e}")
    assert len(report.fused) == 4 and eager[-1] < 0.5 * eager[0]
    torch.testing.assert_close(ours, eager, rtol=tolerance, atol=0)
