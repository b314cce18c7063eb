"""Every tensor argument of every direct function, spoiled in every way. The error names it, and nothing has run."""

import inspect
import re
import warnings
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from helpers.support import DEVICE, forms, rewritten
from helpers.trimul import operands
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import fusepass
from fusepass import ops
from fusepass._torch import autograd, pytree
from fusepass.ops import _checks

randn = partial(torch.randn, device=DEVICE)


def index():
    return torch.tensor([[0, 2, 1, 1], [2, 2, 0, 1]], device=DEVICE)


def attention():
    heads = {"query": randn(2, 4, 3, 8), "key": randn(2, 2, 5, 8), "value": randn(2, 2, 5, 6)}
    return heads | {"bias": randn(2, 4, 3, 5), "mask": randn(2, 4, 3, 5) > -1, "sinks": randn(2, 4)}


def mlp():
    shapes = {"x": (2, 3, 8), "mask": (2, 3), "residual": (2, 3, 6), "norm_weight": (8,), "norm_bias": (8,)}
    for name, shape in {"up": (12, 8), "value": (12, 8), "down": (6, 12)}.items():
        shapes |= {f"{name}_weight": shape, f"{name}_bias": shape[:1]}
    return {name: randn(shape) for name, shape in shapes.items()}


# No axis has size 1, and none may grow by one without the others, but for those in FREE_AXES.
VALID = {
    "attention": attention,
    "conv1d": lambda: {"x": randn(2, 4, 5), "weight": randn(4, 2, 3), "bias": randn(4)},
    "fused_gate_add_": lambda: {
        "residual": randn(2, 4, 8),
        "update": randn(2, 4, 8),
        "gate": randn(2, 3, 8),
        "row_index": index(),
    },
    "fused_modulate_": lambda: {
        "x": randn(2, 4, 8),
        "shift": randn(2, 3, 8),
        "scale": randn(2, 3, 8),
        "row_index": index(),
    },
    "mlp": mlp,
    "segment_index": lambda: {"rows": 4, "segments": [(0, 4, 0)], "device": DEVICE},
    "trimul": lambda: operands(2, 8, 4) | {"residual": randn(2, 2, 2, 8)},
    "var_mean": lambda: {"x": randn(3, 4)},
}
FREE_AXES = {
    ("attention", "value"): {3},
    ("conv1d", "x"): {0, 2},
    ("conv1d", "weight"): {2},
    ("fused_gate_add_", "gate"): {1},
    ("var_mean", "x"): {0, 1},
}
ANY_RANK_BELOW = {
    ("mlp", "residual"),
    ("mlp", "x"),
    "mask",
    "sinks",
    ("attention", "bias"),
    ("trimul", "residual"),
    ("var_mean", "x"),
}
ANY_RANK_ABOVE = {"query", "key", "value", ("mlp", "x"), ("trimul", "x"), ("var_mean", "x")}
TARGETS = {"fused_gate_add_": "residual", "fused_modulate_": "x"}

DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64, torch.complex64}
ALLOWED = {
    ("attention", "mask"): {torch.bool},
    "mask": DTYPES - {torch.complex64},
    "row_index": {torch.int32, torch.int64},
}


def tensor_names(function):
    parameters = inspect.signature(getattr(ops, function)).parameters
    return [name for name, parameter in parameters.items() if "Tensor" in str(parameter.annotation)]


WITH_TENSORS = [function for function in ops.__all__ if tensor_names(function)]
ARGUMENTS = [(function, name) for function in WITH_TENSORS for name in tensor_names(function)]


class Spoiled(NamedTuple):
    value: object
    error: type
    cause: str  # a part of the message


def wrong_kinds(function, name, tensor):
    yield Spoiled(1.5, TypeError, "must be a tensor, not float")
    yield Spoiled(tensor.cpu().numpy(), TypeError, "must be a tensor, not ndarray")
    if inspect.signature(getattr(ops, function)).parameters[name].default is not None:
        yield Spoiled(None, TypeError, "must be a tensor, not NoneType")
    yield Spoiled(tensor.to_sparse(), TypeError, "must be a dense tensor, not torch.sparse_coo")
    for layout in (torch.strided, torch.jagged):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that strided ones are a prototype
            nested = torch.nested.nested_tensor([tensor, tensor], layout=layout)
        yield Spoiled(nested, TypeError, "must be a dense tensor, not a nested one")


def wrong_dtypes(function, name, tensor):
    for dtype in DTYPES - ALLOWED.get((function, name), ALLOWED.get(name, {torch.float32})):
        yield Spoiled(tensor.to(dtype), TypeError, str(dtype))
    if name in ("query", "key", "value", "update") or (function, name) == ("fused_gate_add_", "residual"):
        yield Spoiled(tensor.half(), TypeError, "torch.float16")  # these must agree


