"""Makes the docs' tables, and the README's chart and headline figures, from the results files."""

import json
import re
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import chart
import sweep_table
from markdown_table import line

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench" / "results.json"
LENGTHS = ROOT / "bench" / "lengths.json"
MODELS = ROOT / "bench" / "models.json"
SWEEP = ROOT / "bench" / "sweep.json"
HOST = ROOT / "bench" / "host.json"
CHART = ROOT / "docs" / "models.svg"
MODES = ("inference", "training")
CONTENDERS = ("eager", "inductor", "fusepass")
PEERS = {"sdpa": "SDPA", "flex": "Flex", "cueq": "cuEquivariance", "fla": "flash-linear-attention"}  # called by hand
_BEHIND = 1.05  # a case counts as lost beyond this ratio, which is about the noise of a compute-bound time
DECLINED = "Variance and mean that are left to inductor"  # the group that shows why
_COLUMNS = [  # each is shown where a case has it
    ("forced ms", "forced", "ms"),
    *((f"{title} ms", name, "ms") for name, title in PEERS.items()),
    ("inductor GPU ms", "inductor", "gpu_ms"),
    ("fusepass GPU ms", "fusepass", "gpu_ms"),
    ("inductor MiB", "inductor", "peak_mib"),
    ("fusepass MiB", "fusepass", "peak_mib"),
]
_PAIRS = (("gpu_ms", 2), ("peak_mib", 0), ("compile_s", 0))
_BLOCK = re.compile(r"(<!-- (\w+) -->\n?).*?(<!-- end of \2 -->)", re.DOTALL)


def _groups(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, row in results["cases"].items():
        groups.setdefault(row["group"], {})[name] = row
    return groups


def _times(rows: list[dict[str, Any]]) -> list[str]:
    """Geometric means, and the speed-up over inductor."""
    eager, inductor, ours = (geometric_mean(row[name]["ms"] for row in rows) for name in CONTENDERS)
    return [f"{eager:.3f}", f"{inductor:.3f}", f"**{ours:.3f}**", f"{inductor / ours:.1f}×"]


def _setup(results: dict[str, Any], rates: str = "") -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results['gpu']}{rates}, {versions}, on {results['date']}."


def render(results: dict[str, Any]) -> str:
    """The tables of bench/results.json, one for each group of cases."""
    rates = f" ({results['bytes_per_ms'] / 1e9:.2f} TB/s and {results['flops_per_ms'] / 1e9:.0f} TFLOP/s)"
    lines = [_setup(results, rates)]
    for group, rows in _groups(results).items():
        columns = [column for column in _COLUMNS if any(_cell(row, *column[1:]) for row in rows.values())]
        head = ("eager ms", "inductor ms", "fusepass ms", "speed-up", "floor ms", *(title for title, *_ in columns))
        lines += ["", f"### {group}", "", line("case", *head), line("---", *["--:"] * len(head))]
        for name, row in rows.items():
            cells = (_cell(row, *column[1:]) for column in columns)
            lines.append(line(f"`{name}`", *_times([row]), f"{row['floor_ms']:.3f}", *cells))
        floor = geometric_mean(row["floor_ms"] for row in rows.values())
        lines.append(line("geometric mean", *_times(list(rows.values())), f"{floor:.3f}", *[""] * len(columns)))
    return "\n".join(lines) + "\n"


def _cell(row: dict[str, Any], contender: str, key: str) -> str:
    value = row.get(contender, {}).get(key)
    return "" if value is None else f"{value:.3f}" if key.endswith("ms") else str(value)


def _best_peer(row: dict[str, Any]) -> str | None:
    return min((name for name in PEERS if name in row), key=lambda name: row[name]["ms"], default=None)


def _over_peers(rows: list[dict[str, Any]]) -> str:
    """The speed-up over each case's fastest peer, as the median of the cases that have one, and who they are.

    It is by the GPU's time, since the peers' Python wrappers would flatter us. The median keeps out a case in which
    they are so slow that they show even in that.
    """
    peers = [(row, peer) for row in rows if (peer := _best_peer(row))]
    if not peers:
        return ""
    ratio = median(row[peer]["gpu_ms"] / row["fusepass"]["gpu_ms"] for row, peer in peers)
    return f"{ratio:.2f}× {', '.join(dict.fromkeys(PEERS[peer] for _, peer in peers))}"


def _on_the_gpu(rows: list[dict[str, Any]]) -> float:
    """The speed-up over inductor without the host's share."""
    return geometric_mean(row["inductor"]["gpu_ms"] / row["fusepass"]["gpu_ms"] for row in rows)


def headline(results: dict[str, Any]) -> str:
    """The README's table, with a row for each group."""
    peers = "over hand-called kernels, median of GPU times"
    head = "eager ms", "inductor ms", "fusepass ms", "over inductor", "in GPU time", peers
    lines = [line(f"{results['gpu']}, geometric means", *head), line("---", *["--:"] * (len(head) - 1), "---")]
    groups = {group: list(rows.values()) for group, rows in _groups(results).items()}
    shown = {group: rows for group, rows in groups.items() if group != DECLINED and "gradients enabled" not in group}
    for group, rows in shown.items():
        lines.append(line(group, *_times(rows), f"{_on_the_gpu(rows):.1f}×", _over_peers(rows)))
    return "\n".join(lines) + "\n"


def behind(results: dict[str, Any]) -> str:
    """The table of the cases in which a peer is ahead, by the wall clock or on the GPU."""
    lines = [line("case", "peer", "its ms", "fusepass ms", "its GPU ms", "fusepass GPU ms")]
    lines.append(line("---", "---", *["--:"] * 4))
    for name, row in results["cases"].items():
        if peer := _best_peer(row):
            times = [(row[peer][clock], row["fusepass"][clock]) for clock in ("ms", "gpu_ms")]
            if any(ours > _BEHIND * theirs for theirs, ours in times):
                lines.append(line(f"`{name}`", PEERS[peer], *(f"{ms:.3f}" for pair in times for ms in pair)))
    return "\n".join(lines) + "\n"


