"""Draws docs/guarded-runs.png, from nine runs of the study's transformer.

Run it where PyTorch and clipcore[demo] are installed: `python benchmarks/readme_picture.py`.
"""

import dataclasses
from pathlib import Path

from matplotlib.figure import Figure

from study.grid import CONDITIONS, METHODS
from study.tasks import TASKS, evaluate, train

PICTURE = Path(__file__).parents[1] / "docs/guarded-runs.png"
TASK, SEED, EVERY = TASKS["transformer"], 0, 5
PANELS = {
    "corrupt": "2% of batches are corrupt",
    "corrupt, loss x0.01": "The same, with the loss scaled by 0.01",
    "rate x10": "The learning rate is 10 times too high",
}
LINES = {
    "no clipping": {"label": "no clipping", "color": "#999999", "linewidth": 3},
    "fixed 1.0": {"label": "clipped at 1.0", "color": "#0072b2", "linewidth": 1.2},
    "step_guard": {"label": "step_guard()", "color": "#d55e00", "linewidth": 2},
}


def held_out_losses(condition, method):
    """At every few steps of one of the study's runs."""
    losses = {}

    def watched(model, *settings):
        (optimizer,) = TASK.optimizers(model, *settings)
        steps = iter(range(1, TASK.steps + 1))

        def note(*_):
            if (step := next(steps)) % EVERY == 0:
                losses[step] = evaluate(model, TASK.data().held_out)

        optimizer.register_step_post_hook(note)
        return [optimizer]

    task = dataclasses.replace(TASK, optimizers=watched)
    result = train(task, METHODS[method], SEED, **CONDITIONS[condition])
    print(f"{condition}, {method}: {result['loss']:.3f}")
    return losses


def main():
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (condition, title) in zip(panels, PANELS.items(), strict=True):
        for method, style in LINES.items():
            losses = held_out_losses(condition, method)
            panel.plot(losses.keys(), losses.values(), **style)
        panel.set(xlabel="step", ylim=(1.9, 3.6))
        panel.set_title(title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out loss")
    panels[0].legend(frameon=False)
    figure.savefig(PICTURE, dpi=120)


if __name__ == "__main__":
    main()
