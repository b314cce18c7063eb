"""segments at sizes, and in modes, that only a GPU has."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.segments import REFERENCE, calls, randn, with_special_values
from helpers.segments_spellings import IN_PLACE, args, gate_, joined, joined_gate, modulate_
from helpers.support import (
    BF16,
    FP16,
    FP32,
    assert_same_bits,
    check,
    check_bits,
    check_training,
    kernels,
    through_inductor,
)

import fusepass
from fusepass.kernels.codec import encode
from fusepass.kernels.runtime import launch_plan
from fusepass.kernels.segments.spec import MOST_SEGMENTS, Spec
from fusepass.ops import fused_gate_add_, fused_modulate_, segment_index

pytestmark = pytest.mark.gpu
LONG = [(0, 7, 1), (7, 1300, 4), (1300, 1301, 0), (1301, 5003, 1)]


def normed(x, u, shift, scale, spans=LONG):
    return joined(F.layer_norm(x, x.shape[-1:], u[0], u[1]), u, shift, scale, spans)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("loop", IN_PLACE, ids=lambda f: f.__name__)
def test_the_reference_case_compiled(loop, dtype):
    tensors = *(randn(259, 1024, dtype=dtype) for _ in range(2)), randn(9, 1024), randn(9, 1024)
    assert check_bits(loop, *map(with_special_values, tensors), REFERENCE, compiler=through_inductor).fused


@pytest.mark.parametrize(("width", "dtype"), [(5376, BF16), (1152, FP16), (131, FP32), (16384, BF16)])
@pytest.mark.parametrize("model", [normed, partial(joined_gate, spans=LONG)], ids=["norm", "gate"])
def test_large_and_ragged(model, width, dtype):
    assert check_training(model, *args(dtype, rows=5003, width=width, train=True)).fused


def test_the_most_segments():
    spans = [(3 * at, 3 * at + 2, at % 5) for at in range(MOST_SEGMENTS)]
    x, u, shift, gate = args(rows=3 * MOST_SEGMENTS)
    spec = encode(Spec(BF16, order=(0, 1), choice="bounds", addend=True, fused=True, scale_steps="b", gaps="addend"))
    result = torch.ops.fusepass.segments([u, x, gate], spec, [number for span in spans for number in span])
    assert_same_bits(result, gate_(x, u, shift, gate, spans))


def test_gradients_have_the_same_bits_on_every_run():
    leaves = args(rows=5003, width=1024, train=True)
    with torch.enable_grad():
        result = through_inductor(normed)(*leaves)
        seed = torch.randn_like(result)
        first, *others = (torch.autograd.grad(through_inductor(normed)(*leaves), leaves, seed) for _ in range(10))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.gigabytes(30)
def test_offsets_past_2_to_the_31():
    rows, (_, u, shift, scale) = 2**21 + 9, args(width=1024, train=True)
    x = torch.empty(rows, 1024, dtype=BF16, device="cuda").normal_().requires_grad_()
    with torch.enable_grad():
        result = through_inductor(joined)(x, u, shift, scale, [(0, rows - 5, 0), (rows - 5, rows, 3)])
        expected = joined(x[-9:], u, shift, scale, [(0, 4, 0), (4, 9, 3)])
        assert_same_bits(result[-9:], expected)
        seed = torch.zeros_like(x)
        seed[-9:] = 1
        ours, theirs = torch.autograd.grad(result, (x, shift), seed), torch.autograd.grad(expected.sum(), (x, shift))
    torch.testing.assert_close((ours[0][-9:], ours[1]), (theirs[0][-9:], theirs[1]))


@pytest.mark.parametrize("loop", [modulate_, gate_])
def test_in_place_takes_one_kernel_and_no_memory(loop):
    fast = torch.compile(loop, backend="fusepass")
    for at, (rows, spans) in enumerate(list(calls())[:3]):
        step = partial(fast, *args(rows=rows, width=1024), spans)
        (name,) = kernels(step)
        assert name.startswith("fusepass_segments_fwd" if at else "triton_poi")  # the first bounds are constants
        torch.cuda.reset_peak_memory_stats()
        step()
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_new_bounds_compile_no_kernel(monkeypatch):
    built, launch = set(), launch_plan.launch_through_triton

    def noting(*args, **options):
        built.add((kernel := launch(*args, **options)).hash)
        return kernel

    monkeypatch.setattr(launch_plan, "launch_through_triton", noting)
    fast = through_inductor(modulate_, dynamic=True)
    for rows, spans in list(calls())[:7]:
        check_bits(modulate_, *args(rows=rows), spans, compiler=lambda _: fast)
    assert len(built) == 1


def test_cuda_graphs_replay_new_values():
    def model(x, u, shift, scale, index):
        return x + scale[index] * modulate_(F.rms_norm(u, u.shape[-1:]), u, shift, scale)

    fast = torch.compile(model, backend=fusepass.make_backend(), mode="reduce-overhead")
    for run in (check_training, check):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            index = torch.randint(5, (23,), device="cuda")
            run(model, *args(FP32, train=run is check_training), index, compiler=lambda _: fast)


def test_the_direct_functions_can_be_captured():
    def step(x):
        index = segment_index(259, REFERENCE, "cuda")
        return fused_gate_add_(fused_modulate_(x, table, table, index), update, table, index)

    x, update, table, graph = randn(259, 64), randn(259, 64), randn(9, 64), torch.cuda.CUDAGraph()
    step(x.clone())
    with torch.cuda.graph(graph):
        step(x)
    expected = step(x.normal_().clone())
    graph.replay()
    assert torch.equal(x, expected)


def test_an_index_outside_the_table_is_a_device_side_assert():
    code = """import torch, fusepass
x = torch.ones(2, 8, device="cuda")
fusepass.ops.fused_modulate_(x.clone(), x, x, torch.tensor([0, 2], device="cuda"))
torch.cuda.synchronize()"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "an index is outside the table's rows" in done.stdout + done.stderr
