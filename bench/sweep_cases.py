"""The sweep's shapes: those that the size rules were fitted to, and others, drawn at random, that check them.

A name says all about its case, as `pattern/words-sizes`. The words that any case may have are `train`, `block` (see
`sweep_blocks.py`), `dynamic` for a symbolic length, and `fp32` or `tf32` in place of bf16.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from sweep_blocks import in_a_block
from torch import Tensor
from workloads import Workload
from workloads.attention import attention, gated_attention, sdpa_call
from workloads.conv1d import conv1d
from workloads.mlp import mlp
from workloads.segments import segments
from workloads.trimul import trained, trimul
from workloads.var_mean import Normalisation, Statistics, var_mean

_LENGTH_AT = {"trimul": 1, "attention": 2, "conv1d": 1, "segments": 0, "var_mean": 0, "mlp": 0}  # among a name's sizes


class Shape(NamedTuple):
    """A case's name, taken apart."""

    pattern: str
    words: tuple[str, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def named(name: str) -> "Shape":
        pattern, rest = name.split("/")
        *words, sizes = rest.split("-")
        return Shape(pattern, tuple(words), tuple(map(int, sizes.split("x"))))

    @property
    def precision(self) -> str:
        return "high" if "tf32" in self.words else "highest"

    def build(self) -> Workload:
        dtype = torch.float32 if {"fp32", "tf32"} & {*self.words} else torch.bfloat16
        workload = _BUILDERS[self.pattern](self, dtype, "train" in self.words)
        if "dynamic" in self.words:
            length = self.sizes[_LENGTH_AT[self.pattern]]
            for arg in workload.args:
                torch._dynamo.maybe_mark_dynamic(arg, [axis for axis, size in enumerate(arg.shape) if size == length])
        return in_a_block(self.pattern, workload) if "block" in self.words else workload


def _trimul(shape: Shape, dtype: torch.dtype, train: bool) -> Workload:
    """Batch × N × C, with H = C."""
    workload = trimul(*shape.sizes, shape.sizes[-1], dtype, gate_last=True, masked=True)
    return trained(workload) if train else workload


def _mlp(shape: Shape, dtype: torch.dtype, train: bool) -> Workload:
    """Tokens × C × H. It is SwiGLU, unless it says `gelu`."""
    workload = mlp(*shape.sizes, dtype, gated="gelu" not in shape.words)
    return trained(workload) if train else workload


def _attention(shape: Shape, dtype: torch.dtype, train: bool) -> Workload:
    """Batch × heads × keys × head size, and perhaps × queries. `triangle` has a key mask and a pair bias.

    `sdpa` is a call of scaled_dot_product_attention, and the next word is its mask. `gated` has its layers around
    it, and is rows × length × width.
    """
    if "gated" in shape.words:
        return gated_attention(*shape.sizes, dtype, columns="columns" in shape.words, train=train)
    words, (batch, heads, keys, dim, *queries) = shape.words, shape.sizes
    if "sdpa" in words:
        form = {"queries": 1 if "decode" in words else keys, "groups": 4 if "grouped" in words else 1}
        return sdpa_call(words[1], batch, heads, keys, dim, dtype, train=train, **form)
    mask = "causal" if "causal" in words else "keys" if {"masked", "triangle"} & {*words} else "none"
    form = {"queries": 1 if "decode" in words else next(iter(queries), None), "groups": 4 if "grouped" in words else 1}
    workload = attention(batch, heads, keys, dim, dtype, mask=mask, pair_bias="triangle" in words, train=train, **form)
    return replace(workload, model=_Textbook(0.1 * ("dropout" in words))) if "textbook" in words else workload


class _Textbook(torch.nn.Module):
    """Attention in a spelling that inductor turns into SDPA, also with a mask or with dropout."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        weights = (scores if mask is None else scores + mask).softmax(-1)
        return (torch.nn.functional.dropout(weights, self.dropout) if self.dropout else weights) @ v


def _conv1d(shape: Shape, dtype: torch.dtype, train: bool) -> Workload:
    """Batch × steps × channels × taps × a group's width, and perhaps × the dilation.

    It is causal with SiLU, and channels last, unless it says so. A `reordered` result has the other order.
    """
    words, (batch, length, channels, taps, group, *dilation) = shape.words, shape.sizes
    form = {"channels_last": "timewise" not in words, "reordered": "reordered" in words, "silu": "plain" not in words}
    form |= {"group": group, "dilation": next(iter(dilation), 1)}
    return conv1d(batch, length, channels, taps, train=train, dtype=dtype, **form)


def _segments(shape: Shape, dtype: torch.dtype, train: bool) -> Workload:
    """Rows × width, in four segments."""
    return segments(shape.words[0], *shape.sizes, train=train)


def _var_mean(shape: Shape, dtype: torch.dtype, train: bool) -> Workload:
    """The tensor's shape. `channels` keeps only the second axis, and `norm` normalises each row."""
    dims = {"rows": -1, "norm": -1, "columns": 0, "all": None, "channels": (0, 2, 3)}[shape.words[0]]
    return var_mean(shape.sizes, dims, dtype, Normalisation if "norm" in shape.words else Statistics, train)


_BUILDERS: dict[str, Callable[[Shape, torch.dtype, bool], Workload]] = {
    "trimul": _trimul,
    "attention": _attention,
    "conv1d": _conv1d,
    "segments": _segments,
    "var_mean": _var_mean,
    "mlp": _mlp,
}

_FITTED = {
    "trimul": {
        "train": "1x8x128 1x96x128 1x256x128 1x64x32 1x16x256 1x64x256 1x64x384 1x96x384",
        "train-fp32": "1x8x128 1x128x128 1x32x256",
        "train-block": "1x64x128",
        "": "1x8x128 1x32x128 1x128x128 1x384x128 1x16x32 16x16x64 1x16x192 1x46x256 1x16x384 1x68x384 1x32x512"
        " 1x128x512 1x64x768 1x136x768 1x182x1024 1x728x1024",
        "fp32": "1x16x128 1x192x128 1x16x256 1x64x256",
        "tf32": "1x32x128 1x96x128",
        "block": "1x16x128 1x96x128 1x16x256",
        "dynamic": "1x96x128",
    },
    "attention": {
        "plain-train": "1x8x16x64 8x12x128x64 32x12x160x64 4x8x1024x32 4x8x1024x48 64x16x180x128 2x16x2048x128"
        " 2x4x1024x256 4x8x4096x64x64 32x16x256x128 16x16x512x128 128x12x197x64"
        " 96x16x200x64x600",
        "causal-train": "1x4x32x64 4x8x256x128 2x4x1024x256 4x8x1024x256 12x16x768x128",
        "masked-train": "1x12x32x64 1x1x1024x64 4x12x512x64 1x2x512x128 2x8x1024x128 4x8x2048x256",
        "masked-train-grouped": "1x32x1024x128",
        "triangle-train": "16x4x16x32 2x4x256x32 128x4x128x32 4x8x512x128 8x8x512x128",
        "textbook-masked-train": "8x12x512x64 1x2x512x128 8x12x1024x96 8x16x1024x128 4x4x1024x256",
        "textbook-dropout-train": "8x12x512x64 4x16x2048x128 8x16x1001x128 48x12x512x64",
        "textbook-masked-dropout-train": "8x12x512x64",
        "plain-train-fp32": "1x4x32x32 1x2x512x64 2x8x512x64 4x8x1024x128",
        "causal-train-fp32": "2x8x512x128 2x8x2048x128",
        "plain-train-tf32": "2x8x512x64",
        "masked-train-tf32": "1x4x256x64 4x8x256x64",
        "triangle-train-tf32": "64x4x64x32",
        "causal-train-block": "1x4x64x64",
        "plain-train-block": "8x12x256x64",
        "plain-train-dynamic": "4x8x1024x64",
        "causal-train-dynamic": "4x8x2048x256",
        "plain": "1x8x16x64 64x12x160x64 2x8x512x64 2x4x768x128 256x16x180x128 4x8x2048x32 4x8x1024x40 2x16x2048x128"
        " 2x4x1024x256 4x8x77x64x4096 4x8x77x160x1024 8x8x77x40x4096 8x8x160x64x4096 8x8x64x40x4096 8x8x64x80x4096"
        " 8x8x16x128x4096 8x8x64x160x4096 256x12x128x64",
        "causal": "1x4x32x64 1x16x1024x128",
        "masked": "1x12x32x64 4x12x512x64 1x2x512x128 1x4x256x256 2x4x1024x256 4x4x1024x256",
        "textbook-masked": "8x12x512x64 8x12x1024x96 8x16x1024x128 16x16x512x128 4x4x1024x256 8x8x77x64x4096",
        "triangle": "16x4x16x32 256x4x256x32",
        "decode": "1x8x64x64 1x8x480x128 16x32x384x128",
        "decode-masked": "1x8x256x128 1x8x480x64 1x8x250x256 32x16x1024x64",
        "decode-masked-grouped": "1x32x2048x128",
        "plain-fp32": "1x4x32x32 2x8x128x64 1x2x448x64 1x4x120x128 2x8x512x128 2x8x1024x64",
        "decode-masked-fp32": "1x8x60x64 1x8x400x128 1x8x1024x128",
        "plain-tf32": "2x8x512x64",
        "masked-tf32": "4x8x256x64 4x8x256x128",
        "causal-block": "1x4x64x64",
        "plain-block": "1x12x197x64",
        "plain-dynamic": "2x16x2048x128 16x16x512x64 4x8x1024x64 4x16x2048x64",
        "decode-dynamic": "8x32x1024x128",
        "gated-train": "16x16x128 96x96x128 256x256x128 128x128x64 64x256x256",
        "gated-columns-train": "256x256x128",
        "gated-train-fp32": "128x128x128",
        "gated": "16x16x128 96x96x128 384x384x128 128x128x64 8x32x256 128x256x256",
        "gated-columns": "384x384x128 128x256x256",
        "gated-fp32": "32x32x128 192x192x128 64x128x256",
        "gated-tf32": "192x192x128",
        "sdpa-dense-train": "1x12x64x64 8x12x256x64 2x8x1024x128 2x8x2048x256",
        "sdpa-padded-train": "8x12x512x64 4x16x1024x128",
        "sdpa-bias-train": "4x8x128x64 2x8x1024x128",
        "sdpa-plain-train-fp32": "2x8x128x64 4x8x1024x64 4x8x1024x128 8x8x1024x128",
        "sdpa-plain-train": "128x12x197x64 48x12x512x64 16x16x512x128",
        "sdpa-causal-train-grouped": "16x32x256x128",
        "sdpa-causal-train": "8x12x2048x64 32x12x768x64 32x16x256x128",
        "sdpa-dense": "1x12x64x64 8x12x256x64 2x8x1024x128 2x8x2048x256",
        "sdpa-padded": "1x12x128x64 8x12x512x64 4x16x2048x80 4x16x2048x128",
        "sdpa-bias": "4x8x128x64 2x16x2048x128",
        "sdpa-plain-fp32": "1x4x64x32 4x12x197x64 4x8x1024x128",
        "sdpa-padded-fp32": "8x12x128x64",
        "sdpa-causal": "2x32x4096x64",
        "sdpa-padded-decode": "1x8x256x64 16x32x1024x128",
        "sdpa-padded-decode-grouped": "1x32x4096x128",
        "sdpa-padded-dynamic": "8x12x500x64",
    },
    "mlp": {
        "train": "1024x128x512 16384x128x512 147456x128x512 65536x64x256 65536x256x1024",
        "gelu-train": "100352x96x384",
        "train-tf32": "65536x128x512",
        "train-fp32": "65536x128x512",
        "": "256x128x512 4096x128x512 16384x128x512 262144x128x512 8192x64x256 4096x256x1024 65536x256x1024"
        " 256x2048x8192 1152x2048x8192 5760x384x1536 7552x768x1152 1280x4096x14336 16384x2048x8192",
        "gelu": "3136x96x384 100352x96x384 25088x192x768 4096x768x3072 17024x768x3072 12800x1024x4096 4352x3072x12288",
        "tf32": "4096x128x512 65536x128x512",
        "fp32": "4096x128x512 65536x128x512 65536x256x1024",
        "dynamic": "65536x128x512 8192x1024x4096",
    },
    "conv1d": {
        "train": "1x16x64x4x1 2x512x1536x4x1 8x2048x2048x4x1 4x512x512x15x4 4x2048x2048x4x1x3",
        "train-plain-timewise": "1x64x256x31x1 512x5x256x3x1 8x1024x512x31x8 8x4096x512x3x1x2 8x4096x512x3x1x64"
        " 8x4096x512x7x4x3",
        "train-reordered": "4x2048x2048x4x1 4x2048x2048x4x1x2",
        "train-plain-timewise-reordered": "8x4096x512x3x1 8x4096x512x3x1x16 8x2048x1024x31x8",
        "train-timewise-fp32": "2x256x256x4x1",
        "train-block": "1x128x256x4x1",
        "": "1x16x64x4x1 1x128x1536x4x1 8x2048x2048x4x1 256x8x1024x4x1 4x16384x8x7x1 1x128x256x15x8 4x2048x2048x4x1x3",
        "plain-timewise": "1x16x64x3x1 512x5x256x3x1 1x64x256x31x1 16x256x512x3x1 8x1024x512x31x8 8x4096x512x3x1x2"
        " 8x4096x512x3x1x64 8x4096x512x7x4x3",
        "plain-timewise-fp32": "8x4096x512x3x1x8",
        "reordered": "4x2048x2048x4x1 4x2048x2048x4x1x2 1x128x256x4x1x2",
        "plain-reordered": "8x2048x1024x31x8 8x2048x1024x17x8",
        "plain-timewise-reordered": "8x4096x512x3x1 8x4096x512x3x1x16 8x2048x1024x31x8 8x2048x1024x9x8 8x2048x1024x7x8",
        "plain-fp32": "4x512x512x31x1",
        "block": "1x32x256x4x1 4x1024x1024x4x1",
        "dynamic": "2x512x1536x4x1",
    },
    "segments": {
        "norm-train": "64x256 8192x3072",
        "gathered-train": "64x256 2048x1024 16384x3072",
        "gathered-train-block": "1024x1024",
        "modulate": "64x256 8192x3072 49152x3072",
        "gate": "64x256 2048x1024",
        "norm": "64x256 16384x3072",
        "gathered": "64x256 2048x1024 16384x3072 24576x3072",
        "gathered-block": "64x256 8192x3072",
        "indexed-block": "64x256 4096x1024 32768x1152",
        "indexed-train": "64x256 2048x1024",
        "joined-block": "64x256",
        "joined-train": "64x256 2048x1024",
    },
    "var_mean": {
        "rows-train": "64x256 16384x4096 65536x4096",
        "rows-train-block": "32768x4096 65536x4096",
        "rows": "64x256 4096x4096 32768x4096 131072x1023",
        "rows-fp32": "131072x1023",
        "columns-fp32": "2048x2048 65536x2048",
        "channels": "128x256x56x56 2048x1024x7x7",
        "all-fp32": "1048576 134217728",
        "norm": "1024x131072",
        "rows-block": "1024x1024 16384x4096 24576x4096 524288x256",
        "columns-block": "24576x4096",
        "rows-dynamic": "32768x4096",
    },
}


def _name(pattern: str, words: list[str], sizes: str) -> str:
    return f"{pattern}/{'-'.join([*filter(None, words), sizes])}"


class _Draw(random.Random):
    """Draws the names of cases."""

    def size(self, least: int, most: int, step: int = 1) -> int:
        return round(math.exp(self.uniform(math.log(least), math.log(most))) / step) * step

    def name(
        self, pattern: str, forms: str, *sizes: int, dtypes: tuple[str, ...] = ("", "", "", "fp32", "tf32")
    ) -> str:
        words = [self.choice(forms.split("|")), self.choice(["", "train"]), self.choice(dtypes)]
        return _name(pattern, words, "x".join(map(str, sizes)))


def _drawn(draw: _Draw) -> Iterator[str]:
    """The name of a random case for each pattern but mlp."""
    size, name, pick, no_tf32 = draw.size, draw.name, draw.choice, ("", "", "fp32")
    yield name("trimul", "||block", pick([1, 1, 2]), size(12, 320), pick([64, 128, 128, 192, 256, 320]))
    heads = size(1, 16), pick([4, 8, 12]), size(24, 1536), pick([32, 48, 64, 64, 96, 128, 192])
    forms = "plain|causal|masked|textbook-masked|triangle|plain-block|causal-block|decode-masked"
    yield name("attention", forms, *heads)
    signal = size(1, 16), size(12, 4096), size(64, 2048, 64), pick([3, 5, 7, 15]), pick([1, 1, 1, 2, 4])
    yield name("conv1d", "|timewise|plain|plain-timewise|block", *signal, dtypes=no_tf32)
    yield name("segments", "norm|gathered|gathered-block", size(32, 32768), size(256, 4096, 128), dtypes=("",))
    yield name("var_mean", "rows|columns|rows-block", size(24576, 98304), size(1536, 6144, 8), dtypes=no_tf32)


def _drawn_mlp(draw: _Draw) -> str:
    width = draw.choice([64, 96, 128, 128, 192, 256])
    return draw.name("mlp", "|gelu", draw.size(4096, 262144), width, width * draw.choice([2, 4]))


def _held_out(seed: int) -> list[str]:
    draw = _Draw(seed)
    return [name for _ in range(6) for name in _drawn(draw)] + [_drawn_mlp(draw) for _ in range(6)]


FITTED = [
    _name(pattern, [words], sizes)
    for pattern, forms in _FITTED.items()
    for words, line in forms.items()
    for sizes in line.split()
]
HELD_OUT = _held_out(seed=1)  # once a rule has been changed for one of these, it is fitted: take another seed
