"""Compiles a few workloads, and prints what fused, the error against eager and, on a GPU, the times."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusepass.backend import make_backend
from fusepass.hardware import has_triton, obstacle
from fusepass.report import record
from fusepass.tools.demo.attention import attention
from fusepass.tools.demo.conv1d import conv1d
from fusepass.tools.demo.segments import segments
from fusepass.tools.demo.trimul import esmfold_trimul, trimul
from fusepass.tools.demo.var_mean import TwoCalls, var_mean
from fusepass.tools.demo.workload import Workload
from fusepass.tools.measure import allowed_error, matmul_precision, median_ms, relative_error


def run() -> bool:
    """Whether every workload fused and agreed with eager."""
    if not has_triton():
        print("Triton is not installed, so fusepass leaves every graph to inductor. On Linux: pip install triton")
        return False
    no_gpu = obstacle(torch.device("cuda"), False) if torch.cuda.is_available() else "there is no GPU"
    if no_gpu:
        print(f"Running the same kernels, small and untimed, in Triton's interpreter: {no_gpu}.")
    else:
        print(f"Running on {torch.cuda.get_device_name()}.")
    n, dim = (20, 32) if no_gpu else (512, 128)
    half = torch.bfloat16
    size = f"N = {n}, C = {dim}"
    batch, heads, length = (1, 2, 40) if no_gpu else (4, 16, 2048)
    rows, width = (20, 32) if no_gpu else (37888, 5376)
    triangle = partial(attention, 3 if no_gpu else n, 4, n, 32, mask="keys", pair_bias=True)
    cases = [
        (f"GPU MODE's TriMul, TF32, {size}", "high", partial(trimul, 1, n, dim, dim, masked=True)),
        (f"AlphaFold's TriMul, fp32, {size}", "highest", partial(trimul, 1, n, dim, dim, gate_last=True)),
        (f"Attention, fp32, {length} tokens", "highest", partial(attention, batch, heads, length, 64, torch.float32)),
        (f"Triangle attention, bf16, N = {n}", "highest", triangle),
        (
            f"Mamba's conv1d, bf16, {length} tokens",
            "highest",
            partial(conv1d, batch, length, 32 if no_gpu else 4096, 4),
        ),
        (f"RMSNorm and 4 modulated segments, bf16, {rows} rows", "highest", partial(segments, "norm", rows, width)),
        (f"std and mean, bf16, {rows} rows", "highest", partial(var_mean, (rows, width), -1, half, TwoCalls)),
        (f"Hugging Face's ESMFold TriMul, bf16, {size}", "highest", partial(esmfold_trimul, n, dim, half)),
    ]
    if importlib.util.find_spec("transformers") is None:
        print(f"Skipping {cases.pop()[0]}: transformers is not installed.")
    results = [_show(title, precision, build, not no_gpu) for title, precision, build in cases]
    return all(results)


@torch.no_grad()
def _show(title: str, precision: str, build: Callable[[], Workload], on_gpu: bool) -> bool:
    print(f"\n{title}", flush=True)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        workload = build()
    model, args = workload.model, workload.args
    fast = torch.compile(model, backend=make_backend(interpret=not on_gpu, force=not on_gpu))
    with matmul_precision("highest"):
        expected = workload.step(model)()
    with matmul_precision(precision):
        with record() as report:
            errors = list(map(relative_error, workload.step(fast)(), expected))
        error = float(torch.tensor(errors).max())  # Python's max would pass over a NaN
        right = error <= allowed_error(expected[0].dtype, precision)
        print(f"{report}\nerror against eager: {error:.1e}{'' if right else ', which is too large'}", flush=True)
        if on_gpu and right:
            contenders: dict[str, Any] = {"eager": model, "inductor": torch.compile(model), "fusepass": fast}
            print(", ".join(f"{name} {median_ms(partial(fn, *args)):.3f} ms" for name, fn in contenders.items()))
    return right and bool(report.fused)