def render_lengths(results: dict[str, Any]) -> str:
    titles = "ms", "GPU ms", "TFLOP/s", "MiB", "× input"
    head = [f"{mode} {titles[0]}" if title == "ms" else title for mode in ("inference", "training") for title in titles]
    lines = [_setup(results), "", line("N", *head), line(*["--:"] * (1 + len(head)))]
    for n, row in results["lengths"].items():
        cells = []
        for run in row["inference"], row["training"]:
            rate, share = run["flops"] / run["gpu_ms"] / 1e9, run["peak_mib"] / row["input_mib"]
            cells += [f"**{run['ms']:.3f}**", f"{run['gpu_ms']:.3f}", f"{rate:.0f}", run["peak_mib"], f"{share:.2f}"]
        lines.append(line(n, *cells))
    return "\n".join(lines) + "\n"


def render_models(results: dict[str, Any]) -> str:
    head = "eager ms", "inductor ms", "Flex ms", "fusepass ms", "speed-up", "GPU ms", "MiB", "first call, s", "sites"
    lines = [_setup(results)]
    for mode in MODES:
        lines += ["", line(mode, *head), line("---", *["--:"] * (len(head) - 1), "---")]
        for model in results["models"].values():
            row = model[mode]
            inductor, ours = row["inductor"], row["fusepass"]
            pairs = (f"{inductor[key]:.{n}f} → {ours[key]:.{n}f}" for key, n in _PAIRS)
            sites = ", ".join(f"{count} {pattern}" for pattern, count in row["fused"].items())
            times = [f"{row[name]['ms']:.2f}" if name in row else "" for name in ("eager", "inductor", "flex")]
            times.append(f"**{ours['ms']:.2f}**")
            lines.append(line(model["title"], *times, f"{inductor['ms'] / ours['ms']:.2f}×", *pairs, sites))
    return "\n".join(lines) + "\n"


def models_headline(results: dict[str, Any]) -> str:
    """The README's table of whole models. Each is held against the fastest other way to run it."""
    others = {"eager": "eager", "inductor": "inductor", "flex": "FlexAttention"}
    lines = [line(results["gpu"], *MODES, "first call, s"), line("---", "---", "---", "--:")]
    for model in results["models"].values():
        cells = []
        for mode in MODES:
            ms, other = min((model[mode][name]["ms"], title) for name, title in others.items() if name in model[mode])
            cells.append(f"**{ms / model[mode]['fusepass']['ms']:.2f}×** {other}")
        first = (f"{model['inference'][name]['compile_s']:.0f}" for name in ("inductor", "fusepass"))
        lines.append(line(model["title"], *cells, " → ".join(first)))
    return "\n".join(lines) + "\n"


def speed_up(results: dict[str, Any], pattern: str) -> str:
    """A pattern's speed-up over inductor in GPU time, in inference and in any training."""
    cases = {
        name: row for name, row in results["cases"].items() if name.startswith(pattern) and row["group"] != DECLINED
    }
    rows = ([row for name, row in cases.items() if ("train" in name) == trains] for trains in (False, True))
    return ", ".join(f"{_on_the_gpu(own):.1f}×" for own in rows if own)


def _sweep_and_host() -> dict[str, str]:
    sweep, host = (json.loads(path.read_text()) for path in (SWEEP, HOST))
    tables = {
        "sweep": [_setup(sweep), "", *sweep_table.render(sweep["cases"])],
        "host": [
            f"{_setup(host)} There `x + x` takes {host['torch_add']:.0f} µs.",
            "",
            *sweep_table.render_host(host["ops"]),
        ],
    }
    return {name: "\n".join(lines) + "\n" for name, lines in tables.items()}


def pages() -> dict[Path, str]:
    """What each page should hold."""
    results, lengths, models = (json.loads(path.read_text()) for path in (RESULTS, LENGTHS, MODELS))
    tables = {"results": render(results), "lengths": render_lengths(lengths), "models": render_models(models)}
    tables |= {"behind": behind(results)} | _sweep_and_host()
    measured = {name.partition("/")[0] for name in results["cases"]}
    blocks = {
        ROOT / "docs" / "performance.md": tables,
        ROOT / "docs" / "fusions.md": {pattern: speed_up(results, pattern) for pattern in measured},
        ROOT / "docs" / "dev" / "results.md": tables,
        ROOT / "docs" / "dev" / "sizes.md": tables,
        ROOT / "docs" / "dev" / "benchmarks.md": tables,
        ROOT / "README.md": {"results": headline(results), "models": models_headline(models)},
    }
    return {
        path: _BLOCK.sub(lambda marks, own=own: marks[1] + own[marks[2]] + marks[3], path.read_text(encoding="utf-8"))
        for path, own in blocks.items()
    }


def replace_file(path: Path, text: str) -> None:
    """Writes a file so that an interruption leaves the old one whole."""
    temporary = path.with_name(path.name + ".part")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def publish(out: Path, text: str) -> None:
    """Writes a results file, and the docs if it is one of theirs."""
    replace_file(out, text)
    if out.resolve() in (RESULTS, LENGTHS, MODELS, SWEEP, HOST):
        main()


def main() -> None:
    for path, text in pages().items():
        replace_file(path, text)
    replace_file(CHART, chart.draw(json.loads(MODELS.read_text()), MODES).decode())


if __name__ == "__main__":
    main()
