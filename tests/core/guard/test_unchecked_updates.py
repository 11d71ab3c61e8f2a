"""Which tensors have their updates checked or sampled."""

import numpy as np

from clipcore._guard._unchecked_updates import UpdateSelector


def test_a_tensor_that_misses_a_sample_is_sampled_at_its_next_step():
    selector, sampled_at = UpdateSelector(), []
    for step in range(1, 101):
        selection = selector.select([1e-3], [step % 2 == 1])
        selector.observe(selection, np.zeros(1))
        if selection.sampled[0]:
            sampled_at.append(step)
    assert sampled_at == [33, 65, 97]
