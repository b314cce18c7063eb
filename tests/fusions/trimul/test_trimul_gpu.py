"""What only a GPU can show: the GPU MODE task's 18 reference cases, large sizes, streams, graphs and memory."""

import lengths
import pytest
import torch
from helpers.support import BF16, FLOOR, FP32, forms
from helpers.trimul import operands
from workloads.trimul import trained, trimul

import fusepass
from fusepass import ops
from fusepass.kernels.trimul.in_proj import fusepass_trimul_in_fwd
from fusepass.kernels.trimul.out_proj import fusepass_trimul_out_fwd
from fusepass.kernels.trimul.pack import fusepass_trimul_pack
from fusepass.kernels.trimul.reference import reference
from fusepass.tools.measure import matmul_precision, relative_error

pytestmark = pytest.mark.gpu

# Batch, N, C, and whether the mask is random.
NORMAL = [
    *(
        (*shape, masked)
        for shape in [(1, 32, 128), (2, 64, 256), (1, 256, 128), (1, 1024, 768)]
        for masked in (False, True)
    ),
    (1, 128, 768, False),
    (2, 768, 128, False),
    (1, 1024, 384, True),
]
CAUCHY = [
    *((*shape, False) for shape in [(1, 32, 128), (2, 64, 256), (1, 128, 768), (1, 256, 128), (2, 768, 128)]),
    (1, 1024, 384, True),
    (1, 1024, 768, True),
]
REFERENCE_CASES = [
    pytest.param(*case, cauchy, marks=[pytest.mark.gigabytes(20)] * (case[1] == 1024))
    for cauchy, cases in ((False, NORMAL), (True, CAUCHY))
    for case in cases
]


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize(("batch", "n", "dim", "masked", "cauchy"), REFERENCE_CASES)
def test_reference_case(batch, n, dim, masked, cauchy, precision):
    with torch.device("cuda"):
        workload = trimul(batch, n, dim, masked=masked, cauchy=cauchy)
    expected = workload.model(*workload.args)
    with matmul_precision(precision), fusepass.record() as report:
        result = torch.compile(workload.model, backend="fusepass")(*workload.args)
    assert forms(report) == ["outgoing, gate first"]
    for ours, theirs in zip(result.flatten().split(2**26), expected.flatten().split(2**26), strict=True):
        assert torch.allclose(ours, theirs, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_a_long_sum_is_as_accurate_as_eagers(precision):
    given = operands(1000, leading=())
    truth = reference({name: tensor.double() for name, tensor in given.items()})
    with matmul_precision(precision):
        assert relative_error(ops.trimul(**given), truth) <= 2 * relative_error(reference(given), truth) + 5e-6


@pytest.mark.gigabytes(30)
def test_offsets_past_32_bits():
    """x, the planes and the result all have more than 2³¹ elements, and the last batch must equal the first."""
    given = operands(513, 128, 128, BF16, leading=(1,))
    expected = ops.trimul(**given)
    assert relative_error(expected, reference(given)) < 2e-2
    result = ops.trimul(**given | {"x": given["x"].repeat(65, 1, 1, 1)})
    assert result.numel() > 2**31 and relative_error(result[-1:], expected) < 2e-3


def test_later_calls_follow_the_current_stream_and_give_the_same_bits():
    given = operands(200, 128, 128, BF16)
    expected, x, stream = ops.trimul(**given), torch.zeros_like(given["x"]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        result = ops.trimul(**given | {"x": x.copy_(given["x"])})
    stream.synchronize()
    assert torch.equal(result, expected)


def test_new_lengths_and_batches_build_only_pack_and_at_most_twice_more():
    def builds():
        return torch.tensor(
            [
                len(kernel.device_caches[torch.cuda.current_device()][0])
                for kernel in (fusepass_trimul_pack, fusepass_trimul_in_fwd, fusepass_trimul_out_fwd)
            ]
        )

    ops.trimul(**operands(20, dtype=BF16))
    before = builds()
    for n in range(2, 40):
        ops.trimul(**operands(n, dtype=BF16, leading=(1 + n % 3,)))
    assert (builds() - before <= torch.tensor([2, 0, 0])).all()


def peak(workload, backend):
    """Bytes beyond the inputs, with the results."""
    call = workload.step(torch.compile(workload.model, backend=backend))
    call()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def test_peak_memory_is_below_inductors():
    workload = lengths.alphafold(256)
    assert peak(workload, "fusepass") <= 3.1 * workload.args[0].nbytes < peak(workload, "inductor")


@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, None), (FP32, BF16)], ids=["bf16", "autocast"])
def test_training_takes_at_most_four_fifths_of_inductors_memory(dtype, autocast):
    with torch.device("cuda"):
        workload = trained(trimul(1, 384, 128, dtype=dtype, gate_last=True, masked=True), autocast)
    assert peak(workload, "fusepass") <= 0.8 * peak(workload, "inductor")


@pytest.mark.parametrize("n", [3000, 4096])
@pytest.mark.gigabytes(30)
def test_long_inputs_are_right_and_take_little_memory(n):
    workload = lengths.alphafold(n)
    with fusepass.record() as report:
        assert peak(workload, "fusepass") < 2.5 * workload.args[0].nbytes
    ours, eager = lengths.row_error(workload, torch.compile(workload.model, backend="fusepass")(*workload.args))
    assert forms(report) == ["outgoing, gate last"] and ours <= 2 * eager + FLOOR[BF16]


@pytest.mark.gigabytes(40)
def test_gradients_past_32_bits():
    """The gradient of the four projections has more than 2³¹ elements."""
    workload = trained(lengths.alphafold(2100))
    with fusepass.record() as report:
        assert lengths.gradient_error(workload, torch.compile(workload.model, backend="fusepass")) < 1e-2
    assert forms(report) == ["outgoing, gate last"]


def test_a_captured_training_step_sees_new_inputs_and_weights():
    workload, graph, stream = trained(lengths.alphafold(100)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    step = workload.step(torch.compile(workload.model, backend="fusepass"))
    torch.cuda.synchronize()
    with fusepass.record() as report, torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for tensor in (workload.args[0], *workload.model.parameters()):
            tensor.copy_(tensor.flip(-1))
        graph.replay()
        assert all(map(torch.equal, captured, step()))
    assert forms(report) == ["outgoing, gate last"]
