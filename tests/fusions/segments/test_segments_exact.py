"""The arithmetic of inline sites: inductor fuses it, and it keeps eager's bits."""

import itertools

import pytest
import torch
from helpers.support import BF16, DEVICE, FP16, FP32, assert_same_bits
from torch._functorch.partitioners import get_default_op_list
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusepass.ops._exact import exact


def test_inductor_takes_it_for_an_elementwise_op_of_its_own():
    def model(x, table):
        return (exact("mul", [x * x, exact("increment", [table.expand_as(x)], BF16)], BF16) * x,)

    with FakeTensorMode() as mode:
        tensors = torch.empty(4, 8, dtype=BF16, device="cuda"), torch.empty(8, device="cuda")
        module = make_fx(model)(*tensors)
        lowered = GraphLowering(module, tensors)
        with V.set_graph_handler(lowered), V.set_fake_mode(mode):
            lowered.run(*tensors)
            (kernel,) = lowered.operations
            code = kernel.data.inner_fn_str()
    assert code.count("fma.rn.f32") == code.count("fma.rn.bf16") == 1
    ours = module.graph.find_nodes(op="call_function", target=torch.ops.fusepass.exact.default)
    assert all(map(get_default_op_list().is_recomputable, ours))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_random_bit_patterns_and_special_values(dtype):
    def ours(a, b, c):
        results = [exact("increment", [a], dtype), exact("add", [a * c, b], dtype), exact("mul", [a, b], dtype) + c]
        narrowed = exact("cast", [a], FP16), exact("cast", [a], BF16)
        return *results, exact("fma", [a, b, c], dtype), *narrowed, exact("mul", narrowed, FP32)

    def eager(a, b, c):
        return a + 1, a * c + b, a * b + c, torch.addcmul(c, a, b), a.half(), a.bfloat16(), a.half() * a.bfloat16()

    info = torch.finfo(dtype)
    special = [0.0, 1.0, info.max, info.tiny, info.tiny * info.eps, torch.inf, torch.nan]
    triples = torch.tensor([*itertools.product([*special, *(-value for value in special)], repeat=3)], dtype=dtype)
    random = torch.randint(256, (2**22, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    tensors = torch.cat([triples, random]).to(DEVICE).T.contiguous().unbind()
    for result, expected in zip(torch.compile(ours)(*tensors), eager(*tensors), strict=True):
        assert_same_bits(result, expected)
