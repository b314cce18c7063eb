"""The calls and launch descriptions of trimul, for the tests that all kernels share."""

from functools import partial

import torch
import torch.nn.functional as F

from fusepass import ops
from fusepass.kernels.runtime import launch_plan
from fusepass.kernels.trimul import config
from fusepass.kernels.trimul.hopper import config as hopper_config
from fusepass.kernels.trimul.reference import reference
from fusepass.kernels.trimul.spec import SIDES, WIDEST
from fusepass.ops import _trimul
from helpers.cases import ARITHMETICS, Scenario, by_constants, learned, picked, random, with_and_without_gradients
from helpers.support import BF16, FP32, GLUON, TF32_ERROR
from helpers.trimul import operands as trimul_operands

LARGE_TILES = config, "_tokens", lambda *args: 256
# Small calls take the Gluon kernels wherever they can run, with several tiles for each program.
ON_HOPPER = [(hopper_config, "FEWEST_PAIRS", 0), (launch_plan, "processors", lambda device: 4)]


def trimul(name, dtype, n, dim, hidden, trains=True, rules=(), precision=None, batch=2, tiny=False, **form):
    names = list(trimul_operands(1))

    def named(tensors):
        return dict(zip(names, tensors, strict=True), residual=tensors[0])

    def tensors():
        made = trimul_operands(n, dim, hidden, dtype, form.get("gate", "last"), (batch,))
        if tiny:  # one token's norm then underflows
            made["x"][0, 0, 0] *= 1e-9
        return list((made | {"mask": made["mask"].bool()}).values())

    def direct(*tensors):
        return ops.trimul(**named(tensors), **form, precision=precision)

    def eager(*tensors):
        return reference(named(tensors), **form)

    return Scenario(f"trimul {name}", eager, direct, tensors, trains, rules, floor=TF32_ERROR * (precision == "high"))


def _trimul_front(x, mask, weight, gate):
    z = F.layer_norm(x, x.shape[-1:])
    a, b = (F.linear(z, weight) * F.linear(z, gate).sigmoid() * mask[..., None]).chunk(2, -1)
    return torch.einsum("bikd,bjkd->bijd", a, b)


SCENARIOS = [
    trimul("in fp32", FP32, 5, 20, 9, gate="first", direction="incoming"),
    trimul("in bf16", BF16, 7, 40, 24),
    trimul("in pieces", FP32, 17, 24, 70, False, [(config, "LONG", 16)], "high", batch=1, gate="first"),
    trimul("that falls back", FP32, 5, 24, 12, precision="high", batch=1, tiny=True, gate="first"),
    Scenario(
        "trimul up to the product",
        *(_trimul_front, None, partial(random, FP32, (2, 5, 5, 20), (2, 5, 5), (18, 20), (18, 20))),
        trains=False,
    ),
]
if GLUON:
    SCENARIOS += [
        trimul("on Hopper", BF16, 19, 128, 128, True, ON_HOPPER),
        trimul("that falls back on Hopper", FP32, 19, 128, 128, False, ON_HOPPER, "high", tiny=True, gate="first"),
    ]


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
        return _trimul.call(given, **settings)

    with_and_without_gradients(call, *(tensor for tensor in given.values() if tensor.requires_grad))


def trimul_calls():
    for arithmetic in ARITHMETICS.values():
        call = partial(multiply, *arithmetic)
        for width in (128, 8, *range(32, 640, 32), 768, WIDEST):
            call(width, width, "last")
            call(width, width, "first")
        call(128, WIDEST, "last")
        call(150, 72, "last")
        call(32, 32, "first", n=config.LONG + 1)
    back = {"t": (1, 128, 16, 16), "logits": (1, 16, 16, 128), "out_weight": (128, 128)}
    given = {name: torch.empty(shape, dtype=BF16) for name, shape in back.items()}
    _trimul.call(given, working=BF16, precision=None, dtype=BF16, gate="last")
    front = {"x": torch.empty(1, 16, 16, 128)} | {f"{side}_weight": torch.empty(128, 128) for side in SIDES}
    _trimul.call(front, working=torch.float32, precision="high", dtype=torch.float32)


SWEEPS = {"trimul": trimul_calls}


def _normalizing(launch, summed, tokens):
    """For the trimul kernels that keep a whole normalised tile on the chip."""
    shared = launch.CFG
    demand = (
        summed.padded,
        shared.gate_from == "recomputed",
        shared.plain_parts,
        shared.dim.padded + shared.hidden.padded,
    )
    return {"parts": shared.parts, "tokens": tokens, "chunk": summed.chunk}, demand


def _pack(launch):
    shared = launch.CFG
    return picked(shared, "parts", "pack_channels"), (shared.dim.block + shared.hidden.block, launch.plain is not None)


def _layer_norm_bwd(launch):
    tiles = picked(launch.S, "to_input", "tokens", "chunk", "depth")
    return tiles | {"parts": launch.CFG.plain_parts}, (launch.S.padded, launch.CFG.gate == "first")


def _wgrad(launch):
    shape = max(launch.S, key=lambda shape: shape.padded)
    return picked(shape, "parts", "tile_rows", "tile_columns", "depth"), (sum(map(len, launch.gradients)), shape.padded)


def _bmm_bwd(launch):
    tiles = picked(launch, "OF_LEFT", "INCOMING", "PARTS", "ROWS", "COLUMNS", "DEPTH")
    return tiles | {"in_fp32": launch.table is not None}, ()


DESCRIPTIONS = {
    "fusepass_trimul_pack": _pack,
    "fusepass_trimul_in_fwd": lambda launch: _normalizing(launch, launch.CFG.dim, launch.CFG.in_tokens),
    "fusepass_trimul_out_fwd": lambda launch: _normalizing(launch, launch.CFG.hidden, launch.CFG.out_tokens),
    "fusepass_trimul_out_gate_bwd": lambda launch: _normalizing(launch, launch.CFG.hidden, launch.CFG.out_tokens),
    "fusepass_trimul_in_gate_bwd": lambda launch: _normalizing(launch, launch.CFG.dim, launch.TOKENS),
    "fusepass_trimul_fallback_fwd": lambda launch: _normalizing(launch, launch.CFG.dim, None),
    "fusepass_trimul_fallback_in": lambda launch: _normalizing(launch, launch.CFG.dim, None),
    "fusepass_trimul_fallback_in_gate_bwd": lambda launch: _normalizing(launch, launch.CFG.dim, None),
    "fusepass_trimul_layer_norm_bwd": _layer_norm_bwd,
    "fusepass_wgrad": _wgrad,
    "fusepass_trimul_crop": lambda launch: ({}, (launch.CFG.scaled,)),
    "fusepass_trimul_bmm_bwd": _bmm_bwd,
    **dict.fromkeys(("fusepass_trimul_bmm_fwd", "fusepass_trimul_bmm_bwd_bf16", "fusepass_wgrad_reduce"), by_constants),
}
