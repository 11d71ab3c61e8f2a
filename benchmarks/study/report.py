"""The study's tables and plots."""

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import rankdata

from study.grid import CONDITIONS, RULES
from study.tasks import TASKS

OURS = "spike_guard"
SWEEP = {"clean": 1, **{k: v["rate_factor"] for k, v in CONDITIONS.items() if "rate_factor" in v}}


def write(losses, folder):
    runs = {}
    for (task, condition, rule, _), loss in losses.items():
        runs.setdefault((task, condition), {}).setdefault(rule, []).append(loss)
    text = f"{loss_table(runs)}\n{summary_table(runs)}"
    (folder / "tables.md").write_text(text)
    print(text)
    plot(runs, ["corrupt, loss x0.01"], folder / "study-corrupt.png")
    plot(runs, ["clean", "rate x3", "rate x10"], folder / "study-rates.png")
    print(f"The tables and plots are in {folder}")


def diverged(task, losses):
    return sum(not loss < TASKS[task].trains_below for loss in losses)


def capped(task, losses):
    """All diverged runs are equally bad."""
    return np.minimum(losses, TASKS[task].trains_below)


def markdown(rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def loss_table(runs):
    rows = [["Model, condition", *RULES]]
    for (task, condition), by_rule in runs.items():
        best = min(RULES, key=lambda rule: capped(task, by_rule[rule]).mean())
        cells = []
        for rule, losses in by_rule.items():
            good = [loss for loss in losses if loss < TASKS[task].trains_below]
            cell = f"{np.mean(good):.3f}" if good else ""
            cell += f" ±{np.std(good, ddof=1):.3f}" if len(good) > 1 else ""
            cell = f"**{cell}**" if rule == best and good else cell
            cells.append(f"{cell} {'✗' * (len(losses) - len(good))}".strip())
        rows.append([f"{task}, {condition}", *cells])
    return markdown(rows)


def summary_table(runs):
    ranks, near_best = [], []
    for (task, _), by_rule in runs.items():
        losses = np.array([capped(task, by_rule[rule]) for rule in RULES])
        if losses.min() < TASKS[task].trains_below:
            means, best = losses.mean(axis=1), losses.mean(axis=1).argmin()
            ranks.append(rankdata(means))
            noise = np.sqrt((losses.var(axis=1, ddof=1) + losses[best].var(ddof=1)) / 2)
            near_best.append(means - means[best] <= noise)

    def highest_rate(task, rule):
        trained = [f for name, f in SWEEP.items() if not diverged(task, runs[task, name][rule])]
        return f"{max(trained) * TASKS[task].rate:g}" if trained else "none"

    failures = [sum(diverged(task, runs[task, c][rule]) for task, c in runs) for rule in RULES]
    return markdown(
        [
            ["", *RULES],
            ["Mean rank", *(f"{rank:.1f}" for rank in np.mean(ranks, axis=0))],
            [f"Within seed noise of the best, of {len(ranks)}", *np.sum(near_best, axis=0)],
            ["Diverged runs", *failures],
            *([f"Highest rate, {t}", *(highest_rate(t, rule) for rule in RULES)] for t in TASKS),
        ]
    )


def plot(runs, conditions, path):
    figure = Figure(figsize=(10, 0.3 + 2.6 * len(conditions)), layout="constrained")
    grid = figure.subplots(len(conditions), len(TASKS), sharey=True, squeeze=False)
    for condition, row in zip(conditions, grid, strict=True):
        for task, axes in zip(TASKS, row, strict=True):
            for place, (rule, losses) in enumerate(runs[task, condition].items()):
                good = [loss for loss in losses if loss < TASKS[task].trains_below]
                colour = "tab:orange" if rule == OURS else "tab:blue"
                axes.plot(good, [place] * len(good), "o", color=colour, alpha=0.7)
                if failed := len(losses) - len(good):
                    where = axes.get_yaxis_transform()
                    style = {"ha": "right", "va": "bottom", "color": "tab:red", "size": 8}
                    axes.text(0.99, place, f"{failed} diverged", transform=where, **style)
            axes.set(title=f"{task}: {condition}", ylim=(len(RULES) - 0.5, -0.8))
            axes.set_yticks(range(len(RULES)), RULES)
            axes.grid(axis="y", alpha=0.3)
    figure.supxlabel("held-out loss of each seed (lower is better)", size=10)
    figure.savefig(path, dpi=90)
