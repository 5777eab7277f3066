"""Draws a run's mean reward: python plot.py runs/grpo/trainer_state.json curve.png. Needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

state, image = sys.argv[1:]
steps = [entry for entry in json.loads(Path(state).read_text())["log_history"] if "reward" in entry]
figure = Figure(figsize=(6.4, 3), layout="constrained")
axes = figure.subplots()
axes.plot([entry["step"] for entry in steps], [entry["reward"] for entry in steps], marker="o", markersize=4)
axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1.05), title="SmolLM2-135M-Instruct, GRPO on small sums")
axes.locator_params("x", integer=True)
axes.spines[["top", "right"]].set_visible(False)
axes.grid(axis="y", alpha=0.3)
figure.savefig(image, dpi=120)
