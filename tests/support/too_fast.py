"""A least-squares problem at a learning rate that makes plain gradient descent diverge."""

import numpy as np

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(8, 4)).astype("f")
Y = _RNG.normal(size=(8, 1)).astype("f")
START = np.ones((4, 1), "f")
RATE = 5.0
FIRST_LOSS = float(np.mean((X @ START - Y) ** 2))
FIRST_GRADIENT = 2 * X.T @ (X @ START - Y) / len(X)
AFTER_FIRST_STEP = START - RATE / 64 * FIRST_GRADIENT
FIRST_FACTOR = 0.1 * FIRST_LOSS / (RATE * float(np.sum(FIRST_GRADIENT**2)))
"""With this factor, a step down the first gradient predicts a fall of a tenth of the loss."""
LOWEST_LOSS = float(np.linalg.lstsq(X, Y)[1][0]) / len(X)
