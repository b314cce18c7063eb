"""Attention as models write it out or call it, with inputs on the default device."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads import Workload


class Attention(nn.Module):
    """softmax(q · kᵀ · scale + biases) · v, perhaps causal and with grouped heads."""

    def __init__(self, scale: float, causal: bool = False) -> None:
        super().__init__()
        self.scale, self.causal = scale, causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
        if k.shape[1] < q.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.transpose(-1, -2)
        scores = scores if self.scale == 1 else scores * self.scale
        for bias in biases:
            scores = scores + bias
        if self.causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(future, -math.inf)
        return scores.softmax(-1) @ v


def attention(
    batch: int,
    heads: int,
    length: int,
    dim: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    queries: int | None = None,
    groups: int = 1,
    mask: str = "none",
    pair_bias: bool = False,
    scaled: bool = True,
    train: bool = False,
) -> Workload:
    """Attention on random inputs, with SDPA or FlexAttention as its peer.

    `mask` is "none", "causal", "causal data" (the same, but as an input) or "keys" (a tenth of them, at random).
    """
    queries = queries or length
    randn = partial(torch.randn, dtype=dtype, requires_grad=train)
    q, k, v = randn(batch, heads, queries, dim), *(randn(batch, heads // groups, length, dim) for _ in range(2))
    biases = []
    if mask == "keys":
        biases.append(-1e9 * (torch.rand(batch, 1, 1, length) < 0.1).to(dtype))
    elif mask == "causal data":
        biases.append(torch.full((batch, 1, queries, length), torch.finfo(dtype).min, dtype=dtype).triu(1))
    if pair_bias:
        biases.append(randn(1, heads, queries, length))
    model = Attention(dim**-0.5 if scaled else 1.0, mask == "causal")
    flops = 4 * batch * heads * queries * length * dim * (3.5 if train else 1) / (2 if "causal" in mask else 1)
    least_bytes = (2 * q.nbytes + 2 * k.nbytes + sum(bias.nbytes for bias in biases)) * (3 if train else 1)
    peers: dict[str, Callable[..., Tensor]] = {"flex": _flex()} if len(biases) == 2 else {"sdpa": partial(_sdpa, model)}
    return Workload(model, (q, k, v, *biases), least_bytes, int(flops), peers)


class GatedAttention(nn.Module):
    """AlphaFold's attention along the rows of x, or its columns, from norm to residual, in heads of 32."""

    def __init__(self, width: int, pair_bias: bool, columns: bool) -> None:
        super().__init__()
        self.norm, self.columns = nn.LayerNorm(width), columns
        self.q, self.k, self.v, self.gate, self.out = (nn.Linear(width, width, bias=False) for _ in range(5))
        self.bias = nn.Linear(width, width // 32, bias=False) if pair_bias else None

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        z = self.norm(x.transpose(0, 1) if self.columns else x)
        q, k, v = (layer(z).unflatten(-1, (-1, 32)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        scores = q * 32**-0.5 @ k.mT + 1e9 * ((mask.mT if self.columns else mask)[:, None, None] - 1)
        scores = scores + self.bias(z).permute(2, 0, 1) if self.bias else scores
        update = self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2) * self.gate(z).sigmoid())
        return x + (update.transpose(0, 1) if self.columns else update)


def gated_attention(rows: int, length: int, width: int, dtype: torch.dtype, *, columns: bool, train: bool) -> Workload:
    """Triangle attention if x is square, and otherwise an MSA's, without a pair bias."""
    model = GatedAttention(width, rows == length, columns).to(dtype)
    x, mask = torch.randn(rows, length, width, dtype=dtype, requires_grad=train), torch.ones(rows, length, dtype=dtype)
    flops = x.numel() * (10 * width + 4 * (rows if columns else length)) * (3 if train else 1)
    return Workload(model, (x, mask), x.nbytes * (5 if train else 2), flops, trains_parameters=train)


class SdpaCall(nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal, enable_gqa=k.size(1) < q.size(1))


def sdpa_call(
    mask: str,
    batch: int,
    heads: int,
    length: int,
    dim: int,
    dtype: torch.dtype,
    *,
    queries: int,
    groups: int,
    train: bool,
) -> Workload:
    """A call of SDPA on random inputs. Its masks remove little, which is the hardest case for our kernels.

    `mask` is "plain", "causal", "padded" (the last sixteenth of the keys), "dense" (the same, for each query) or
    "bias" (for each head).
    """
    plain = attention(batch, heads, length, dim, dtype, queries=queries, groups=groups, train=train)
    keep = (torch.arange(length) < length - length // 16).repeat(batch, 1, queries if mask == "dense" else 1, 1)
    masks = [keep] if mask in ("padded", "dense") else []
    masks += [torch.randn(1, heads, queries, length, dtype=dtype, requires_grad=train)] if mask == "bias" else []
    return replace(plain, model=SdpaCall(mask == "causal"), args=(*plain.args, *masks), peers={})


def masked_call(mask: str, batch: int, heads: int, length: int, dim: int, *, train: bool = False) -> Workload:
    """A causal call of SDPA with a dense mask, as transformers makes it. The peer is Flex with its block mask ready.

    `mask` is "padded" (rows with none to three quarters of padding), "window" (512 keys) or "packed" (700 tokens each).
    """
    from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

    ends = torch.linspace(length, length // 4, batch).long()
    also = {
        "padded": lambda row, query, key: key < ends[row],
        "window": lambda row, query, key: query - key < 512,
        "packed": lambda row, query, key: query // 700 == key // 700,
    }[mask]

    def keeps(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & also(row, query, key)

    sizes = batch, 1, length, length, ends.device
    keep, blocks = create_mask(keeps, *sizes).contiguous(), create_block_mask(keeps, *sizes)
    flex = torch.compile(lambda q, k, v, _: flex_attention(q, k, v, block_mask=blocks), dynamic=False)
    plain = attention(batch, heads, length, dim, train=train)
    flops = int(plain.flops * keep.float().mean())
    return replace(plain, model=SdpaCall(False), args=(*plain.args, keep), flops=flops, peers={"flex": flex})


def _sdpa(model: Attention, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    grouped = k.shape[1] < q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, bias, is_causal=model.causal, scale=model.scale, enable_gqa=grouped)


def _flex() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    def triangle(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pair: Tensor) -> Tensor:
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + mask[b, 0, 0, j] + pair[0, h, i, j])  # type: ignore[return-value]

    return torch.compile(triangle, dynamic=False)
