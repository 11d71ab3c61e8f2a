"""Telling the user's writes from the optimizer's and the forward pass's, by norms alone."""

import math

import numpy as np
import pytest

from clipcore._guard._writes import WriteDetector


@pytest.mark.parametrize("seed", range(5))
def test_the_short_path_finds_the_same_writes_as_the_full_one(seed):
    """There are two weights, a buffer that each forward pass writes, and one that none does."""
    rng = np.random.default_rng(seed)
    norms = np.ones(4)
    full, short = (WriteDetector(norms, 2, 1e-9) for _ in range(2))
    short_steps, flagged = 0, []
    for step in range(300):
        before = norms + np.array([0, 0, rng.normal(0, 0.01), 0])
        if step % 20 == 19:
            before[step // 20 % 4] *= 3 if step < 200 else math.nan
        updates = np.array([*rng.normal(0, 0.001, 2), 0, 0])
        after = before + updates
        expected = full.observe(after, updates, "moved", was_state_written=False)
        if short.observe_plain_step(before, after) is None:
            assert short.observe(after, updates, "moved", was_state_written=False) == expected
        else:
            short_steps += 1
            assert not expected
        flagged += [step] if expected else []
        norms = np.where(np.isfinite(after), after, norms)
    assert short_steps > 270
    assert [step for step in flagged if step < 200] == [19, 39, 79, 99, 119, 159, 179, 199]
