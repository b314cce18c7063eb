"""Draws the README's chart from bench/models.json."""

import hashlib
import io
import json
from typing import Any

_COLOURS = {"eager": "#b8bec6", "inductor": "#5b6b7f", "fusepass": "#e8590c"}
_BAR = 0.27


def fingerprint(results: dict[str, Any]) -> str:
    """A hash of the results. The chart holds it, since its other bytes depend on matplotlib's version."""
    return hashlib.sha256(json.dumps(results, sort_keys=True).encode()).hexdigest()


def draw(results: dict[str, Any], modes: tuple[str, ...]) -> bytes:
    """The chart as SVG, with a panel for each mode."""
    import matplotlib
    from matplotlib.figure import Figure

    models = list(results["models"].values())
    figure = Figure(figsize=(9, 4.4), layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(modes), sharex=True, sharey=True)
    for panel, mode in zip(panels, modes, strict=True):
        for at, (name, colour) in enumerate(_COLOURS.items()):
            speeds = [model[mode]["inductor"]["ms"] / model[mode][name]["ms"] for model in models]
            places = [row + (at - 1) * _BAR for row in range(len(models))]
            bars = panel.barh(places, speeds, _BAR, color=colour, label=name)
            times = (f"{model[mode][name]['ms']:.1f} ms" for model in models)
            labels = [f"{s:.2f}×, {ms}" if name == "fusepass" else ms for s, ms in zip(speeds, times, strict=True)]
            panel.bar_label(bars, labels, padding=3, fontsize=8, fontweight="bold" if name == "fusepass" else None)
        panel.set(title=mode.capitalize(), xlabel="speed relative to inductor", xmargin=0.35)
        panel.set_yticks(range(len(models)), [model["title"] for model in models])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[-1].legend(loc="lower right", frameon=False)
    figure.suptitle(f"Whole models in bf16 on an {results['gpu']}")
    with matplotlib.rc_context({"svg.hashsalt": "fusepass", "svg.fonttype": "none"}):
        metadata = {"Date": None, "Creator": None, "Description": fingerprint(results)}
        figure.savefig(drawn := io.BytesIO(), format="svg", metadata=metadata)
    return drawn.getvalue()
