"""What a step needs from a framework, as three interfaces that an adapter composes into `Ops`.

`Arrays` computes the statistics, `Kernels` reads and writes the gradients' elements, and `Ranks`
joins what other processes hold. Each base class works without a subclass.
"""

from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels
from clipcore._ops._ranks import Ranks
from clipcore._types import Array


class Ops:
    """An adapter's three interfaces. A rule reaches tensors only through them."""

    def __init__(self, arrays: Arrays, kernels: Kernels, ranks: Ranks) -> None:
        self.arrays = arrays
        self.kernels = kernels
        self.ranks = ranks
        self.xp = arrays.xp

    def may_be_any(self, flags: Array) -> bool:
        """Return whether the work that depends on `flags` has to be done."""
        # Pipeline stages see different flags, and must not take different paths to a collective.
        return self.ranks.has_stages or self.arrays.may_be_any(flags)

    def any(self, flags: Array) -> Array:
        """Return whether any tensor of the whole model has its flag set, with shape (1,)."""
        return self.ranks.any_stage(self.arrays.any(flags))

    def total(self, norms: Array, p: float) -> Array:
        """Return the whole model's norm, with shape (1,), from the norms of its tensors."""
        return self.ranks.join_stages(self.arrays.total(norms, p), p)
