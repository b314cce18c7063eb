"""The calls and launch descriptions of attention, for the tests that all kernels share."""

import itertools
import math
from functools import partial

import torch
import torch.nn.functional as F

from fusepass import ops
from fusepass.kernels.attention import config, forward, spec
from fusepass.kernels.attention.hopper import config as hopper_config
from fusepass.kernels.attention.spec import WIDEST, Step
from fusepass.kernels.runtime import launch_plan
from fusepass.ops import _attention
from helpers.attention import sdpa
from helpers.attention import written_out as written_attention
from helpers.cases import (
    ARITHMETICS,
    SPLITS,
    Scenario,
    by_constants,
    learned,
    picked,
    powers,
    random,
    with_and_without_gradients,
)
from helpers.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    GLUON,
)

_LARGE = [
    (config, name, 0) for name in ("PREPARE_FROM_SCORES", "SPLIT_FP16_FROM_QUERIES", "SPLIT_FP16_TRAINS_FROM_SCORES")
]
_LARGE += [
    (spec, name, 0) for name in ("BLOCK_MASK_FROM_SCORES", "BLOCK_MASK_FROM_KEYS", "BOOLEAN_BLOCK_MASK_FROM_KEYS")
]
AS_IF_LARGE = [
    *_LARGE,
    (config, "BOUND_PRODUCT_FROM_SCORES", 0),
    (forward, "unshifted_pays", lambda *sizes: True),
    (config, "KEYS_PER_SPLIT", 1 << 20),
]
# Small calls take the Gluon kernels wherever they can run, with several tiles for each program.
ON_HOPPER = [
    (hopper_config, "pays", lambda *work: True),
    (launch_plan, "processors", lambda device: 4),
    (config, "KEYS_PER_SPLIT", 1 << 20),
    (config, "PREPARE_FROM_SCORES", 0),
    (config, "SPLIT_FP16_FROM_QUERIES", 0),
    (config, "SPLIT_FP16_TRAINS_FROM_SCORES", 0),
]
_SPLIT_SUMS = [*SPLITS, (config, "TILES_PER_SPLIT", 1)]
_EVERYTHING = {"sides": True, "causal": True, "softcap": 3.0, "dropout": 1e-12}  # a rate that drops nothing


def attention(name, dtype, queries, keys, dim, sides=False, trains=True, rules=(), value_dim=None, kv=1, **settings):
    def call(function, q, k, v, *sides):
        given = {"bias": sides[:2], "sinks": sides[2], "mask": sides[3]} if sides else {}
        return function(q, k, v, **given, **settings)

    def tensors():
        made = random(dtype, (4, 2, queries, dim), (4, kv, keys, dim), (4, kv, keys, value_dim or dim))
        if not sides:
            return made
        keep = (torch.rand(4, 1, 1, keys, device=DEVICE) < 0.8) | (torch.arange(keys, device=DEVICE) < 70)
        return [*made, *random(dtype, (2, queries, keys), (4, 1, 1, keys), (2,)), keep]

    functions = partial(call, written_attention), partial(call, ops.attention)
    return Scenario(f"attention {name}", *functions, tensors, trains, rules)


def triangle_attention(name, rows, length, trains):
    """One row of pairs is all padding, and two have none. One has scores so high that its tile is done again."""

    def call(function, q, k, v, *biases):
        return function(q, k, v, bias=biases)

    def tensors():
        *made, padding = random(BF16, *[(rows, 1, length, 32)] * 3, (1, 1, length, length), (rows, 1, 1, length))
        padding[1], padding[4:] = -1e9, 0
        made[0][2, 0, 3] *= 64
        return [*made, padding]

    functions = partial(call, written_attention), partial(call, ops.attention)
    return Scenario(f"attention {name}", *functions, tensors, trains, ON_HOPPER)


def _sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep)


