"""Makes the tables in docs/performance.md and the README's headline figures from the results files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench" / "results.json"
LENGTHS = ROOT / "bench" / "lengths.json"
MODELS = ROOT / "bench" / "models.json"
MODES = ("inference", "training")
CONTENDERS = ("eager", "inductor", "fusepass")
DECLINED = "Variance and mean that are left to inductor"  # the group that shows why
_COLUMNS = [  # each is shown where a case has it
    ("forced ms", "forced", "ms"),
    ("SDPA ms", "sdpa", "ms"),
    ("Flex ms", "flex", "ms"),
    ("inductor GPU ms", "inductor", "gpu_ms"),
    ("fusepass GPU ms", "fusepass", "gpu_ms"),
    ("inductor MiB", "inductor", "peak_mib"),
    ("fusepass MiB", "fusepass", "peak_mib"),
]
_BLOCK = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end of \2 -->)", re.DOTALL)


def _groups(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, row in results["cases"].items():
        groups.setdefault(row["group"], {})[name] = row
    return groups


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _times(rows: list[dict[str, Any]]) -> list[str]:
    """Geometric means, and the speed-up over inductor."""
    eager, inductor, ours = (geometric_mean(row[name]["ms"] for row in rows) for name in CONTENDERS)
    return [f"{eager:.3f}", f"{inductor:.3f}", f"**{ours:.3f}**", f"{inductor / ours:.1f}×"]


def _setup(results: dict[str, Any], rates: str = "") -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results['gpu']}{rates}, {versions}, on {results['date']}."


def render(results: dict[str, Any]) -> str:
    rates = f" ({results['bytes_per_ms'] / 1e9:.2f} TB/s and {results['flops_per_ms'] / 1e9:.0f} TFLOP/s)"
    lines = [_setup(results, rates)]
    for group, rows in _groups(results).items():
        columns = [column for column in _COLUMNS if any(_cell(row, *column[1:]) for row in rows.values())]
        head = ("eager ms", "inductor ms", "fusepass ms", "speed-up", "floor ms", *(title for title, *_ in columns))
        lines += ["", f"### {group}", "", _line("case", *head), _line("---", *["--:"] * len(head))]
        for name, row in rows.items():
            cells = (_cell(row, *column[1:]) for column in columns)
            lines.append(_line(f"`{name}`", *_times([row]), f"{row['floor_ms']:.3f}", *cells))
        floor = geometric_mean(row["floor_ms"] for row in rows.values())
        lines.append(_line("geometric mean", *_times(list(rows.values())), f"{floor:.3f}", *[""] * len(columns)))
    return "\n".join(lines) + "\n"


def _cell(row: dict[str, Any], contender: str, key: str) -> str:
    value = row.get(contender, {}).get(key)
    return "" if value is None else f"{value:.3f}" if key.endswith("ms") else str(value)


def headline(results: dict[str, Any]) -> str:
    lines = [_line(f"{results['gpu']}, geometric means", "eager ms", "inductor ms", "fusepass ms", "speed-up")]
    lines.append(_line("---", *["--:"] * 4))
    fused = {group: rows for group, rows in _groups(results).items() if group != DECLINED}
    lines += [_line(group, *_times(list(rows.values()))) for group, rows in fused.items()]
    return "\n".join(lines) + "\n"


def render_lengths(results: dict[str, Any]) -> str:
    titles = "ms", "GPU ms", "TFLOP/s", "MiB", "× input"
    head = [f"{mode} {titles[0]}" if title == "ms" else title for mode in ("inference", "training") for title in titles]
    lines = [_setup(results), "", _line("N", *head), _line(*["--:"] * (1 + len(head)))]
    for n, row in results["lengths"].items():
        cells = []
        for run in row["inference"], row["training"]:
            rate, share = run["flops"] / run["gpu_ms"] / 1e9, run["peak_mib"] / row["input_mib"]
            cells += [f"**{run['ms']:.3f}**", f"{run['gpu_ms']:.3f}", f"{rate:.0f}", run["peak_mib"], f"{share:.2f}"]
        lines.append(_line(n, *cells))
    return "\n".join(lines) + "\n"


def pages() -> dict[Path, str]:
    """What each page should hold."""
    results, lengths = (json.loads(path.read_text()) for path in (RESULTS, LENGTHS))
    blocks = {
        ROOT / "docs" / "performance.md": {"results": render(results), "lengths": render_lengths(lengths)},
        ROOT / "README.md": {"results": headline(results)},
    }
    return {
        path: _BLOCK.sub(lambda marks, own=own: marks[1] + own[marks[2]] + marks[3], path.read_text(encoding="utf-8"))
        for path, own in blocks.items()
    }


def replace_file(path: Path, text: str) -> None:
    """An interruption leaves the old file whole."""
    temporary = path.with_name(path.name + ".part")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def main() -> None:
    for path, text in pages().items():
        replace_file(path, text)


if __name__ == "__main__":
    main()
