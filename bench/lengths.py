"""TriMul's time and memory as N grows, in inference and training. It writes a results file and the docs' table.

Eager does not fit in memory at every length, so each result is checked on sampled rows against float64.
"""

import argparse
import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import table
import torch
from run import WrongResult, gpu_ms, peak_mib, provenance
from torch import Tensor
from workloads import Workload
from workloads.trimul import trained, trimul

from fusepass.tools.measure import allowed_error, median_ms, relative_error

LENGTHS = (256, 384, 512, 768, 1024, 1536, 2048, 3000, 4096)


def alphafold(n: int) -> Workload:
    with torch.device("cuda"):
        return trimul(1, n, 128, dtype=torch.bfloat16, gate_last=True, masked=True)


def _sampled_rows(n: int) -> Tensor:
    return torch.linspace(0, n - 1, 9, dtype=torch.float64, device="cuda").long()


def _block(model: Any, ours: Tensor, theirs: Tensor, masks: tuple[Tensor, Tensor], columns: Tensor) -> Tensor:
    """out[rows][:, columns] needs only `ours`, which is x[rows], and `theirs`, which is x[columns]."""
    z, other = model.norm(ours), model.norm(theirs)
    a = model.left(z) * model.left_gate(z).sigmoid() * masks[0][..., None]
    b = model.right(other) * model.right_gate(other).sigmoid() * masks[1][..., None]
    return model.out(model.out_norm(torch.einsum("ikd,jkd->ijd", a, b))) * model.gate(z[:, columns]).sigmoid()


@torch.no_grad()
def row_error(workload: Workload, result: Tensor) -> tuple[float, float]:
    """The result's distance from float64 on whole rows, and that of eager's arithmetic."""
    (x,), (mask,) = workload.args
    rows = _sampled_rows(len(x))

    def computed(dtype: torch.dtype) -> Tensor:
        model, bands = copy.deepcopy(workload.model).to(dtype), torch.arange(len(x), device="cuda").split(32)
        return torch.cat(
            [_block(model, x[rows].to(dtype), x[at].to(dtype), (mask[rows], mask[at]), at) for at in bands], 1
        )

    truth = computed(torch.float64)
    return relative_error(result[0, rows], truth), relative_error(computed(x.dtype), truth)


@torch.enable_grad()
def gradient_error(workload: Workload, function: Callable[..., Tensor]) -> float:
    """The largest distance from float64, for a loss that reads only the pairs where sampled rows and columns meet."""
    x, mask = workload.args
    rows, model = _sampled_rows(x.shape[1]), copy.deepcopy(workload.model).double()
    seed = torch.randn(len(rows), len(rows), x.shape[-1], device="cuda", dtype=x.dtype)
    dx, *ours = torch.autograd.grad(function(x, mask)[0, rows[:, None], rows], [x, *workload.model.parameters()], seed)
    some = x.detach()[0, rows].double().requires_grad_()
    block = _block(model, some, some, (mask[0, rows], mask[0, rows]), rows)
    truths = torch.autograd.grad(block, [some, *model.parameters()], seed.double())
    errors = [relative_error(*pair) for pair in zip([dx[0, rows], *ours], truths, strict=True)]
    elsewhere = dx[0].index_fill_(0, rows, 0).abs_().amax()
    return float(torch.tensor([*errors, float(elsewhere)]).max())


def measure(n: int) -> dict[str, Any]:
    """The row for one length."""
    torch.compiler.reset()
    torch.manual_seed(0)
    workload, row = alphafold(n), {}
    fast = torch.compile(workload.model, backend="fusepass", dynamic=False)
    for mode in ("inference", "training"):
        workload = trained(workload) if mode == "training" else workload
        call = workload.step(fast)
        error = gradient_error(workload, fast) if mode == "training" else row_error(workload, *call())[0]
        if not error <= allowed_error(torch.bfloat16, "highest"):
            raise WrongResult(f"{mode} at N = {n} is {error} away from float64")
        times = {"ms": round(median_ms(call), 4), "gpu_ms": round(gpu_ms(call), 4)}
        row[mode] = times | {"flops": workload.flops, "peak_mib": peak_mib(call), "error": float(f"{error:.2g}")}
        torch.cuda.empty_cache()
    return row | {"input_mib": workload.args[0].nbytes / 2**20}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=table.LENGTHS, help="any other file leaves the docs alone")
    args = parser.parse_args()
    setup, rows = provenance(parser, args.out), {}
    for n in LENGTHS:
        try:
            rows[n] = measure(n)
        except (WrongResult, torch.OutOfMemoryError) as error:
            print(f"{error}\nNothing was written.", file=sys.stderr)
            return 1
        print(f"N = {n}: {rows[n]['inference']['ms']:.3f} ms, training {rows[n]['training']['ms']:.3f} ms", flush=True)
    table.publish(args.out, json.dumps({**setup, "lengths": rows}, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