def _with_a_dense_mask():
    ahead = torch.arange(131, device=DEVICE) - torch.arange(75, device=DEVICE)[:, None]
    keep = (ahead <= 70) & (ahead > torch.tensor([-99, 0], device=DEVICE).view(2, 1, 1, 1))
    return [*random(FP32, (2, 2, 75, 24), (2, 2, 131, 24), (2, 2, 131, 24)), keep]


def _causal_sdpa(q, k, v, keep):
    at = torch.arange(q.shape[-2], device=q.device)
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return sdpa(q, k, v, (at <= at[:, None]) & keep[:, None, None])


def _padded_batch(dim):
    keep = torch.arange(264, device=DEVICE) < torch.tensor([[264], [100]], device=DEVICE)
    return [*random(BF16, (2, 2, 264, dim), *[(2, 1, 264, dim)] * 2), keep]


def _with_a_shared_bias():
    return random(BF16, *[(3, 2, 136, 64)] * 3, (1, 2, 136, 136))


SCENARIOS = [
    Scenario("attention by SDPA with a dense mask", _sdpa, None, _with_a_dense_mask, rules=_LARGE),
    attention("with every step", FP16, 43, 131, 24, rules=(*_LARGE, *_SPLIT_SUMS), **_EVERYTHING),
    attention("in a window", FP32, 35, 77, 19, value_dim=16, window=(20, 3)),
    attention("in split-fp16", FP32, 33, 70, 40, rules=_LARGE),
    attention("unshifted", BF16, 65, 259, 32, trains=False),
    attention("decoding", BF16, 1, 515, 72, trains=False, rules=SPLITS),
]
if GLUON:
    SCENARIOS += [
        attention("causal, on Hopper", BF16, 72, 75, 64, rules=ON_HOPPER, kv=2, causal=True),
        attention("wide, on Hopper", BF16, 71, 75, 128, rules=ON_HOPPER, kv=2),
        attention("wide with dropout, on Hopper", BF16, 71, 75, 128, rules=ON_HOPPER, kv=2, dropout=1e-12),
        attention("of float32, on Hopper", FP32, 133, 203, 64, rules=ON_HOPPER, kv=2),
        attention("of float32, on Hopper in inference", FP32, 133, 203, 64, trains=False, rules=ON_HOPPER),
        Scenario("attention with padding, on Hopper", _causal_sdpa, None, partial(_padded_batch, 128), rules=ON_HOPPER),
        Scenario("attention with padding, narrow", _causal_sdpa, None, partial(_padded_batch, 64), rules=ON_HOPPER),
        Scenario("attention with a shared bias, on Hopper", sdpa, None, _with_a_shared_bias, rules=ON_HOPPER),
        triangle_attention("of triangles", 6, 72, False),
        triangle_attention("of triangles, in training", 6, 72, True),
    ]


