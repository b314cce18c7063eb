"""Calls that the shadow trace cannot run or see into, and what they do to a site's operand."""

import subprocess

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from helpers.support import DEVICE, check, check_training, rewritten, through_inductor
from torch.utils import cpp_extension
from torch.utils.checkpoint import checkpoint

from fusepass.graph.refusal import FallbackWarning


def function(forward=torch.neg, backward=torch.neg, traced=True):
    """A custom function that applies these to x, on the side."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x)
            return y + forward(x).sum()

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient + backward(*ctx.saved_tensors).sum() * 0

    if not traced:
        torch.compiler.allow_in_graph(Function)
    return lambda x, y: Function.apply(x, y)


def library_op(name, backward):
    @torch.library.custom_op(f"effects::{name}", mutates_args=())
    def op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return y + x.sum()

    op.register_fake(lambda x, y: torch.empty_like(y))
    op.register_autograd(
        lambda ctx, gradient: (None, gradient + backward(*ctx.saved_tensors).sum() * 0),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    return lambda x, y: op(x, y)


@torch.compiler.allow_in_graph
def without_a_result(x):
    x.data.neg_()


def in_a_list(x):
    torch._foreach_neg_([x])
    return x


def as_statistics(x):
    flat = x.view(-1)
    return F.batch_norm(torch.stack([flat, flat.sin()]), flat, torch.ones_like(flat), training=True)


@triton.jit
def _negate(source, target, count):
    at = tl.arange(0, 128)
    tl.store(target + at, -tl.load(source + at, at < count), at < count)


def launch(source, target):
    if source.dtype == torch.float64:
        return target.copy_(-source)
    _negate[(1,)](source, target, source.numel())
    return target


def before_the_sum(call):
    def node(x, y):
        call(x)
        return y + x.sum()

    return node


def on_the_gpu(node):
    return pytest.param(node, marks=pytest.mark.gpu)


WRITERS = {
    "a function": function(forward=lambda x: x.neg_()),
    "a function, through data": function(forward=lambda x: x.data.neg_()),
    "a function, in a list": function(forward=in_a_list),
    "a function, as statistics": function(forward=as_statistics),
    "a function's backward": function(backward=lambda x: x.data.neg_()),
    "an untraced function's backward": function(backward=lambda x: x.neg_(), traced=False),
    "a backward in an untraced call": torch.compiler.allow_in_graph(function(backward=lambda x: x.data.neg_())),
    "a library op's backward": library_op("writes", lambda x: x.data.neg_()),
    "a checkpoint": lambda x, y: y + checkpoint(lambda x: x[1:].neg_().sum(), x, use_reentrant=False),
    "vmap": before_the_sum(torch.vmap(lambda row: row.neg_())),
    "a call without a result": before_the_sum(without_a_result),
    "a kernel": on_the_gpu(before_the_sum(lambda x: launch(x * 2, x))),
    "a kernel in a function": on_the_gpu(function(forward=lambda x: launch(x * 2, x))),
}
READERS = {
    "a function": function(),
    "an untraced function": function(traced=False),
    "a library op": library_op("reads", torch.neg),
    "a checkpoint": lambda x, y: checkpoint(lambda x, y: y + x.sum(), x, y, use_reentrant=False),
    "a branch": lambda x, y: y + torch.cond(y.sum() > 0, torch.sin, torch.cos, (x,)).sum(),
    "vmap": before_the_sum(torch.vmap(torch.neg)),
    "a kernel": on_the_gpu(lambda x, y: y + launch(x, torch.empty_like(x)).sum()),
    "a kernel in a function": on_the_gpu(function(forward=lambda x: launch(x, torch.empty_like(x)))),
}


def tensors():
    return torch.randn(2, 4, 9, device=DEVICE), torch.randn(4, 1, 3, device=DEVICE, requires_grad=True)


def gathered(node, prepare=torch.sin):
    """Eager saves the rows that it gathers, and the fused op would save their table."""
    index = torch.arange(9, device=DEVICE) % 4

    def program(table, u):
        table = prepare(table)
        return node(table, (u.sin() + u * table[index]).cos())

    return program, torch.randn(4, 8, device=DEVICE), torch.randn(9, 8, device=DEVICE, requires_grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [rewritten, through_inductor])
@pytest.mark.parametrize("node", WRITERS.values(), ids=WRITERS)
def test_a_convolution_keeps_the_padded_copy(node, compiler):
    def program(x, weight):
        x = x + 1
        return node(x, F.conv1d(F.pad(x, (2, 0)), weight, groups=4))

    assert len(check_training(program, *tensors(), compiler=compiler).fused) == 1


@pytest.mark.parametrize("node", WRITERS.values(), ids=WRITERS)
def test_a_site_declines_if_its_operand_is_written(node):
    report = check_training(*gathered(node))
    assert not report.fused and any("overwritten" in site.reason for site in report.declined)


@pytest.mark.parametrize("node", READERS.values(), ids=READERS)
def test_it_fuses_if_its_operand_is_only_read(node):
    assert len(check_training(*gathered(node)).fused) == 1


IN_CPP = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
using namespace torch::autograd;

struct Add : Function<Add> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x, at::Tensor y, bool writes) {
    ctx->save_for_backward({x});
    ctx->saved_data["writes"] = writes;
    return y.add(1);
  }
  static variable_list backward(AutogradContext* ctx, variable_list gradients) {
    auto x = ctx->get_saved_variables()[0];
    auto negated = ctx->saved_data["writes"].toBool() ? x.neg_() : x.neg();
    return {{}, gradients[0].add(negated.sum(), 0), {}};
  }
};

TORCH_LIBRARY(effects_in_cpp, library) {
  library.def("add", [](at::Tensor x, at::Tensor y, bool writes) { return Add::apply(x, y, writes); });
}
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_backward_in_cpp(tmp_path):
    (source := tmp_path / "add.cpp").write_text(IN_CPP)
    headers, library = [f"-I{path}" for path in cpp_extension.include_paths()], tmp_path / "add.so"
    linked = [f"-L{cpp_extension.TORCH_LIB_PATH}", "-ltorch_cpu", "-lc10"]
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", *headers, source, *linked, "-o", library], check=True)
    torch.ops.load_library(library)
    add = torch.ops.effects_in_cpp.add
    assert len(check_training(*gathered(lambda x, y: add(x, y, False))).fused) == 1
    report = check_training(*gathered(lambda x, y: add(x, y, True)))
    assert not report.fused and any("overwritten" in site.reason for site in report.declined)


@pytest.mark.parametrize("name", ["a function", "a checkpoint", "a branch"])
def test_a_body_may_read_an_operand_that_was_built_in_place(name):
    assert len(check_training(*gathered(READERS[name], lambda table: table.sin().neg_())).fused) == 1


@pytest.mark.parametrize("name", ["a function", "a checkpoint", "vmap", "a call without a result"])
def test_a_site_after_the_write_fuses(name):
    def prepare(table):
        table = table.sin()
        WRITERS[name](table, table.sum())
        return table

    assert len(check_training(*gathered(lambda table, y: y, prepare)).fused) == 1


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo rejects the program")
@pytest.mark.parametrize("call", ["first", "second"])
def test_each_call_of_a_region_writes_its_own_argument(call):
    region = torch.compiler.nested_compile_region(function(backward=lambda x: x.neg_()))

    def node(x, y):
        first, second = (x, x * 2) if call == "first" else (x * 2, x)
        return region(second, region(first, y))

    report = check_training(*gathered(node))
    assert not report.fused and any("overwritten" in site.reason for site in report.declined)


def moments(x):
    return x.var(-1) + x.mean(-1)


@torch.compiler.allow_in_graph
def add_into(buffer, x):
    buffer.add_(x)


FILLERS = {
    "vmap": torch.vmap(lambda row, values: row.copy_(values)),
    "a checkpoint": lambda buffer, x: checkpoint(lambda b, x: b.add_(x).sum(), buffer, x, use_reentrant=False),
    "a call without a result": add_into,
    "through a view": lambda buffer, x: add_into(buffer[1:], x[1:]),
}


@pytest.mark.parametrize("fill", FILLERS.values(), ids=FILLERS)
def test_a_write_may_give_a_tensor_its_history(fill):
    def program(x):
        buffer = torch.zeros_like(x)
        fill(buffer, x)
        return moments(buffer.sin()) + x.sum(-1)

    assert len(check_training(program, torch.randn(2, 4, 9, device=DEVICE, requires_grad=True)).fused) == 1


MAKERS = {"a checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False), "vmap": torch.vmap(torch.sin)}
RESHAPES = {"unsqueeze_": lambda x: x.unsqueeze_(0), "transpose_": lambda x: x.transpose_(1, 2)}


@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_an_opaque_result_may_be_reshaped_in_place(make, reshape):
    def program(x):
        y = make(x)
        before = moments(y * 2), moments(y)
        reshape(y)
        return before, moments(y * 3), moments(y)

    assert len(check(program, torch.randn(2, 4, 9, device=DEVICE)).fused) == 2


def test_a_checkpoint_may_read_a_tensor_that_is_reshaped_later():
    def program(x):
        y = x.sin()
        return checkpoint(lambda y: moments(y) + moments(y * 2), y, use_reentrant=False), y.unsqueeze_(0)

    assert len(check(program, torch.randn(2, 4, 9, device=DEVICE)).fused) == 1


def test_multi_head_attention_may_have_its_result_reshaped_in_place():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(16, 2)

        def forward(self, x):
            x = x.sin()
            y = self.attention(x, x, x)[0]
            return moments(y.unsqueeze_(0) * 2), x.unsqueeze_(0)

    assert len(check(Model().to(DEVICE), torch.randn(5, 2, 16, device=DEVICE), mode=torch.no_grad).fused) == 1


@pytest.mark.slow
def test_a_function_that_reshapes_its_input_leaves_the_graph_to_inductor():
    node = function(backward=lambda x: x.unsqueeze_(0))
    with pytest.warns(FallbackWarning, match="reshapes its input"):
        report = check_training(*gathered(lambda table, y: moments(node(table, y))), compiler=through_inductor)
    assert not report.fused
