"""The benchmark's cases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from fusepass.demo.workloads import Workload, esmfold_trimul, trimul


@dataclass(frozen=True)
class Case:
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

CASES = [
    *(
        Case(
            f"trimul/gpumode-{label.lower()}-b{batch}-n{n}-c{dim}",
            f"GPU MODE shapes at {label} accuracy",
            precision,
            partial(trimul, batch, n, dim, masked=masked, cauchy=cauchy),
        )
        for label, precision in (("TF32", "high"), ("fp32", "highest"))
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
]
