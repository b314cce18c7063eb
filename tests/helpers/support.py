"""The numerics contract as an assertion, and ways to run a model through fusepass.

Tests run on the GPU where there is one, and otherwise in Triton's interpreter.
"""

import copy
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fusepass
from fusepass.backend.driver import fuse
from fusepass.kernels.runtime import hopper, launch_plan
from fusepass.options import Options
from fusepass.report import publish
from helpers.memory import unpoisoned

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GLUON = hopper.runs_on(DEVICE, launch_plan.capability(torch.device(DEVICE)))
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
FLOOR = {FP32: 5e-6, FP16: 3e-4, BF16: 2e-3}
TF32_ERROR = 1e-3  # stands in for twice eager's error at "high", since a CPU, or a small product, never uses TF32
OPTIONS = {"fusepass.force": True, "fusepass.interpret": True}


def through_inductor(model, **settings):
    return torch.compile(model, backend="fusepass", options=OPTIONS, **settings)


def rewritten(model, force=True, **settings):
    """The rewritten graph run as it is, which is several times quicker than compiling it."""

    def backend(module, example_inputs):
        publish(fuse(module, Options(force=force, interpret=True)))
        return module.forward

    return torch.compile(model, backend=backend, **settings)


class CastsToFloat64(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.ops.aten._to_copy.default and getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


def in_float64(model, *args):
    model = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
    args = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, copy.deepcopy(args))
    with torch.no_grad(), CastsToFloat64():
        return model(*args), args


def memory_order(tensor):
    return sorted((dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1 and tensor.numel()), key=tensor.stride)


def assert_as_accurate(result, eager, truth, floor):
    """At most twice eager's error against float64, plus `floor`; everything else is exactly eager's."""
    assert (result.shape, result.dtype, memory_order(result)) == (eager.shape, eager.dtype, memory_order(eager))
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(result), kind(eager)), kind.__name__
    finite = eager.isfinite()
    result, eager, truth = (tensor[finite].double() for tensor in (result, eager, truth))
    assert (result - truth).norm() <= 2 * (eager - truth).norm() + floor * truth.norm()


def check(model, *args, compiler=rewritten, mode=nullcontext, floor=None):
    """Holds the outputs, and what is written to the inputs, to the contract. Gives the report."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with fusepass.record() as report, mode():
        results = tree_leaves((compiler(model)(*ours), ours))
        expected = tree_leaves((model(*theirs), theirs))
    floor = floor or FLOOR[min((t.dtype for t in expected if t.dtype in FLOOR), key=lambda d: -FLOOR[d], default=FP32)]
    for result, eager, truth in zip(results, expected, tree_leaves(in_float64(model, *args)), strict=True):
        assert_as_accurate(result, eager, truth, floor)
    return report


def assert_same_bits(result, eager):
    """Zeros keep their signs. NaNs need not keep their payloads."""
    assert (result.shape, result.dtype, memory_order(result)) == (eager.shape, eager.dtype, memory_order(eager))
    assert torch.equal(result.isnan(), eager.isnan())
    result, eager = (tensor[~eager.isnan()] for tensor in (result, eager))
    assert torch.equal(result, eager) and torch.equal(result.signbit(), eager.signbit())


def check_bits(model, *args, compiler=rewritten, mode=nullcontext):
    """The outputs, the inputs afterwards, and which of them share memory, are eager's. Gives the report."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with fusepass.record() as report, mode():
        runs = [tree_leaves((compiler(model)(*ours), ours)), tree_leaves((model(*theirs), theirs))]
    runs = [[leaf for leaf in leaves if isinstance(leaf, torch.Tensor)] for leaves in runs]
    for result, eager in zip(*runs, strict=True):
        assert_same_bits(result, eager)
    memories = [[tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()] for tensors in runs]
    assert list(map(memories[0].index, memories[0])) == list(map(memories[1].index, memories[1]))
    return report


def _widened(tensor):
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def _outputs_and_gradients(model, args, mode, compiler=lambda model: model, wide=False):
    model, args = copy.deepcopy((model, args))
    module = isinstance(model, torch.nn.Module)
    if wide:
        model = model.double() if module else model
        args = tree_map_only(torch.Tensor, _widened, args)
    leaves = [t for t in (*args, *(model.parameters() if module else ())) if getattr(t, "requires_grad", False)]
    with torch.enable_grad():
        with CastsToFloat64() if wide else mode():
            outputs = tree_leaves(compiler(model)(*args))
        draw = torch.Generator().manual_seed(1)
        seeds = [torch.randn(t.shape, generator=draw).bfloat16().to(t) for t in outputs]
        gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    count = len(leaves) - (len(list(model.parameters())) if module else 0)
    parameters = [torch.cat([g.flatten() for g in gradients[count:]])] if module else []  # some are zero by themselves
    return [t.detach() for t in outputs] + [t.contiguous() for t in (*gradients[:count], *parameters)]


def check_training(model, *args, compiler=rewritten, mode=nullcontext, floor=None):
    """Holds the outputs and the gradients to the contract. Gives the report."""
    with fusepass.record() as report:
        results = _outputs_and_gradients(model, args, mode, compiler)
    expected, truths = (_outputs_and_gradients(model, args, mode, wide=wide) for wide in (False, True))
    floor = floor or max(FLOOR[t.dtype] for t in expected)
    for result, eager, truth in zip(results, expected, truths, strict=True):
        assert_as_accurate(result, eager, truth, floor)
    return report


def forms(report, pattern=None):
    """What fused, of one pattern or of all, without the note on why the rest did not."""
    return [site.detail.partition(" (")[0] for site in report.fused if pattern in (None, site.pattern)]


def kernels(step):
    step()
    with unpoisoned(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
