"""Makes the tables in docs/performance.md and the README's headline figures from bench/results.json."""

from __future__ import annotations

import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench" / "results.json"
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
_BLOCK = re.compile(r"(<!-- results -->\n).*?(<!-- end of results -->)", re.DOTALL)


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


def render(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    rates = f"{results['bytes_per_ms'] / 1e9:.2f} TB/s and {results['flops_per_ms'] / 1e9:.0f} TFLOP/s"
    lines = [f"{results['gpu']} ({rates}), {versions}, on {results['date']}."]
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


def pages(results: dict[str, Any]) -> dict[Path, str]:
    """What each page should hold."""
    blocks = {ROOT / "docs" / "performance.md": render(results), ROOT / "README.md": headline(results)}
    return {
        path: _BLOCK.sub(lambda marks, block=block: marks[1] + block + marks[2], path.read_text(encoding="utf-8"))
        for path, block in blocks.items()
    }


def replace_file(path: Path, text: str) -> None:
    """An interruption leaves the old file whole."""
    temporary = path.with_name(path.name + ".part")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def main() -> None:
    for path, text in pages(json.loads(RESULTS.read_text())).items():
        replace_file(path, text)


if __name__ == "__main__":
    main()
