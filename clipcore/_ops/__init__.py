"""What a step needs of a framework, as three interfaces that an adapter picks and composes."""

from clipcore._ops._arrays import Arrays
from clipcore._ops._kernels import Kernels
from clipcore._ops._ranks import Ranks
from clipcore._types import Array


class Ops:
    """An adapter's three interfaces, through which alone a rule reaches tensors."""

    def __init__(self, arrays: Arrays, kernels: Kernels, ranks: Ranks) -> None:
        self.arrays = arrays
        self.kernels = kernels
        self.ranks = ranks
        self.xp = arrays.xp

    def may_be_any(self, flags: Array) -> bool:
        """Whether the work that depends on `flags` has to be done."""
        # Pipeline stages see different flags, and must not take different paths to a collective.
        return self.ranks.has_stages or self.arrays.may_be_any(flags)

    def any(self, flags: Array) -> Array:
        """Whether any tensor of the whole model has its flag set, with shape (1,)."""
        return self.ranks.any_stage(self.arrays.any(flags))

    def total(self, norms: Array, p: float) -> Array:
        """The norm of the whole model from those of its tensors, with shape (1,)."""
        return self.ranks.join_stages(self.arrays.total(norms, p), p)
