"""Calls that between them take every launch rule through every branch. They are made under `offline.recording`.

Each sweep opens with an everyday call, and goes on to the limits of what the op takes.
"""

import itertools
from functools import partial

import torch

from fusepass.kernels.attention.tuning import PREPARE_FROM_SCORES
from fusepass.kernels.conv1d.spec import MOST_TAPS, WIDEST_GROUP
from fusepass.kernels.segments.spec import WIDEST_NORM, Operands
from fusepass.kernels.trimul import plan
from fusepass.kernels.trimul.spec import SIDES
from fusepass.ops import _attention, _conv1d, _segments, _trimul, attention, var_mean
from fusepass.ops._forms import spelled
from helpers.support import BF16, FP16, FP32

ARITHMETICS = {"bf16": (BF16, None), "fp16": (FP16, None), "tf32": (FP32, "high"), "fp32": (FP32, "highest")}


def powers(first, last):
    return [1 << n for n in range(first.bit_length() - 1, last.bit_length())]


def learned(*shape, dtype, order=None):
    return torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype).requires_grad_()


def with_and_without_gradients(call, *inputs):
    """Gradients are asked for, since adding them to the leaves could touch their memory."""
    with torch.no_grad():
        call()
    with torch.enable_grad():
        result = call()
        torch.autograd.grad(result, inputs, torch.empty_like(result))


