"""The benchmark's cases."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from table import DECLINED
from workloads import Workload
from workloads.attention import attention, masked_call
from workloads.conv1d import conv1d, into_output
from workloads.mlp import mlp
from workloads.pair_block import pair_block
from workloads.segments import segments
from workloads.trimul import esmfold_trimul, trained, trimul
from workloads.var_mean import Normalisation, TwoCalls, var_mean


@dataclass(frozen=True)
class Case:
    """One row of the results."""

    name: str
    group: str  # one table in the docs
    precision: str
    build: Callable[[], Workload]


# The GPU MODE TriMul task's benchmark shapes: batch, N, C, random mask, Cauchy input.
_GPU_MODE = [
    (2, 256, 128, False, False),
    (1, 512, 128, False, False),
    (1, 768, 128, False, True),
    (1, 1024, 128, False, True),
    (2, 256, 384, True, False),
    (1, 768, 384, True, False),
    (1, 1024, 384, False, False),
]
_ALPHAFOLD = [(384, 128), (512, 128), (1001, 128), (1024, 128), (512, 256)]
_alphafold = partial(trimul, 1, dtype=torch.bfloat16, gate_last=True, masked=True)


def _with_gradients_enabled(*shape: int, **settings: bool) -> Workload:
    return replace(trimul(*shape, **settings), records=True)


def _trained(
    build: Callable[..., Workload], *args: object, autocast: torch.dtype | None = None, **settings: object
) -> Workload:
    return trained(build(*args, **settings), autocast)


_TRIMUL_TRAINING = {
    "train-n384-c128": partial(_trained, _alphafold, 384, 128),
    "train-n768-c128": partial(_trained, _alphafold, 768, 128),
    "train-n384-c256": partial(_trained, _alphafold, 384, 256, 256),
    "train-autocast-n384-c128": partial(_trained, _alphafold, 384, 128, dtype=torch.float32, autocast=torch.bfloat16),
    "train-esmfold-n384-c128": partial(_trained, esmfold_trimul, 384, 128, torch.bfloat16),
}

_triangle = partial(attention, mask="keys", pair_bias=True)
_ATTENTION = {
    "Attention in fp32": {
        "fp32-b4-h16-n2048-d64": partial(attention, 4, 16, 2048, 64, torch.float32, scaled=False),
        "fp32-train-b4-h16-n1024-d64": partial(attention, 4, 16, 1024, 64, torch.float32, train=True),
    },
    "Plain and causal attention in bf16": {
        "plain-b4-h16-n4096-d64": partial(attention, 4, 16, 4096, 64),
        "plain-b4-h16-n4096-d128": partial(attention, 4, 16, 4096, 128),
        "causal-grouped-b2-h32-n4096-d128": partial(attention, 2, 32, 4096, 128, groups=4, mask="causal"),
        "causal-train-b8-h12-n2048-d64": partial(attention, 8, 12, 2048, 64, mask="causal", train=True),
    },
    "Attention with biases in bf16": {
        "triangle-n512": partial(_triangle, 512, 4, 512, 32),
        "triangle-train-n384": partial(_triangle, 384, 4, 384, 32, train=True),
        "bias-b8-h12-n2048-d64": partial(attention, 8, 12, 2048, 64, pair_bias=True),
        "data-mask-b2-h32-n4096-d64": partial(attention, 2, 32, 4096, 64, mask="causal data"),
    },
    "Calls of SDPA with a mask in bf16": {
        "call-padded-b4-h32-n2048-d128": partial(masked_call, "padded", 4, 32, 2048, 128),
        "call-window-b4-h16-n8192-d128": partial(masked_call, "window", 4, 16, 8192, 128),
        "call-packed-b4-h16-n8192-d128": partial(masked_call, "packed", 4, 16, 8192, 128),
        "call-padded-train-b4-h32-n2048-d128": partial(masked_call, "padded", 4, 32, 2048, 128, train=True),
    },
    "Short attention and single queries in bf16": {
        "short-b1-h8-n16-d64": partial(attention, 1, 8, 16, 64),
        "short-b32-h12-n128-d64": partial(attention, 32, 12, 128, 64, mask="keys"),
        "short-train-b8-h12-n128-d64": partial(attention, 8, 12, 128, 64, mask="causal", train=True),
        "windows-b1024-h4-n49-d32": partial(attention, 1024, 4, 49, 32, pair_bias=True),
        "one-query-b1-h32-n4096-d128": partial(attention, 1, 32, 4096, 128, queries=1),
        "one-query-b32-h32-n1024-d128": partial(attention, 32, 32, 1024, 128, queries=1),
        "one-query-grouped-b16-h32-n2048-d128": partial(attention, 16, 32, 2048, 128, queries=1, groups=4, mask="keys"),
    },
}

_transition = partial(mlp, 512**2, 128, 512)
_MLP = {
    "MLPs in inference": {
        "transition-n512": _transition,
        "transition-fp32-n512": partial(_transition, torch.float32),
        "transition-c256-n384": partial(mlp, 384**2, 256, 1024),
        "msa-transition-c64": partial(mlp, 1024 * 512, 64, 256),
        "swin-b128-c96": partial(mlp, 128 * 56**2, 96, 384, gated=False),
    },
    "MLPs in training": {
        "train-transition-n384": partial(_trained, mlp, 384**2, 128, 512),
        "train-autocast-transition-n384": partial(
            _trained, mlp, 384**2, 128, 512, torch.float32, autocast=torch.bfloat16
        ),
        "train-swin-b128-c96": partial(_trained, mlp, 128 * 56**2, 96, 384, gated=False),
    },
}

_WIDE_MLP = {
    "Wide MLPs in inference": {
        "gelu-c768": partial(mlp, 32768, 768, 3072, gated=False),
        "swiglu-c2048": partial(mlp, 8192, 2048, 8192),
        "swiglu-c4096": partial(mlp, 8192, 4096, 14336),
    },
}

_PAIR_BLOCK = {
    "AlphaFold 3's pair block": {f"block-n{n}": partial(pair_block, n) for n in (384, 512, 1001)},
    "AlphaFold 3's pair block in training": {"train-block-n384": partial(_trained, pair_block, 384)},
    "Triangle attention with its projections": {
        f"{node}-n512": partial(pair_block, 512, [node]) for node in ("starting", "ending")
    },
}
_conv = partial(conv1d, 8, 2048, 4096)
_over_time = partial(_conv, channels_last=False)
_CONV1D = {
    "Conv1d in inference": {
        "into-output-fp32-k4": partial(into_output, 8, 2048, 4096, 4),
        "channels-last-k4-silu": partial(_conv, 4),
        "channels-last-k31": partial(_conv, 31, silu=False),
        "time-contiguous-k4-silu": partial(_over_time, 4),
        "time-contiguous-k31": partial(_over_time, 31, silu=False),
        "time-contiguous-k4-silu-l2047": partial(conv1d, 8, 2047, 4096, 4, channels_last=False),
        "time-contiguous-k4-silu-group8": partial(_over_time, 4, group=8),
    },
    "Conv1d in training": {
        "train-channels-last-k4-silu": partial(_conv, 4, train=True),
        "train-channels-last-k31": partial(_conv, 31, silu=False, train=True),
        "train-time-contiguous-k4-silu": partial(_over_time, 4, train=True),
        "train-time-contiguous-k31": partial(_over_time, 31, silu=False, train=True),
        "train-time-contiguous-k4-silu-group8": partial(_over_time, 4, group=8, train=True),
    },
}

_video = partial(segments, rows=37888, width=5376)
_SEGMENTS = {
    "Segments in inference": {
        "modulate-in-place": partial(_video, "modulate"),
        "gate-in-place": partial(_video, "gate"),
        "norm-modulate": partial(_video, "norm"),
        "norm-modulate-24": partial(_video, "norm", count=24),
        "norm-modulate-gathered": partial(_video, "gathered"),
    },
    "Segments in training": {
        "train-norm-modulate": partial(_video, "norm", train=True),
        "train-norm-modulate-gathered": partial(_video, "gathered", train=True),
    },
}

_rows, _bf16 = partial(var_mean, (65536, 4096), -1, torch.bfloat16), partial(var_mean, dtype=torch.bfloat16)
_VAR_MEAN = {
    "Variance and mean in inference": {
        "all-fp32": partial(var_mean, (2**28,), None),
        "rows": _rows,
        "rows-two-calls": partial(_rows, TwoCalls),
        "short-rows-fp32": partial(var_mean, (2**22, 48), -1),
        "few-rows-fp32": partial(var_mean, (8, 2**24), -1),
        "columns-fp32": partial(var_mean, (65536, 2048), 0),
        "nchw-batch": partial(_bf16, (128, 256, 56, 56), (0, 2, 3)),
        "nchw-channel": partial(_bf16, (128, 256, 56, 56), 1),
        "instance-norm": partial(_bf16, (4, 128, 512, 512), (2, 3), kind=Normalisation),
    },
    "Variance and mean in training": {
        "train-rows": partial(_rows, train=True),
        "train-few-rows-fp32": partial(var_mean, (16, 2**24), -1, train=True),
    },
    DECLINED: {
        "weight-standardisation-fp32": partial(var_mean, (2048, 2048, 3, 3), (1, 2, 3), kind=Normalisation),
        "layer-norm": partial(_bf16, (32768, 4096), -1, kind=Normalisation),
        "channel-norm": partial(_bf16, (128, 256, 56, 56), 1, kind=Normalisation),
    },
}
_GROUPS = {
    "attention": _ATTENTION,
    "mlp": _MLP,
    "wide_mlp": _WIDE_MLP,
    "pair": _PAIR_BLOCK,
    "conv1d": _CONV1D,
    "segments": _SEGMENTS,
    "var_mean": _VAR_MEAN,
}

CASES = [
    *(
        Case(
            f"trimul/gpumode-{label}-b{batch}-n{n}-c{dim}",
            f"GPU MODE shapes at {group}",
            precision,
            partial(build, batch, n, dim, masked=masked, cauchy=cauchy),
        )
        for label, group, precision, build in (
            ("tf32", "TF32 accuracy", "high", trimul),
            ("fp32", "fp32 accuracy", "highest", trimul),
            ("grad-tf32", "TF32 accuracy, gradients enabled", "high", _with_gradients_enabled),
            ("grad-fp32", "fp32 accuracy, gradients enabled", "highest", _with_gradients_enabled),
        )
        for batch, n, dim, masked, cauchy in _GPU_MODE
    ),
    *(
        Case(f"trimul/alphafold-n{n}-c{dim}", "AlphaFold's form in bf16", "highest", partial(_alphafold, n, dim, dim))
        for n, dim in _ALPHAFOLD
    ),
    Case(
        "trimul/esmfold-n512-c128",
        "AlphaFold's form in bf16",
        "highest",
        partial(esmfold_trimul, 512, 128, torch.bfloat16),
    ),
    *(
        Case(f"trimul/{name}", "AlphaFold's form in training", "highest", build)
        for name, build in _TRIMUL_TRAINING.items()
    ),
    *(
        Case(f"{pattern}/{name}", group, "highest", build)
        for pattern, groups in _GROUPS.items()
        for group, builders in groups.items()
        for name, build in builders.items()
    ),
]
