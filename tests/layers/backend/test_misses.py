"""What plain torch.compile says of a known model whose own kernels, chunks or extensions hide its sites."""

import zlib

import pytest
import torch
from torch import nn

import fusepass
from fusepass.backend.blocks.switches import REGISTERED, Switches, full_name


def attend(q, k):
    return (q @ k.mT).softmax(-1) @ k


@torch.library.custom_op("vendor::attention", mutates_args=())
def library_kernel(x: torch.Tensor) -> torch.Tensor:
    return attend(x, x)


library_kernel.register_fake(torch.empty_like)
hidden_kernel = torch.compiler.disable(attend)


class Wrapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return library_kernel(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Extension(Wrapped):
    @staticmethod
    def forward(ctx, x):
        return x + zlib.crc32(b"")  # a function in C that Dynamo does not know


class Norm(nn.Module):
    def forward(self, x):
        return Extension.apply(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.norm = nn.Linear(8, 8), Norm()

    def forward(self, x, path):
        q = self.q(x)
        if path == "chunks":
            return torch.cat([attend(rows, x) for rows in q.split(2, -2)], -2)
        if path == "library":
            return library_kernel(q)
        if path == "function":
            return Wrapped.apply(q)
        if path == "hidden":
            return hidden_kernel(q, x)
        if path == "print":
            print(end="")
        return attend(self.norm(q) if path == "norm" else q, x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Attention(), Attention()

    def forward(self, x, path):
        return self.second(self.first(self.first(x + 1, path), path), path)


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setitem(REGISTERED, full_name(Attention), Switches({"path": "plain"}, needs={"attention": 1}))
    monkeypatch.setitem(REGISTERED, full_name(Norm), Switches(attributes={"forward": lambda _, x: x}, is_block=False))


def reasons(model, path):
    with torch.enable_grad():
        return {site.reason for site in fusepass.explain(model, torch.randn(2, 6, 8), path).declined}


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("model", [pytest.param(Model, marks=pytest.mark.slow), Attention])
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("chunks", "Attention loops over chunks"),
        ("library", "Attention calls the model's own kernel `vendor.attention`"),
        ("function", "Attention calls the model's own kernel `vendor.attention`"),
        ("hidden", "Attention calls the model's own kernel, at which the graph breaks"),
        ("norm", "Norm calls an extension"),
    ],
)
def test_each_miss_has_its_cause_and_the_remedy(listed, model, path, cause):
    (reason,) = reasons(model(), path)
    assert reason.startswith(cause) and "fusepass.compile_blocks" in reason


@pytest.mark.parametrize("path", ["plain", "print"])
def test_other_code_has_no_such_row(listed, path):
    assert not reasons(Model(), path)


def test_a_class_that_is_not_listed_has_none():
    assert not reasons(Model(), "chunks")


def test_the_remedy_works(listed):
    report = fusepass.explain(fusepass.compile_blocks(Model()), torch.randn(2, 6, 8), "chunks")
    assert report.fused and not report.declined
