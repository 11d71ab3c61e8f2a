"""What the demos share: scikit-learn's handwritten digits, the trouble, and the report."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

STEPS = 600
JUMP = 300
RATE = 0.1


def rate_factor(step):
    """A faulty schedule, which jumps halfway. It takes a number, or any framework's tensor."""
    return 1 + 99 * (step >= JUMP)


def compare(framework, train, names=("clipped at 1.0", "Guard")):
    """`train(is_guarded, batches, test_x)` returns test logits, the losses, and any guard."""
    parser = argparse.ArgumentParser(description=f"Train on digits in {framework}.")
    parser.add_argument("--plot", default=f"demo-{framework}.png")
    options = parser.parse_args()

    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split((x / 16).astype("float32"), y, random_state=0)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss", "yscale": "log"})
    for is_guarded, name in zip((False, True), names, strict=True):
        logits, losses, guard = train(is_guarded, tqdm(batches(x, y), name, STEPS), test_x)
        print(f"{name}: test accuracy {np.mean(np.argmax(logits, axis=1) == test_y):.1%}")
        axes.plot([float(loss) for loss in losses], linewidth=0.7, label=name)

    if guard is not None:
        print(f"\n{guard.report()}\n")
        for event in guard.events():
            if event["action"] == "rolled_back":
                axes.axvspan(event["to_step"], event["step"], color="0.9", zorder=0)
    axes.legend()
    figure.savefig(options.plot, dpi=110)
    print(f"Saved {options.plot}. Any steps that were rolled back are grey.")


def batches(x, y, steps=STEPS):
    """Every 100th batch has wrong labels, and pixels that nobody scaled down."""
    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        rows = rng.choice(len(x), 64)
        yield (x[rows] * 16, rng.permutation(y[rows])) if step % 100 == 50 else (x[rows], y[rows])
