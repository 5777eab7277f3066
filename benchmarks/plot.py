"""Draws the figures in which rolloutd is meant to cost less than a peer."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure as Canvas

from .figures import UNITS, Figure, digits

BAR, INK = "#4c8dc9", "#222222"


def draw(figures: list[Figure], path: Path) -> None:
    shown = [figure for figure in figures if figure.is_saving and figure.goal]
    canvas = Canvas(figsize=(11, 1.3 + 0.52 * len(shown)), layout="constrained")
    axes = canvas.subplots()
    for place, figure in enumerate(shown):
        peer = median(figure.theirs)
        low, high = peer / max(figure.ours), peer / min(figure.ours)
        axes.barh(place, figure.reached - 1, left=1, height=0.6, color=BAR, label="ratio of medians")
        axes.plot([low, high], [place] * 2, color=INK, linewidth=1, label="rolloutd's worst to best sample")
        axes.plot(figure.goal.number, place, "D", color="white", markeredgecolor=INK, label="goal")
        axes.text(1.12 * max(high, figure.goal.number), place, f"{digits(figure.reached)}×", va="center", weight="bold")
    axes.set_yticks(range(len(shown)), map(_label, shown), fontsize=9)
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xlim(1, 1.8 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("times less than the peer, measured in the same run (log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    entries = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    canvas.legend(entries.values(), entries, loc="outside upper right", ncols=3, frameon=False)
    canvas.savefig(path, dpi=110)


def _label(figure: Figure) -> str:
    ours, theirs = (digits(median(samples) * UNITS[figure.unit]) for samples in (figure.ours, figure.theirs))
    return f"{figure.measure}\n{ours} {figure.unit} against {theirs} {figure.unit} ({figure.peer})"