def attend(dtype, precision, dim, queries, keys, bias_bytes, key_mask=False, scores=0, **settings):
    """The biases take so many bytes for each score. An odd one is a mask."""
    batch = max(2, (scores or spec.BLOCK_MASK_FROM_SCORES) // (2 * queries * keys) + 1)
    q, k = learned(batch, 2, queries, dim, dtype=dtype), learned(batch, 2, keys, dim, dtype=dtype)
    kinds = [FP32] * (bias_bytes // 4) + [BF16] * (bias_bytes // 2 % 2)
    biases = [learned(2, queries, keys, dtype=kind) for kind in kinds]
    mask = torch.empty(queries, keys, dtype=torch.bool) if bias_bytes % 2 else None
    mask = torch.empty(keys, dtype=torch.bool) if key_mask else mask
    call = partial(ops.attention, q, k, k, bias=biases, mask=mask, precision=precision, **settings)
    with_and_without_gradients(call, q, *biases[:1])


def summarized(dtype, precision, dim):
    """A call as the pattern makes it for SDPA with a dense mask."""
    q, steps = learned(16, 2, 1104, dim, dtype=dtype), [Step("fill", -math.inf, torch.empty(1, 1, 1104, 1104).bool())]
    settings = {"scale": 1.0, "rounds": dtype == BF16, "precision": precision, "order": range(4)}
    with_and_without_gradients(partial(_attention.call, q, q, q, steps, safe_softmax=True, summarized=0, **settings), q)


def attention_calls(dtype, precision):
    for width in (64, 16, 32, 128, WIDEST):
        call = partial(attend, dtype, precision, width)
        for bias_bytes in (2, 0, 1, 4, 6, 8, 12, 16, 24, 48):
            call(1104, 1104, bias_bytes, causal=True)
            call(16, 1104, bias_bytes)
        call(1104, 1104, 0)  # the unshifted softmax
        call(1104, 1104, 0, key_mask=True)
        for bias_bytes in (0, 4, 48) if dtype == FP32 else ():
            call(1104, 1104, bias_bytes, scores=config.SPLIT_FP16_TRAINS_FROM_SCORES, causal=True)
        summarized(dtype, precision, width)
        call(1104, 528, 4)  # too few keys for a block mask, so heads share the bias
        call(1104, 1104, 0, softcap=3.0, dropout=0.1)
        call(1104, 1104, 4, softcap=3.0, dropout=0.1)
        for queries, keys, bias_bytes in itertools.product((16, 32, 64, 1104), (16, 32, 1104), (0, 4)):
            call(queries, keys, bias_bytes)
    with torch.no_grad():
        ops.attention(*[torch.empty(128, 256, 64, dtype=dtype)] * 3, precision=precision)  # tall tiles
    for keys in powers(1024, 16384):  # a lone query's keys are split
        k = torch.empty(1, 1, keys, WIDEST, dtype=dtype)
        ops.attention(torch.empty(1, 4, 1, WIDEST, dtype=dtype), k, k, precision=precision)


SWEEPS = {f"attention-{name}": partial(attention_calls, *ARITHMETICS[name]) for name in ("bf16", "tf32", "fp32")}


def kernel_and_arithmetic(launch):
    """The key of its row in `config._TABLE`."""
    arithmetic = "split_fp16" if launch.C.split_fp16 else "fp32" if launch.C.components > 1 else "half"
    return launch.name.removeprefix("fusepass_attention_"), arithmetic


def _described(launch):
    """The widest heads come closest to the rule's estimate, since it overstates what a bias takes."""
    C, width, (kernel, arithmetic) = launch.C, config.padded(launch.C.dim), kernel_and_arithmetic(launch)
    tiled = [step for step in C.steps if step.aux >= 0 and C.along_queries[step.aux] and C.along_keys[step.aux]]
    sizes = (1 if step.packed else launch.info.aux[step.aux].tensor[0].meta.itemsize for step in tiled)
    tile_bytes = 0 if kernel == "check_range" else sum(sizes)
    work = config.Work(kernel, arithmetic, C.components, width, tile_bytes, queries=0, keys=0, light=False)
    estimate = config._shared_bytes(work, config.Tiles(C.block_q, C.block_k, 0, C.stages, heads=C.heads))
    loops = C.has_clear + C.has_edges + C.has_masked_rows
    demands = (width, estimate, loops), (estimate, width), (C.unshifted, C.dropout, width, estimate)
    return picked(C, "components", "split_fp16", "block_q", "block_k", "stages", "heads"), *demands


DESCRIPTIONS = {
    **dict.fromkeys(
        (
            "fusepass_attention_fwd",
            "fusepass_attention_bwd_dq",
            "fusepass_attention_bwd_dkdv",
            "fusepass_attention_bwd_dbias",
            "fusepass_attention_check_range",
        ),
        _described,
    ),
    "fusepass_attention_block_mask": lambda launch: (picked(launch.C, "block_q", "block_k"), (len(launch.C.steps),)),
    "fusepass_attention_bwd_dbias_combine": by_constants,
    "fusepass_attention_block_list": by_constants,
    "fusepass_attention_mask_summary": by_constants,
    "fusepass_attention_transpose_bias": by_constants,
    "fusepass_attention_combine": lambda launch: ({"splits": launch.LENGTH}, (launch.C.value_dim,)),
}
