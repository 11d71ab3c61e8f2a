"""Names for values whose concrete type belongs to whichever framework is in use."""

from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
"""A dense array of the framework in use."""

Tensor: TypeAlias = Any
"""A gradient or parameter as the framework holds it, possibly sparse. A missing one is None."""

Namespace: TypeAlias = Any
"""The array functions that docs/criteria.md lists."""

History: TypeAlias = dict[str, Array]
"""A criterion's state. Every array has a leading group axis."""

Axes: TypeAlias = tuple[int, ...]
Scope: TypeAlias = Literal["global", "tensor", "shared"]
Policy: TypeAlias = Literal["auto", "skip", "zero", "keep", "raise"]
