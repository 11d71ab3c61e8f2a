"""What every rule is: an immutable description, and one step's transformation of gradients."""

import abc
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from clipcore._backend import Backend
from clipcore._criterion import Criterion
from clipcore._errors import warn
from clipcore._layout import Layout
from clipcore._types import Array, Axes, History, Policy, Scope, Tensor


class Plan(NamedTuple):
    """A rule's name patterns and axes, resolved once for a layout."""

    excluded: tuple[int, ...] = ()
    reduced_axes: tuple[Axes, ...] = ()
    warmup: "Plan | None" = None


class Measured(NamedTuple):
    """One step's gradients with their norms. Missing and excluded ones are None, with norm 0."""

    grads: Sequence[Tensor]
    params: Sequence[Tensor] | None
    norms: Array
    total: Array
    """The global norm, of shape (1,). On a bad step this and `norms` are 0."""
    active: Array
    """Which tensors may be changed: one flag for all, or one each."""


class Applied(NamedTuple):
    grads: Sequence[Tensor]
    total: Array
    changed: Array
    """Flags, of which one is set if any gradient was changed."""
    history: History | None = None
    limit: Array | None = None
    spike: Array | None = None
    """Whether the rule asks for the optimizer's step to be skipped."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Rule(abc.ABC):
    """How to clip. Immutable, picklable and without state.

    Build one with a function such as `autoclip`. The class is exported for annotations; its
    attributes and subclasses are not public.
    """

    exclude: tuple[str, ...] = ()
    nonfinite: Policy = "auto"

    _name: ClassVar[str]

    @abc.abstractmethod
    def _apply(
        self, ops: Backend, plan: Plan, step: Measured, history: History, last_limit: Array
    ) -> Applied: ...

    def _plan(self, layout: Layout) -> Plan:
        excluded = {i for pattern in self.exclude for i in layout.select("exclude", pattern)}
        if excluded and len(excluded) == len(layout.shapes) and not layout.elsewhere:
            warn(f"exclude={self.exclude!r} covers every tensor, so nothing is clipped")
        return Plan(excluded=tuple(sorted(excluded)))

    @property
    def _criterion(self) -> Criterion | None:
        return None

    @property
    def _scope(self) -> Scope:
        return "tensor"

    @property
    def _norm_type(self) -> Any:
        return 2.0

    @property
    def _skips_spikes(self) -> bool:
        return False

    @property
    def _has_limit(self) -> bool:
        return self._scope != "tensor"

    @property
    def _per_tensor(self) -> bool:
        """Whether each tensor has a history of its own."""
        return self._criterion is not None and self._scope == "tensor"

    @property
    def _needs_layout(self) -> bool:
        return bool(self.exclude) or self._per_tensor

    def __repr__(self) -> str:
        # Shared settings come last, and keyword settings only where they are not the default.
        fields = sorted(dataclasses.fields(self), key=lambda f: f.name in ("exclude", "nonfinite"))
        shown = [
            f"{field.name}={value!r}" if field.kw_only else repr(value)
            for field in fields
            if repr(value := getattr(self, field.name)) != repr(field.default) or not field.kw_only
        ]
        return f"{self._name}({', '.join(shown)})"


def without(grads: Sequence[Tensor], excluded: Sequence[int]) -> list[Tensor]:
    remaining = list(grads)
    for position in excluded:
        remaining[position] = None
    return remaining


def restored(
    changed: Sequence[Tensor], original: Sequence[Tensor], excluded: Sequence[int]
) -> list[Tensor]:
    """The inverse of `without`."""
    whole = list(changed)
    for position in excluded:
        whole[position] = original[position]
    return whole
