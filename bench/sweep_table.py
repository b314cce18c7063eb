"""Judges the sweep's results, and makes the docs' tables from them."""

import json
from statistics import geometric_mean
from typing import Any

from markdown_table import line

MODES = ("calls", "graph")
ALLOWED = 1.05


def ratio(row: dict[str, Any], mode: str, contender: str = "fusepass") -> float:
    """The contender's time over inductor's."""
    return row[mode][contender]["us"] / row[mode]["inductor"]["us"]


def noise(row: dict[str, Any], mode: str) -> float:
    return row[mode]["fusepass"]["noise"] + row[mode]["inductor"]["noise"]


def is_slower(row: dict[str, Any], mode: str) -> bool:
    return ratio(row, mode) > ALLOWED + noise(row, mode)


def fails(row: dict[str, Any]) -> bool:
    return any(is_slower(row, mode) for mode in MODES)


def describe(name: str, row: dict[str, Any]) -> str:
    """A case's times, as one line of the sweep's output."""
    parts = []
    for mode in MODES:
        ours = (f"{key} {ratio(row, mode, key):.2f}" for key in row[mode] if key != "inductor")
        parts.append(f"{mode}: inductor {row[mode]['inductor']['us']} µs, {', '.join(ours)}")
    return f"{name} ({'fused' if row['fused'] else 'declined'}) {'; '.join(parts)}"


def _summary(label: str, rows: list[dict[str, Any]]) -> str:
    fused, cells = [row for row in rows if row["fused"]], []
    for mode in MODES:
        worst = max(rows, key=lambda row: ratio(row, mode))
        mean = f"{geometric_mean(ratio(row, mode) for row in fused):.2f}" if fused else ""
        cells += mean, f"{ratio(worst, mode):.2f} ± {noise(worst, mode):.2f}"
    return line(label, len(rows), len(fused), *cells, sum(map(fails, rows)))


def render(cases: dict[str, Any]) -> list[str]:
    """The lines of the summary table."""
    head = "shapes", "fused", "calls, mean", "calls, worst", "graph, mean", "graph, worst", "slower"
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, row in cases.items():
        kind = "held out" if row["held_out"] else "training" if "train" in name else "inference"
        groups.setdefault(f"{name.partition('/')[0]}, {kind}", []).append(row)
    order = sorted(groups, key=lambda label: ("held out" in label, label))
    return [line("", *head), line("---", *["--:"] * len(head)), *(_summary(label, groups[label]) for label in order)]


def render_host(ops: dict[str, Any]) -> list[str]:
    """The lines of the table of host times."""
    head = "launches", "op", "a launch", "direct function", "new length", "backward's launches", "its ops", "a launch"
    lines = [line("µs", *head), line("---", *["--:"] * len(head))]
    for name, row in ops.items():
        forward = row["launches"], row["op"], row["op"] / row["launches"], row["direct"], row["new_length"]
        backward = row["backward_launches"], row["backward"], row["backward"] / row["backward_launches"]
        lines.append(line(name, *map(round, (*forward, *backward))))
    return lines


def as_json(results: dict[str, Any]) -> str:
    """The results as JSON, with one line for each case."""
    cases = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in results["cases"].items())
    return json.dumps(results | {"cases": None}, indent=1).replace('"cases": null', f'"cases": {{\n{cases}\n }}') + "\n"
