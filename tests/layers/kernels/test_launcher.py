"""The short cuts from a graph to an op, and from a launch to the kernel."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
from helpers.support import DEVICE, check, through_inductor
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.driver import CudaLauncher

from fusepass.kernels.codec import encode
from fusepass.kernels.runtime import hopper
from fusepass.kernels.runtime.launcher import (
    Address,
    Descriptor,
    Unspecialized,
    aligned_together,
    as_compiled,
    direct_launcher,
    replaced,
)
from fusepass.kernels.var_mean.spec import Spec


def kernel_that_notes(calls, **fields):
    """Triton's own launcher, over a stand-in for its C function."""
    launcher = CudaLauncher.__new__(CudaLauncher)
    unused = ("global_scratch_size", "profile_scratch_size", "gsan_enabled", "launch_cooperative_grid", "launch_pdl")
    vars(launcher).update(dict.fromkeys(unused, 0), global_scratch_align=1, profile_scratch_align=1, num_ctas=1)
    vars(launcher).update(fields, arg_annotations=[], kernel_signature=b"", launch=lambda *args: calls.append(args))
    return SimpleNamespace(run=launcher, function=77, packed_metadata=(4, 1, 0))


@pytest.fixture
def any_driver():
    with mock.patch.object(type(triton.runtime.driver), "active", None):
        yield


def test_a_direct_launch_ends_in_the_same_call_as_tritons(any_driver):
    def arguments(first, second):
        return first, (second, 5, ("a", (first,))), (1, 2), None, 0.5

    kernel = kernel_that_notes(calls := [])
    launch = direct_launcher(kernel, (3, 2, 1), arguments(Address("addresses[0]"), Address("addresses[1] + 8")))
    assert not calls
    for addresses in ([16, 32], [48, 64]):
        launch([], addresses, 9)
        kernel.run(3, 2, 1, 9, 77, (4, 1, 0), None, None, None, *arguments(addresses[0], addresses[1] + 8))
        assert calls[-2] == calls[-1]


@pytest.mark.skipif(not hopper.is_tested_release(), reason="needs a release of Triton whose Gluon is tested")
def test_descriptors_are_encoded_for_each_address_as_triton_does_it():
    from triton.backends.nvidia.driver import wrap_handle_tensordesc

    formats = [{"swizzle": 64, "elem_size": 2, "elem_type": 10, "block_size": [8, 32], "fp4_padded": False}]
    kernel = kernel_that_notes(calls := [])
    kernel.run.launch = wrap_handle_tensordesc(kernel.run.launch, {0: "i32", 1: "tensordesc<bf16[8, 32]>"}, formats)
    kernel.metadata = SimpleNamespace(tensordesc_meta=formats)
    encoders = dict.fromkeys(["fill_tma_descriptor", "fill_tma_descriptor_tiled"], lambda *args: args)
    encoding = SimpleNamespace(utils=SimpleNamespace(**encoders))
    described = partial(Descriptor, shape=[20, 32], strides=[48, 1], block=[8, 32])
    with mock.patch.object(type(triton.runtime.driver), "active", encoding):
        launch = direct_launcher(kernel, (3, 1, 1), (5, described(Address("addresses[0]"))))
        for x in [torch.empty(20, 48, dtype=torch.bfloat16) for _ in range(2)]:
            launch([], [x.data_ptr()], 9)
            kernel.run(3, 1, 1, 9, 77, (4, 1, 0), None, None, None, 5, described(x).for_triton())
            ours, theirs = (tree_leaves(call) for call in calls[-2:])  # a release may nest them in a list or a tuple
            assert ours == theirs and list(map(len, calls[-2:])) == [len(calls[-1])] * 2 and x.data_ptr() in ours


def test_scratch_memory_is_allocated_for_every_launch(any_driver):
    kernel, blocks = kernel_that_notes(calls := [], global_scratch_size=64), iter(["first", "second"])
    launch = direct_launcher(kernel, (1, 1, 1), [Address("addresses[0]")])
    with mock.patch("triton.runtime._allocation._allocator", SimpleNamespace(get=lambda: lambda *args: next(blocks))):
        launch([], [16], 0)
        launch([], [16], 0)
    assert "first" in calls[0] and "second" in calls[1]


def test_an_unspecialized_number_keeps_only_its_width():
    numbers = [Unspecialized(1), (16, Unspecialized(16), Unspecialized(-(2**31))), Unspecialized(2**31)]
    assert as_compiled(numbers) == [3, (16, 3, 3), 2**32 + 3]
    assert replaced(numbers, Unspecialized, int) == numbers


@pytest.mark.parametrize(("strides", "seen"), [((64, 0, 16, 1), (64, 0, 16, 1)), ((64, 0, 8, 1), (3, 3, 3, 1))])
def test_strides_are_aligned_together_or_not_at_all(strides, seen):
    assert tuple(as_compiled(aligned_together(strides))) == seen


def convolve(x, weight):
    return F.conv1d(x, weight, padding=2, groups=4).cumsum(2)


def test_inductors_code_skips_the_dispatcher_unless_it_is_watched():
    args, op = (
        [torch.randn(shape, device=DEVICE) for shape in ((1, 4, 9), (4, 1, 3))],
        torch.ops.fusepass.conv1d.default,
    )
    fast = through_inductor(convolve)
    assert check(convolve, *args, compiler=lambda _: fast).fused
    with mock.patch.object(op, "_op", wraps=op._op) as dispatch:
        expected = fast(*args)
        assert not dispatch.called
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert torch.equal(fast(*args), expected)
    assert "fusepass::conv1d" in {event.name for event in profile.events()}


@pytest.mark.parametrize("lazy", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape, device=x.device)])
def test_values_that_memory_does_not_show_still_take_the_dispatcher(lazy):
    x = lazy(torch.randn(4, 9, device=DEVICE))
    spec = Spec(dims=(1,), keepdim=False, correction=1, root=False, dtype=x.dtype)
    results = torch.ops.fusepass.var_mean.default.directly([x], encode(spec))
    torch.testing.assert_close(results, torch.var_mean(x.clone(), 1))
