"""Plots quality against lag."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot_curves(panels: Mapping[str, Sequence[Mapping[str, Any]]], path: Path) -> None:
    """Save a figure with a panel per entry of `panels`, and in each a line per policy family."""
    figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
    families = sorted({_get_policy_family(result) for results in panels.values() for result in results})
    for axes, (title, results) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        curves = defaultdict(list)
        for result in results:
            if "longyaal_ms" in result:
                curves[_get_policy_family(result)].append((result["longyaal_ms"] / 1000, result["bleu"]))
        for family, points in curves.items():
            axes.plot(*zip(*sorted(points), strict=True), marker="o", label=family, color=f"C{families.index(family)}")
        axes.set(title=title, xlabel="LongYAAL (s)", ylabel="BLEU")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def _get_policy_family(result: Mapping[str, Any]) -> str:
    family = str(result["run"]).split()[0].partition(":")[0]
    return "hold:K" if family == "hold" else family