def attend(dtype, precision, dim, queries, keys, bias_bytes, key_mask=False, **settings):
    """The biases take so many bytes for each score. An odd one is a mask."""
    batch = max(2, PREPARE_FROM_SCORES // (2 * queries * keys) + 1)
    q, k = learned(batch, 2, queries, dim, dtype=dtype), learned(batch, 2, keys, dim, dtype=dtype)
    kinds = [FP32] * (bias_bytes // 4) + [BF16] * (bias_bytes // 2 % 2)
    biases = [learned(2, queries, keys, dtype=kind) for kind in kinds]
    mask = torch.empty(queries, keys, dtype=torch.bool) if bias_bytes % 2 else None
    mask = torch.empty(keys, dtype=torch.bool) if key_mask else mask
    call = partial(attention, q, k, k, bias=biases, mask=mask, precision=precision, **settings)
    with_and_without_gradients(call, q, *biases[:1])


def attention_calls(dtype, precision):
    for width in (64, 16, 32, 128, _attention.WIDEST):
        call = partial(attend, dtype, precision, width)
        for bias_bytes in (2, 0, 1, 4, 6, 8, 12, 16, 24, 48):
            call(1104, 1104, bias_bytes, causal=True)
            call(16, 1104, bias_bytes)
        call(1104, 1104, 0)  # the unshifted softmax
        call(1104, 1104, 0, key_mask=True)
        call(1104, 528, 4)  # too few keys for a survey, so heads share the bias
        call(1104, 1104, 0, softcap=3.0, dropout=0.1)
        call(1104, 1104, 4, softcap=3.0, dropout=0.1)
        for queries, keys, bias_bytes in itertools.product((16, 32, 64, 1104), (16, 32, 1104), (0, 4)):
            call(queries, keys, bias_bytes)
    with torch.no_grad():
        attention(*[torch.empty(128, 256, 64, dtype=dtype)] * 3, precision=precision)  # tall tiles
    for keys in powers(1024, 16384):  # a lone query's keys are cut into pieces
        k = torch.empty(1, 1, keys, _attention.WIDEST, dtype=dtype)
        attention(torch.empty(1, 4, 1, _attention.WIDEST, dtype=dtype), k, k, precision=precision)


def multiply(dtype, precision, dim, hidden, gate, n=16):
    heights = dict.fromkeys(("left", "left_gate", "right", "right_gate"), hidden)
    heights |= {"gate": dim if gate == "last" else hidden, "out": dim, "norm": dim, "out_norm": hidden}
    given = {"x": learned(1, n, n, dim, dtype=dtype), "mask": torch.empty(1, n, n, dtype=dtype)}
    for name, height in heights.items():
        widths = [] if "norm" in name else [hidden if name == "out" else dim]
        given[f"{name}_weight"] = learned(height, *widths, dtype=dtype)
        given[f"{name}_bias"] = learned(height, dtype=dtype)
    given |= {"keep": torch.empty(1, 1, n, dim, dtype=torch.bool), "residual": given["x"]}

    def call():
        settings = {"working": dtype, "precision": precision, "dtype": dtype, "gate": gate}
        return _trimul.call(given, **settings, differentiable=torch.is_grad_enabled())

    with_and_without_gradients(call, *(tensor for tensor in given.values() if tensor.requires_grad))


def trimul_calls():
    for arithmetic in ARITHMETICS.values():
        call = partial(multiply, *arithmetic)
        for width in (128, 8, *range(32, 640, 32), 768, _trimul.WIDEST):
            call(width, width, "last")
            call(width, width, "first")
        call(128, _trimul.WIDEST, "last")
        call(150, 72, "last")
        call(32, 32, "first", n=plan.LONG + 1)
    back = {"t": (1, 128, 16, 16), "logits": (1, 16, 16, 128), "out_weight": (128, 128)}
    given = {name: torch.empty(shape, dtype=BF16) for name, shape in back.items()}
    _trimul.call(given, working=BF16, precision=None, dtype=BF16, gate="last")
    front = {"x": torch.empty(1, 16, 16, 128)} | {f"{side}_weight": torch.empty(128, 128) for side in SIDES}
    _trimul.call(front, working=torch.float32, precision="high", dtype=torch.float32)


def convolve(dtype, x_order, y_order, inputs, outputs, taps, dilation, length, gates=()):
    x = learned(2, 256 * inputs, length, dtype=dtype, order=x_order)
    operands = [x, learned(256 * outputs, inputs, taps, dtype=dtype), learned(256 * outputs, dtype=dtype)]
    flags = {"flipped": False, "silu": True, "skips_padding": True}
    form = _conv1d.form(dilation=dilation, **flags, dtype=dtype, order=y_order, gates=gates)

    def call():
        left, gated = (taps - 1) * dilation, [*operands, *[x] * len(gates)]
        return _conv1d.call(gated, form, left, length, differentiable=torch.is_grad_enabled())

    if gates:
        call()
    else:
        with_and_without_gradients(call, *operands)


def conv1d_calls():
    orders, groups = [(0, 1, 2), (0, 2, 1)], [(1, 1), (2, 2), (WIDEST_GROUP, WIDEST_GROUP)]
    times = [(1, 2048), (1, 2044), (1, 2047), (1, 64), (2, 2048), (8, 2048)]
    for dtype, x_order, y_order, taps in itertools.product((BF16, FP32), orders, orders, powers(4, MOST_TAPS)):
        for group, (dilation, length) in itertools.product(groups, times):
            convolve(dtype, x_order, y_order, *group, taps, dilation, length)
    for dtype in (BF16, FP32):
        convolve(dtype, orders[1], orders[1], 1, 1, 8, 1, 2048, gates=("before", "after"))


def modulate(dtype, width, norm, transposed=False):
    """The result is in fp32, so that the backward reads as much as it can."""
    order = (0, 2, 1) if transposed else (0, 1, 2)
    x = learned(2, 256, width, dtype=dtype, order=order)
    table, vector = learned(2, 4, width, dtype=dtype), learned(width, dtype=dtype) if norm else None
    operands = Operands(x, None, [table], [table], vector, vector)
    settings = {"norm": norm, "weight": True, "bias": True, "eps": 1e-5} if norm else {}
    form = spelled(FP32, order=order, choice="bounds", shifts=1, **settings)

    def call():
        return _segments.call(operands, form, [0, 19, 1, 19, 256, 3], differentiable=torch.is_grad_enabled())

    with_and_without_gradients(call, x, table)


def segments_calls():
    widths = [1024, *powers(1, 64), *range(128, 4096, 128), *range(4096, WIDEST_NORM + 1, 512)]
    for dtype, width in itertools.product((BF16, FP32), widths):
        modulate(dtype, width, "layer")
        modulate(dtype, width, "")
    modulate(FP32, 1024, "", transposed=True)


def reduce(dtype, kept, reduced, rows):
    """The backward's op is called directly, since the forward's results are never computed."""
    x = torch.empty((kept, reduced) if rows else (reduced, kept), dtype=dtype)
    form = spelled(dtype, dims=(int(rows),), keepdim=False, correction=1, root=True)
    *_, saved = torch.ops.fusepass.var_mean([x], form, True)
    torch.ops.fusepass.var_mean_backward([x, saved, saved[0], saved[1]], form)


def var_mean_calls():
    sizes = [1 << 14, 1, 3, *powers(4, 1 << 13), 1 << 20, 1 << 26]
    for dtype, kept, reduced, rows in itertools.product((BF16, FP32), sizes, sizes, (False, True)):
        if kept * reduced <= 1 << 28:
            reduce(dtype, kept, reduced, rows)
    var_mean(torch.empty(4, 8, 16, 32), (2, 3))


SWEEPS = {
    **{f"attention-{name}": partial(attention_calls, *ARITHMETICS[name]) for name in ("bf16", "tf32", "fp32")},
    "trimul": trimul_calls,
    "conv1d": conv1d_calls,
    "segments": segments_calls,
    "var_mean": var_mean_calls,
}