def wrong_devices(function, name, tensor):
    yield Spoiled(tensor.to("meta"), ValueError, "on meta")
    if DEVICE != "cpu" and len(tensor_names(function)) > 1:
        yield Spoiled(tensor.cpu(), ValueError, "on cpu")


def wrong_shapes(function, name, tensor):
    """The message has the size or the shape that it got."""
    if not {name, (function, name)} & ANY_RANK_BELOW:
        yield Spoiled(tensor.new_zeros(()), ValueError, "[]")
        yield Spoiled(tensor.new_zeros(7), ValueError, "[7]")
    if not {name, (function, name)} & ANY_RANK_ABOVE:
        yield Spoiled(torch.stack([tensor] * 7), ValueError, str([7, *tensor.shape]))
    for axis in set(range(tensor.ndim)) - FREE_AXES.get((function, name), set()):
        yield Spoiled(torch.cat([tensor, tensor.narrow(axis, 0, 1)], axis), ValueError, str(tensor.shape[axis] + 1))


def state(given):
    dense = (t for t in given.values() if torch.is_tensor(t) and t.layout == torch.strided and not t.is_nested)
    return [(autograd.version(t), t.detach().cpu().numpy().tobytes()) for t in dense if not t.is_meta]


def assert_refused(function, given, name, error, cause, launches):
    before = state(given)
    with pytest.raises(error) as caught:
        getattr(ops, function)(**given)
    assert re.search(rf"\b{name}\b", str(caught.value)) and cause in str(caught.value), (cause, caught.value)
    assert not launches and state(given) == before


def test_the_table_has_every_function_and_every_tensor():
    assert set(VALID) == set(ops.__all__)
    for function, make in VALID.items():
        assert {name for name, value in make().items() if torch.is_tensor(value)} == set(tensor_names(function))


@pytest.mark.parametrize(("function", "name"), ARGUMENTS)
def test_a_spoiled_tensor(function, name, launches):
    given = VALID[function]()
    for spoil in (wrong_kinds, wrong_dtypes, wrong_devices, wrong_shapes):
        for value, error, cause in spoil(function, name, given[name]):
            assert_refused(function, given | {name: value}, name, error, cause, launches)


def test_a_spoiled_bias_among_several(launches):
    given = attention()
    for spoil in (wrong_kinds, wrong_dtypes, wrong_devices, wrong_shapes):
        for value, error, cause in spoil("attention", "bias", given["bias"]):
            assert_refused("attention", given | {"bias": [given["bias"], value]}, "bias", error, cause, launches)


@pytest.mark.parametrize(
    ("function", "name", "values", "error", "cause"),
    [
        ("conv1d", "dilation", [2**24 + 1, 2**31, 2**70], ValueError, "from 1 to 16777216"),
        ("conv1d", "padding", [2**31, 2**62, (0, 2**70)], ValueError, "from 0 to 2147483647"),
        ("mlp", "activation", ["swiglu", None, F.relu], ValueError, "'silu' or 'sigmoid'"),
        ("mlp", "norm", ["batch", True], ValueError, "'layer', 'rms' or None"),
        ("mlp", "norm", ["rms", None], ValueError, "takes no norm_"),
        ("mlp", "eps", [-1.0, None, float("nan")], ValueError, "not negative"),
        ("mlp", "precision", ["low", 3], ValueError, "highest"),
        ("mlp", "value_weight", [None], ValueError, "value_bias needs"),
        ("mlp", "x", [torch.zeros((), device=DEVICE)], ValueError, "[..., C]"),
        ("segment_index", "rows", [4.0, None, True, torch.tensor(4)], ValueError, "must be an integer"),
        ("segment_index", "segments", [None, 4, torch.tensor(4)], TypeError, "must be a sequence"),
        ("segment_index", "device", [None, 1.5, True, torch.float32], TypeError, "must be a torch.device"),
        ("segment_index", "device", ["gpu", "cuda:99", 99, -1, "xla", "hpu"], ValueError, "that this machine has"),
    ],
)
def test_other_arguments(function, name, values, error, cause, launches):
    for value in values:
        assert_refused(function, VALID[function]() | {name: value}, name, error, cause, launches)


def view_without_gradients(tensor):
    with torch.no_grad():
        return tensor[:]


