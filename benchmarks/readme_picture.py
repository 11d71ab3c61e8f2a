"""Draws docs/guarded-runs.png, from six runs of the guard study's transformer.

Run it where PyTorch and clipcore[demo] are installed: `python benchmarks/readme_picture.py`.
"""

import math
from pathlib import Path

from matplotlib.figure import Figure

from guard_study.grid import METHODS
from guard_study.runs import TROUBLES, held_out_error, train
from guard_study.tasks import TASKS

PICTURE = Path(__file__).parents[1] / "docs/guarded-runs.png"
TASK, SEED, EVERY = TASKS["transformer"], 0, 5
PANELS = {
    "rate x30": "The learning rate is 30 times too high",
    "rate jumps x100": "It jumps a hundredfold at step 200",
    "NaN weight": "A weight turns NaN at step 200",
}
LINES = {
    "fixed 1.0": {"label": "clipped at 1.0", "color": "#0072b2", "linewidth": 1.5},
    "Guard": {"label": "Guard", "color": "#d55e00", "linewidth": 2},
}


def held_out_losses(trouble, method):
    losses = {}

    def note(step, model):
        if step % EVERY == 0:
            losses[step] = held_out_error(TASK, model)

    result = train(TASK, TROUBLES[trouble], METHODS[method], SEED, note)
    print(f"{trouble}, {method}: {result['error']:.3f}")
    return losses


def main():
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (trouble, title) in zip(panels, PANELS.items(), strict=True):
        for method, style in LINES.items():
            losses = held_out_losses(trouble, method)
            panel.plot(losses.keys(), losses.values(), **style)
            if math.isinf(losses[max(losses)]):
                last = max(step for step, loss in losses.items() if math.isfinite(loss))
                panel.plot(last, losses[last], "x", color=style["color"], markersize=12, mew=3)
                panel.text(last, losses[last] + 0.2, "NaN from here on", color=style["color"])
        panel.set(xlabel="step", ylim=(1.9, 4.2))
        panel.set_title(title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out loss")
    panels[-1].legend(frameon=False)
    figure.savefig(PICTURE, dpi=120)


if __name__ == "__main__":
    main()
