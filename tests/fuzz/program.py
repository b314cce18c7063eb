"""A program as text, small enough to read and to keep as a test."""

import linecache
import math
import re
import textwrap
import zlib
from dataclasses import MISSING, dataclass, fields

import torch
import torch.nn.functional as F
from helpers.layouts import laid_out
from helpers.support import DEVICE
from torch.nn.attention import SDPBackend, sdpa_kernel

LENGTHS = "BNLQK"  # the sizes that a dynamic program's second call changes


class Reversed(torch.autograd.Function):
    """The identity, with another gradient."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Negating(torch.autograd.Function):
    """It overwrites its argument, and does not tell autograd."""

    @staticmethod
    def forward(ctx, x):
        return x.neg_().sum()

    @staticmethod
    def backward(ctx, gradient):
        return None


@torch.library.custom_op("fuzz::negate_", mutates_args=["x"])
def negate_(x: torch.Tensor) -> None:
    x.neg_()


def sdpa(*arguments, **settings):
    """In eager it has the math backend's values, from which the others differ in corners, and the default's layout."""
    if any(0 in x.shape[-3:-2] for x in arguments[:3]):
        raise ValueError("without heads, torch's CPU kernel divides by zero and ends the process")
    result = F.scaled_dot_product_attention(*arguments, **settings)
    if torch.compiler.is_compiling():
        return result
    with sdpa_kernel(SDPBackend.MATH):
        return torch.empty_like(result).copy_(F.scaled_dot_product_attention(*arguments, **settings))


_NAMES = {"torch": torch, "F": F, "math": math, "Reversed": Reversed, "negate_": torch.ops.fuzz.negate_}
_NAMES |= {"Negating": Negating, "forward_ad": torch.autograd.forward_ad}
_NAMES |= {"sdpa": sdpa, "sdpa_kernel": sdpa_kernel, "SDPBackend": SDPBackend}


@dataclass(frozen=True)
class Program:
    """`inputs` are like "x: B L 2*C | shifted float32; w: C 3 | weight". `_values` and `layouts` have the words."""

    pattern: str
    sizes: str  # like "B=2 L=9"
    inputs: str
    body: str
    dtype: str = "float32"
    gradients: str = ""  # their layout, if it trains
    modes: str = ""  # any of: dynamic, autocast, inductor, tangents, large, sdpa (which lowers to it at any size)
    edit: str = ""  # its kind. Without one, the program must fuse

    def __repr__(self):
        given = [(f.name, getattr(self, f.name)) for f in fields(self) if f.default is MISSING or self._differs(f)]
        body = '"""\n' + textwrap.indent(self.text, " " * 8) + '\n        """'
        words = (f"    {name}={body if name == 'body' else repr(value)},\n" for name, value in given)
        return f"Program(\n{''.join(words)})"

    def _differs(self, field):
        return getattr(self, field.name) != field.default

    @property
    def text(self):
        return textwrap.dedent(self.body).strip()

    @property
    def specs(self):
        """Each input's sizes and words, by its name."""
        parts = (re.fullmatch(r"\s*(\w+):([^|]*)\|?(.*)", spec).groups() for spec in self.inputs.split(";"))
        return {name: (shape.split(), words.split()) for name, shape, words in parts}

    def numbers(self, growth=0):
        pairs = (size.split("=") for size in self.sizes.split())
        return {letter: int(size) + growth * (letter in LENGTHS) for letter, size in pairs}

    def function(self, **names):
        """The body reads its sizes from the inputs, where one has them, so that they can be symbolic."""
        places = {size: f"{name}.shape[{n}]" for name, spec in self.specs.items() for n, size in enumerate(spec[0])}
        used = [letter for letter in self.numbers() if letter in places and re.search(rf"\b{letter}\b", self.text)]
        lines = [*(f"{letter} = {places[letter]}" for letter in used), *self.text.splitlines()]
        source = f"def program({', '.join(self.specs)}):\n" + "".join(f"    {line}\n" for line in lines)
        path, scope = f"<program {zlib.crc32(source.encode())}>", _NAMES | self.numbers() | names
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        exec(compile(source, path, "exec"), scope)
        return scope["program"]

    @torch.enable_grad()  # a view that is made without could not be written in training
    def arguments(self, seed=0, growth=0, wide=False):
        """New tensors, by name. `wide` ones hold the same numbers in float64."""
        draw, numbers, tensors = torch.Generator().manual_seed(seed), self.numbers(growth), {}
        for name, (sizes, words) in self.specs.items():
            if "twin" in words:  # another view of the input that stands in place of its sizes
                tensors[name] = tensors[sizes[0]].transpose(0, -1)
                continue
            values = _values([eval(size, {}, numbers) for size in sizes], words, draw, numbers)
            if values.is_floating_point():
                values = values.to(getattr(torch, next((w for w in words if "float" in w), self.dtype)))
                values = values.double() if wide else values
            tensors[name] = laid_out(values.to("cpu" if "host" in words else DEVICE), *words)
        return tensors


def _values(shape, words, draw, numbers):
    if "added" in words:
        return torch.where(_values(shape, set(words) - {"added"}, draw, numbers), 0.0, -math.inf)
    if "gaps" in words:  # some rows are wholly masked
        return (torch.rand(shape, generator=draw) > 0.3) & (torch.rand([*shape[:-1], 1], generator=draw) > 0.25)
    if "blocks" in words:  # each matrix keeps its first keys, or its last
        before = torch.arange(shape[-1]) < torch.randint(shape[-1] + 1, [*shape[:-2], 1, 1], generator=draw)
        return (before ^ (torch.rand([*shape[:-2], 1, 1], generator=draw) > 0.5)).expand(shape)
    if "keep" in words:  # no row is wholly masked
        return (torch.rand(shape, generator=draw) > 0.3) | (torch.arange(shape[-1]) == 0)
    if "index" in words:
        return torch.randint(numbers["T"], shape, generator=draw)
    if "fraction" in words:
        return torch.rand(shape, generator=draw) + 0.5
    values = torch.randn(shape, generator=draw)
    return values * shape[-1] ** -0.5 if "weight" in words else values + 30 * ("far" in words)