@pytest.mark.parametrize(("function", "name"), TARGETS.items())
def test_a_target_that_autograd_would_not_let_be_written(function, name, launches):
    given = VALID[function]()
    leaf, table = given[name].clone().requires_grad_(), tensor_names(function)[2]
    with torch.enable_grad():
        for change, cause in [
            ({name: leaf}, "a leaf"),
            ({name: leaf[:]}, "a leaf"),
            ({name: (leaf * 2).chunk(1)[0]}, "chunk"),
            ({name: view_without_gradients(leaf * 2)}, "without gradients"),
            ({name: given[name].chunk(1)[0], table: given[table].clone().requires_grad_()}, "chunk"),
        ]:
            assert_refused(function, given | change, name, RuntimeError, cause, launches)
        assert getattr(ops, function)(**given | {name: (leaf * 2)[:]}).requires_grad
    assert getattr(ops, function)(**given | {name: leaf}) is leaf


def lazily_negated(tensor):
    """The same values, which memory holds with the other sign."""
    return tensor if tensor.dtype == torch.bool else (-tensor)._neg_view().detach()


class Subclass(torch.Tensor):
    pass


def outcome(function, given, change, training):
    """The results, the arguments afterwards and the gradients. `change` also applies to the results' gradients."""
    learned = [name for name, tensor in given.items() if training and tensor.is_floating_point() and name != "mask"]
    with torch.enable_grad():
        given = {name: change(tensor.clone()) for name, tensor in given.items()}
        leaves = [given[name].requires_grad_() for name in learned if name != TARGETS.get(function)]
        results = pytree.tree_leaves(getattr(ops, function)(**given))
        seeds = [change(torch.arange(t.numel(), device=DEVICE).view(t.shape).cos()) for t in results]
        gradients = torch.autograd.grad(results, leaves, seeds) if training else []
    return [t.a if isinstance(t, TwoTensor) else t for t in (*results, *given.values(), *gradients)]


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("function", WITH_TENSORS)
def test_the_negative_bit_and_subclasses_change_no_value(function, training, large_tiles):
    given = VALID[function]()
    expected = outcome(function, given, lambda t: t, training)
    for change in (lazily_negated, lambda t: t.as_subclass(Subclass), lambda t: TwoTensor(t, t.clone())):
        for result, plain in zip(outcome(function, given, change, training), expected, strict=True):
            if function == "var_mean" and training:  # for a subclass torch's ops make the gradient, without an fma
                torch.testing.assert_close(result.as_subclass(torch.Tensor), plain)
            else:
                assert torch.equal(result, plain)


@pytest.mark.parametrize(("function", "name"), TARGETS.items())
def test_a_negated_target_is_written_through(function, name):
    given = VALID[function]()
    memory = torch.complex(given[name], -given[name])
    getattr(ops, function)(**given | {name: memory.conj().imag})
    assert torch.equal(memory.real, given[name])
    assert torch.equal(-memory.imag, getattr(ops, function)(**given))


def test_a_negated_target_of_a_fused_conv1d():
    x, weight, out = randn(1, 2, 6), randn(2, 1, 2), lazily_negated(randn(1, 2, 5))
    with fusepass.record() as report:
        rewritten(lambda x, weight, out: out.copy_(F.conv1d(x, weight, groups=2)))(x, weight, out)
    assert forms(report) == ["2 taps, into its target"] and torch.equal(out, ops.conv1d(x, weight))


@pytest.mark.parametrize("function", ops.__all__)
def test_fake_tensors_give_fake_results_and_leave_nothing_behind(function, launches):
    given, segments = VALID[function](), {"segments": [(0, 4, 77)]} if function == "segment_index" else {}
    with FakeTensorMode() as mode:
        fakes = {name: mode.from_tensor(value) if torch.is_tensor(value) else value for name, value in given.items()}
        results = pytree.tree_leaves(getattr(ops, function)(**fakes | segments))
    assert not launches and all(result.fake_mode is mode for result in results)
    assert ops.segment_index(4, [(0, 4, 77)], DEVICE).tolist() == [77] * 4


@pytest.mark.parametrize("function", sorted(set(VALID) - {"segment_index"}))
def test_a_device_that_cannot_run_the_kernels_is_a_value_error(function, monkeypatch):
    monkeypatch.setattr(_checks, "obstacle", lambda device, interpret: "it is too old")
    _checks.lasting_obstacle.cache_clear()
    try:
        with pytest.raises(ValueError, match=f"{function} cannot run on .*too old"):
            getattr(ops, function)(**VALID[function]())
    finally:
        _checks.lasting_obstacle.cache_clear()


def test_trimul_takes_meta_tensors():
    result = ops.trimul(**{name: tensor.to("meta") for name, tensor in VALID["trimul"]().items()})
    assert result.is_meta and result.shape == (2, 2, 2, 8)


def test_trimul_names_a_tensor_with_a_tangent(launches):
    given = VALID["trimul"]()
    with torch.autograd.forward_ad.dual_level():
        for name, tensor in given.items():
            dual = torch.autograd.forward_ad.make_dual(tensor, tensor)
            assert_refused("trimul", given | {name: dual}, name, RuntimeError, "has a tangent", launches)
