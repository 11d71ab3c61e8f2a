"""How the ranks divide their equal tensors in a snapshot."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from clipcore._guard._tensor_parts import divide_replicas


@given(st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=3), min_size=2, max_size=5))
def test_each_byte_of_equal_tensors_has_one_keeper_among_its_holders(rows):
    checksums, sizes = np.array(rows), np.array([[100, 7, 333]] * len(rows))
    parts = divide_replicas(checksums, sizes)
    for rank, position in np.ndindex(checksums.shape) if parts else ():
        column = checksums[:, position]
        equal = [other for other, value in enumerate(column) if value == column[rank] != 0]
        held = [part for part in parts if part.position == position and rank in part.holders]
        covered = [byte for part in held for byte in range(part.start, part.stop)]
        assert covered == [*range(sizes[rank, position] if len(equal) > 1 else 0)]
        assert all(part.keeper in equal and [*part.holders] == equal for part in held)


def test_replicas_keep_equal_shares():
    parts = divide_replicas(np.array([[5, 6]] * 4), np.array([[100, 700]] * 4))
    sizes = [sum(p.stop - p.start for p in parts if p.keeper == rank) for rank in range(4)]
    assert sizes == [200] * 4
