"""Times one whole Boltz-2 prediction, as `boltz predict` runs it, with random weights and features.

The contenders are `cueq`, the model as it ships; `fusepass`, the same after `compile_blocks`; and `plain`, the model
with `--no_kernels`. Each has a process of its own, and leaves its results in a folder. The tables show all that the
folder holds, so contenders and lengths can be run apart. The compilers' caches are used as they are.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from protein_cases import PUBLISHED, TINY, Size, boltz2, boltz_features
from torch import Tensor, nn

import fusepass
from fusepass.report import short, site_table, table
from fusepass.tools.cli import versions
from fusepass.tools.measure import relative_error

CONTENDERS = ("fusepass", "cueq", "plain")
RESULTS = ("z", "s", "pdistogram", "plddt", "coords")
STAGES = ("trunk", "diffusion", "confidence")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _now() -> float:
    getattr(torch, DEVICE).synchronize()
    return time.perf_counter()


def predict(model: nn.Module, features: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, float]]:
    """One prediction's results, and its seconds by stage. The modes are those of Lightning's `Trainer.predict`."""
    torch.manual_seed(0)
    marks = [_now()]
    with (
        model.distogram_module.register_forward_hook(lambda *_: marks.append(_now())),
        model.confidence_module.register_forward_pre_hook(lambda *_: marks.append(_now())),
        torch.inference_mode(),
        torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda", cache_enabled=False),
    ):
        results = model.predict_step({name: tensor.clone() for name, tensor in features.items()}, 0)
    marks.append(_now())
    if results["exception"]:
        raise MemoryError("the prediction ran out of GPU memory")
    seconds = {stage: end - start for stage, (start, end) in zip(STAGES, itertools.pairwise(marks), strict=True)}
    return {name: results[name].cpu() for name in RESULTS}, {"whole": marks[-1] - marks[0], **seconds}


def run(contender: str, size: Size, lengths: list[int], repeats: int, folder: Path) -> None:
    """Writes the contender's figures and results for each length. Without repeats, the times are the first call's."""
    torch.set_float32_matmul_precision("highest")
    for name in ("CUEQ_DEFAULT_CONFIG", "CUEQ_DISABLE_AOT_TUNING"):  # as `boltz predict` sets them
        os.environ.setdefault(name, "1")
    model = boltz2(size, DEVICE, kernels=contender != "plain")
    if contender == "fusepass":
        fusepass.compile_blocks(model, interpret=DEVICE == "cpu")
    for tokens in lengths:
        features = boltz_features(size, tokens, DEVICE)
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with fusepass.record() as report:
            results, first = predict(model, features)
            seconds = min(
                (predict(model, features)[1] for _ in range(repeats)), key=lambda s: s["whole"], default=first
            )
        if spoilt := [name for name, tensor in results.items() if not tensor.isfinite().all()]:
            raise FloatingPointError(f"{contender} at {tokens} tokens: {', '.join(spoilt)} not finite")
        row = {"tokens": tokens, "contender": contender, "first": first["whole"], **seconds, "repeats": repeats}
        row["peak_mib"] = torch.cuda.max_memory_allocated() >> 20 if DEVICE == "cuda" else 0
        row |= {"gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else "none", "versions": versions()}
        torch.save(results, folder / f"{contender}-{tokens}.pt")
        (folder / f"{contender}-{tokens}.json").write_text(json.dumps(row))
        print(f"{contender} at {tokens} tokens: {first['whole']:.1f} s, then {seconds['whole']:.1f} s", flush=True)
        if report.fused or report.declined:
            print(site_table(report, short), flush=True)


def summary(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """The folder's figures, and the relative distance between each two contenders' results."""
    rows = [json.loads(path.with_suffix(".json").read_text()) for path in folder.glob("*-*.pt")]
    rows.sort(key=lambda row: (row["tokens"], CONTENDERS.index(row["contender"])))
    distances = []
    for pair in itertools.combinations(rows, 2):
        if (tokens := pair[0]["tokens"]) == pair[1]["tokens"]:
            names = [row["contender"] for row in pair]
            one, other = (torch.load(folder / f"{name}-{tokens}.pt", mmap=True) for name in names)
            errors = {name: relative_error(one[name], other[name]) for name in RESULTS}
            distances.append({"tokens": tokens, "between": " and ".join(names), **errors})
    return {"times": rows, "distances": distances}


def _table(rows: list[dict[str, Any]], columns: tuple[str, ...]) -> str:
    cells = [[format(row[name], ".3g" if isinstance(row[name], float) else "") for name in columns] for row in rows]
    return table([columns, *cells])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", help=f"any of {', '.join(CONTENDERS)}; none only prints the tables")
    parser.add_argument("--tokens", type=int, nargs="+", default=[384, 768])
    parser.add_argument("--repeats", type=int, default=1, help="timed predictions after a length's first")
    parser.add_argument("--folder", type=Path, default=Path("build/proteins"), help="takes 0.5 GB for each contender")
    parser.add_argument("--out", type=Path, help="a JSON file for the tables' figures")
    parser.add_argument("--tiny", action="store_true", help="a model that is small enough for a CPU")
    args = parser.parse_args()
    if unknown := set(args.contenders) - set(CONTENDERS):
        parser.error(f"there is no contender {', '.join(sorted(unknown))}")
    if DEVICE == "cpu" and args.contenders and ("cueq" in args.contenders or not args.tiny):
        parser.error("without a CUDA GPU, only `fusepass` and `plain` run, and only with --tiny")
    size, folder = (TINY, args.folder / "tiny") if args.tiny else (PUBLISHED, args.folder)
    folder.mkdir(parents=True, exist_ok=True)
    for contender in args.contenders:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run, contender, size, args.tokens, args.repeats, folder).result()
    figures = summary(folder)
    print("\nSeconds, and memory with the weights:")
    print(_table(figures["times"], ("tokens", "contender", "first", "whole", *STAGES, "peak_mib")))
    print("\nRelative distances under the same seed:")
    print(_table(figures["distances"], ("tokens", "between", *RESULTS)))
    if args.out:
        args.out.write_text(json.dumps(figures, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
